"""The cast as an equation: a whole array in, its rowwise and columnwise FP8 copies out.

Between equations FP8 data is held as bytes, and a copy's `orig_dtype` names the format. XLA would else widen it
before a collective on a CPU, and `scan` would stack it there at three bytes an element.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.interpreters import partial_eval

from pallas_kernels.blocks import PER_ROW, PER_TENSOR, Block
from pallas_kernels.prologues import STASH_BLOCK, Plain, Prologue, SwiGLU, SwiGLUGrad

from .._backends import Backend
from .._backends.select import Request
from .._quant.cast import Caster, Input
from .._quant.microscaling import TwoLevel
from .._quant.qarray import QArray, Quantized
from .._quant.recipes import QuantSpec
from .._sharding.collectives import agree, splitting
from .._sharding.layout import Dim, Matrix, Sizes, Spec, claim, most_shards, side
from .._sharding.local import Stored
from .primitive import call, local_primitive

cast_p = local_primitive("fp8jax_cast")
_COUNTS = Matrix(side({}, (Dim(3),)))


def as_bytes(x: QArray) -> QArray:
    return dataclasses.replace(x, data=lax.bitcast_convert_type(x.data, jnp.uint8), orig_dtype=x.data.dtype)


def from_bytes(x: QArray) -> QArray:
    return dataclasses.replace(x, data=lax.bitcast_convert_type(x.data, x.orig_dtype), orig_dtype=jnp.dtype("float32"))


def materialize(prologue: Prologue, matrix: Matrix, lead: int) -> Array:
    """The prologue's value, for a GEMM that is not quantized."""
    if isinstance(prologue, Plain):
        return prologue.x
    return call(cast_p, Materialize((matrix,), prologue.dtype), lead, Input(prologue))


@dataclasses.dataclass(frozen=True)
class _OneMatrix:
    matrices: tuple[Matrix]
    labels = ("rc",)

    def _blocks(self) -> Block:
        """The lengths that no shard may split, along the rows and along the columns."""
        return 1, 1

    def with_hints(self, lead: int, operands: Sequence[Input]) -> tuple[Self, Sequence[Input]]:
        return self, operands

    def divided(self, sizes: Sizes, operands: Sequence[Input], specs: Sequence[Spec]) -> Self:
        (matrix,), prologue, (of_rows, of_cols) = self.matrices, operands[0].prologue, self._blocks()
        inner = prologue.forward if isinstance(prologue, SwiGLUGrad) else prologue
        if isinstance(inner, SwiGLU) and inner.gate_up_scale is not None:
            of_cols = math.lcm(of_cols, STASH_BLOCK)
        limits = [*most_shards(matrix.rows.shape, of_rows), *most_shards(matrix.cols.shape, of_cols)]
        rank, taken = len(matrix.rows.shape), set[str]()
        if isinstance(prologue, SwiGLUGrad):  # A device holds both the gate and the up of its channels.
            limits[rank] = 1
        wanted = specs[0][:rank] + specs[0][len(specs[0]) - len(matrix.cols.shape) :]
        axes = [claim(sizes, taken, Dim(limit), wish).axes for limit, wish in zip(limits, wanted, strict=True)]
        dims = tuple(map(Dim, matrix.rows.shape + matrix.cols.shape, axes))
        return dataclasses.replace(self, matrices=(Matrix(side(sizes, dims[:rank]), side(sizes, dims[rank:])),))


@dataclasses.dataclass(frozen=True)
class Materialize(_OneMatrix):
    dtype: jnp.dtype
    request = None

    @property
    def results(self) -> Stored:
        return Stored(self.matrices[0], self.dtype)

    def run(self, backend: None, x: Input) -> Array:
        return x.prologue.value()


@dataclasses.dataclass(frozen=True)
class Cast(_OneMatrix):
    request: Request
    spec: QuantSpec
    rowwise: bool
    columnwise: bool
    count: bool = False  # Also gives the amax, and the counts for `health`.
    examples: int = 0  # How many of the rows' dimensions come from `vmap`.
    is_weight: bool = False

    def __call__(self, x: Input, lead: int) -> Quantized:
        rank = lead + len(self.matrices[0].rows.shape)
        known = (None if scalar is None else scalar.reshape((1,) * rank) for scalar in x[1:])
        return call(cast_p, self, lead, Input(x.prologue, *known))

    @property
    def results(self) -> Any:
        def copy(matrix: Matrix, block: Block, tensor: Block) -> QArray:
            stored: Any = Stored(matrix, jnp.uint8), *(Stored(matrix, jnp.float32, of) for of in (block, tensor))
            if self.spec.element is not None and not self.spec.pow2:
                return TwoLevel(stored[0], stored[1], block, self.spec.dtype, stored[2])
            return QArray(stored[0], stored[1], block, self.spec.dtype)

        (matrix,), tensors = self.matrices, self._tensor_blocks()
        blocks = self._copy_blocks()
        statistics: Any = [Stored(of, jnp.float32) if self.count else None for of in (Matrix(), _COUNTS)]
        return Quantized(
            copy(matrix, blocks[0], tensors[0]) if self.rowwise else None,
            copy(matrix.T, blocks[1], tensors[1]) if self.columnwise else None,
            *statistics,
        )

    def _tensor_blocks(self) -> tuple[Block, Block]:
        """How each copy holds a tensor's scale."""
        return PER_ROW if self.examples else PER_TENSOR, PER_TENSOR

    def _copy_blocks(self) -> tuple[Block, Block]:
        return self._tensor_blocks() if self.spec.block == PER_TENSOR else (self.spec.block, self.spec.block)

    def _blocks(self) -> Block:
        across, along = (max(size, 1) for size in self.spec.block)
        copies = [(across, along)] * self.rowwise + [(along, across)] * self.columnwise
        return math.lcm(*(rows for rows, _ in copies)), math.lcm(*(cols for _, cols in copies))

    def run(self, backend: Backend, x: Input) -> Any:
        (matrix,) = self.matrices
        caster = Caster(self.spec, backend, matrix, self.rowwise, self.columnwise, self.count, self.is_weight)
        made = caster(x, self.examples)
        copies = [copy and as_bytes(copy) for copy in made[:2]]
        if not self.count:
            return copies
        is_agreed = self.spec.block == PER_TENSOR and not self.examples
        axes = splitting(matrix.spec)
        return copies, made.amax if is_agreed else agree(made.amax, matrix.spec), lax.psum(made.counts, axes)


def _without_unused_results(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """XLA cannot take a result out of a kernel, so a copy that no GEMM reads must go before it is lowered."""
    eqn = next(item for item in rest if isinstance(item, JaxprEqn))  # JAX 0.12 passes more than this.
    op = eqn.params["op"]
    if any(used) and isinstance(op, Cast):
        tree = jax.tree.structure(op.results)
        rowwise, columnwise, *statistics = (any(jax.tree.leaves(part)) for part in jax.tree.unflatten(tree, used))
        count = any(statistics)
        if count and op.rowwise and op.columnwise:  # The counts are those of the rowwise copy.
            rowwise = True
        if rowwise or columnwise:
            parts = zip(jax.tree.unflatten(tree, eqn.outvars), (rowwise, columnwise, count, count), strict=True)
            kept = jax.tree.leaves([part for part, wanted in parts if wanted])
            op = dataclasses.replace(op, rowwise=rowwise, columnwise=columnwise, count=count)
            eqn = eqn.replace(outvars=kept, params=eqn.params | {"op": op})
    return [any(used)] * len(eqn.invars), eqn if any(used) else None


partial_eval.dce_rules[cast_p] = _without_unused_results
