"""The GEMM's epilogue: a consumer's sums are scaled, narrowed and stored, in pieces as wide as its staging buffer."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..plans import GemmScales
from ..scaling import smaller_first
from .arithmetic import EACH_COLUMN, EACH_ROW, MATRIX, along_columns, along_rows
from .fusion import Fusion
from .memory import ROWS, STAGING_SLOTS, Ref, load_vector
from .pipeline import Operands
from .scheduler import Tile

_PIECES_DEFERRED = 2


class Deferred(NamedTuple):
    """A tile's last pieces, which wait in registers for the staging buffer to empty while the next tile starts."""

    pieces: list[Array]
    member: Array | None
    row: Array
    column: Array


class Epilogue:
    """With the registers that the fast mainloop leaves spare, it defers stores and saves a multiplication."""

    def __init__(self, fusion: Fusion, out: Callable[[Array | None], Ref], staging: Ref) -> None:
        self.fusion, plan = fusion, fusion.plan
        self.scales, self.times, self.out, self.staging = plan.scales, fusion.arithmetic.times, out, staging
        self.warpgroup, self.spare_registers = lax.axis_index("warpgroup"), not plan.promote
        self.width = staging.shape[-1]
        self.count = plan.tiles.columns // self.width
        self.stored_at_once = max(STAGING_SLOTS, self.count - _PIECES_DEFERRED) if self.spare_registers else self.count

    def nothing_deferred(self, batched: bool) -> Deferred:
        zero = jnp.int32(0)
        return Deferred([self._zeros()] * (self.count - self.stored_at_once), zero if batched else None, zero, zero)

    def pieces(self, sums: list[Array], tile: Tile, operands: Operands, tensor_scales: list[Array]) -> list[Array]:
        pieces = [part[:, start : start + self.width] for part in sums for start in range(0, part.shape[1], self.width)]
        if self.scales is GemmScales.TENSOR:
            pieces = self._by_tensor(pieces, *smaller_first(*tensor_scales))
        elif self.scales is GemmScales.ROW:
            pieces = self._by_row(pieces, tile, operands)
        return [piece.astype(self.staging.dtype) for piece in pieces]

    def store(self, pieces: list[Array], tile: Tile) -> Deferred:
        self._store(0, pieces[: self.stored_at_once], tile.member, tile.row, tile.column)
        return Deferred(pieces[self.stored_at_once :], tile.member, tile.row, tile.column)

    def flush(self, deferred: Deferred) -> None:
        self._store(self.stored_at_once, *deferred)

    def store_zeros(self, tile: Tile) -> None:
        self._store(0, [self._zeros()] * self.count, tile.member, tile.row + self.warpgroup * ROWS, tile.column)

    def _zeros(self) -> Array:
        return plgpu.layout_cast(jnp.zeros((ROWS, self.width), self.staging.dtype), MATRIX)

    def _store(self, first: int, pieces: list[Array], member: Array | None, row: Array, column: Array) -> None:
        for index, piece in enumerate(pieces, first):
            columns = pl.ds(self.fusion.column(column, index * self.width), self.width)
            destination = self.out(member).at[pl.ds(row, ROWS), columns]
            self.fusion.store(piece, self.staging.at[self.warpgroup, index % STAGING_SLOTS], destination)

    # Both apply their scales in an order that leaves float32's range only if the result does.
    def _by_tensor(self, pieces: list[Array], smaller: Array, larger: Array) -> list[Array]:
        if not self.spare_registers:
            return [self.times(piece, smaller, larger) for piece in pieces]
        both = smaller * larger
        in_range = (both >= float(jnp.finfo(jnp.float32).tiny)) & (both < jnp.inf)
        pieces = lax.cond(in_range, lambda: pieces, lambda: [self.times(piece, smaller) for piece in pieces])
        return [self.times(piece, jnp.where(in_range, both, larger)) for piece in pieces]

    def _by_row(self, pieces: list[Array], tile: Tile, operands: Operands) -> list[Array]:
        shape, a_scale = pieces[0].shape, load_vector(operands.a_scale.at[pl.ds(tile.row, ROWS)], EACH_ROW)
        shrink, grow = (along_rows(bound(a_scale, 1.0), shape) for bound in (jnp.minimum, jnp.maximum))
        starts = (self.fusion.column(tile.column, index * self.width) for index in range(len(pieces)))
        b_scales = (operands.b_scale.at[pl.ds(start, self.width)] for start in starts)
        return [
            self.times(piece, shrink, along_columns(load_vector(b_scale, EACH_COLUMN), shape), grow)
            for piece, b_scale in zip(pieces, b_scales, strict=True)
        ]
