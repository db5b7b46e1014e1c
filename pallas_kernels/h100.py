"""Compiling for H100s on a machine that has none: JAX's CUDA plugin and ptxas are enough, with no driver."""

import dataclasses
import functools
import importlib.util
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from .gpus import GPUS

KIND = "NVIDIA H100 80GB HBM3"
SM_COUNT = GPUS["h100"].sms
MEMORY_BYTES = 84_942_979_072
MAX_DEVICES = 4096
INSTALL = "pip install jax-cuda13-plugin nvidia-cuda-nvcc nvidia-cuda-nvdisasm"

_DEVICES_PER_HOST = 8
_HARDWARE = {
    "core_count": SM_COUNT,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 65_536,
    "registers_per_core_limit": 65_536,
    "shared_memory_per_block": 49_152,
    "shared_memory_per_block_optin": 232_448,
    "shared_memory_per_core": 233_472,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65_535,
    "block_dim_limit_z": 65_535,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "device_memory_size": MEMORY_BYTES,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "name": f'"{KIND}"',
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
    "compile_time_toolkit_version": '"13.0.0"',
    "dnn_version": '"9.12.0"',
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}
_B200 = {
    "name": '"NVIDIA B200"',
    "core_count": GPUS["b200"].sms,
    "device_memory_size": int(GPUS["b200"].memory_bytes or 0),
    "cuda_compute_capability": "{ major: 10 feature_extension: ACCELERATED_FEATURES }",
}


def _target(hardware: dict[str, Any]) -> str:
    """XLA's GpuTargetConfigProto, as text."""
    return (
        f"gpu_device_info {{ {' '.join(f'{key}: {value}' for key, value in hardware.items())} }} "
        f'platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 12 }} device_description_str: {hardware["name"]}'
    )


_TARGET = _target(_HARDWARE)


def _tool(name: str) -> Path | None:
    """A CUDA program from NVIDIA's wheels."""
    spec = importlib.util.find_spec("nvidia")
    folders = spec.submodule_search_locations or [] if spec else []
    return next((path for folder in folders for path in sorted(Path(folder).glob(f"*/bin/{name}"), reverse=True)), None)


def _plugin_major() -> int | None:
    return next((major for major in (13, 12) if importlib.util.find_spec(f"jax_cuda{major}_plugin")), None)


def available() -> bool:
    """Whether this environment can compile for an H100. `INSTALL` makes it so."""
    return _plugin_major() is not None and _tool("ptxas") is not None


def devices(count: int = 1, *, b200: bool = False) -> tuple[jax.Device, ...]:
    """Devices to compile for, eight to a host: H100s, or B200s. Nothing can run on them."""
    return _devices(count, b200)


@functools.cache  # Devices of two topologies cannot be mixed, so each count is made once.
def _devices(count: int, b200: bool) -> tuple[jax.Device, ...]:
    if not 1 <= count <= MAX_DEVICES:
        raise ValueError(f"Can compile for 1 to {MAX_DEVICES} H100s, not {count}.")
    if not available():
        raise RuntimeError(f"Compiling for an H100 needs JAX's CUDA plugin and ptxas. Run: {INSTALL}")
    hosts = -(-count // _DEVICES_PER_HOST)
    layout = f"1x{hosts}x{min(count, _DEVICES_PER_HOST)}"
    target = _target(_HARDWARE | _B200) if b200 else _TARGET
    describe = functools.partial(topologies.get_topology_desc, platform="cuda", target_config=target, topology=layout)
    try:
        return tuple(describe().devices[:count])
    except NotImplementedError:
        # With no driver the plugin fails its own check, which it skips if JAX is told to use another platform.
        jax.config.update("jax_platforms", jax.default_backend())
        importlib.import_module(f"jax_plugins.xla_cuda{_plugin_major()}").initialize()
        return tuple(describe().devices[:count])


def mesh(shape: Sequence[int] = (1,), names: Sequence[str] = ("x",), axis_type: AxisType = AxisType.Explicit) -> Mesh:
    grid = np.array(devices(int(np.prod(shape)))).reshape(shape)
    return Mesh(grid, tuple(names), axis_types=(axis_type,) * len(names))


def lower(fn: Callable[..., Any], *args: Any, **jit_options: Any) -> jax.stages.Lowered:
    """Lowers `fn` for one H100. Only the shapes and dtypes of `args`, which may be pytrees, matter."""
    one = mesh()
    whole = NamedSharding(one, PartitionSpec())
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=whole), args)
    with jax.set_mesh(one):
        return jax.jit(fn, **jit_options).lower(*shapes)


@dataclasses.dataclass(frozen=True)
class Binary:
    """What ptxas made of one kernel."""

    name: str
    log: str
    sass: str

    @property
    def registers(self) -> int:
        return max(map(int, re.findall(r"Used (\d+) registers", self.log)))

    @property
    def spilled_bytes(self) -> int:
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self.log)))

    @property
    def serializes_wgmma(self) -> bool:
        return re.search(r"C751\d.*serialized", self.log) is not None

    def count(self, opcode: str) -> int:
        """The instructions whose name starts with `opcode`, such as QGMMA."""
        return len(re.findall(rf"\*/\s+(?:@!?\w+\s+)?{re.escape(opcode)}", self.sass))


def binaries(lowered: jax.stages.Lowered, prefix: str = "fp8_") -> list[Binary]:
    """Compiles `lowered`, and disassembles its Pallas kernels whose names hold `prefix`.

    Mosaic GPU compiles a kernel once in a process, so one that was compiled before is not in the list.
    """
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder, MOSAIC_GPU_DUMP_PTX="1"),
    ):
        lowered.compile({"xla_dump_to": folder, "xla_dump_emitter_re": "ptx"})
        found = []
        for path in sorted(Path(folder).glob("*.ptx")):
            for name in re.findall(rf"\.entry (\w*{prefix}\w*)", path.read_text()):
                cubin = path.with_suffix(".cubin")
                log = _run("ptxas", "-v", "-arch=sm_90a", "--entry", name, path, "-o", cubin)
                found.append(Binary(name, log, _run("nvdisasm", "-c", cubin)))
        return found


def _run(tool: str, *arguments: str | Path) -> str:
    program = _tool(tool)
    if program is None:
        raise RuntimeError(f"Reading a kernel's SASS needs {tool}. Run: {INSTALL}")
    return subprocess.run(
        [program, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True
    ).stdout
