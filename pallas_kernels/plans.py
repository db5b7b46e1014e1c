"""What a kernel is asked to do. The Mosaic GPU and Triton kernels take the same plans."""

import dataclasses
import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .blocks import PER_ROW, PER_TENSOR, SCALE_BLOCK, Block
from .prologues import Prologue, parts_of

TILE = 128
"""Columns are padded to a multiple of this. A cast's tile holds whole scale blocks."""

TMA_ROWS = 8
"""TMA fills a tile with zeros past a matrix's last row, if it has at most this many rows or a multiple of it."""

FEW_ROWS = 64

SHARED_ROUNDS = 7
"""For a GEMM beside NCCL. While that holds 16 of 132 SMs, the others get through seven rounds' CTAs in eight."""

BLOCK_1X128: Block = (1, SCALE_BLOCK)
BLOCK_128X128: Block = (SCALE_BLOCK, SCALE_BLOCK)


class GemmScales(enum.Enum):
    """How the scales of `a` [m, k] and `b` [n, k] are laid out. The values are their names in tuning tables."""

    TENSOR = "tensor"  # [1] and [1]
    ROW = "row"  # [m] and [n]
    BLOCK_1D2D = "run_by_tile"  # 1×128 by 128×128 blocks: [k / 128, m] and [n / 128, k / 128]
    BLOCK_1D1D = "run_by_run"  # 1×128 by 1×128 blocks: [k / 128, m] and [k / 128, n]
    NONE = "none"  # for 16-bit operands

    @property
    def along_k(self) -> bool:
        return self in (GemmScales.BLOCK_1D2D, GemmScales.BLOCK_1D1D)


def depth_of(dtype: jnp.dtype) -> int:
    """The elements of K in one step of a GEMM: 128 bytes."""
    return SCALE_BLOCK // jnp.dtype(dtype).itemsize


@dataclasses.dataclass(frozen=True)
class Tiles:
    """How a GEMM is cut up and summed. One CTA computes `rows` by `columns` of the result at a time."""

    columns: int = 256
    stages: int = 4  # steps of K that shared memory holds
    cluster: int = 2  # CTAs, one above the other, that share each load of `b`
    group: int = 8  # clusters, one above the other, that cross the columns together and so share the L2 cache
    rows: int = TILE  # or `FEW_ROWS`, if the result has no more
    mainloop: str = "plain"  # or another way to promote: "split", "pingpong" or "overlapped"; or "cublaslt"
    interval: int = 0  # the steps between two splits, or that overlap in one go

    def __str__(self) -> str:
        if self.mainloop == "cublaslt":
            return self.mainloop
        mainloop = f"{self.mainloop}-{self.interval}" if self.interval else self.mainloop
        return (
            f"{mainloop} {self.rows}×{self.columns}, {self.stages} stages, cluster {self.cluster}, group {self.group}"
        )


class GemmPlan(NamedTuple):
    scales: GemmScales
    promote: bool  # always, with scales along K
    out_dtype: jnp.dtype
    tiles: Tiles
    # These two serve only estimates: the groups that can have rows, and the buffer's rows that are expected in them.
    groups: int = 0
    grouped_rows: int = 0
    rounds: int = 1  # CTAs for each SM, which the GPU starts as SMs come free
    transposed: tuple[bool, bool] = (False, False)  # whether `a`, and `b`, is stored with K first; only in 16 bits


@dataclasses.dataclass(frozen=True)
class CastPlan:
    """One read of a matrix. It casts if it has a `dtype`, and else finds amaxes.

    `PER_TENSOR` and `PER_ROW` cast with given scales. `BLOCK_1X128` and `BLOCK_128X128` find their own.
    """

    block: Block
    dtype: jnp.dtype | None = None
    rowwise: bool = True
    columnwise: bool = False
    count: bool = False
    knows_amax: bool = False
    sums: bool = False  # Also add up the columns of each tile. It takes `columnwise`.
    row_sums: bool = False  # Also add up the chain's `summed` step along the rows of each tile.

    @property
    def orientations(self) -> tuple[int, ...]:
        """0 for rowwise and 1 for columnwise. The first is the one that is counted."""
        return tuple(index for index, wanted in enumerate((self.rowwise, self.columnwise)) if wanted)

    @property
    def finds_scales(self) -> bool:
        return self.block not in (PER_TENSOR, PER_ROW)

    @property
    def statistics(self) -> int:
        """How many it takes of the amax and the three counts. An amax that nobody would read is left out."""
        return 4 if self.count else int(self.block == PER_TENSOR and not self.knows_amax)

    def name(self, redo: bool) -> str:
        return "fp8_amax" if self.dtype is None else "fp8_requantize" if redo else "fp8_quantize"

    def results(self, shape: tuple[int, ...], tiles: int, parts: int = 1) -> "CastResults":
        """The shapes that a kernel writes."""
        whole = whole_tiles_of(shape[0]), shape[1]
        shapes = {index: whole[:: -1 if index else 1] for index in self.orientations}
        data, blocks = {}, {}
        if self.dtype is not None:
            data = {index: jax.ShapeDtypeStruct(shapes[index] if index else shape, self.dtype) for index in shapes}
        if self.finds_scales or (self.dtype is None and self.block == PER_ROW):
            blocks = {index: _floats(columns // SCALE_BLOCK, rows) for index, (rows, columns) in shapes.items()}
        statistics = _floats(self.statistics, tiles) if self.statistics else None
        sums = _floats(whole[0] // TILE, shape[1]) if self.sums else None
        row_sums = _floats(shape[1] // parts // TILE, whole[0]) if self.row_sums else None
        return CastResults(data, blocks, statistics, sums, row_sums)


class CastResults(NamedTuple):
    """What a `CastPlan` leaves in memory, as arrays, references or shapes. Dictionaries are keyed by orientation."""

    data: dict
    blocks: dict  # [columns / 128, rows]: the scale of each 1×128 block, or its amax if nothing is cast
    statistics: Any  # [1 or 4, tiles]: amax, then the three counts; or None
    sums: Any = None  # [rows / 128, columns]
    row_sums: Any = None  # [columns of a part / 128, rows]


Redo = tuple[Array, dict[int, Array]]
"""A flag [1], and the data of an earlier cast, which is overwritten if the flag is set."""


def cast_grid(prologue: Prologue) -> tuple[int, int]:
    """A cast's tiles, down and across. Each gives a tile in each part of the result."""
    return -(-prologue.shape[-2] // TILE), prologue.shape[-1] // TILE // parts_of(prologue)


def whole_tiles_of(length: int) -> int:
    return -(-length // TILE) * TILE


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
