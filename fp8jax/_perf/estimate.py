"""The time and the memory of any function on GPUs that need not be present."""

import collections
import dataclasses
import inspect
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from pallas_kernels import cost, h100
from pallas_kernels.gpus import COLLECTIVE_SMS, GPUS, rates_of

from .._gpus.network import GIGABITS
from .._transforms.table import table_text
from .._transforms.tracing import is_array
from .program import program_of

COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False}
"""With no GPU to tune on, XLA would give every 16-bit GEMM to Triton. On a real GPU it mostly picks cuBLAS."""
IN_A_NODE, BETWEEN_NODES, CROWDED = "waiting for NVLink", "waiting for the network", "slower beside collectives"


class Kind(NamedTuple):
    """The kernels that run at one rate."""

    launches: int
    flops: float
    bytes: float
    seconds: float
    measured: bool  # whether that rate was ever measured on this GPU


@dataclasses.dataclass(frozen=True, kw_only=True)
class Estimate:
    """For one call, on one of the devices. It prints as a table."""

    target: str
    kinds: dict[str, Kind]
    peak_bytes: int  # read from the compiler
    untimed: tuple[str, ...]  # each kernel or loop that has no true time, and what was counted for it

    @property
    def seconds(self) -> float:
        return sum(kind.seconds for kind in self.kinds.values())

    @property
    def unmeasured_share(self) -> float:
        """The share of `seconds` that rests on rates that were never measured."""
        return sum(kind.seconds for kind in self.kinds.values() if not kind.measured) / (self.seconds or 1)

    def __repr__(self) -> str:
        rows = [
            (
                name,
                f"{kind.launches:,}",
                f"{kind.flops / 1e12:,.3f}" if kind.flops else "",
                f"{kind.bytes / 1e9:,.3f}",
                f"{kind.seconds * 1e3:,.3f}",
                "" if kind.measured else "never measured",
            )
            for name, kind in self.kinds.items()
        ]
        summary = (
            f"Estimated for one {self.target.upper()}: {self.seconds * 1e3:,.3f} ms, {self.unmeasured_share:.0%} of it "
            f"at rates that were never measured. The compiler's peak is {self.peak_bytes / 1e9:,.3f} GB."
        )
        table = table_text(("kernels", "launches", "TFLOP", "GB", "ms", "rate"), rows)
        return "\n".join([table, summary, *(f"Not timed: {note}." for note in self.untimed)])


def estimate(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Estimate:
    """Compiles `fn(*args, **kwargs)` for absent GPUs, runs nothing, and adds up its kernels' times.

    Arguments may be arrays, `jax.ShapeDtypeStruct`s or models. If they are sharded over a mesh, that is a mesh of as
    many GPUs. A jitted `fn` keeps its options, such as donation. `target="h100"`, the default, names the GPU, and
    `network=400` gives each GPU's Gb/s between nodes of eight. A `target` that is not a string, a `network` that is not
    a number, and either if `fn` has a parameter for it, go to `fn`. It warns of what it cannot time.
    """
    names_a_gpu = isinstance(kwargs.get("target"), str) and "target" not in inspect.signature(fn).parameters
    target = kwargs.pop("target").strip().lower() if names_a_gpu else "h100"
    names_a_rate = type(kwargs.get("network")) in (int, float) and "network" not in inspect.signature(fn).parameters
    if not (gigabits := kwargs.pop("network") if names_a_rate else GIGABITS) > 0:
        raise ValueError(f"network is each GPU's Gb/s between nodes, such as 400, not {gigabits}.")
    known = [name for name, gpu in GPUS.items() if gpu.bf16_flops]
    if target not in known:
        raise ValueError(f"There are no rates for the target {target!r}. Use one of {', '.join(known)}.")
    result = estimate_of(_lowered_for(target, fn, args, kwargs).compile(COMPILER_OPTIONS), target, gigabits)
    if result.untimed:
        warnings.warn(f"The estimate is incomplete: {'; '.join(result.untimed)}.", stacklevel=2)
    return result


def estimate_of(compiled: jax.stages.Compiled, target: str = "h100", gigabits: float = GIGABITS) -> Estimate:
    gpu = GPUS[target]
    rates = rates_of(gpu)
    program = program_of(compiled.as_text() or "", rates, gigabits)
    totals: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(4))
    for work, seconds in cost.seconds_by_work(program.launches, rates).items():
        count = program.launches[work]
        totals[work.kind] += count, count * work.flops, count * work.bytes, seconds
    for collective, count in program.collectives.items():
        name = IN_A_NODE if collective.nodes == 1 else BETWEEN_NODES
        totals[name] += count, 0, count * collective.received, program.waits[collective]
    if program.crowded:
        totals[CROWDED][-1] = program.crowded * COLLECTIVE_SMS / (gpu.sms or 1)
    is_measured = {name: rate.measured for name, rate in rates.items()} | {IN_A_NODE: rates["nvlink 8"].measured}
    kinds = {
        name: Kind(round(launches), float(flops), float(moved), float(seconds), is_measured.get(name, False))
        for name, (launches, flops, moved, seconds) in sorted(totals.items(), key=lambda item: -item[1][-1])
    }
    untimed = tuple(note + f" ({count:,.0f} times)" * (count > 1) for note, count in program.untimed.items())
    return Estimate(target=target, kinds=kinds, peak_bytes=peak_bytes(compiled), untimed=untimed)


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    memory: Any = compiled.memory_analysis()
    inputs = memory.argument_size_in_bytes - memory.alias_size_in_bytes
    return inputs + memory.temp_size_in_bytes + memory.output_size_in_bytes


