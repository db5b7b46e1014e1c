"""The three kinds of operand (an array, a `QArray`, a prepared weight) in one form."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from pallas_kernels.blocks import PER_ROW, PER_TENSOR, WHOLE, Block
from pallas_kernels.prologues import Plain

from .._quant import formats
from .._quant.blocks import spread
from .._quant.qarray import QArray, Quantized, checked_array, full_block
from .._quant.recipes import GRADIENT, RHS, Recipe, block_of, quant_spec
from .._sharding.layout import Matrix, Sizes, Spec, flat, spec_of
from .._sharding.meshes import explicit_sizes, mesh_of, placed
from .cast import as_bytes
from .linear import Tensor


class Role(NamedTuple):
    """Which operand an array is, and which matrix it makes once its axes are in `order`."""

    tensor: int
    order: tuple[int, ...]
    rows_rank: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Prepared:
    """A weight with its FP8 copies, from `fp8jax.prepare`. Ops take it in place of the weight."""

    weight: Array
    copies: Quantized | None
    recipe: Recipe = dataclasses.field(metadata={"static": True})
    spec: Spec = dataclasses.field(metadata={"static": True})
    role: Role | None = dataclasses.field(default=None, metadata={"static": True})  # None for that of `prepare`

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.shape

    @property
    def ndim(self) -> int:
        return self.weight.ndim

    def with_weight(self, weight: Array) -> "Prepared":
        """The same copies, with `weight` as the array that gets the gradient. It must have the same values."""
        return dataclasses.replace(self, weight=weight)


OperandLike = ArrayLike | QArray | Prepared
Checked = Array | QArray | Prepared


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """An array in high precision, and the FP8 copies of it that exist already."""

    value: Any
    copies: Quantized | None = None
    spec: Spec = dataclasses.field(default=(), metadata={"static": True})  # the sharding that the copies were made in
    is_constant: bool = dataclasses.field(default=False, metadata={"static": True})

    def copies_for(self, sizes: Sizes, batch: Spec, matrix: Matrix) -> Quantized | None:
        """The copies, unless the op shards the array in another way."""

        def splits(spec: Spec) -> list[tuple[int, str]]:
            return [(i, axis) for i, axes in enumerate(spec) for axis in axes if sizes.get(axis, 1) > 1]

        return self.copies if splits(self.spec) == splits(batch + matrix.spec) else None

    @property
    def tensor(self) -> Tensor:
        return Tensor(Plain(self.value), self.copies)


def checked(x: OperandLike, name: str) -> Checked:
    return x if isinstance(x, QArray | Prepared) else checked_array(x, name)


def dtype_of(x: Checked) -> jnp.dtype:
    return jnp.dtype(x.orig_dtype if isinstance(x, QArray) else x.weight.dtype if isinstance(x, Prepared) else x.dtype)


def high_precision(x: Checked) -> Array:
    full = x.dequantize() if isinstance(x, QArray) else x.weight if isinstance(x, Prepared) else x
    return full.astype(jnp.float32) if full.dtype == jnp.float64 else full


def operand_of(x: Checked, order: Sequence[int], ranks: tuple[int, int], recipe: Recipe, tensor: int) -> Operand:
    """`x.transpose(order)`, whose batch and rows have `ranks`. Copies that no GEMM can read are left behind."""
    plain = Operand(high_precision(x).transpose(order), is_constant=isinstance(x, QArray))
    if not recipe.uses_fp8 or isinstance(x, jax.Array):
        return plain
    if isinstance(x, Prepared):
        same_cast = quant_spec(x.recipe, RHS)._replace(delay=None) == quant_spec(recipe, RHS)._replace(delay=None)
        role = x.role or Role(RHS, tuple(range(x.ndim)), 1)
        fits = same_cast and not ranks[0] and role == (tensor, tuple(order), ranks[1])
        return dataclasses.replace(plain, copies=x.copies, spec=x.spec) if fits else plain
    mesh = mesh_of(x)
    if any(explicit_sizes(mesh)[axis] > 1 for axis in flat(spec_of(x.data))):
        return plain
    rowwise, columnwise = _orientations(jax.tree.map(lambda leaf: placed(leaf, mesh, ()), x), order, *ranks)
    forward, backward = (columnwise, rowwise) if tensor == RHS else (rowwise, columnwise)
    gradient = block_of(recipe, GRADIENT)
    pair = (gradient, backward.block) if tensor == RHS else (backward.block, gradient)
    fits = has_kernel(*pair) and not quant_spec(recipe, tensor).hadamard
    # Scales that change with each element of the contraction cannot be applied outside the GEMM.
    usable = (forward if forward.block[1] != 1 else None, backward if fits else None)
    copies = Quantized(*(usable[::-1] if tensor == RHS else usable), formats.amax(x.dequantize()), None)
    return dataclasses.replace(plain, copies=lax.stop_gradient(copies))


def has_kernel(a: Block, b: Block) -> bool:
    """Whether some recipe's GEMM has operands with these blocks."""
    return {a, b} <= {PER_TENSOR, PER_ROW} or (a[0] == 1 and a[1] == b[1] > 1 and b[0] in (1, b[1]))


def _orientations(x: QArray, order: Sequence[int], batch_rank: int, rows_rank: int) -> tuple[QArray, QArray]:
    data, scale = x.data.transpose(order), x.scale.transpose(order)
    block = [full_block(x.block, x.ndim)[i] for i in order]
    batch, rows, cols = (
        range(batch_rank),
        range(batch_rank, batch_rank + rows_rank),
        range(batch_rank + rows_rank, x.ndim),
    )
    merged = []
    for group in (batch, rows, cols):
        blocks = [block[i] for i in group]
        if group is not batch and (len(blocks) == 1 or all(size == WHOLE for size in blocks)):
            merged.append(blocks[0] if blocks else WHOLE)
        else:  # Blocks over several dimensions are not blocks of the flattened one, so each element gets its scale.
            merged.append(1)
            shape = [data.shape[i] if i in group else scale.shape[i] for i in range(x.ndim)]
            scale = spread(scale, [block[i] if i in group else 1 for i in range(x.ndim)], shape)
            scale = jnp.broadcast_to(scale, shape)
    flip = (*batch, *cols, *rows)
    columnwise = QArray(data.transpose(flip), scale.transpose(flip), (merged[2], merged[1]))
    return as_bytes(QArray(data, scale, (merged[1], merged[2]))), as_bytes(columnwise)
