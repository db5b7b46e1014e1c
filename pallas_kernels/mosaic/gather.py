"""Fills a tile of shared memory with any rows of an FP8 matrix. Hopper's TMA cannot gather, so the threads copy."""

from typing import Any

import jax
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..jax_private import ptx_on_memory
from ..plans import TILE
from .memory import Ref, swizzle_of

_ROWS_AT_ONCE = 16  # Eight threads copy a row's 128 bytes.

# $0 is the tile, $1 its first column in the matrix, and $2 its indices. Under the swizzle, the 16 bytes at place c of
# row r lie at place c ^ (r % 8).
_SETUP = """.reg .b32 row, place, to, index, size; .reg .b64 indices, column, from; .reg .pred inside;
mov.u32 place, %tid.x; bfe.u32 row, place, 3, 4; and.b32 place, place, 7;
and.b32 to, row, 7; xor.b32 to, to, place; mad.lo.u32 to, to, 16, $0; mad.lo.u32 to, row, 128, to;
cvta.to.global.u64 column, $1; mad.wide.u32 column, place, 16, column;
cvta.to.global.u64 indices, $2; mad.wide.u32 indices, row, 4, indices;
"""
# A copy of no bytes fills its place with zeros.
_COPY = """ld.global.nc.u32 index, [indices + {index_offset}]; setp.lt.u32 inside, index, {rows};
selp.b32 size, 16, 0, inside; selp.b32 index, index, 0, inside; mad.wide.u32 from, index, {width}, column;
cp.async.cg.shared.global [to + {tile_offset}], [from], 16, size;
"""
_WAIT = "cp.async.wait_all; bar.sync 0;"


def gather_tile(tile: Ref, matrix: Ref, indices: Ref, i: Array, j: Array, interpret: bool) -> None:
    """Tile `i` of `indices`, in tile `j` of the columns. An index past the matrix's end gives zeros."""
    columns, own = matrix.at[:, pl.ds(j * TILE, TILE)], indices.at[pl.ds(i * TILE, TILE)]
    if interpret:
        tile[...] = columns[...].at[own[...]].get(mode="fill", fill_value=0)
        return
    rows, width = matrix.shape
    copies = (
        _COPY.format(index_offset=4 * row, tile_offset=TILE * row, rows=rows, width=width)
        for row in range(0, TILE, _ROWS_AT_ONCE)
    )
    code = "{" + _SETUP + "".join(copies) + _WAIT + "}"
    # From JAX 0.12 on, a reference counts as written unless it says otherwise.
    read_only: Any = {"write": False} if jax.__version_info__ >= (0, 12) else {}
    types = plgpu.RefType(swizzle_of(matrix.dtype)), plgpu.RefType(**read_only), plgpu.RefType(**read_only)
    plgpu.inline_mgpu(arg_types=types)(lambda _, *refs: ptx_on_memory(code, *refs))(tile, columns, own)
