"""The GEMM over groups of rows, whose sizes are known only on the device.

Group `g` lies from `offsets[g]` to `offsets[g + 1]`, which are multiples of `GROUP_ROWS`. Each of the arrays of
`Operands` has a first axis for the groups, of length 1 if they share it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..batch import Batch
from ..blocks import GROUP_ROWS
from ..epilogues import Accumulate, SwiGLUAmax, SwiGLUGradAmax
from ..launch import launcher
from ..plans import GemmPlan, depth_of
from .gemm import launch_gemm
from .pipeline import Operands
from .scheduler import GroupedAlongK, GroupedAlongM


@launcher
def along_m(
    offsets: Array,
    epilogue: SwiGLUAmax | SwiGLUGradAmax | None,
    *arrays: Any,
    plan: GemmPlan,
    sms: int,
    interpret: bool,
) -> tuple[Array, Array | None]:
    """Each group's rows of `a` times its own `b`, and the epilogue's amax of each row in each tile of columns.

    Rows past the last group are neither read nor written.
    """
    whole, tiles = Operands(*arrays), plan.tiles
    (m, k, n), groups = _sizes(whole, plan), len(whole.b)
    assert (tiles.rows, tiles.cluster) == (GROUP_ROWS, 1)  # Two tiles of rows need not have the same `b`.
    ends, grid = _in_tiles(offsets, m)[1:], (m // tiles.rows, n // tiles.columns)
    of_tiles = jnp.sum(jnp.arange(grid[0], dtype=jnp.int32)[:, None] >= ends[None], 1, dtype=jnp.int32)
    steps, table = k // depth_of(whole.a.dtype), jnp.append(of_tiles, ends[-1])
    scheduler, result = GroupedAlongM(tiles, Batch((groups,)), grid, steps, sms, table), (1, m, n)
    results = launch_gemm(whole, jax.ShapeDtypeStruct(result, plan.out_dtype), scheduler, plan, interpret, epilogue)
    return (results[0], None) if epilogue is None else (results[0][0], results[1])


@launcher
def along_k(
    offsets: Array, epilogue: Accumulate | None, *arrays: Any, plan: GemmPlan, sms: int, interpret: bool
) -> Array:
    """`a @ b.T` over each group's columns, as [groups, m, n]. An empty group's is zero.

    With an epilogue, it gives the stack of such results, and leaves an empty group's as it was.
    """
    whole, tiles, groups = Operands(*arrays), plan.tiles, len(offsets) - 1
    (m, k, n), depth = _sizes(whole, plan), depth_of(whole.a.dtype)
    edges, grid = _in_tiles(offsets, k) * (GROUP_ROWS // depth), (m // (tiles.rows * tiles.cluster), n // tiles.columns)
    steps = jnp.diff(edges)
    order = jnp.argsort(-steps).astype(jnp.int32)
    table = jnp.stack([order, edges[order], steps[order], jnp.full(groups, jnp.sum(steps > 0), jnp.int32)])
    scheduler = GroupedAlongK(tiles, Batch((groups,)), grid, -(-k // depth // groups), sms, table)
    return launch_gemm(
        whole, jax.ShapeDtypeStruct((groups, m, n), plan.out_dtype), scheduler, plan, interpret, epilogue
    )


def _sizes(whole: Operands, plan: GemmPlan) -> tuple[int, int, int]:
    (m, k), (n, _) = (x.shape[1:][:: -1 if flip else 1] for x, flip in zip(whole, plan.transposed, strict=False))
    return m, k, n


def _in_tiles(offsets: Array, rows: int) -> Array:
    """Whatever the offsets hold, no tile lies outside the arrays."""
    return jnp.clip(offsets, 0, rows).astype(jnp.int32) // GROUP_ROWS
