"""Brings one tile of a `Prologue` into shared memory, in high precision, computing it on the way if it is fused."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..batch import divide
from ..formula import Formula, Read
from ..plans import TILE, cast_grid
from ..prologues import Aligned, Chain, Plain, Prologue, parts_of
from .arithmetic import EACH_COLUMN, EACH_ROW, MATRIX, Arithmetic, along_columns, along_rows
from .gather import gather_tile
from .memory import ROWS, Ref, load_vector, swizzled

_STRIP_BYTES = 128
_LIGHT = {"read", "constant", "add", "add_any", "sub", "mul", "logistic", "ne", "select_n"}


class PrologueLoader:
    """Loads the tiles that a prologue reads. This class serves a matrix that is in memory."""

    def __init__(self, prologue: Prologue, arithmetic: Arithmetic, arrays: list[Array], tiles: list[Read]) -> None:
        self.arithmetic, self.arrays, self.tiles = arithmetic, arrays, tiles
        self.name = type(prologue).__name__.lower()
        self.parts, self.grid = parts_of(prologue), cast_grid(prologue)
        dtypes = [arrays[read.array].dtype for read in tiles]
        # A result overwrites an input of its own dtype where there is one, so that more CTAs fit on an SM.
        dtypes += [prologue.dtype] * max(0, self.parts - dtypes.count(prologue.dtype))
        self.results = [index for index, dtype in enumerate(dtypes) if dtype == prologue.dtype][: self.parts]
        self.buffers = [swizzled((TILE, TILE), dtype) for dtype in dtypes]
        self.barrier = plgpu.Barrier(num_arrivals=len(tiles))

    def rows_in_use(self, arrays: list[Ref]) -> Array | None:
        return None

    def start(self, arrays: list[Ref], buffers: list[Ref], barrier: Ref, i: Array, j: Array) -> None:
        for read, buffer in zip(self.tiles, buffers, strict=False):
            columns = pl.ds((j + read.window * self.grid[1]) * TILE, TILE)
            plgpu.copy_gmem_to_smem(arrays[read.array].at[pl.ds(i * TILE, TILE), columns], buffer, barrier)

    def finish(self, arrays: list[Ref], buffers: list[Ref], barrier: Ref, i: Array, j: Array, sums: Ref) -> list[Ref]:
        """Waits for the loads, and returns the buffer of each part. `sums` takes the tile's row sums, or is None."""
        plgpu.barrier_wait(barrier)
        return buffers


class ChainLoader(PrologueLoader):
    """Evaluates the formula on half a tile at a time, or on a quarter if half might not fit the registers."""

    def __init__(self, chain: Chain, arithmetic: Arithmetic) -> None:
        arrays = list(chain.arrays)
        for read in chain.formula.reads("row", "column", "block"):
            x = chain.arrays[read.array]
            arrays[read.array] = x.mT if read.kind == "block" else x.squeeze(-1 if read.kind == "row" else -2)
        self.is_partial, self.gathers = chain.in_use is not None, chain.indices is not None
        arrays += [] if chain.indices is None else [chain.indices.squeeze(-1)]
        arrays += [] if chain.in_use is None else [chain.in_use.rows]
        super().__init__(chain, arithmetic, arrays, chain.formula.reads("matrix"))
        self.formula, self.name, self._indices = chain.formula, chain.formula.name, len(chain.arrays)

    def rows_in_use(self, arrays: list[Ref]) -> Array | None:
        return arrays[-1][0, 0] if self.is_partial else None

    def start(self, arrays: list[Ref], buffers: list[Ref], barrier: Ref, i: Array, j: Array) -> None:
        if not self.gathers:
            super().start(arrays, buffers, barrier, i, j)

    def finish(self, arrays: list[Ref], buffers: list[Ref], barrier: Ref, i: Array, j: Array, sums: Ref) -> list[Ref]:
        def by_row(read: Read) -> Ref:
            return arrays[read.array].at[j + read.window * self.grid[1]] if read.kind == "block" else arrays[read.array]

        def by_column(start: Array | int, width: int) -> dict[Read, Array]:
            columns = pl.ds(j * TILE + start, width)
            return {x: load_vector(arrays[x.array].at[columns], EACH_COLUMN) for x in self.formula.reads("column")}

        # Vectors come straight from global memory while the tiles are in flight.
        of_columns = by_column(0, TILE) if _is_light(self.formula) else None
        of_rows = {read: load_halves(by_row(read), i) for read in self.formula.reads("row", "block")}
        if self.gathers:
            gather_tile(buffers[0], arrays[0], arrays[self._indices], i, j, self.arithmetic.interpret)
        else:
            plgpu.barrier_wait(barrier)
        results = [buffers[index] for index in self.results]

        def evaluate(half: Array, columns: Any, width: int, vectors: dict[Read, Array]) -> Array | None:
            place, shape = (half_of_tile(half), columns), (ROWS, width)
            tiles = zip(self.tiles, buffers, strict=False)
            values = {read: plgpu.load(x.at[place], layout=MATRIX).astype(jnp.float32) for read, x in tiles}
            values |= {read: along_columns(vector, shape) for read, vector in vectors.items()}
            values |= {read: along_rows(vector(half), shape) for read, vector in of_rows.items()}
            parts = self.formula.evaluate(values, self.arithmetic.operations)
            for result, value in zip(results, parts, strict=False):
                result[place] = value.astype(result.dtype)
            return None if sums is None else parts[-1].sum(1)

        def quarter(half: Array, side: Array) -> Any:
            return evaluate(half, half_of_tile(side), ROWS, by_column(side * ROWS, ROWS))

        def whole_half(half: Array) -> None:
            if of_columns is None:
                zeros = plgpu.layout_cast(jnp.zeros(ROWS, jnp.float32), EACH_ROW)
                total = lax.fori_loop(0, 2, lambda side, total: total + quarter(half, side), zeros)
            else:
                total = evaluate(half, slice(None), TILE, of_columns)
            if sums is not None:
                sums[j, pl.ds(i * TILE + half * ROWS, ROWS)] = total

        if of_columns is None and sums is None:
            pl.loop(0, 4)(lambda index: quarter(*divide(index, 2)))
        else:
            pl.loop(0, 2)(whole_half)
        return results


