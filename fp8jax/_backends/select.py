"""Which backend takes a request, and why."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.blocks import WHOLE, Block

from .._gpus import tuning
from .._gpus.target import Target
from .._gpus.tuning import warn_once
from .._quant.formats import E5M2, HOPPER_DTYPES
from . import blackwell, first_use
from .base import Backend, Request
from .kernels import KernelBackend
from .mosaic import Mosaic
from .triton import Triton
from .xla import Xla

NAMES = ("auto", "mosaic", "triton", "xla")


def checked_name(name: str) -> str:
    if not isinstance(name, str) or name.lower() not in NAMES:
        raise ValueError(f"Unknown backend {name!r}. Use one of {', '.join(NAMES)}.")
    return name.lower()


def kernel_backends(target: Target) -> dict[str, KernelBackend]:
    """By name, in the order in which `auto` tries them."""
    interpret = target.platform == "cpu"
    return {kind.name: kind(interpret=interpret, device_kind=target.device_kind) for kind in (Mosaic, Triton)}


def choose(request: Request) -> tuple[Backend, str]:
    """The backend, and the reason for it."""
    name, target, xla = request.backend, request.target, _xla(request)
    if name == "xla":
        return xla, "asked for by name"
    if name != "auto":
        backend = kernel_backends(target)[name]
        if reason := request.obstacle or backend.why_not(request):
            raise ValueError(f"The {name} backend cannot take this call: {reason.rstrip('.')}. Use backend='auto'.")
        return backend, "asked for by name; interpreted on a CPU" if backend.interpret else "asked for by name"
    if target.platform != "gpu":
        return xla, f"the kernels need an NVIDIA GPU, not {target.device_kind}"
    if request.obstacle:
        return xla, request.obstacle

    tuned = tuning.tuned_backend(tuning.layer_key(request.scales, *request.shape, request.groups), target.device_kind)
    backends: dict[str, Backend] = {**kernel_backends(target), "xla": xla}
    refusals = []
    for name in sorted(backends, key=lambda name: name != tuned):
        if not (reason := backends[name].why_not(request) or _fault(backends[name], request)):
            break
        refusals.append(f"not {name}: {reason.rstrip('.')}")
    return backends[name], "; ".join(refusals) or ("fastest in the tuning table" if tuned else "the tuned path")


def choose_and_warn(request: Request) -> Backend:
    """The backend, with one warning for the process if it is slower than the user may expect."""
    backend, _ = choose(request)
    if backend.interpret:
        warn_once(
            f"On a CPU the {backend.name} backend runs in Pallas's interpreter, which is slow. backend='auto' is not."
        )
    elif request.backend == "auto" and request.target.platform == "gpu" and (request.specs or request.is_attention):
        _warn_if_no_kernels(request.target)
    return backend


def check_ahead(requests: Sequence[Request]) -> None:
    """Runs this host's checks for these requests now, without yet settling which backend all hosts use."""
    for request in requests:
        is_checked = request.backend == "auto" and request.target.platform == "gpu"
        for backend in kernel_backends(request.target).values() if is_checked else ():
            if not (backend.why_not(request) or first_use.own_fault(backend, request.kernels)):
                break


def emulation(backend: Backend, target: Target, operands: Sequence[tuple[DTypeLike, Block]]) -> str | None:
    """Why a GEMM of operands with these dtypes and scale blocks stays off the FP8 tensor cores, if it does."""
    if target.platform != "gpu" or not target.has_fp8:
        return f"{target.device_kind} has no FP8 tensor cores, so the GEMM runs in 16 bits"
    if not isinstance(backend, Xla) or backend.scaled_dot is not None:
        return None
    if any(block[1] != WHOLE for _, block in operands):
        return blackwell.why_not_here(target.device_kind) or "groups and QArrays with block scales run in 16 bits"
    dtypes = {jnp.dtype(dtype) for dtype, _ in operands}
    if dtypes == {jnp.dtype(E5M2)} or ("NVIDIA" in target.device_kind and not dtypes <= set(HOPPER_DTYPES)):
        return "cuBLASLt has no FP8 GEMM for these dtypes"
    return None


def _xla(request: Request) -> Xla:
    target = request.target
    is_native = not (request.groups or request.has_foreign_scales or blackwell.why_not_here(target.device_kind))
    scaled_dot = blackwell.operand_dtype(request.specs) if is_native else None
    return Xla(tensor_cores=target.platform == "gpu", scaled_dot=scaled_dot)


def _fault(backend: Backend, request: Request) -> str | None:
    """Checks the kernels against `xla` before their first use, if the GPU is really here."""
    if not isinstance(backend, KernelBackend) or not request.target.is_present:
        return None
    if fault := first_use.agreed_fault(backend, request.kernels):
        warn_once(f"fp8jax does not use its {backend.name} kernels here: {fault}")
    return fault


def _warn_if_no_kernels(target: Target) -> None:
    reasons = [backend.why_not_here() for backend in kernel_backends(target).values()]
    if not all(reasons):
        return
    if not blackwell.why_not_here(target.device_kind):
        expect = (
            "Tensor and row scales use cuBLASLt's FP8 GEMM, and block scales the block-scaled tensor cores, with "
            "unfused casts. None of it has been timed."
        )
    elif target.has_fp8:
        expect = (
            "Tensor and row scales use the vendor's FP8 GEMM, with unfused casts; block scales are emulated in 16 "
            "bits. Expect less gain than on an H100, and none from block scales."
        )
    else:
        expect = "It has no FP8 tensor cores, so FP8 is emulated. Expect the same numerics, slower than BF16."
    warn_once(f"On {target.device_kind} fp8jax runs its xla backend, not its kernels: {reasons[0]}. {expect}")
