"""The backend in plain `jax.numpy`. It defines the numerics that the kernels reproduce."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.operands import PER_ROW, PER_TENSOR, WHOLE, Block, Quantized, Scaled
from pallas_kernels.sources import Source

from .. import _formats as formats
from .._blocks import block_amax, spread
from .call import Call


def amax(source: Source) -> Array:
    """The largest magnitude, as a float32 scalar."""
    return formats.amax(source.value())


def axis_amax(source: Source) -> tuple[Array, Array]:
    """The largest magnitude of each row [m, 1] and of each column [n, 1]."""
    x = source.value()
    return formats.amax(x, 1)[:, None], formats.amax(x, 0)[:, None]


def quantize(source: Source, dtype: DTypeLike, scale: Array | None, scale_t: Array | None, *, count: bool) -> Quantized:
    """Casts with given scales: scalars, which are then equal, or [m, 1] and [n, 1]. None skips that orientation."""
    x = source.value()
    some_scale = scale_t if scale is None else scale
    assert some_scale is not None
    if some_scale.ndim == 0:
        return _quantize_symmetric(
            x, dtype, some_scale.reshape(1, 1), PER_TENSOR, scale is not None, scale_t is not None, count
        )
    direct = None if scale is None else _cast(x, dtype, scale, PER_ROW)
    transposed = None if scale_t is None else _cast(x.T, dtype, scale_t, PER_ROW)
    return _measured(x, direct, transposed, count)


def requantize(first: Quantized, needed: Array, source: Source, dtype: DTypeLike, scale: Array) -> Quantized:
    """`first` cast again with the scalar `scale` if `needed`. If not, `scale` is the one that `first` has.

    Kernels overwrite `first` in place, or return at once. Here XLA drops the first cast as unused.
    """
    scales = (None if copy is None else scale for copy in (first.direct, first.transposed))
    return quantize(source, dtype, *scales, count=first.counts is not None)._replace(amax=first.amax)


def quantize_blocks(
    source: Source, dtype: DTypeLike, block: Block, *, direct: bool, transposed: bool, count: bool
) -> Quantized:
    """Casts each block with a power-of-two scale from its own amax."""
    x = source.value()

    def scale_of(matrix: Array) -> Array:
        return formats.scale_for(block_amax(matrix, block), dtype, pow2=True)

    if block[0] == block[1]:
        return _quantize_symmetric(x, dtype, scale_of(x), block, direct, transposed, count)
    first = _cast(x, dtype, scale_of(x), block) if direct else None
    second = _cast(x.T, dtype, scale_of(x.T), block) if transposed else None
    return _measured(x, first, second, count)


def gemm(a: Scaled, b: Scaled, *, out_dtype: DTypeLike, promote: bool, tensor_cores: bool = False) -> Array:
    """`a @ b.T`, accumulated in float32. With `tensor_cores`, XLA is given the narrowest operands it can use."""
    if a.block[1] == b.block[1] == WHOLE:
        lhs, rhs = a.data, b.data
        a_scale, b_scale = (spread(x.scale, x.block, x.data.shape) for x in (a, b))
        if not tensor_cores:
            lhs, rhs = lhs.astype(jnp.bfloat16), rhs.astype(jnp.bfloat16)
    else:
        (lhs, a_scale), (rhs, b_scale) = _widen(a), _widen(b)
        if tensor_cores:  # exact for the recipes' scales, which are powers of two
            lhs, rhs = lhs.astype(jnp.bfloat16), rhs.astype(jnp.bfloat16)
    precision = lax.Precision.HIGHEST if promote else lax.Precision.DEFAULT
    product = lax.dot_general(lhs, rhs, (((1,), (1,)), ((), ())), precision, preferred_element_type=jnp.float32)
    # The product of the two scales can leave float32's range when the result does not, so the smaller goes first.
    # The select stops XLA from multiplying them together, and unlike a barrier it fuses.
    b_scale = b_scale.T
    smaller, larger = jnp.minimum(a_scale, b_scale), jnp.maximum(a_scale, b_scale)
    return (jnp.where(product == 0, product, product * smaller) * larger).astype(out_dtype)


@dataclasses.dataclass(frozen=True)
class Xla:
    """The functions above as a backend."""

    tensor_cores: bool

    name = "xla"
    amax = staticmethod(amax)
    axis_amax = staticmethod(axis_amax)
    quantize = staticmethod(quantize)
    requantize = staticmethod(requantize)
    quantize_blocks = staticmethod(quantize_blocks)

    def gemm(self, a: Scaled, b: Scaled, *, out_dtype: DTypeLike, promote: bool) -> Array:
        return gemm(a, b, out_dtype=out_dtype, promote=promote, tensor_cores=self.tensor_cores)

    def why_not(self, call: Call) -> None:
        return None


def _widen(x: Scaled) -> tuple[Array, Array]:
    """`x` as wide data times one scale for each row."""
    row_scale = formats.amax(x.scale, 1, keepdims=True)
    wide = x.data.astype(jnp.float32) * spread(x.scale / row_scale, x.block, x.data.shape)
    return wide, spread(row_scale, (x.block[0], WHOLE), x.data.shape)


def _cast(x: Array, dtype: DTypeLike, scale: Array, block: Block) -> Scaled:
    scaled = formats.divided(x.astype(jnp.float32), spread(scale, block, x.shape))
    return Scaled(formats.saturating_cast(scaled, dtype), scale, block)


def _quantize_symmetric(
    x: Array, dtype: DTypeLike, scale: Array, block: Block, direct: bool, transposed: bool, count: bool
) -> Quantized:
    """Square blocks give both orientations the same values."""
    copy = _cast(x, dtype, scale, block)
    flipped = Scaled(copy.data.T, scale.T, block) if transposed else None
    return _measured(x, copy, None, count)._replace(direct=copy if direct else None, transposed=flipped)


def _measured(x: Array, direct: Scaled | None, transposed: Scaled | None, count: bool) -> Quantized:
    """Adds the amax, and the counts of the direct copy, or of the transposed one if it is alone."""
    counts = None
    if count:
        wide, copy = (x.T, transposed) if direct is None else (x, direct)
        assert copy is not None
        magnitude = jnp.abs(wide.astype(jnp.float32))
        scaled = magnitude / spread(copy.scale, copy.block, wide.shape)
        finite = jnp.isfinite(magnitude)
        saturates_above, flushes_up_to = count_thresholds(copy.data.dtype)
        masks = (finite & (scaled > saturates_above), (magnitude > 0) & (scaled <= flushes_up_to), ~finite)
        counts = jnp.stack([jnp.sum(mask, dtype=jnp.float32) for mask in masks])
    return Quantized(direct, transposed, formats.amax(x), counts)


def count_thresholds(dtype: DTypeLike) -> tuple[float, float]:
    """Scaled magnitudes above the first count as saturated, and non-zero ones up to the second as flushed."""
    # A tensor's own amax can land one float32 step above the largest value.
    return formats.largest(dtype) * (1 + 2.0**-20), float(jnp.finfo(dtype).smallest_subnormal) / 2