def lowered(fn: Callable[..., Any], args: tuple, kwargs: dict, shape_of: Callable[[Any], Any]) -> jax.stages.Lowered:
    """Lowers a call with `shape_of` each array. Other leaves are static, unless `fn` is jitted and says otherwise."""
    is_jitted = isinstance(fn, jax.stages.Wrapped)
    leaves, tree = jax.tree.flatten((None if is_jitted else fn, args, kwargs))
    shapes = {index: shape_of(leaf) for index, leaf in enumerate(leaves) if is_array(leaf)}

    def filled(arrays: dict[int, Any]) -> tuple:
        return jax.tree.unflatten(tree, [arrays.get(index, leaf) for index, leaf in enumerate(leaves)])

    def call(arrays: dict[int, Any]) -> list[jax.Array]:
        fn, args, kwargs = filled(arrays)
        return [leaf for leaf in jax.tree.leaves(fn(*args, **kwargs)) if is_array(leaf)]

    if isinstance(fn, jax.stages.Wrapped):
        _, args, kwargs = filled(shapes)
        return fn.lower(*args, **kwargs)
    return jax.jit(call).lower(shapes)


def _lowered_for(target: str, fn: Callable[..., Any], args: tuple, kwargs: dict) -> jax.stages.Lowered:
    def named_sharding(leaf: Any) -> NamedSharding | None:
        sharding = getattr(leaf, "sharding", None)
        return sharding if isinstance(sharding, NamedSharding) and not sharding.mesh.empty else None

    meshes = [sharding.mesh for sharding in map(named_sharding, jax.tree.leaves((fn, args, kwargs))) if sharding]
    mesh = _on_absent_gpus(meshes[0] if meshes else jax.sharding.get_abstract_mesh(), target)

    def shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
        given = named_sharding(leaf)
        sharding = NamedSharding(_on_absent_gpus(given.mesh, target), given.spec) if given else None
        return jax.ShapeDtypeStruct(
            leaf.shape,
            jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True),
            sharding=sharding or NamedSharding(mesh, PartitionSpec()),
            weak_type=getattr(leaf, "weak_type", False),
        )

    with jax.set_mesh(mesh):
        try:
            return lowered(fn, args, kwargs, shape_of)
        except ValueError as error:
            if re.search("incompatible devices|context mesh|should match|Mesh for all inputs", str(error)):
                error.add_note(
                    "estimate moves the arguments to absent GPUs, but not a mesh that the function holds. In the "
                    "function, give PartitionSpecs in place of NamedShardings, and shard_map no mesh."
                )
            raise


def _on_absent_gpus(mesh: Mesh | AbstractMesh, target: str) -> Mesh:
    devices = h100.devices(mesh.size or 1, b200=target == "b200")
    if mesh.empty:
        return Mesh(np.array(devices), ("gpu",), axis_types=(jax.sharding.AxisType.Explicit,))
    if isinstance(mesh, Mesh) and set(mesh.devices.flat) == set(devices):
        return mesh
    return Mesh(np.array(devices).reshape(mesh.axis_sizes), mesh.axis_names, axis_types=mesh.axis_types)
