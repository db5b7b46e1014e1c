"""The GEMM over groups of rows, whose sizes are known only on the device.

Group `g` lies from `offsets[g]` to `offsets[g + 1]`, which are multiples of `GROUP_ROWS`. Each of the arrays of
`Operands` has a first axis for the groups, of length 1 if they share it.
"""

import jax
import jax.numpy as jnp
from jax import Array

from ..batch import Batch
from ..blocks import GROUP_ROWS, SCALE_BLOCK
from ..launch import launcher
from ..plans import GemmPlan
from .gemm import launch_gemm
from .pipeline import Operands
from .scheduler import GroupedAlongK, GroupedAlongM


@launcher
def along_m(offsets: Array, *arrays: Array, plan: GemmPlan, sms: int, interpret: bool) -> Array:
    """Each group's rows of `a` times its own `b`. Rows past the last group are zero, and are not multiplied."""
    whole, tiles = Operands(*arrays), plan.tiles
    (_, m, k), (groups, n, _) = whole.a.shape, whole.b.shape
    assert (tiles.rows, tiles.cluster) == (GROUP_ROWS, 1)  # Two tiles of rows need not have the same `b`.
    ends, grid = _in_tiles(offsets, m)[1:], (m // tiles.rows, n // tiles.columns)
    of_tiles = jnp.sum(jnp.arange(grid[0], dtype=jnp.int32)[:, None] >= ends[None], 1, dtype=jnp.int32)
    scheduler = GroupedAlongM(tiles, Batch((groups,)), grid, k // SCALE_BLOCK, sms, jnp.append(of_tiles, ends[-1]))
    return launch_gemm(whole, jax.ShapeDtypeStruct((1, m, n), plan.out_dtype), scheduler, plan, interpret)[0]


@launcher
def along_k(offsets: Array, *arrays: Array, plan: GemmPlan, sms: int, interpret: bool) -> Array:
    """`a @ b.T` over each group's columns, as [groups, m, n]. An empty group's is zero."""
    whole, tiles, groups = Operands(*arrays), plan.tiles, len(offsets) - 1
    (_, m, k), n = whole.a.shape, whole.b.shape[1]
    edges, grid = _in_tiles(offsets, k), (m // (tiles.rows * tiles.cluster), n // tiles.columns)
    steps = jnp.diff(edges)
    order = jnp.argsort(-steps).astype(jnp.int32)
    table = jnp.stack([order, edges[order], steps[order], jnp.full(groups, jnp.sum(steps > 0), jnp.int32)])
    scheduler = GroupedAlongK(tiles, Batch((groups,)), grid, -(-k // SCALE_BLOCK // groups), sms, table)
    return launch_gemm(whole, jax.ShapeDtypeStruct((groups, m, n), plan.out_dtype), scheduler, plan, interpret)


def _in_tiles(offsets: Array, rows: int) -> Array:
    """Whatever the offsets hold, no tile lies outside the arrays."""
    return jnp.clip(offsets, 0, rows).astype(jnp.int32) // GROUP_ROWS
