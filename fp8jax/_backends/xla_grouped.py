"""Grouped GEMMs as a loop of dense ones, one for each tile of rows.

Rows are aligned: group `g` has the rows from `offsets[g]` to `offsets[g + 1]`, which are multiples of `GROUP_ROWS`.
Padding is zero. The rows past the last group may hold anything.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.blocks import GROUP_ROWS, PER_ROW

from .._quant.qarray import QArray
from .._sharding.meshes import varying_alike

Matrix = TypeVar("Matrix", Array, QArray)


def tile_groups(offsets: Array, rows: int) -> Array:
    """The group of each tile. A tile past the last group gets the number of groups."""
    return jnp.searchsorted(offsets[1:], jnp.arange(0, rows, GROUP_ROWS), "right", method="compare_all")


def along_m(
    product: Callable[[Matrix, Matrix], Array], a: Matrix, b: Matrix, offsets: Array, dtype: DTypeLike
) -> Array:
    """`a` [rows, k] and `b` [groups, n, k] give [rows, n]."""
    groups = tile_groups(offsets, a.shape[0])

    def write(tile: Array, y: Array) -> Array:
        rows = product(_tile(a, tile, 0), jax.tree.map(lambda x: x[groups[tile]], b))
        return lax.dynamic_update_slice_in_dim(y, rows.astype(dtype), tile * GROUP_ROWS, 0)

    zeros = varying_alike(jnp.zeros((a.shape[0], b.shape[1]), dtype), a)
    return lax.fori_loop(0, offsets[-1] // GROUP_ROWS, write, zeros)


def along_k(
    product: Callable[[Matrix, Matrix], Array], a: Matrix, b: Matrix, offsets: Array, dtype: DTypeLike
) -> Array:
    """`a` [m, rows] and `b` [n, rows] give [groups, m, n]."""
    groups = tile_groups(offsets, a.shape[1])

    def add(tile: Array, y: Array) -> Array:
        total = y[groups[tile]] + product(_tile(a, tile, 1), _tile(b, tile, 1))
        return lax.dynamic_update_index_in_dim(y, total, groups[tile], 0)

    zeros = varying_alike(jnp.zeros((len(offsets) - 1, a.shape[0], b.shape[0]), jnp.float32), a)
    return lax.fori_loop(0, offsets[-1] // GROUP_ROWS, add, zeros).astype(dtype)


def _tile(x: Matrix, tile: Array, axis: int) -> Matrix:
    tiles = x.shape[axis] // GROUP_ROWS

    def part(array: Array) -> Array:
        size = array.shape[axis] // tiles  # 0 for a scale that all tiles share
        return lax.dynamic_slice_in_dim(array, tile * size, size, axis) if size else array

    sliced = jax.tree.map(part, x)
    has_row_scales = isinstance(x, QArray) and axis == 1 and x.block == (1, GROUP_ROWS)
    return dataclasses.replace(sliced, block=PER_ROW) if has_row_scales else sliced
