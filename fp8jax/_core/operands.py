"""From what users pass to an op (an array, a `QArray` or a prepared weight) to an `Operand`."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from pallas_kernels.blocks import PER_ROW, PER_TENSOR, WHOLE, Block

from .._quant import formats
from .._quant.blocks import spread
from .._quant.operand import Operand, Prepared, Role
from .._quant.qarray import QArray, as_bytes, checked_array, full_block
from .._quant.recipes import GRADIENT, RHS, Recipe, quant_spec
from .._sharding.layout import flat, spec_of
from .._sharding.meshes import explicit_sizes, mesh_of, reshard

OperandLike = ArrayLike | QArray | Prepared
Checked = Array | QArray | Prepared


def checked(x: OperandLike, name: str) -> Checked:
    return x if isinstance(x, QArray | Prepared) else checked_array(x, name)


def dtype_of(x: Checked) -> jnp.dtype:
    return jnp.dtype(x.orig_dtype if isinstance(x, QArray) else x.weight.dtype if isinstance(x, Prepared) else x.dtype)


def high_precision(x: Checked) -> Array:
    full = x.dequantize() if isinstance(x, QArray) else x.weight if isinstance(x, Prepared) else x
    return full.astype(jnp.float32) if full.dtype == jnp.float64 else full


def operand_of(x: Checked, role: Role, recipe: Recipe, batch_rank: int = 0) -> Operand:
    """`x` in that role, after `batch_rank` batch dimensions. Copies that no GEMM can read are left behind."""
    plain = Operand.of(high_precision(x).transpose(role.order))
    plain = dataclasses.replace(plain, is_constant=isinstance(x, QArray))
    if not recipe.uses_fp8 or isinstance(x, jax.Array):
        return plain
    if isinstance(x, Prepared):
        same_cast = quant_spec(x.recipe, RHS)._replace(delay=None) == quant_spec(recipe, RHS)._replace(delay=None)
        if not same_cast or batch_rank != x.batch_rank or role != (x.role or weight_role(x.ndim)):
            return plain
        return dataclasses.replace(
            plain, rowwise=x.rowwise, columnwise=x.columnwise, amax=x.amax, counts=x.counts, layer=x.layer, spec=x.spec
        )
    mesh, is_weight = mesh_of(x), role.tensor == RHS
    if any(explicit_sizes(mesh)[axis] > 1 for axis in flat(spec_of(x.data))):
        return plain
    x = lax.stop_gradient(jax.tree.map(lambda leaf: reshard(leaf, mesh, ()), x))
    rowwise, columnwise = _orientations(x, role.order, batch_rank, role.rows_rank)
    forward, backward = (columnwise, rowwise) if is_weight else (rowwise, columnwise)
    gradient = quant_spec(recipe, GRADIENT).block
    fits = has_kernel(*((gradient, backward.block) if is_weight else (backward.block, gradient)))
    # Scales that change with each element of the contraction cannot be applied outside the GEMM.
    usable = [forward if forward.block[1] != 1 else None]
    usable.insert(0 if is_weight else 1, backward if fits and not quant_spec(recipe, role.tensor).hadamard else None)
    return dataclasses.replace(plain, rowwise=usable[0], columnwise=usable[1], amax=formats.amax(x.dequantize()))


def weight_role(ndim: int) -> Role:
    """The role of a weight whose first axis, after any batch, is the contraction."""
    return Role(tensor=RHS, order=tuple(range(ndim)), rows_rank=1)


def has_kernel(a: Block, b: Block) -> bool:
    """Whether some recipe's GEMM has operands with these blocks."""
    return {a, b} <= {PER_TENSOR, PER_ROW} or (a[0] == 1 and a[1] == b[1] > 1 and b[0] in (1, b[1]))


def _orientations(x: QArray, order: Sequence[int], batch_rank: int, rows_rank: int) -> tuple[QArray, QArray]:
    """The rowwise and the columnwise copy of `x.transpose(order)`, with blocks over its flattened rows and columns."""
    data, scale = x.data.transpose(order), x.scale.transpose(order)
    block = [full_block(x.block, x.ndim)[i] for i in order]
    middle = batch_rank + rows_rank
    batch, rows, cols = range(batch_rank), range(batch_rank, middle), range(middle, x.ndim)
    flattened = []
    for dims in (batch, rows, cols):
        *outer, last = [block[i] for i in dims] or [WHOLE]
        is_in_rows_of_blocks = set(outer) == {1} and last > 0 and data.shape[dims[-1]] % last == 0
        if dims is not batch and (not outer or {*outer, last} == {WHOLE} or is_in_rows_of_blocks):
            flattened.append(last)
        else:  # These blocks are not blocks of the flattened dimension, so each element gets its own scale.
            flattened.append(1)
            shape = [data.shape[i] if i in dims else scale.shape[i] for i in range(x.ndim)]
            scale = spread(scale, [block[i] if i in dims else 1 for i in range(x.ndim)], shape)
            scale = jnp.broadcast_to(scale, shape)
    flip = (*batch, *cols, *rows)
    columnwise = QArray(data.transpose(flip), scale.transpose(flip), (flattened[2], flattened[1]))
    return as_bytes(QArray(data, scale, (flattened[1], flattened[2]))), as_bytes(columnwise)
