"""Whether kernels give the values of `xla`, on the device that would run them."""

import functools
import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._quant import formats
from .cases import REFERENCE, Case, cases_of
from .kernels import KernelBackend
from .mosaic import Mosaic

Result = TypeVar("Result")
SECONDS = 120
_WRONG = 3  # the exit status of a child process that found a fault


@functools.cache
def fault_of(backend: KernelBackend, kernels: str) -> str | None:
    """What is wrong with one kind of kernel, or None. It never raises, and may be called in the middle of a trace."""

    def first_fault() -> str | None:
        return next(filter(None, (_fault_in(backend, case) for case in cases_of(backend, kernels))), None)

    # JAX keeps its trace and its mesh for each thread, so a new thread can compute while its caller is being traced.
    with ThreadPoolExecutor(1) as thread:
        fault = thread.submit(attempt, first_fault).result()
    return fault and f"{kernels}: {fault}"


def faults_in_child_processes(names: Iterable[str], seconds: float = SECONDS) -> dict[str, str]:
    """`fault_of` the Mosaic backend on the default device, by name. A hang or a crash is a fault too."""
    paths = filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONPATH": os.pathsep.join(paths)}

    def run(name: str) -> tuple[str, str | None]:
        try:
            done = subprocess.run(_command(name), env=environment, capture_output=True, text=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            return name, f"{name}: did not finish in {seconds:g} s"
        last = (done.stdout if done.returncode == _WRONG else done.stderr).strip().rpartition("\n")[2][:300]
        crash = f"{name}: crashed with status {done.returncode}: {last}"
        return name, {0: None, _WRONG: last}.get(done.returncode, crash)

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        return {name: fault for name, fault in threads.map(run, names) if fault}


def difference(actual: object, expected: object, tolerance: float = 0.01, elementwise: bool = False) -> str | None:
    """How far two pytrees differ, if the relative error of any array is over `tolerance` or is NaN."""
    error = float(np.max(np.asarray(_errors(actual, expected, elementwise))))
    return None if error <= tolerance else f"differs from xla by {error:.2g}"


def attempt(action: Callable[..., Result], *arguments: object) -> Result | str:
    """The result of `action`, or the first line of its error, so that one kernel's failure does not stop the others."""
    try:
        return action(*arguments)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return f"failed: {type(error).__name__}: {first_line[:500]}"


def _fault_in(backend: KernelBackend, case: Case) -> str | None:
    compiled = jax.jit(functools.partial(case.run, backend)).lower(*case.arguments).compile()
    if case.must_call and not backend.interpret and case.must_call not in (compiled.as_text() or ""):
        return f"{case.name} is not compiled to {case.must_call}"
    expected = jax.jit(functools.partial(case.run, REFERENCE))(*case.arguments)
    fault = difference(compiled(*case.arguments), expected, case.tolerance, case.elementwise)
    return fault and f"{case.name} {fault}"


@functools.partial(jax.jit, static_argnums=2)
def _errors(actual: object, expected: object, elementwise: bool) -> Array:
    def error(a: Array, b: Array) -> Array:
        size = jnp.maximum(formats.amax(b), formats.MIN_SCALE)  # The squares of tiny values would vanish.
        a, b = a.astype(jnp.float32) / size, b.astype(jnp.float32) / size
        if elementwise:
            return jnp.abs(a / b - 1).max()
        return jnp.sqrt(jnp.sum((a - b) ** 2) / jnp.maximum(jnp.sum(b**2), formats.MIN_SCALE))

    return jnp.stack(jax.tree.leaves(jax.tree.map(error, actual, expected)))


def _command(name: str) -> list[str]:
    return [sys.executable, "-c", f"from {__name__} import _child; _child()", name]


def _child() -> None:
    device = jax.local_devices()[0]
    if fault := fault_of(Mosaic(interpret=device.platform == "cpu", device_kind=device.device_kind), sys.argv[1]):
        print(fault)
        sys.exit(_WRONG)
