"""What a fused epilogue changes in the GEMM: where a tile's columns lie, what else is loaded, and what is stored."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..blocks import SCALE_BLOCK
from ..epilogues import Accumulate, FusedEpilogue, SquaredNorm, SwiGLUAmax, SwiGLUCast, SwiGLUGradAmax
from ..layer_chains import swiglu, swiglu_gradients
from ..plans import GemmPlan
from ..scaling import pow2_scale, row_counts
from .arithmetic import EACH_ROW, MATRIX, Arithmetic
from .memory import ROWS, Ref, own_rows, store_tile
from .pipeline import Pipeline
from .scheduler import Tile


@dataclasses.dataclass(frozen=True)
class Fusion:
    """Of a plain GEMM: nothing. In the kernel, `epilogue` holds references."""

    epilogue: Any
    plan: GemmPlan
    n: int
    arithmetic: Arithmetic
    copy: Ref = None

    parts = 1  # of a tile's columns, each of which lies in one piece
    statistics = 0  # how many numbers it keeps for each row: an amax, sums, or both

    @property
    def steps(self) -> int:
        """That each tile adds to the pipeline, after those of K."""
        return 0

    def column(self, tile_column: Array, offset: int) -> Array:
        """Of the result, for the tile's column at `offset`."""
        return tile_column + offset

    def load(self, pipeline: Pipeline, tile: Tile) -> None:
        pass

    def destination(self, out: Ref) -> Ref:
        return out

    def store(self, piece: Array, slot: Ref, destination: Ref) -> None:
        store_tile(piece, slot, destination)

    def copy_of(self, result: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct | None:
        """The FP8 array that it writes beside the result, if any."""
        return None

    def no_statistics(self) -> list[Array]:
        return [plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), EACH_ROW)] * self.statistics

    def measure(self, so_far: list[Array], pieces: list[Array], pipeline: Pipeline, tile: Tile) -> list[Array]:
        """The statistics of a consumer's rows, with the pieces of one more tile."""
        return []


class _SwiGLU(Fusion):
    """The left half of a tile is gates, and the right half their ups."""

    parts, statistics = 2, 1

    def column(self, tile_column: Array, offset: int) -> Array:
        half, within = divmod(offset, self.plan.tiles.columns // 2)
        return lax.div(tile_column, jnp.int32(2)) + (half * (self.n // 2) + within)

    def measure(self, so_far: list[Array], pieces: list[Array], pipeline: Pipeline, tile: Tile) -> list[Array]:
        (amax,) = so_far
        for hidden in self._hidden(pieces):
            amax = jnp.maximum(amax, self.arithmetic.row_amax(hidden))
        return [amax]

    def _hidden(self, pieces: list[Array]) -> Iterator[Array]:
        for pair in zip(pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :], strict=True):
            yield swiglu(self.arithmetic.sigmoid, self.epilogue.gelu, *(piece.astype(jnp.float32) for piece in pair))


class _SwiGLUCast(_SwiGLU):
    """The rowwise copy goes straight from registers to global memory, since shared memory has no room for it."""

    statistics = 4  # the amax, and the three counts

    def copy_of(self, result: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((result.shape[0], self.n // 2), self.epilogue.scaling.dtype)

    def measure(self, so_far: list[Array], pieces: list[Array], pipeline: Pipeline, tile: Tile) -> list[Array]:
        (amax, *counts), scaling = so_far, self.epilogue.scaling
        _, reciprocal = pow2_scale(scaling.with_margin(self.epilogue.guess[0]), scaling.dtype)
        rows = pl.ds(tile.row + lax.axis_index("warpgroup") * ROWS, ROWS)
        for index, hidden in enumerate(self._hidden(pieces)):
            x = self.arithmetic.rounded(hidden, self.plan.out_dtype)
            scaled, width = x * reciprocal, x.shape[1]
            amax = jnp.maximum(amax, self.arithmetic.row_amax(x))
            counts = [old + new for old, new in zip(counts, row_counts(x, scaled, scaling.dtype), strict=True)]
            columns = pl.ds(self.column(tile.column, index * width), width)
            self.arithmetic.store_bytes(
                self.copy.at[rows, columns], self.arithmetic.saturating_cast(scaled, scaling.dtype)
            )
        return [amax, *counts]


class _SwiGLUGrad(Fusion):
    """The tile's gates and ups follow its operands through the pipeline, so they land while it is multiplied."""

    statistics = 1

    @property
    def _width(self) -> int:
        return SCALE_BLOCK // self.plan.out_dtype.itemsize

    @property
    def steps(self) -> int:
        return self.plan.tiles.columns // self._width

    def load(self, pipeline: Pipeline, tile: Tile) -> None:
        rows, gate_up = self.plan.tiles.rows, self.epilogue.gate_up

        @pl.loop(0, self.steps)
        def _(index: Array) -> None:
            stage = pipeline.reserve(tile.steps_before + tile.steps + index)
            for half, view in enumerate(pipeline.views):
                columns = pl.ds(half * self.n + tile.column + index * self._width, self._width)
                source = gate_up.at[pl.ds(tile.row, rows), columns]
                plgpu.copy_gmem_to_smem(source, view.at[stage, pl.ds(0, rows)], pipeline.full.at[stage])

    def measure(self, so_far: list[Array], pieces: list[Array], pipeline: Pipeline, tile: Tile) -> list[Array]:
        (amax,) = so_far
        for index, piece in enumerate(pieces):
            stage = pipeline.acquire(tile.steps_before + tile.steps + index)
            pair = [plgpu.load(view.at[stage, own_rows()], layout=MATRIX) for view in pipeline.views]
            plgpu.commit_smem()  # Every warp must have read the stage before TMA may overwrite it.
            pipeline.release(stage)
            gate, up, grad = (x.astype(jnp.float32) for x in (*pair, piece))
            for half in swiglu_gradients(self.arithmetic.sigmoid, self.epilogue.gelu, gate, up, grad):
                amax = jnp.maximum(amax, self.arithmetic.row_amax(half))
        return [amax]


class _SquaredNorm(Fusion):
    statistics = 1

    def measure(self, so_far: list[Array], pieces: list[Array], pipeline: Pipeline, tile: Tile) -> list[Array]:
        return [sum(((piece * piece).sum(1) for piece in pieces), so_far[0])]


class _Accumulate(Fusion):
    """TMA adds each piece to what global memory holds, so the old sum never comes to the SM."""

    def destination(self, out: Ref) -> Ref:
        return out.at[self.epilogue.index[0]]

    def store(self, piece: Array, slot: Ref, destination: Ref) -> None:
        if self.arithmetic.interpret:  # The interpreter has no TMA reductions.
            store_tile(plgpu.load(destination, layout=MATRIX, optimized=False) + piece, slot, destination)
        else:
            store_tile(piece, slot, destination, reduction="add")


def fusion_of(epilogue: FusedEpilogue | None, plan: GemmPlan, n: int, arithmetic: Arithmetic) -> Fusion:
    kinds: dict[type, type[Fusion]] = {
        SwiGLUAmax: _SwiGLU,
        SwiGLUGradAmax: _SwiGLUGrad,
        SwiGLUCast: _SwiGLUCast,
        Accumulate: _Accumulate,
        SquaredNorm: _SquaredNorm,
    }
    return kinds.get(type(epilogue), Fusion)(epilogue, plan, n, arithmetic)
