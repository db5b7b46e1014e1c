"""Times a GEMM with a fused epilogue against the two passes that it would replace."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.epilogues import Accumulate, FusedEpilogue, SwiGLUAmax, SwiGLUGradAmax
from pallas_kernels.plans import Tiles

from . import fused_gemm, tuning
from .gemm_search import MARGIN, GemmSearch, Say, compiling, fastest, right_ones
from .mosaic import Mosaic
from .timing import seconds_each
from .variants import Gemm, first_of_each, variant_of

APART = "two passes"
OF_GEMM = {"forward": SwiGLUAmax.name, "dgrad": SwiGLUGradAmax.name, "wgrad": Accumulate.name}


def example(epilogue: str, gemm: Gemm) -> FusedEpilogue:
    """On Gaussian data, as large as a product of two such matrices."""
    if epilogue == SwiGLUAmax.name:
        return SwiGLUAmax()
    normal = functools.partial(jax.random.normal, jax.random.key(1), dtype=gemm.out_dtype)
    if epilogue == SwiGLUGradAmax.name:
        return SwiGLUGradAmax(normal((gemm.m, 2 * gemm.n)))
    return Accumulate(normal((2, gemm.m, gemm.n)) * gemm.k**0.5, jnp.ones(1, jnp.int32))


class EpilogueSearch:
    """Making one compiles its candidates: the first tiles of each mainloop. It runs after `plain` has."""

    def __init__(self, backend: Mosaic, plain: GemmSearch, epilogue: str) -> None:
        self.plain, self.key = plain, tuning.epilogue_key(plain.gemm, epilogue)
        self.epilogue, self.gemm = epilogue, (gemm := plain.gemm)
        offered = [tiles for tiles in fused_gemm.candidates(backend, gemm, epilogue) if tiles in plain.candidates]
        make = functools.partial(example, epilogue, gemm)
        options: dict[str, Any] = {"out_dtype": gemm.out_dtype, "promote": gemm.promote}

        def start(function: Callable[..., Any], *shapes: Any) -> Any:
            return compiling(functools.partial(_with_next, function), jax.eval_shape(make), *shapes, donate_argnums=0)

        def product(tiles: Tiles) -> Any:
            return start(lambda of, a, b: fused_gemm.gemm(backend, a, b, of, tiles=tiles, **options), *plain.shapes)

        self.kernels = {tiles: product(tiles) for tiles in first_of_each(offered)}
        if self.kernels:
            y = jax.ShapeDtypeStruct((gemm.m, gemm.n), gemm.out_dtype)
            self.parts = compiling(make), start(functools.partial(_after, backend), y)

    def run(self, table: tuning.Table, left_out: Collection[str], say: Say, **timing: Any) -> dict[Any, float]:
        """Enters the fastest kernel into `table` if it beats the two passes. Returns the seconds of each."""
        table.tiles.pop(self.key, None)
        if not self.kernels or self.epilogue in left_out or self.plain.key not in table.tiles:
            return {}
        make, after = parts = [part.result() for part in self.parts]
        if failures := [found for found in parts if isinstance(found, str)]:
            raise RuntimeError(f"The reference for {self.key} {failures[0]}")
        best, operands = self.plain.contender(table.tiles[self.plain.key]), self.plain.operands.result()()
        product = self.plain.expected.result()(*operands)

        def apart(epilogue: FusedEpilogue, *operands: Any) -> Any:
            epilogue, amax = after(epilogue, y := best(*operands))
            return epilogue, None if amax is None else (y, amax)

        def expected(found: Any) -> Any:
            """An amax is that of the kernel's own result: one step of rounding in each factor would add up to 2%."""
            if self.epilogue == Accumulate.name:
                return after(make(), product)[0].stack
            return product, after(make(), found[0])[1]

        found = {tiles: kernel.result() for tiles, kernel in self.kernels.items() if variant_of(tiles) not in left_out}
        contenders: dict[Any, Any] = {name: _repeatable(run, make) for name, run in ({APART: apart} | found).items()}
        seconds = seconds_each(dict(right_ones(self.key, contenders, operands, expected, say)), **timing)
        if APART in seconds and (winner := fastest(self.key, seconds, MARGIN, say)) != APART:
            table.tiles[self.key] = winner
        return seconds


def _after(backend: Mosaic, epilogue: FusedEpilogue, y: jax.Array) -> Any:
    """Without `y`, which XLA would copy to return it."""
    found = epilogue.after(y, backend.amax)
    return found if isinstance(epilogue, Accumulate) else found[1]


def _with_next(function: Callable[..., Any], epilogue: FusedEpilogue, *arrays: Any) -> tuple[FusedEpilogue, Any]:
    """The epilogue is donated, as a total is in a step, so each call gives that of the next."""
    found = function(epilogue, *arrays)
    return (Accumulate(found, epilogue.index), None) if isinstance(epilogue, Accumulate) else (epilogue, found)


def _repeatable(run: Any, make: Callable[[], FusedEpilogue]) -> Any:
    """A function of the operands alone. It passes on the text of an error."""
    epilogue = None

    def call(*operands: Any) -> Any:
        nonlocal epilogue
        epilogue, found = run(epilogue or make(), *operands)
        return epilogue.stack if found is None else found

    return run if isinstance(run, str) else call
