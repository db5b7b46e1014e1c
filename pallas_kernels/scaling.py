"""The arithmetic of scales, for `xla` too, in operations that every Pallas backend can lower."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

MIN_SCALE = 2.0**-126
_FAR_BELOW = 2.0**-6  # an amax this far under the history wastes too much of FP8's range
_ONE = 127 << 23  # the bits of 1.0
_MANTISSA = (1 << 23) - 1
_FIELD_BITS = 8

# PTX for $1 / $2, given the reciprocal $3: one Newton step gives the rounded quotient, with no slow path.
# $1 is first limited to $4, so that the step cannot overflow. The signs are arranged to keep that of a zero.
QUOTIENT = """{
.reg .f32 x, q, e;
min.NaN.xorsign.abs.f32 x, $1, $4;
mul.rn.f32 q, x, $3;
neg.f32 x, x;
fma.rn.f32 e, q, $2, x;
neg.f32 e, e;
fma.rn.f32 $0, e, $3, q;
}"""
BEYOND_FP8 = 2.0**16
RECIPROCAL = "rcp.approx.f32 $0, $1;"


def magnitude_bits(x: Array) -> Array:
    """Integers that order as |x| does, with NaN on top: a float maximum may drop a NaN, an integer one cannot."""
    return lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32) & 0x7FFFFFFF


def clipped(x: Array, dtype: DTypeLike) -> Array:
    """Into the range of `dtype`, as a GPU's conversion to it would be."""
    return jnp.clip(x, -float(jnp.finfo(dtype).max), float(jnp.finfo(dtype).max))


def pow2_scale(amax: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """The smallest normal power of two that brings `amax` into range, and its reciprocal. NaN unless it is finite."""
    # Subtracting exponents is exact; a division could round across a power of two.
    top = int(jnp.finfo(dtype).max.astype("float32").view("int32")) - _ONE
    bits = jnp.maximum((lax.bitcast_convert_type(amax, jnp.int32) - top + _MANTISSA) & ~_MANTISSA, _MANTISSA + 1)
    scale, reciprocal = (
        jnp.where(amax < jnp.inf, lax.bitcast_convert_type(x, jnp.float32), jnp.nan) for x in (bits, 2 * _ONE - bits)
    )
    return scale, reciprocal


def divided(x: Array, divisor: ArrayLike) -> Array:
    """A true division. XLA would multiply by the rounded reciprocal of a constant or broadcast divisor."""
    return x / jnp.where(jnp.isnan(x), x, divisor)


def scale_for(amax: Array, dtype: DTypeLike, pow2: bool, divide: Callable[[Array, float], Array] = divided) -> Array:
    """The scale that maps `amax` into the range of `dtype`. It is NaN where `amax` is not finite."""
    if pow2:
        return pow2_scale(amax, dtype)[0]
    return jnp.where(amax < jnp.inf, jnp.maximum(divide(amax, float(jnp.finfo(dtype).max)), MIN_SCALE), jnp.nan)


@dataclasses.dataclass(frozen=True)
class TensorScaling:
    """How a tensor's one scale follows from its amax, from a guess at it, or from both."""

    dtype: jnp.dtype
    pow2: bool
    margin: float = 0  # This and the next are those of `DelayedScaling`.
    rescale: bool = False
    divide: Callable[[Array, float], Array] = divided

    def scale(self, amax: Array | None, guess: Array | None) -> Array:
        if guess is None:
            assert amax is not None
            return scale_for(amax, self.dtype, self.pow2, self.divide)
        if amax is None:
            return self.scale(self.with_margin(guess), None)
        return jnp.where(self.is_wrong(amax, guess), self.scale(amax, None), self.scale(None, guess))

    def with_margin(self, guess: Array) -> Array:
        return jnp.minimum(guess * 2.0**self.margin, float(jnp.finfo(jnp.float32).max))

    def is_wrong(self, amax: Array, guess: Array) -> Array:
        wrong = (guess == 0) | ~(amax < jnp.inf)
        if self.rescale:
            wrong |= amax > self.scale(None, guess) * float(jnp.finfo(self.dtype).max)
            wrong |= (amax > 0) & (amax < guess * _FAR_BELOW)
        return wrong


def saturated_and_flushed(magnitude: Array, scaled: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """Which magnitudes, once `scaled`, are beyond the range of `dtype`, and which it rounds to zero."""
    limits = jnp.finfo(dtype)
    # A tensor's own amax can land one float32 step above the largest value.
    saturated = scaled > float(limits.max) * (1 + 2.0**-20)
    return saturated, (magnitude > 0) & (scaled <= float(limits.smallest_subnormal) / 2)


def row_counts(x: Array, scaled: Array, dtype: DTypeLike) -> list[Array]:
    """For each row of up to 255 elements: how many saturate, are flushed to zero, and are not finite."""
    magnitude = jnp.abs(x)
    saturated, flushed = saturated_and_flushed(magnitude, jnp.abs(scaled), dtype)
    # The three counts are fields of one sum, which float32 holds exactly.
    marks = jnp.where(saturated, 1.0, jnp.where(flushed, 2.0**_FIELD_BITS, 0.0))
    total = jnp.where(magnitude < jnp.inf, marks, 2.0 ** (2 * _FIELD_BITS)).sum(1).astype(jnp.int32)
    return [((total >> (field * _FIELD_BITS)) & (2**_FIELD_BITS - 1)).astype(jnp.float32) for field in range(3)]


def smaller_first(a: Array, b: Array) -> tuple[Array, Array]:
    """Triton's minimum and maximum would both drop a NaN."""
    return jnp.where(a < b, a, b), jnp.where(a < b, b, a)


@dataclasses.dataclass(frozen=True)
class Products:
    """Multiplying by two scales, on a GPU or in an interpreter, where the CPU flushes subnormals to zero."""

    interpret: bool

    def times(self, x: Array, *factors: Array) -> Array:
        """Multiplies from left to right. XLA would multiply the factors first, and their product can underflow."""
        for factor in factors:
            x = lax.optimization_barrier(x * factor) if self.interpret else x * factor
        return x

    def add_scaled(self, total: Array, x: Array, a_scale: Array, b_scale: Array) -> Array:
        """`total + x * a_scale * b_scale`. On the GPU, subnormals hold the product of two tiny scales."""
        if self.interpret:
            return total + self.times(x, *smaller_first(a_scale, b_scale))
        return total + x * (a_scale * b_scale)
