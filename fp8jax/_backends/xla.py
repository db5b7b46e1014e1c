"""The backend in plain `jax.numpy`. It defines the numerics that the kernels reproduce."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.blocks import PER_TENSOR, WHOLE, Block
from pallas_kernels.formula import round_to
from pallas_kernels.plans import Tiles
from pallas_kernels.prologues import Prologue
from pallas_kernels.scaling import saturated_and_flushed, smaller_first

from .._quant import formats
from .._quant.blocks import block_amax, spread
from .._quant.descriptors import Cast, Gemm
from .._quant.operand import Operand
from .._quant.qarray import QArray
from . import blackwell, xla_grouped
from .base import Backend

# Products of two values with the first scale are normal, and no FP8 value overflows with the second.
_SAFE_SCALES = 2.0**-48, 2.0**110


@dataclasses.dataclass(frozen=True, kw_only=True)
class Xla(Backend):
    """With `tensor_cores`, programs take the form that suits XLA's GPU compiler. The values are the same."""

    tensor_cores: bool
    scaled_dot: jnp.dtype | None = None  # Block scales go to Blackwell's tensor cores, with operands of this dtype.
    name: ClassVar[str] = "xla"

    def amax(self, source: Prologue, *blocks: Block) -> list[Array]:
        x = source.value()
        if blocks == (PER_TENSOR,):
            return [self._amax(x, (0, 1)).reshape(1, 1)]
        return [block_amax(x, blocks[0], self._amax), block_amax(x, blocks[1][::-1], self._amax).T]

    def _cast_blocks(self, cast: Cast, source: Prologue) -> Operand:
        x = source.value()
        amaxes = (block_amax(matrix, cast.spec.block, self._amax) for matrix in (x, x.T))
        return self._cast_with(cast, source, [formats.scale_for(amax, cast.spec.dtype, pow2=True) for amax in amaxes])

    def _cast_with(self, cast: Cast, source: Prologue, scales: Sequence[Array]) -> Operand:
        x, (block, other) = source.value(), cast.blocks
        rowwise = self._rounded(x, cast.spec.dtype, scales[0], block)
        if block == other == block[::-1]:  # Square blocks give both orientations the same values.
            columnwise = QArray(rowwise.data.T, rowwise.scale.T, block)
        else:
            columnwise = self._rounded(x.T, cast.spec.dtype, scales[1], other)
        counted = (x, rowwise) if cast.rowwise else (x.T, columnwise)
        return Operand(
            rowwise=rowwise if cast.rowwise else None,
            columnwise=columnwise if cast.columnwise else None,
            amax=self._amax(x, (0, 1)) if cast.count or block == PER_TENSOR else None,
            counts=self._counts(*counted) if cast.count else None,
            sums=x.sum(0, jnp.float32, keepdims=True) if cast.sums else None,
        )

    def _product(self, gemm: Gemm, a: QArray, b: QArray, offsets: Array | None, tiles: Tiles | None) -> Array:
        if offsets is None:
            return self._dense(a, b, gemm.out_dtype, gemm.promote)
        dtype = jnp.float32 if gemm.groups_along_k else gemm.out_dtype  # Along k, the tiles' products are added up.
        of_tile = functools.partial(self._dense, out_dtype=dtype, promote=gemm.promote)
        loop = xla_grouped.along_k if gemm.groups_along_k else xla_grouped.along_m
        return loop(of_tile, a, b, offsets, gemm.out_dtype)

    def _dense(self, a: QArray, b: QArray, out_dtype: DTypeLike, promote: bool) -> Array:
        """`a @ b.T`, accumulated in float32. With `tensor_cores`, XLA is given the narrowest operands it can use."""
        if self.scaled_dot is not None:
            product = blackwell.scaled_product(a, b, self.scaled_dot)
            if a.tensor_scale is not None and b.tensor_scale is not None:
                product = _scaled(product, a.tensor_scale, b.tensor_scale)
            return product.astype(out_dtype)
        if a.block[1] == b.block[1] == WHOLE:
            lhs, rhs = a.data, b.data
            a_scale, b_scale = (spread(x.scale, x.block, x.data.shape) for x in (a, b))
            if not self.tensor_cores:  # On a CPU, JAX 0.11.2 cannot run every product of bfloat16 into float32.
                lhs, rhs = lhs.astype(jnp.float32), rhs.astype(jnp.float32)
        else:
            (lhs, a_scale), (rhs, b_scale) = self._dequantized(a), self._dequantized(b)
            if self.tensor_cores:  # exact for the recipes' scales, which are powers of two
                lhs, rhs = lhs.astype(jnp.bfloat16), rhs.astype(jnp.bfloat16)
        precision = lax.Precision.HIGHEST if promote else lax.Precision.DEFAULT
        product = lax.dot_general(lhs, rhs, (((1,), (1,)), ((), ())), precision, preferred_element_type=jnp.float32)
        result = _scaled(product, a_scale, b_scale)
        # A kernel always rounds its result. On a GPU, `round_to` would keep XLA from fusing the cast into the GEMM.
        return result.astype(out_dtype) if self.tensor_cores else round_to(result, out_dtype)

    def _dequantized(self, x: QArray) -> tuple[Array, Array]:
        """`x` as float32 times one scale for each row, which is near 1 unless the row is at an end of the range.

        Scaling each row's largest block to 1 would flush its smallest, which may meet the other operand's largest.
        """
        if x.tensor_scale is not None:
            return x.data.astype(jnp.float32) * spread(x.scale, x.block, x.data.shape), x.tensor_scale
        largest = self._amax(x.scale, (1,))[:, None]
        exponent = formats.from_bits(formats.bits(largest) & (-1 << formats.MANTISSA_BITS))
        # Written as a product: XLA would rewrite the division below, a / (b / c), as a × c / b, which underflows.
        row_scale = largest * (1 / jnp.clip(exponent, *_SAFE_SCALES))
        values = x.data.astype(jnp.float32) * spread(x.scale / row_scale, x.block, x.data.shape)
        return values, spread(row_scale, (x.block[0], WHOLE), x.data.shape)

    def _rounded(self, x: Array, dtype: DTypeLike, scale: Array, block: Block) -> QArray:
        if not self.tensor_cores:  # On a CPU, XLA would compute the scale again in every loop that uses it.
            scale = lax.optimization_barrier(scale)
        scaled = formats.divided(x.astype(jnp.float32), spread(scale, block, x.shape))
        return QArray(formats.saturating_cast(scaled, dtype), scale, block)

    def _amax(self, x: Array, axes: tuple[int, ...]) -> Array:
        if self.tensor_cores:
            return formats.amax(x, axes)
        # As signed integers the largest positive value is on top, and as unsigned ones the most negative, if any.
        views = [lax.bitcast_convert_type(x.astype(jnp.float32), dtype) for dtype in (jnp.int32, jnp.uint32)]
        positive, negative = _reduce_together(lax.max, views, axes)
        return formats.from_bits(lax.max(positive, formats.magnitude_bits(formats.from_bits(negative))))

    def _counts(self, x: Array, copy: QArray) -> Array:
        magnitude = jnp.abs(x.astype(jnp.float32))
        scaled, finite = magnitude / spread(copy.scale, copy.block, x.shape), jnp.isfinite(magnitude)
        saturated, flushed = saturated_and_flushed(magnitude, scaled, copy.data.dtype)
        masks = finite & saturated, flushed, ~finite
        if self.tensor_cores or masks[0].size > np.iinfo(np.int32).max:
            return jnp.stack([jnp.sum(mask, dtype=jnp.float32) for mask in masks])
        sums = _reduce_together(lax.add, [mask.astype(jnp.int32) for mask in masks], (0, 1))
        return jnp.stack(sums).astype(jnp.float32)


def _scaled(product: Array, a_scale: Array, b_scale: Array) -> Array:
    # The product of the two scales can leave float32's range when the result does not, so the smaller goes first.
    # The select stops XLA from multiplying them together, and unlike a barrier it fuses.
    smaller, larger = smaller_first(a_scale, b_scale.T)
    return jnp.where(product == 0, product, product * smaller) * larger


def _reduce_together(op: Callable[[Array, Array], Array], arrays: list[Array], axes: tuple[int, ...]) -> list[Array]:
    """On a CPU, XLA fuses a reduction of several arrays into one loop. For one array it takes up to four."""
    zeros = [np.zeros((), array.dtype) for array in arrays]
    return lax.reduce(arrays, zeros, lambda first, second: list(map(op, first, second)), axes)
