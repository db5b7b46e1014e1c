"""Compiles JAX functions and times them side by side."""

import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

from fp8jax._backends.check import attempt
from fp8jax._backends.kernels import KernelBackend
from fp8jax._backends.select import kernel_backends
from fp8jax._gpus.target import Target
from fp8jax._perf.program import program_of
from fp8jax._perf.timing import seconds_each

Result = tuple[str, dict[str, Any]]
"""The name of some work, and its "seconds" and "notes" by contender, with any figures that describe it."""

_COMPILER_THREADS = 6


class Contender(NamedTuple):
    function: Callable[..., Any]
    inputs: Callable[[], tuple]
    settle: Callable[[tuple, Any], tuple] | None = None  # (inputs, result) -> the inputs of the next step
    must_call: str = ""  # It is not timed on a GPU unless its compiled form holds this.
    is_optional: bool = False  # One of several peers, of which the fastest that runs counts.


class Work(NamedTuple):
    contenders: dict[str, Contender]
    figures: dict[str, Any]


class MissingError(Exception):
    """A piece cannot run on this machine."""


def kernel_backend(name: str = "mosaic") -> KernelBackend:
    backend = kernel_backends(Target.of_device(jax.devices()[0]))[name]
    if reason := backend.why_not_here():
        raise MissingError(reason)
    return backend


def side_by_side(works: dict[str, Work], small: bool, round_seconds: float = 0.04) -> Iterator[Result]:
    """Traces everything now. The device is not used until the results are asked for."""
    lowered: dict[Any, Any] = {}
    for work in works.values():
        for contender in work.contenders.values():
            if contender.inputs not in lowered:
                lowered[contender.inputs] = attempt(jax.jit(contender.inputs).lower)
            lowered[contender] = attempt(functools.partial(_lower, contender))
    if not small:
        warm(lowered.values())

    def results() -> Iterator[Result]:
        with ThreadPoolExecutor(_COMPILER_THREADS) as threads:
            done = threads.map(lambda low: low if isinstance(low, str) else attempt(low.compile), lowered.values())
            compiled = dict(zip(lowered, done, strict=True))
        for name, work in works.items():
            yield name, _measure(work, compiled, 0 if small else round_seconds) | work.figures

    return results()


def warm(lowered: Iterable[Any]) -> None:
    """Mosaic GPU compiles a kernel once in a process, so this takes most of the compiling out of a piece's turn."""
    with ThreadPoolExecutor(_COMPILER_THREADS) as threads:
        # Autotuning would use the GPU.
        list(
            threads.map(
                lambda low: isinstance(low, str) or attempt(low.compile, {"xla_gpu_autotune_level": 0}), lowered
            )
        )


def kernels_of(compiled: jax.stages.Compiled) -> dict[str, int]:
    """What the cost model needs of a program, for the report to keep. Empty if that is not all of its time."""
    program = attempt(program_of, compiled.as_text()) if jax.default_backend() == "gpu" else ""
    if isinstance(program, str) or program.untimed or program.collectives:
        return {}
    return {str(work): round(count) for work, count in program.launches.items()}


def _lower(contender: Contender) -> jax.stages.Lowered:
    return jax.jit(contender.function).lower(*jax.eval_shape(contender.inputs))


def _measure(work: Work, compiled: dict[Any, Any], round_seconds: float) -> dict[str, Any]:
    make = functools.cache(lambda inputs: compiled[inputs]())

    def ready(contender: Contender) -> Callable[[], Any] | str:
        function = compiled[contender]
        if isinstance(function, str):
            return function
        if jax.default_backend() == "gpu" and contender.must_call not in function.as_text():
            return f"skipped: XLA did not compile it to {contender.must_call}"
        inputs = make(contender.inputs)
        for _ in range(2):
            result = jax.block_until_ready(function(*inputs))
            inputs = contender.settle(inputs, result) if contender.settle else inputs
        return functools.partial(function, *inputs)

    calls = {name: attempt(functools.partial(ready, contender)) for name, contender in work.contenders.items()}
    notes = {name: call for name, call in calls.items() if isinstance(call, str)}
    notes |= {
        name: note.replace("failed", "skipped") for name, note in notes.items() if work.contenders[name].is_optional
    }
    runnable = {name: call for name, call in calls.items() if not isinstance(call, str)}
    rounds = 5 if round_seconds else 1
    seconds = seconds_each(runnable, rounds=rounds, round_seconds=round_seconds)
    programs = {name: kernels_of(compiled[work.contenders[name]]) for name in runnable}
    return {"seconds": seconds, "programs": programs, "notes": notes}


def gaussians(*shapes: tuple[int, ...], dtype: Any = "bfloat16") -> list[jax.Array]:
    """Never zeros, on which a GPU draws less power and runs faster."""
    return [
        jax.random.normal(jax.random.key(seed), shape, "float32").astype(dtype) for seed, shape in enumerate(shapes)
    ]
