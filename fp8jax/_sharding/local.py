"""Running a function of one device's matrices on whole arrays of any rank.

An array's dimensions are `[*batch, *rows, *cols]`. Each shard is folded into a matrix, the function is mapped over
the batch, and its results are unfolded. Scales and statistics have the same rank, with 1 where they do not vary.
"""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Generic, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh
from jax.typing import DTypeLike

from pallas_kernels.blocks import WHOLE, Block

from .layout import Matrix, Side, Sizes, Spec, partition_spec, scale_dims, shard_count, spec_of
from .meshes import reshard

Runner = TypeVar("Runner")
Operands = Sequence[object]
"""Pytrees of arrays. The arrays of each are sharded as the op's matrix at the same index."""


@dataclasses.dataclass(frozen=True)
class ResultType:
    """An array with one element for each `block` of `matrix`."""

    matrix: Matrix
    dtype: DTypeLike
    block: Block = (1, 1)

    @property
    def shard_shape(self) -> tuple[int, ...]:
        rows, cols = (
            (1,) * len(side.shape) if size == WHOLE else scale_dims(side.shape, size)
            for side, size in zip(self.matrix, self.block, strict=True)
        )
        return rows + cols

    @property
    def spec(self) -> Spec:
        sides = zip(self.matrix, self.block, strict=True)
        return tuple(() if size == WHOLE else axes for side, size in sides for axes in side.spec)

    def shape(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(size * shard_count(sizes, axes) for size, axes in zip(self.shard_shape, self.spec, strict=True))


@dataclasses.dataclass(frozen=True, kw_only=True)
class LocalOp(abc.ABC, Generic[Runner]):
    """The work of one device, with the layout of what it reads and writes."""

    matrices: tuple[Matrix, ...]
    labels: tuple[str, ...]  # A letter for each side of each matrix. Sides with the same letter are sharded alike.

    @property
    @abc.abstractmethod
    def results(self) -> object:
        """The pytree that `run` returns, with a `ResultType` for each array."""

    @abc.abstractmethod
    def partitioned(self, sizes: Sizes, operands: Operands, specs: Sequence[Spec]) -> Self:
        """This op over Auto axes. `specs` is XLA's proposal for each operand's first array, and then for the result."""

    @abc.abstractmethod
    def run(self, backend: Runner, operands: Operands) -> object:
        """The results on one device, whose operands are folded into matrices."""

    def with_hints(self, batch_rank: int, operands: Operands) -> tuple[Self, Operands]:
        """Adds operands that only steer XLA's choice of shardings."""
        return self, operands


def batch_shape(operands: Operands, batch_rank: int) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(leaf.shape[:batch_rank] for leaf in jax.tree.leaves(operands)))


def batch_spec(operands: Operands, batch_rank: int) -> Spec:
    specs = [spec_of(leaf) for leaf in jax.tree.leaves(operands)]
    return tuple(next((spec[i] for spec in specs if spec[i]), ()) for i in range(batch_rank))


def operand_specs(op: LocalOp, batch: Spec, operands: Operands) -> list[Spec]:
    """A spec for each array. A prologue's arrays may differ in the rank of their columns, which align at the end."""

    def spec(shape: tuple[int, ...], matrix: Matrix) -> Spec:
        rows = batch + matrix.rows.spec
        cols = ((),) * len(shape) + matrix.cols.spec
        whole = rows + cols[len(cols) + len(rows) - len(shape) :]
        return tuple(axes if length > 1 else () for length, axes in zip(shape, whole, strict=True))

    pairs = zip(operands, op.matrices, strict=False)
    return [spec(leaf.shape, matrix) for operand, matrix in pairs for leaf in jax.tree.leaves(operand)]


def on_shards(op: LocalOp[Runner], backend: Runner, batch_rank: int, operands: Operands) -> list[Array]:
    """The arrays of the results on one device."""
    batch = batch_shape(operands, batch_rank)

    def fold(x: Array, rows: Side) -> Array:
        middle = batch_rank + len(rows.shape)
        matrix = math.prod(x.shape[batch_rank:middle]), math.prod(x.shape[middle:])
        if math.prod(x.shape[:batch_rank]) == 1:
            return x.reshape(matrix)
        return jnp.broadcast_to(x, batch + x.shape[batch_rank:]).reshape(-1, *matrix)

    pairs = zip(operands, op.matrices, strict=False)
    folded = [jax.tree.map(lambda x, rows=matrix.rows: fold(x, rows), operand) for operand, matrix in pairs]
    leaves, tree = jax.tree.flatten(folded)

    def run(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(op.run(backend, jax.tree.unflatten(tree, leaves)))

    in_axes = tuple(0 if leaf.ndim == 3 else None for leaf in leaves)
    results = jax.vmap(run, in_axes)(*leaves) if math.prod(batch) > 1 else run(*leaves)
    return [x.reshape(batch + of.shard_shape) for x, of in zip(results, jax.tree.leaves(op.results), strict=True)]


def over_explicit_axes(
    op: LocalOp[Runner], backend: Runner, batch_rank: int, operands: Operands, mesh: AbstractMesh
) -> list[Array]:
    """The arrays of the results. `op` was laid out while it was traced, from the types of its operands."""
    if not mesh.explicit_axes:
        return on_shards(op, backend, batch_rank, operands)
    (leaves, tree), batch = jax.tree.flatten(operands), batch_spec(operands, batch_rank)
    specs = operand_specs(op, batch, operands)
    return jax.shard_map(
        lambda *leaves: on_shards(op, backend, batch_rank, jax.tree.unflatten(tree, leaves)),
        mesh=mesh,
        in_specs=tuple(map(partition_spec, specs)),
        out_specs=[partition_spec(batch + result.spec) for result in jax.tree.leaves(op.results)],
        axis_names=frozenset(mesh.explicit_axes),
        check_vma=False,
    )(*(reshard(leaf, mesh, spec) for leaf, spec in zip(leaves, specs, strict=True)))
