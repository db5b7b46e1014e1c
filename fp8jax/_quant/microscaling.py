"""Casts to 4 and 6 bits: MXFP4, MXFP6 and NVFP4. Each element is stored as the E4M3 byte of the same value."""

import hashlib
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from . import formats
from .blocks import block_amax, spread
from .descriptors import Cast
from .operand import Operand
from .qarray import QArray
from .recipes import QuantSpec

HADAMARD = 16
_SMALLEST_BLOCK_SCALE = float(jnp.finfo(formats.E4M3).smallest_subnormal)
_EXPONENT = -1 << formats.MANTISSA_BITS

TensorAmax = Callable[[Array], Array]
"""From the amaxes of a copy's blocks, the amaxes for its tensor scales: one, or one for each example or group."""


def cast_matrix(cast: Cast, x: Array, tensor_amaxes: Sequence[TensorAmax]) -> Operand:
    """`tensor_amaxes` has a function for the rowwise copy, and one for the columnwise copy."""
    x, spec = x.astype(jnp.float32), cast.spec
    keys: Sequence[Array | None] = list(jax.random.split(_key_for(x, spec.key))) if spec.stochastic else [None] * 2
    columns = rotated(x.T, spec.key) if spec.hadamard else x.T
    rowwise = quantize(x, spec, spec.block, tensor_amaxes[0], keys[0]) if cast.rowwise else None
    columnwise = quantize(columns, spec, spec.block, tensor_amaxes[1], keys[1]) if cast.columnwise else None
    counted = rowwise or columnwise
    counts = _counts(x if rowwise else columns, counted) if cast.count and counted else None
    return Operand(rowwise=rowwise, columnwise=columnwise, amax=formats.amax(x), counts=counts)


def quantize(
    x: Array, spec: QuantSpec, block: Sequence[int], tensor_amax: TensorAmax, key: Array | None = None
) -> QArray:
    """`block` has the rank of `x`. With a key, elements round at random, and NVFP4's scales round up."""
    assert spec.element is not None
    x, top = x.astype(jnp.float32), formats.largest(spec.element)
    amax, outer = block_amax(x, block), None
    if spec.pow2:  # The OCP's rule: the scaled amax has the format's largest exponent, and so may saturate.
        scale = _power_below(amax) * 2.0 ** (1 - jnp.finfo(spec.element).maxexp)
        whole = scale = jnp.where(jnp.isfinite(amax), jnp.maximum(scale, formats.MIN_SCALE), jnp.nan)
    else:
        largest = tensor_amax(amax)
        outer = formats.divided(largest, top * formats.largest(formats.E4M3))
        outer = jnp.where(jnp.isfinite(largest), jnp.maximum(outer, formats.MIN_SCALE / _SMALLEST_BLOCK_SCALE), jnp.nan)
        of_block = spread(
            outer, [size // count for size, count in zip(amax.shape, outer.shape, strict=True)], amax.shape
        )
        wanted = jnp.maximum(formats.divided(formats.divided(amax, top), of_block), _SMALLEST_BLOCK_SCALE)
        scale = _rounded(wanted, formats.E4M3, jnp.round if key is None else jnp.ceil)
        whole = scale * of_block

    def stochastic(steps: Array) -> Array:
        assert key is not None
        return jnp.floor(steps) + (jax.random.uniform(key, steps.shape, steps.dtype) < steps - jnp.floor(steps))

    scaled = formats.divided(x, spread(lax.optimization_barrier(whole), block, x.shape))
    data = _rounded(scaled, spec.element, jnp.round if key is None else stochastic).astype(spec.dtype)
    return QArray(data, scale, tuple(block), tensor_scale=outer)


def rotated(x: Array, key: tuple[int, ...]) -> Array:
    """Multiplies each 16 elements of a row by a Hadamard matrix with random signs, to spread an outlier over them.

    The matrix is orthogonal, so it cancels between the two operands of a GEMM. A short last block stays as it is.
    """
    length = x.shape[1] // HADAMARD * HADAMARD
    signs = 1.0 - 2 * np.unpackbits(np.frombuffer(hashlib.sha256(repr(key).encode()).digest(), np.uint8))[:HADAMARD]
    blocks = x[:, :length].reshape(-1, HADAMARD) * np.float32(signs / HADAMARD**0.5)[None]
    for _ in range(HADAMARD.bit_length() - 1):  # XLA fuses these butterflies into the cast. A GEMM would not fuse.
        even, odd = blocks[:, ::2], blocks[:, 1::2]
        blocks = jnp.concatenate([even + odd, even - odd], axis=1)
    return jnp.concatenate([blocks.reshape(len(x), length), x[:, length:]], axis=1)


def _key_for(x: Array, key: tuple[int, ...]) -> Array:
    """Folds a checksum of `x` into the recipe's key, so that each step and layer gets different random bits."""
    checksum = lax.bitcast_convert_type(x, jnp.uint32) * (2 * lax.iota(jnp.uint32, x.size).reshape(x.shape) + 1)
    mixed = (checksum ^ (checksum >> 16)).sum(dtype=jnp.uint32)
    return jax.random.fold_in(jax.random.wrap_key_data(jnp.array(key, jnp.uint32), impl="threefry2x32"), mixed)


def _power_below(magnitude: Array) -> Array:
    return formats.from_bits(formats.bits(magnitude) & _EXPONENT)


def _rounded(x: Array, dtype: DTypeLike, to_whole: Callable[[Array], Array]) -> Array:
    """Rounds to a value of `dtype`, held in float32. Large values saturate, and a NaN stays one."""
    limits = jnp.finfo(dtype)
    magnitude = jnp.minimum(jnp.abs(x), float(limits.max))
    step = jnp.maximum(_power_below(magnitude), float(limits.smallest_normal)) * float(limits.eps)
    return jnp.copysign(to_whole(magnitude / step) * step, x)


def _counts(x: Array, copy: QArray) -> Array:
    """These formats saturate and flush by design, so only a whole block that became zero counts as flushed."""
    is_lost = spread(block_amax(copy.data, copy.block) == 0, copy.block, x.shape) & (x != 0)
    return jnp.stack([jnp.float32(0), is_lost.sum(dtype=jnp.float32), (~jnp.isfinite(x)).sum(dtype=jnp.float32)])
