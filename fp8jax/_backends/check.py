"""Whether kernels give the values of `xla`, on the device that would run them."""

import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._quant import formats
from .cases import REFERENCE, Case, cases_of
from .child import Child, ChildError, failure_of
from .kernels import KernelBackend

Result = TypeVar("Result")


@functools.cache
def fault_of(backend: KernelBackend, kernels: str) -> str | None:
    """What is wrong with one kind of kernel, or None. It never raises, and may be called in the middle of a trace."""

    def first_fault() -> str | None:
        return next(filter(None, (_fault_in(backend, case) for case in cases_of(backend, kernels))), None)

    # JAX keeps its trace and its mesh for each thread, so a new thread can compute while its caller is being traced.
    with ThreadPoolExecutor(1) as thread:
        fault = thread.submit(attempt, first_fault).result()
    return fault and f"{kernels}: {fault}"


def faults_in_child_processes(backend: KernelBackend, names: Iterable[str]) -> dict[str, str]:
    """`fault_of` each kind of kernel, each in its own process and all at once. A hang or a crash is a fault too."""

    def run(name: str) -> tuple[str, str | None]:
        with Child(jax.local_devices()[0]) as child:
            try:
                return name, child.call(fault_of, backend, name)
            except ChildError as error:
                return name, f"{name}: {error}"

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
        return failure_of(error)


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
