"""The kind of device that a call is compiled for. It need not be present."""

import dataclasses
import re

import jax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from pallas_kernels.gpus import GPUS, gpu_of


@dataclasses.dataclass(frozen=True)
class Target:
    platform: str
    device_kind: str

    @classmethod
    def of_device(cls, device: jax.Device) -> "Target":
        return cls(_platform(device.platform), device.device_kind)

    @property
    def is_present(self) -> bool:
        return _attached(self.device_kind) is not None

    @property
    def has_fp8(self) -> bool:
        """Whether it has FP8 tensor cores."""
        capability, gpu = compute_capability(self.device_kind), gpu_of(self.device_kind)
        if capability and capability[0].isdigit():  # AMD's are names, such as gfx942.
            return float(capability) >= 8.9
        return gpu is not None and gpu.has_fp8


def target_of(mesh: AbstractMesh, *operands: object) -> Target:
    """The mesh's device, or else that of an operand which is committed to one, or else the default device."""
    device = mesh.abstract_device
    if device is None:
        concrete = (
            x for x in jax.tree.leaves(operands) if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
        )
        device = next((next(iter(x.devices())) for x in concrete if x.committed), jax.default_device.value)
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return Target.of_device(device)


def named_target(name: str) -> Target:
    """A device by the name that people use, such as "h100", or by JAX's `device_kind`."""
    if name.strip().lower() == "cpu":
        return Target("cpu", "cpu")
    kind = name.strip() if re.match(r"\s*(NVIDIA|AMD|Tesla) ", name) else f"NVIDIA {name.strip().upper()}"
    target = Target("gpu", kind)
    if not (gpu_of(kind) or target.is_present):
        raise ValueError(f"Unknown target {name!r}. Use cpu, or a GPU's name such as h100, h200, l40s, a100 or b200.")
    return target


def target_of_lowering(module: mlir.ModuleContext, traced_for: Target) -> Target:
    """Tracing cannot see devices that are named only in `in_shardings`, so lowering may find another platform."""
    platform = _platform(module.platforms[0])
    if platform == traced_for.platform:
        return traced_for
    if module.backend is None or module.backend.platform == "cpu":
        return Target(platform, platform)
    return Target(platform, module.backend.devices()[0].device_kind)


def compute_capability(device_kind: str) -> str | None:
    """Such as "9.0": from the device if it is present, and else from the table of GPUs."""
    gpu = gpu_of(device_kind)
    return getattr(_attached(device_kind), "compute_capability", gpu.compute_capability if gpu else None)


def sm_count(device_kind: str) -> int:
    """An H100's, if the GPU does not tell. A wrong number costs speed only."""
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    named = abstract.num_cores if abstract is not None and abstract.device_kind == device_kind else None
    return int(getattr(_attached(device_kind), "core_count", None) or named or GPUS["h100"].sms or 1)


def _platform(name: str) -> str:
    return "gpu" if name in ("cuda", "rocm") else name


def _attached(device_kind: str) -> jax.Device | None:
    return next((device for device in jax.local_devices() if device.device_kind == device_kind), None)
