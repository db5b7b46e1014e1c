"""What grouped ops share: aligning each group of rows to a tile's edge, and planning a weight for each group.

Each device aligns the rows that it holds, so a grouped op runs on each device alone. An axis that shards the weights'
groups is expert parallelism. The other axes split the work as they do for a dense matmul.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh

from pallas_kernels.blocks import GROUP_ROWS
from pallas_kernels.prologues import Aligned

from .._backends.xla_grouped import tile_groups
from .._core.linear import LinearPlan
from .._core.weight_op import Arguments, WeightOp
from .._sharding.layout import (
    Axes,
    Dim,
    Dims,
    Layout,
    Matrix,
    Problem,
    claim,
    dims_of,
    shard_count,
    side,
    spec_of,
    unsharded,
)
from .._sharding.meshes import explicit_sizes, mesh_of


class Groups(NamedTuple):
    offsets: Array  # [groups + 1]: where each group starts among the aligned rows
    starts: Array  # [tiles, 1]: the row that each tile starts with
    counts: Array  # [tiles, 1]: how many rows it has
    slots: Array  # [rows]: each row's place among the aligned ones, or past their end if it is in no group

    def aligned(self, x: Array) -> Aligned:
        return Aligned(x=x, starts=self.starts, counts=self.counts)


def edges_of(sizes: Array, rows: int) -> Array:
    """Where each group starts, and the last one ends. A negative size counts as 0, and groups stop with the rows."""
    sizes = jnp.clip(sizes.astype(jnp.int32) if sizes.dtype.itemsize < 4 else sizes, 0, rows).astype(jnp.int32)
    if len(sizes) * rows < 2**31:
        return jnp.minimum(jnp.cumulative_sum(sizes, include_initial=True), rows)
    return jnp.pad(lax.associative_scan(lambda a, b: a + jnp.minimum(b, rows - a), sizes), (1, 0))


def groups_of(edges: Array, rows: int, most: int) -> Groups:
    """No more than `most` of the rows lie between the first edge and the last."""
    count = len(edges) - 1
    size = _aligned_rows(most, count)
    offsets = jnp.cumulative_sum(-(-jnp.diff(edges) // GROUP_ROWS) * GROUP_ROWS, include_initial=True)
    of_tile, shifts = tile_groups(offsets, size), offsets - edges
    starts = jnp.minimum(jnp.arange(0, size, GROUP_ROWS, jnp.int32) - shifts[of_tile], edges[-1])
    counts = jnp.minimum(edges[jnp.minimum(of_tile + 1, count)] - starts, GROUP_ROWS)
    row = jnp.arange(rows, dtype=jnp.int32)
    slots = row + shifts[jnp.searchsorted(edges[1:], row, "right", method="compare_all")]
    slots = jnp.where((row >= edges[0]) & (row < edges[-1]), slots, size)
    return Groups(offsets=offsets, starts=starts[:, None], counts=counts[:, None], slots=slots)


def rows_at(x: Array, indices: Array, fill: int = 0) -> Array:
    """An index past the end gives a row of `fill`."""
    return x.at[indices].get(mode="fill", fill_value=fill)


def token_dims(x: Array, mesh: AbstractMesh) -> Dims:
    """The dimensions of `x`. Its type does not tell what Auto axes shard, so every one that can splits the tokens."""
    taken, dims = set[str](), dims_of(x)
    return (*(claim(mesh.shape, taken, dim, mesh.auto_axes) for dim in dims[:-1]), dims[-1])


def without(dims: Dims, axes: Axes) -> Dims:
    return tuple(Dim(dim.size, tuple(axis for axis in dim.axes if axis not in axes)) for dim in dims)


def first_index(axes: Axes, length: int) -> Array | int:
    """Where this device's part starts, in a dimension that `axes` cut into parts of this length."""
    return lax.axis_index(axes) * length if axes else 0


def plan_grouped(
    op: WeightOp, args: Arguments, index: int, dims: Dims, fsdp: Axes, expected_rows: int, most_rows: int
) -> LinearPlan:
    """The plan for the weight at `index`, whose work is split as `dims` [groups, k, *n]. Rows count for one device."""
    sizes, stored, block = (
        explicit_sizes(mesh_of(args)),
        spec_of(args.weights[index].value),
        op.settings[index].block_size,
    )
    w = Matrix(side(sizes, dims[1:2], stored[1:2], fsdp, block), side(sizes, dims[2:], stored[2:], fsdp, block))
    groups = dims[0].size // shard_count(mesh_of(args).shape, dims[0].axes)
    x, y = (unsharded((_aligned_rows(most_rows, groups),), of.gathered_shape) for of in w)
    m, k, n = ((Dim(size),) for size in (max(expected_rows, 1), w.rows.gathered_size, w.cols.gathered_size))
    return op.plan_linear(args, index, Problem((), m, k, n), Layout(batch=(dims[0].axes,), x=x, w=w, y=y), groups)


def _aligned_rows(most_rows: int, groups: int) -> int:
    """Room for the worst case, in which each group's last tile holds one row."""
    return (most_rows + (GROUP_ROWS - 1) * min(groups, most_rows)) // GROUP_ROWS * GROUP_ROWS
