"""Checking and timing the ways to run one GEMM, on the device of the process that calls it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax

from pallas_kernels.epilogues import Accumulate, FusedEpilogue
from pallas_kernels.plans import Tiles

from .._backends.base import Product
from .._backends.cases import REFERENCE, GemmArguments, comparable, gemm_arguments
from .._backends.check import difference
from .._backends.kernels import KernelBackend
from .._quant.descriptors import Gemm
from .._quant.qarray import QArray
from .timing import seconds_each

TWO_PASSES = "two passes"
Candidate = Tiles | str
"""A kernel, or `TWO_PASSES`: the GEMM, and then its epilogue on its own."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trial:
    backend: KernelBackend
    gemm: Gemm
    plain_tiles: Tiles | None = None  # of the GEMM in `TWO_PASSES`
    rounds: int = 5
    round_seconds: float = 0.04

    def lowered(self, candidate: Candidate) -> jax.stages.Lowered:
        def two_passes(a: QArray, b: QArray, _: None, epilogue: FusedEpilogue) -> Product:
            plain = dataclasses.replace(self.gemm, epilogue=None)
            y = self.backend.gemm(plain, a, b, tiles=self.plain_tiles or self.backend.candidates(plain)[0])
            assert not isinstance(y, tuple)
            return self.backend.second_pass(epilogue, y)

        run = functools.partial(self.backend.gemm, self.gemm, tiles=candidate)  # type: ignore[arg-type]
        shapes = jax.eval_shape(functools.partial(gemm_arguments, self.gemm))
        donated = (3,) if isinstance(shapes[3], Accumulate) else ()  # as a total is in a train step
        return jax.jit(two_passes if candidate == TWO_PASSES else run, donate_argnums=donated).lower(*shapes)

    def fault_of(self, candidate: Candidate) -> str | None:
        """How its result differs from that of `xla`, if it does."""
        arguments, expected = _problem(self.gemm)
        return difference(comparable(self._call(candidate)(), arguments[3]), expected)

    def seconds(self, candidates: Sequence[Candidate]) -> dict[Candidate, float]:
        calls = {candidate: self._call(candidate) for candidate in candidates}
        return seconds_each(calls, rounds=self.rounds, round_seconds=self.round_seconds)

    def _call(self, candidate: Candidate) -> Callable[[], Product]:
        run, (*operands, epilogue) = _compiled(self, candidate), _problem(self.gemm)[0]
        if not isinstance(epilogue, Accumulate):
            return functools.partial(run, *operands, epilogue)
        stack, index = epilogue.stack.copy(), jax.device_get(epilogue.index)

        def add() -> jax.Array:
            """Each call adds to the total that the call before it gave back."""
            nonlocal stack
            stack = run(*operands, Accumulate(stack=stack, index=index))
            return stack

        return add


@functools.lru_cache(maxsize=16)
def _compiled(trial: Trial, candidate: Candidate) -> jax.stages.Compiled:
    return trial.lowered(candidate).compile()


@functools.lru_cache(maxsize=1)
def _problem(gemm: Gemm) -> tuple[GemmArguments, object]:
    arguments = gemm_arguments(gemm)
    reference = (
        jax.jit(functools.partial(REFERENCE.gemm, gemm)).lower(*arguments).compile({"xla_gpu_autotune_level": 0})
    )
    return arguments, comparable(reference(*arguments), arguments[3])
