"""The check before a kernel's first use: in a child process, once for each GPU and version, and agreed by all hosts."""

import functools
import hashlib
import os
from importlib.metadata import version
from pathlib import Path

import jax
import jax.numpy as jnp

import pallas_kernels
from pallas_kernels import jax_private

from .._gpus import tuning
from . import check
from .child import Child, ChildError
from .kernels import KernelBackend

_ROOM = 2**30  # bytes that the cases need on the device


def agreed_fault(backend: KernelBackend, kernels: str) -> str | None:
    """The verdict that the first host published. It waits for no other host, since not all may compile this program."""
    own = own_fault(backend, kernels)
    agreed = jax_private.first_published(_key(backend, kernels), own or "") or None
    if own and not agreed:
        raise RuntimeError(
            f"The other hosts use the {backend.name} kernels, which fail on host {jax.process_index()}: {own}. "
            "Run `fp8jax doctor` there, or pass backend='xla' on all hosts."
        )
    return agreed


@functools.cache
def own_fault(backend: KernelBackend, kernels: str) -> str | None:
    """This host's verdict. A fault is published at once, so hosts that call this before a barrier all avoid it."""
    if _has_passed(backend, kernels):
        return None
    with Child(device_of(backend)) as child:
        fault = fault_in(child, backend, kernels) if _has_room(child) else _here(backend, kernels)
    if fault:
        jax_private.first_published(_key(backend, kernels), fault)
    return fault


def fault_in(child: Child, backend: KernelBackend, kernels: str) -> str | None:
    """Only a pass is remembered on disk: a hang may have come from a busy machine."""
    if _has_passed(backend, kernels):
        return None
    try:
        fault = child.call(check.fault_of, backend, kernels)
    except ChildError as error:
        return f"{kernels}: {error}"
    if fault:
        child.stop()
    else:
        _remember(backend, kernels)
    return fault


def device_of(backend: KernelBackend) -> jax.Device:
    return jax.local_devices(backend="cpu" if backend.interpret else None)[0]


def _has_room(child: Child) -> bool:
    try:
        child.call(_allocate)
    except ChildError as error:
        tuning.warn_once(f"fp8jax checks its kernels in this process, since a second one on the GPU {error}")
        return False
    return True


def _allocate() -> None:
    jnp.zeros(_ROOM if jax.default_backend() == "gpu" else 1, jnp.uint8).block_until_ready()


def _here(backend: KernelBackend, kernels: str) -> str | None:
    if not (fault := check.fault_of(backend, kernels)):
        _remember(backend, kernels)
    return fault


def _key(backend: KernelBackend, kernels: str) -> str:
    return f"fp8jax/check/{backend.name}/{kernels}"


def _marker(backend: KernelBackend, kernels: str) -> Path:
    versions = *map(version, ("jax", "jaxlib")), device_of(backend).client.platform_version, _source_digest()
    name = hashlib.sha256(repr((backend, kernels, versions)).encode()).hexdigest()[:32]
    return tuning.cache_folder() / "checked" / name


@functools.cache
def _source_digest() -> str:
    folders = Path(pallas_kernels.__file__).parent, Path(__file__).parent
    return hashlib.sha256(
        b"".join(path.read_bytes() for of in folders for path in sorted(of.rglob("*.py")))
    ).hexdigest()


def _has_passed(backend: KernelBackend, kernels: str) -> bool:
    return os.path.isfile(_marker(backend, kernels))


def _remember(backend: KernelBackend, kernels: str) -> None:
    marker = _marker(backend, kernels)
    try:
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    except OSError as error:
        tuning.warn_once(
            f"fp8jax cannot write to {marker.parent} ({error.strerror}), so each process checks its kernels."
        )
