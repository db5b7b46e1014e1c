import dataclasses
import importlib.metadata
import platform
import shutil
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from ..console import say

if TYPE_CHECKING:
    from fp8jax._backends.base import Request
    from fp8jax._backends.kernels import KernelBackend
    from fp8jax._gpus.target import Target


def doctor(
    test: Annotated[
        bool, typer.Option(help="Compare each kind of kernel with xla. On a CPU they are interpreted.")
    ] = True,
) -> None:
    """Say what this machine supports, and test its kernels. The exit status is 1 if one is wrong."""
    import jax

    import fp8jax
    from fp8jax._backends import blackwell
    from fp8jax._backends.select import kernel_backends
    from fp8jax._gpus import tuning
    from fp8jax._gpus.target import Target
    from pallas_kernels import h100

    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "jaxlib", "flax"))
    say(f"fp8jax {fp8jax.__version__}, Python {platform.python_version()}, {versions}")
    device = jax.local_devices()[0]
    say(f"Devices: {jax.local_device_count()} × {device.device_kind}")
    if device.platform == "cpu":
        say("  With no GPU, backend='auto' is xla: the numerics are those of FP8, and the speed is not.")
        if shutil.which("nvidia-smi"):
            say("  An NVIDIA driver is here, but JAX does not use it. Unset JAX_PLATFORMS, or install 'jax[cuda13]'.")
    say(f"Compiling for an absent H100: {'works' if h100.available() else f'needs `{h100.INSTALL}`'}")
    table, path = tuning.table_for(device.device_kind), tuning.default_path(device.device_kind)
    tuned = f"{path}, {len(table.tiles)} GEMMs" if table else "none; `fp8jax tune` makes one on a GPU"
    say(f"Tuning table: {tuned}")

    say("xla: every recipe")
    if blackwell.is_blackwell(device.device_kind):
        native = "Block scales run on Blackwell's block-scaled tensor cores"
        say(
            f"  {blackwell.why_not_here(device.device_kind) or native}. Tensor and row scales take cuBLASLt's FP8 GEMM."
        )
    target, is_wrong = Target.of_device(device), False
    for backend in kernel_backends(target).values():
        if reason := backend.why_not_here():
            say(f"{backend.name}: not here, because {reason}")
            continue
        say(f"{backend.name}{', interpreted' if backend.interpret else ''}:")
        for name, verdict in _verdicts(backend, target, test):
            say(f"  {name:16} {verdict}")
            is_wrong |= verdict.startswith("WRONG")
    raise typer.Exit(int(is_wrong))


def _verdicts(backend: "KernelBackend", target: "Target", test: bool) -> Iterator[tuple[str, str]]:
    """For each recipe, dense and with groups; for attention; and for the kernels that only a tuning table turns on."""
    from fp8jax._backends import cases, check

    requests = list(_requests(target))
    kinds = [request.kernels for _, request in requests if not backend.why_not(request)]
    tuned = cases.TUNED_KERNELS if backend.name == "mosaic" else ()
    checked = list(dict.fromkeys([*kinds, *tuned])) if test else []
    # On a GPU a kernel may hang, so each kind has a process of its own.
    faults = {} if backend.interpret else check.faults_in_child_processes(backend, checked)

    def verdict(kernels: str) -> str:
        fault = check.fault_of(backend, kernels) if test and backend.interpret else faults.get(kernels)
        return f"WRONG: {fault}" if fault else "matches xla" if test else "supported, not tested"

    for name, request in requests:
        if not (reason := backend.why_not(request)):
            yield name, verdict(request.kernels)
        elif not request.groups:
            yield name, f"left to xla, because {reason}"
    yield from ((name, verdict(name)) for name in tuned)


def _requests(target: "Target") -> Iterator[tuple[str, "Request"]]:
    from fp8jax._backends.base import Request
    from fp8jax._core.settings import Settings
    from fp8jax._quant.recipes import RECIPES

    for name, recipe in RECIPES.items():
        request = Settings(recipe=recipe(), backend="auto", target=target).request(4096, 4096, 4096, ())
        yield name, request
        yield f"{name}, grouped", dataclasses.replace(request, groups=8)
    yield "bf16, grouped", Request(backend="auto", target=target, groups=8)
    yield "attention", Request(backend="auto", target=target, is_attention=True)
