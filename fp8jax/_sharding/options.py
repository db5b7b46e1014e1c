"""What a sharded train step should ask of XLA."""

import os

import jax
from jax.sharding import Mesh

# XLA turns this on by itself only for some GPUs and some collectives.
_OVERLAP = {"xla_gpu_enable_latency_hiding_scheduler": True}
if jax.__version_info__ >= (0, 12):  # Its analytical estimator leaves most of FSDP's gathers with no GEMM beside them.
    _OVERLAP["xla_gpu_enable_analytical_sol_latency_estimator"] = False


def compiler_options(mesh: Mesh | None = None) -> dict[str, bool]:
    """For `jax.jit(step, compiler_options=...)`, so that collectives run beside GEMMs. The trainer uses the same.

    It is empty unless `mesh`, or by default this program, has several GPUs. A flag in `XLA_FLAGS` is left as it is.
    """
    devices = jax.devices() if mesh is None else list(mesh.devices.flat)
    if len(devices) == 1 or devices[0].platform != "gpu":
        return {}
    return {name: value for name, value in _OVERLAP.items() if name not in os.environ.get("XLA_FLAGS", "")}