class AlignedLoader(PrologueLoader):
    """A group starts at any row. So a tile lands in strips that TMA can fill from one, and is copied from there."""

    def __init__(self, prologue: Aligned, arithmetic: Arithmetic) -> None:
        super().__init__(prologue, arithmetic, [prologue.x, prologue.starts, prologue.counts], [Read(0)])
        self.width = _STRIP_BYTES // prologue.dtype.itemsize
        self.buffers += [swizzled((TILE, self.width), prologue.dtype, rows=1)] * (TILE // self.width)
        self.barrier = plgpu.Barrier(num_arrivals=TILE // self.width)

    def start(self, arrays: list[Ref], buffers: list[Ref], barrier: Ref, i: Array, j: Array) -> None:
        x, starts, counts = arrays
        rows = pl.ds(jnp.where(counts[i, 0] > 0, starts[i, 0], x.shape[0]), TILE)  # Rows past the end cost no traffic.
        for index, strip in enumerate(buffers[1:]):
            plgpu.copy_gmem_to_smem(x.at[rows, pl.ds(j * TILE + index * self.width, self.width)], strip, barrier)

    def finish(self, arrays: list[Ref], buffers: list[Ref], barrier: Ref, i: Array, j: Array, sums: Ref) -> list[Ref]:
        count, (result, *strips) = arrays[2][i, 0], buffers
        plgpu.barrier_wait(barrier)
        in_group = plgpu.broadcasted_iota(jnp.int32, (TILE, self.width), 0, layout=MATRIX) < count
        for index, strip in enumerate(strips):
            values = plgpu.load(strip, layout=MATRIX, optimized=False)
            result[:, pl.ds(index * self.width, self.width)] = jnp.where(in_group, values, 0)
        return [result]


def loader_of(prologue: Prologue, arithmetic: Arithmetic) -> PrologueLoader:
    if isinstance(prologue, Plain):
        return PrologueLoader(prologue, arithmetic, [prologue.x], [Read(0)])
    return ChainLoader(prologue, arithmetic) if isinstance(prologue, Chain) else AlignedLoader(prologue, arithmetic)


def _is_light(formula: Formula) -> bool:
    """An FP8 tile has no quarters, so a formula with block scales counts too."""
    is_short = len(formula.steps) <= 32 and all(step.operation in _LIGHT for step in formula.steps)
    return bool(formula.reads("block")) or (
        is_short and len(formula.reads("matrix")) <= 3 and len(formula.reads("column")) <= 1
    )


def half_of_tile(half: Array) -> Any:
    return pl.ds(pl.multiple_of(half * ROWS, ROWS), ROWS)


def load_halves(vector: Ref, tile: Array) -> Callable[[Array], Array]:
    """Loads one tile's entries of a vector now. The result picks those of either half of the tile."""
    top, bottom = (load_vector(vector.at[pl.ds(tile * TILE + start, ROWS)], EACH_ROW) for start in (0, ROWS))
    return lambda half: lax.cond(half == 0, lambda: top, lambda: bottom)
