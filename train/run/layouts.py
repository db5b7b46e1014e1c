"""Searching for the fastest mesh, microbatches and remat that fit, by formula."""

import dataclasses
import itertools
import math
import resource
from collections.abc import Iterator
from typing import Any

import jax

from fp8jax._gpus.network import GIGABITS, NODE
from pallas_kernels.cost import Rates
from pallas_kernels.gpus import H100_RATES

from ..config import Config, MeshConfig, check_layout
from ..errors import UserError
from ..models.costs import weight_count
from ..parallel.mesh import MeshShape, mesh_shape
from .duration import step_time
from .footprint import host_memory, training_memory

# From the least recomputing to the most.
_REMATS = (("none", 1.0), ("gemms", 1.0), *(("full", eighths / 8) for eighths in range(1, 9)))
# Past this share of a GPU's memory, XLA recomputes on its own and stops overlapping. A pipeline lifts that limit.
_USABLE, _USABLE_IN_A_PIPELINE = 0.8, 0.95


def fastest_layout(
    config: Config, devices: int, capacity: float, rates: Rates = H100_RATES, gigabits: float = GIGABITS
) -> Config | None:
    """`config` with the same model, batch and numerics, or None if no layout fits."""
    fitting = filter(None, (_least_remat(layout, devices, capacity) for layout in _layouts(config, devices)))
    return min(
        fitting, key=lambda found: sum(step_time(found, mesh_shape(found, devices), rates, gigabits)), default=None
    )


def layout_keys(config: Config) -> str:
    keys: dict[str, Any] = {f"mesh.{axis}": size for axis, size in vars(config.mesh).items()}
    keys |= {"optim.microbatches": config.optim.microbatches, "model.remat": config.model.remat}
    return " ".join(f"{key}={value}" for key, value in (keys | {"model.remat_share": config.model.remat_share}).items())


def check_fits(config: Config, shape: MeshShape) -> None:
    """Refuses a run that cannot fit, before it allocates. The formula is an estimate, so a near miss is tried."""
    devices, needed = jax.local_devices(), training_memory(config, shape)
    if not (capacity := (devices[0].memory_stats() or {}).get("bytes_limit")):
        allowed = resource.getrlimit(resource.RLIMIT_AS)[0]
        capacity = (host_memory() if allowed < 0 else min(allowed, host_memory())) / len(devices)
    if needed.master_copy + needed.optimizer > capacity or needed.peak > 1.5 * capacity:
        found = fastest_layout(config, shape.devices, capacity)
        fix = "Use a smaller model or batch, or more devices. `fp8jax plan` shows what fits."
        raise UserError(
            f"This run of {weight_count(config.model):,} weights needs about {needed.peak / 1e9:,.1f} GB of memory on "
            f"each device, which has {capacity / 1e9:,.1f}.\n{f'This fits: {layout_keys(found)}' if found else fix}"
        )


def _divisors(number: int, most: float = math.inf) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted(n for n in {*small, *(number // n for n in small)} if n <= most)


def _layouts(config: Config, devices: int) -> Iterator[Config]:
    """Tensor parallelism stays within a node, and the stages of a pipeline have either replicas or FSDP."""
    model, batch, context = config.model, config.data.batch_size, config.mesh.context
    sizes = _divisors(devices, NODE), _divisors(devices, model.layers), _divisors(math.gcd(model.experts or 1, devices))
    for tensor, stages, expert in itertools.product(*sizes):
        rest, remainder = divmod(devices, tensor * stages * expert * context)
        if remainder or batch % (rest * expert):
            continue
        sequences, most = batch // (rest * expert), -(-(model.layers - model.dense_layers + 2) // stages)
        interleaves = sorted({1, *(max(most // layers, 1) for layers in (1, 2, 4))}) if stages > 1 else [1]
        # Microbatches of a few sequences each, or as few microbatches as may fit.
        counts = [n for n in _divisors(sequences) if n >= stages and (sequences // n <= 4 or n <= 8 * stages)]
        replicas = sorted({1, rest}) if stages > 1 else _divisors(rest)
        for data, interleave, count in itertools.product(replicas, interleaves, counts):
            axes = {"tensor": tensor, "context": context, "expert": expert, "pipeline": stages}
            mesh = MeshConfig(data=data, fsdp=rest // data, interleave=interleave, **axes)
            yield dataclasses.replace(config, mesh=mesh, optim=dataclasses.replace(config.optim, microbatches=count))


def _least_remat(layout: Config, devices: int, capacity: float) -> Config | None:
    def fitting(remat: str, share: float) -> Config | None:
        config = dataclasses.replace(layout, model=dataclasses.replace(layout.model, remat=remat, remat_share=share))
        try:
            check_layout(config)
            peak = training_memory(config, mesh_shape(config, devices)).peak
        except UserError:
            return None
        return config if peak <= capacity * (_USABLE_IN_A_PIPELINE if config.mesh.pipeline > 1 else _USABLE) else None

    return fitting(*_REMATS[-1]) and next(filter(None, itertools.starmap(fitting, _REMATS)))
