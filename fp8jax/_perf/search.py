"""Finding the fastest of several ways to do one job, among those that agree with `xla`."""

import functools
from collections.abc import Callable, Collection, Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

import jax

from pallas_kernels.epilogues import Accumulate

from .._backends.cases import comparable
from .._backends.check import attempt, difference
from .timing import seconds_each

Name = TypeVar("Name", bound=Hashable)
Say = Callable[[str], None]
_COMPILERS = ThreadPoolExecutor(6)


class Search(Generic[Name]):
    """The constructor compiles the contenders in the background, without using the GPU. `run` times them.

    Args:
        key: What the search is for, as the tuning table names it.
        arguments: Makes the arguments of every function. The last one is a GEMM's epilogue, or None.
        contenders: The first is the default.
        margin: How much faster another contender must be to displace the default.
        late: The contenders that are traced and compiled only by `run`.
    """

    def __init__(
        self,
        key: str,
        *,
        arguments: Callable[[], tuple],
        reference: Callable[..., object],
        contenders: Mapping[Name, Callable[..., object]],
        margin: float,
        late: Collection[Name] = (),
    ) -> None:
        self.key, self.margin, self.names = key, margin, list(contenders)
        shapes = jax.eval_shape(arguments)
        # A total is donated, as it is in a train step.
        self._donated = (len(shapes) - 1,) if isinstance(shapes[-1], Accumulate) else ()
        self._jitted = {name: jax.jit(run, donate_argnums=self._donated) for name, run in contenders.items()}
        self._compiled = {name: _compiling(run, *shapes) for name, run in self._jitted.items() if name not in late}
        self._parts = _compiling(jax.jit(arguments)), _compiling(jax.jit(reference), *shapes)

    def run(self, say: Say, skipped: Collection[Name] = (), **timing: float) -> tuple[Name | None, dict[Name, float]]:
        """The winner, and the seconds of each contender that is right. `timing` goes to `seconds_each`."""
        make, reference = (part.result() for part in self._parts)
        if isinstance(make, str) or isinstance(reference, str):
            raise RuntimeError(f"The reference for {self.key} {make if isinstance(make, str) else reference}")
        arguments = make()
        expected, calls = comparable(reference(*arguments), arguments[-1]), {}

        def fault_of(call: Callable[[], object]) -> str | None:
            return difference(comparable(call(), arguments[-1]), expected)  # type: ignore[arg-type]

        for name in (name for name in self.names if name not in skipped):
            run = self._compiled[name].result() if name in self._compiled else self._jitted[name]
            if not isinstance(run, str):
                calls[name] = _adding(run, make()) if self._donated else functools.partial(run, *arguments)
            if fault := run if isinstance(run, str) else attempt(fault_of, calls[name]):
                say(f"{self.key}: left out {name}, which {fault}")
                calls.pop(name, None)
        if not (seconds := seconds_each(calls, **timing)):  # type: ignore[arg-type]
            return None, {}
        default = next(iter(seconds))
        winner = min(seconds, key=lambda name: seconds[name] / (self.margin if name == default else 1))
        say(f"{self.key}: {winner}, {seconds[winner] * 1e3:.3f} ms")
        return winner, seconds


def compile_untuned(lowered: jax.stages.Lowered | str) -> jax.stages.Compiled | str:
    """Compiles with no autotuning, which would use the GPU. The text of an earlier error is passed on."""
    return lowered if isinstance(lowered, str) else attempt(lowered.compile, {"xla_gpu_autotune_level": 0})


def _compiling(function: jax.stages.Wrapped, *shapes: object) -> Future[jax.stages.Compiled | str]:
    return _COMPILERS.submit(compile_untuned, attempt(function.lower, *shapes))


def _adding(run: Callable[..., jax.Array], arguments: tuple) -> Callable[[], jax.Array]:
    """Each call adds to the total that the call before it gave back."""
    *operands, total = arguments
    stack, index = total.stack, jax.device_get(total.index)

    def call() -> jax.Array:
        nonlocal stack
        stack = run(*operands, Accumulate(stack=stack, index=index))
        return stack

    return call
