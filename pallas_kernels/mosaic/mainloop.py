"""The GEMM's mainloops: a consumer's `ROWS` rows of a tile, summed over K, as float32 parts from left to right."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from ..blocks import SCALE_BLOCK
from ..plans import TILE, GemmScales, Tiles
from .arithmetic import EACH_COLUMN, EACH_ROW, MATRIX, Arithmetic, along_columns, along_rows
from .memory import ROWS, Ref, load_vector, own_rows
from .pipeline import Operands, Pipeline
from .scheduler import Tile


@dataclasses.dataclass(frozen=True)
class Mainloop:
    scales: GemmScales
    tiles: Tiles
    arithmetic: Arithmetic
    pipeline: Pipeline
    operands: Operands
    tile: Tile
    transposed: tuple[bool, bool]

    def fast(self, each_step: Callable[[Array], None]) -> list[Array]:
        """The whole sum stays in the tensor cores' accumulator."""
        return [self._accumulate(self.tile.steps_before, self.tile.steps, None, each_step)]

    def promoted(self) -> list[Array]:
        return {"split": self._split, "overlapped": self._overlapped}.get(self.tiles.mainloop, self._in_parts)()

    def _split(self) -> list[Array]:
        """Keeps the fast mainloop's wide `wgmma`. Now and then the sum's leading bits move to packed registers."""
        # If ptxas could tell that this is zero, it would unroll the short loops, and spill.
        first, zero = self.tile.steps_before, jnp.minimum(lax.optimization_barrier(self.tile.steps_before), 0)
        interval, splits = self.tiles.interval + zero, (self.tile.steps - 1) // self.tiles.interval + zero

        def chunk(index: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            return self.arithmetic.split(self._accumulate(first + index * interval, interval, sums[0]), sums[1])

        zeros = _zeros(self.tiles.columns, jnp.float32), _zeros(self.tiles.columns, jnp.bfloat16)
        low, high = lax.fori_loop(0, splits, chunk, zeros)
        low = self._accumulate(first + splits * interval, self.tile.steps - splits * interval, low)
        return [self.arithmetic.join(low, high)]

    def _in_parts(self) -> list[Array]:
        """Each step's product is scaled and added in float32, `TILE` columns at a time so that both sums fit.

        While one consumer adds, the other has the tensor cores. With ping-pong, barriers keep them to that order.
        """
        pipeline, first = self.pipeline, self.tile.steps_before
        parts = range(self.tiles.columns // self._width)

        def step(k: Array, carry: tuple[list[Array], list[Array]]) -> tuple[list[Array], list[Array]]:
            totals, block_scales = carry
            stage = pipeline.acquire(first + k)
            a_scale = self._a_scale(stage)

            def add_part(part: int, accumulator: Ref) -> Array:
                last = part == parts[-1]
                with pipeline.my_turn():
                    self._multiply(accumulator, stage, part)
                b_scale = self._b_scale(stage, part, block_scales)
                if last:
                    self._scales_are_read()
                product = accumulator[...]  # waits for the wgmma
                if last:
                    pipeline.release(stage)
                add = functools.partial(self._add, totals[part], product, a_scale, b_scale)
                return add() if last else _finished(add, totals[part], first + k)

            next_scales = self._block_scales(k + 1)
            accumulator = plgpu.ACC((ROWS, self._width), jnp.float32)
            return [pl.run_scoped(functools.partial(add_part, part), accumulator) for part in parts], next_scales

        zeros = _zeros(self._width, jnp.float32)
        return lax.fori_loop(0, self.tile.steps, step, ([zeros for _ in parts], self._block_scales(0)))[0]

    def _overlapped(self) -> list[Array]:
        """A consumer adds one step's product while its next is in the tensor cores. Three sums fit only a narrow tile.

        ptxas serializes a `wgmma` that is in flight at the end of a loop's body, so each unrolled chunk drains.
        """

        def chunk(start: Array | int, total: Array, *accumulators: Ref) -> Array:
            def begin(index: int) -> Array:
                stage = self.pipeline.acquire(self.tile.steps_before + start + index)
                self._multiply(accumulators[index], stage, 0)
                return stage

            def end(index: int, stage: Array, total: Array, in_flight: int) -> Array:
                a_scale, block_scales = self._a_scale(stage), self._block_scales(start + index)
                product = plgpu.wgmma_accumulator_load(accumulators[index], wait_n=in_flight)
                # A scale for each column is loaded as it is used: there are no registers for it to wait in.
                total = _finished(
                    lambda: self._add(total, product, a_scale, self._b_scale(stage, 0, block_scales)), total, stage
                )
                self._scales_are_read()
                self.pipeline.release(stage)
                return total

            stages = [begin(0)]
            for index in range(len(accumulators) - 1):
                stages.append(begin(index + 1))
                total = end(index, stages[index], total, in_flight=1)
            return end(len(stages) - 1, stages[-1], total, in_flight=0)

        def run(start: Array | int, steps: int, total: Array) -> Array:
            accumulators = [plgpu.ACC((ROWS, self._width), jnp.float32)] * steps
            return pl.run_scoped(functools.partial(chunk, start, total), *accumulators)

        interval, total = self.tiles.interval, _zeros(self._width, jnp.float32)
        chunks, rest = divmod(self.tile.steps, interval)
        total = lax.fori_loop(0, chunks, lambda index, total: run(index * interval, interval, total), total)
        return [run(chunks * interval, rest, total) if rest else total]

    def _accumulate(
        self,
        first: Array,
        steps: Array | int,
        initial: Array | None,
        each_step: Callable[[Array], None] = lambda _: None,
    ) -> Array:
        """`initial` plus the products of `steps` steps, at the tile's whole width."""
        pipeline, interpret = self.pipeline, self.arithmetic.interpret

        def accumulate(accumulator: Ref) -> Array:
            if initial is not None and not interpret:  # The interpreter cannot set an accumulator.
                accumulator[...] = initial

            @pl.loop(0, steps)
            def _(k: Array) -> None:
                stage = pipeline.acquire(first + k)
                of_a, of_b = self.transposed
                a = pipeline.a.at[stage, :, own_rows()].transpose((1, 0)) if of_a else pipeline.a.at[stage, own_rows()]
                plgpu.wgmma(accumulator, a, pipeline.b.at[stage] if of_b else pipeline.b.at[stage].transpose((1, 0)))
                plgpu.wgmma_wait(1)  # Only the step before this one is done, so only its stage may go.
                pl.when(k > 0)(lambda: pipeline.release(pipeline.stage(first + k - 1)))
                each_step(k)

            total = accumulator[...]  # waits for the last step
            pipeline.release(pipeline.stage(first + steps - 1))
            return total + initial if initial is not None and interpret else total

        return pl.run_scoped(accumulate, plgpu.ACC((ROWS, self.tiles.columns), jnp.float32))

    @property
    def _width(self) -> int:
        return min(self.tiles.columns, TILE)

    def _multiply(self, accumulator: Ref, stage: Array, part: int) -> None:
        b = self.pipeline.b.at[stage, pl.ds(part * self._width, self._width)].transpose((1, 0))
        self.arithmetic.clear_for_free(accumulator)
        plgpu.wgmma(accumulator, self.pipeline.a.at[stage, own_rows()], b)

    def _scales_are_read(self) -> None:
        """Every warp must have read a stage's scales before TMA may overwrite them."""
        if self.scales.along_k:
            plgpu.commit_smem()

    def _add(self, total: Array, product: Array, a_scale: Array | None, b_scale: Array | None) -> Array:
        if a_scale is None or b_scale is None:
            return total + product
        return self.arithmetic.add_scaled(total, product, along_rows(a_scale, total.shape), b_scale)

    def _a_scale(self, stage: Array) -> Array | None:
        return load_vector(self.pipeline.a_scale.at[stage, own_rows()], EACH_ROW) if self.scales.along_k else None

    def _b_scale(self, stage: Array, part: int, block_scales: list[Array]) -> Array | None:
        if self.pipeline.b_scale is None:
            return block_scales[part] if block_scales else None
        each_column = load_vector(self.pipeline.b_scale.at[stage, pl.ds(part * self._width, self._width)], EACH_COLUMN)
        return along_columns(each_column, (ROWS, self._width))

    def _block_scales(self, k: Array | int) -> list[Array]:
        """Those of 128×128 blocks come straight from global memory, ahead of their use."""
        if self.scales is not GemmScales.BLOCK_1D2D:
            return []
        k, parts = jnp.minimum(k, self.tile.steps - 1), range(self.tiles.columns // self._width)
        return [self.operands.b_scale[lax.div(self.tile.column, jnp.int32(SCALE_BLOCK)) + part, k] for part in parts]


def _finished(add: Callable[[], Array], total: Array, index: Array) -> Array:
    """`add()`, in a branch that is always taken. Without one, ptxas starts the next `wgmma` early, and spills."""
    return lax.cond(lax.optimization_barrier(index) >= 0, add, lambda: total)


def _zeros(columns: int, dtype: DTypeLike) -> Array:
    return plgpu.layout_cast(jnp.zeros((ROWS, columns), dtype), MATRIX)
