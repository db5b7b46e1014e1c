"""The quantized array, and how a high-precision array becomes one."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.blocks import WHOLE

from . import formats
from .blocks import block_amax, scale_shape, spread, whole_blocks


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QArray:
    """FP8 values with their scales: each block of `data`, times its entry of `scale`, approximates the original.

    It is a pytree, and a constant to autodiff.
    """

    data: Array
    scale: Array
    block: Any = dataclasses.field(default=None, metadata={"static": True})  # a size for each trailing axis, or None
    orig_dtype: DTypeLike = dataclasses.field(default=np.dtype("float32"), metadata={"static": True})
    # NVFP4 only: each of `scale` is a value of E4M3, and this float32 scale multiplies it.
    tensor_scale: Array | None = dataclasses.field(default=None, kw_only=True)
    # While `data` is held as bytes, the FP8 dtype that they encode.
    bytes_of: jnp.dtype | None = dataclasses.field(default=None, kw_only=True, metadata={"static": True})

    @property
    def format(self) -> jnp.dtype:
        return self.data.dtype if self.bytes_of is None else self.bytes_of

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def ndim(self) -> int:
        return self.data.ndim

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scale.nbytes

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> Array:
        """`data * scale`, computed in float32."""
        data = self.data.astype(jnp.float32)
        full = data * spread(with_one_level(self).scale, full_block(self.block, self.ndim), self.shape)
        # Rounding up can carry a value from the top of float32's range past it.
        top = formats.largest(jnp.float32)
        return lax.stop_gradient(jnp.where(jnp.isinf(data), full, jnp.clip(full, -top, top)).astype(dtype))


def with_one_level(x: QArray) -> QArray:
    """`x` with its tensor scale, if it has one, multiplied into the scales of its blocks."""
    return x if x.tensor_scale is None else dataclasses.replace(x, scale=x.scale * x.tensor_scale, tensor_scale=None)


def as_bytes(x: QArray) -> QArray:
    """The form of FP8 data between equations.

    On a CPU, XLA widens FP8 to 16 bits before a collective, and `scan` stacks it at three bytes an element.
    """
    return dataclasses.replace(x, data=lax.bitcast_convert_type(x.data, jnp.uint8), bytes_of=x.data.dtype)


def from_bytes(x: QArray) -> QArray:
    return dataclasses.replace(x, data=lax.bitcast_convert_type(x.data, x.format), bytes_of=None)


def quantize(
    x: ArrayLike,
    dtype: DTypeLike = formats.E4M3,
    *,
    block: Sequence[int] | None = None,
    pow2: bool = False,
    scale: ArrayLike | None = None,
) -> QArray:
    """Casts `x / scale` to FP8, rounding to nearest even. Finite values saturate; NaN and inf come out as NaN.

    Args:
        x: A floating-point array.
        dtype: `E4M3`, `E5M2` or one of the two FNUZ dtypes.
        block: The elements that share a scale, along the trailing axes; -1 is a whole axis. None gives one scale.
        pow2: Round each computed scale up to a power of two.
        scale: One scale, or one for each block. The default is `amax / finfo(dtype).max`, and at least 2⁻¹²⁶.

    >>> quantize(jnp.array([1.06, 1.07, 1000.0]), scale=1.0).dequantize().tolist()
    [1.0, 1.125, 448.0]
    """
    x = lax.stop_gradient(checked_array(x, "x"))
    dtype = formats.fp8_dtype(dtype)
    block = _checked_block(block, x.shape)
    sizes = full_block(block, x.ndim)
    full = whole_blocks(x, sizes).astype(jnp.float32)
    if scale is None:
        scale = formats.scale_for(block_amax(full, sizes), dtype, pow2)
    else:
        scale = _checked_scale(scale, scale_shape(x.shape, sizes))
        full = jnp.where(jnp.isinf(full), jnp.nan, full)
    data = formats.saturating_cast(formats.divided(full, spread(scale, sizes, x.shape)), dtype)
    return QArray(data, scale, block, x.dtype)


def full_block(block: tuple[int, ...] | None, ndim: int) -> tuple[int, ...]:
    return (WHOLE,) * ndim if block is None else (1,) * (ndim - len(block)) + block


def checked_array(x: ArrayLike, name: str) -> Array:
    x = jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(
            f"{name} is {x.dtype}, and FP8 has no complex form. Multiply its real and imaginary parts separately."
        )
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name} is {x.dtype}, but must be floating point. Convert it with .astype(jnp.bfloat16).")
    if x.dtype.itemsize < 2:
        raise TypeError(
            f"{name} is {x.dtype} with no scale. Pass a high-precision array, or a QArray from fp8jax.quantize."
        )
    return x


def _checked_block(block: Sequence[int] | None, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    if block is None:
        return None
    if not isinstance(block, Sequence) or not all(
        isinstance(size, numbers.Integral) and (size > 0 or size == WHOLE) for size in block
    ):
        raise ValueError(f"block must hold positive sizes, or -1 for a whole axis, such as (1, 128); got {block!r}.")
    if len(block) > len(shape):
        raise ValueError(f"block {tuple(block)} has more entries than an array of shape {shape} has axes.")
    return tuple(map(int, block))


def _checked_scale(given: ArrayLike, shape: tuple[int, ...]) -> Array:
    with jax.ensure_compile_time_eval():
        scale = jnp.asarray(given, jnp.float32)
        if not isinstance(scale, jax.core.Tracer) and (scale <= 0).any():
            raise ValueError("scale must be positive. Leave it out to take it from the data.")
    if scale.size != 1 and scale.shape != shape:
        raise ValueError(f"scale has shape {scale.shape}. Give one number, or one for each block: shape {shape}.")
    scale = jnp.broadcast_to(scale.reshape(()), shape) if scale.size == 1 else scale
    return lax.stop_gradient(jnp.where(scale > 0, scale, jnp.nan))


def rows_of(x: QArray, rows: range) -> QArray:
    """Some rows of a matrix. They must be whole blocks."""

    def cut(leaf: Array) -> Array:
        height = -(-len(x.data) // len(leaf))
        return leaf if len(leaf) == 1 else leaf[rows.start // height : rows.stop // height]

    return jax.tree.map(cut, x)
