"""The backend in plain `jax.numpy`. It defines the numerics that the kernels reproduce."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.blocks import GROUP_ROWS, PER_ROW, PER_TENSOR, WHOLE, Block
from pallas_kernels.prologues import Prologue, round_to
from pallas_kernels.scaling import saturated_and_flushed, smaller_first

from .._quant import formats
from .._quant.blocks import block_amax, spread
from .._quant.microscaling import TwoLevel
from .._quant.qarray import QArray, Quantized
from . import blackwell, xla_grouped
from .call import Call
from .per_tensor import TensorCast, in_passes

# Products of two values with the first scale are normal, and no FP8 value overflows with the second.
_SAFE_SCALES = 2.0**-48, 2.0**110


@dataclasses.dataclass(frozen=True)
class Xla:
    """With `tensor_cores`, programs take the form that suits XLA's GPU compiler. The values are the same."""

    tensor_cores: bool
    scaled_dot: jnp.dtype | None = None  # Block scales go to Blackwell's tensor cores, with operands of this dtype.
    name: ClassVar[str] = "xla"

    def why_not(self, call: Call) -> None:
        return None

    def amax(self, prologue: Prologue) -> Array:
        """The largest magnitude, as a float32 scalar."""
        return self._amax(prologue.value(), (0, 1))

    def axis_amax(self, prologue: Prologue) -> tuple[Array, Array]:
        """The largest magnitude of each row [m, 1] and of each column [n, 1]."""
        x = prologue.value()
        return self._amax(x, (1,))[:, None], self._amax(x, (0,))[:, None]

    def quantize(
        self, prologue: Prologue, dtype: DTypeLike, scale: Array | None, scale_t: Array | None, *, count: bool
    ) -> Quantized:
        """Casts with given scales: scalars, which are then equal, or [m, 1] and [n, 1]. None skips that orientation."""
        x = prologue.value()
        some_scale = scale_t if scale is None else scale
        assert some_scale is not None
        if some_scale.ndim == 0:
            return self._quantize_symmetric(
                x, dtype, some_scale.reshape(1, 1), PER_TENSOR, scale is not None, scale_t is not None, count
            )
        rowwise = None if scale is None else self._cast(x, dtype, scale, PER_ROW)
        columnwise = None if scale_t is None else self._cast(x.T, dtype, scale_t, PER_ROW)
        return self._measured(x, rowwise, columnwise, count)

    def requantize(
        self, first: Quantized, needed: Array, prologue: Prologue, dtype: DTypeLike, scale: Array
    ) -> Quantized:
        """`first` cast again with the scalar `scale` if `needed`. If not, `scale` is the one that `first` has.

        Kernels overwrite `first` in place, or return at once. Here XLA drops the first cast as unused.
        """
        scales = (None if copy is None else scale for copy in (first.rowwise, first.columnwise))
        return self.quantize(prologue, dtype, *scales, count=first.counts is not None)._replace(amax=first.amax)

    def quantize_tensor(
        self, prologue: Prologue, cast: TensorCast, amax: Array | None, guess: Array | None
    ) -> Quantized:
        """Finds one scale and casts with it. The scalars `amax` and `guess` are what is known beforehand."""
        return in_passes(self, prologue, cast, amax, guess)

    def quantize_blocks(
        self, prologue: Prologue, dtype: DTypeLike, block: Block, *, rowwise: bool, columnwise: bool, count: bool
    ) -> Quantized:
        """Casts each block with a power-of-two scale from its own amax."""
        x = prologue.value()

        def scale_of(matrix: Array) -> Array:
            return formats.scale_for(block_amax(matrix, block, self._amax), dtype, pow2=True)

        if block[0] == block[1]:
            return self._quantize_symmetric(x, dtype, scale_of(x), block, rowwise, columnwise, count)
        first = self._cast(x, dtype, scale_of(x), block) if rowwise else None
        second = self._cast(x.T, dtype, scale_of(x.T), block) if columnwise else None
        return self._measured(x, first, second, count)

    def gemm(self, a: QArray, b: QArray, *, out_dtype: DTypeLike, promote: bool) -> Array:
        """`a @ b.T`, accumulated in float32. With `tensor_cores`, XLA is given the narrowest operands it can use."""
        if self.scaled_dot is not None:
            product = blackwell.scaled_product(a, b, self.scaled_dot)
            if isinstance(a, TwoLevel) and isinstance(b, TwoLevel):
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

    def tile_amax(self, prologue: Prologue) -> tuple[Array, Array]:
        """The largest magnitude of each row [m, 1], and of each column in each tile of rows [n, tiles]."""
        x = prologue.value()
        return self._amax(x, (1,))[:, None], block_amax(x, (GROUP_ROWS, 1), self._amax).T

    def quantize_tiles(
        self, prologue: Prologue, dtype: DTypeLike, scale: Array | None, scale_t: Array | None, *, count: bool
    ) -> Quantized:
        """Casts with given scales, shaped as `tile_amax` gives them. None skips that orientation."""
        x = prologue.value()
        rowwise = None if scale is None else self._cast(x, dtype, scale, PER_ROW)
        columnwise = None if scale_t is None else self._cast(x.T, dtype, scale_t, (1, GROUP_ROWS))
        return self._measured(x, rowwise, columnwise, count)

    def gemm_along_m(self, a: QArray, b: QArray, offsets: Array, *, out_dtype: DTypeLike, promote: bool) -> Array:
        """Each group's aligned rows of `a`, times its matrix of `b` transposed. Rows past the last group are zero."""
        product = functools.partial(self.gemm, out_dtype=out_dtype, promote=promote)
        return xla_grouped.along_m(product, a, b, offsets, out_dtype)

    def gemm_along_k(
        self, a: QArray, b: QArray, offsets: Array, *, out_dtype: DTypeLike, promote: bool, per_group: bool
    ) -> Array:
        """`a @ b.T` over each group's aligned columns. With `per_group`, a group's tiles all have the same scales."""
        product = functools.partial(self.gemm, out_dtype=jnp.float32, promote=promote)
        return xla_grouped.along_k(product, a, b, offsets, out_dtype)

    def _dequantized(self, x: QArray) -> tuple[Array, Array]:
        """`x` as float32 times one scale for each row, which is near 1 unless the row is at an end of the range.

        To bring every row's largest block to 1 would flush its smallest, which may meet the other operand's largest.
        """
        if isinstance(x, TwoLevel):
            return x.data.astype(jnp.float32) * spread(x.scale, x.block, x.data.shape), x.tensor_scale
        largest = self._amax(x.scale, (1,))[:, None]
        exponent = formats.from_bits(formats.bits(largest) & (-1 << formats.MANTISSA_BITS))
        # A product, since XLA would turn a / (b / c) below into a × c / b, which underflows.
        row_scale = largest * (1 / jnp.clip(exponent, *_SAFE_SCALES))
        values = x.data.astype(jnp.float32) * spread(x.scale / row_scale, x.block, x.data.shape)
        return values, spread(row_scale, (x.block[0], WHOLE), x.data.shape)

    def _cast(self, x: Array, dtype: DTypeLike, scale: Array, block: Block) -> QArray:
        if not self.tensor_cores:  # A CPU would work the scale out again in every loop that uses it.
            scale = lax.optimization_barrier(scale)
        scaled = formats.divided(x.astype(jnp.float32), spread(scale, block, x.shape))
        return QArray(formats.saturating_cast(scaled, dtype), scale, block)

    def _quantize_symmetric(
        self, x: Array, dtype: DTypeLike, scale: Array, block: Block, rowwise: bool, columnwise: bool, count: bool
    ) -> Quantized:
        """Square blocks give both orientations the same values."""
        copy = self._cast(x, dtype, scale, block)
        flipped = QArray(copy.data.T, copy.scale.T, block) if columnwise else None
        return self._measured(x, copy, None, count)._replace(rowwise=copy if rowwise else None, columnwise=flipped)

    def _measured(self, x: Array, rowwise: QArray | None, columnwise: QArray | None, count: bool) -> Quantized:
        """Adds the amax where it is read, and the counts of the rowwise copy, or else of the columnwise one."""
        counts = None
        if count:
            values, copy = (x.T, columnwise) if rowwise is None else (x, rowwise)
            assert copy is not None
            magnitude = jnp.abs(values.astype(jnp.float32))
            scaled, finite = magnitude / spread(copy.scale, copy.block, values.shape), jnp.isfinite(magnitude)
            saturated, flushed = saturated_and_flushed(magnitude, scaled, copy.data.dtype)
            counts = self._count((finite & saturated, flushed, ~finite))
        is_read = count or any(copy is not None and copy.block == PER_TENSOR for copy in (rowwise, columnwise))
        return Quantized(rowwise, columnwise, self._amax(x, (0, 1)) if is_read else None, counts)  # type: ignore[arg-type]

    def _amax(self, x: Array, axes: tuple[int, ...]) -> Array:
        if self.tensor_cores:
            return formats.amax(x, axes)
        # As signed integers the largest positive value is on top, and as unsigned ones the most negative, if any.
        views = [lax.bitcast_convert_type(x.astype(jnp.float32), dtype) for dtype in (jnp.int32, jnp.uint32)]
        positive, negative = _reduce_together(lax.max, views, axes)
        return formats.from_bits(lax.max(positive, formats.magnitude_bits(formats.from_bits(negative))))

    def _count(self, masks: Sequence[Array]) -> Array:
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
    """On a CPU this is one loop. A lone array would be written out first, and then reduced in up to three more."""
    zeros = [np.zeros((), array.dtype) for array in arrays]
    return lax.reduce(arrays, zeros, lambda first, second: list(map(op, first, second)), axes)
