"""Choosing a kernel's scales and roundings so that its outputs on known inputs change least.

With `gram = xᵀx`, a kernel's error `e` changes the outputs by `trace(eᵀ gram e)`. Two steps shrink that. Each output
feature takes the scale that suits its weights on the largest inputs. Then the rows are rounded one at a time, and each
makes up for the errors of those before it, as in GPTQ (arXiv 2210.17323).
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.blocks import WHOLE

from .._quant import formats
from .._quant.blocks import spread
from .._quant.qarray import QArray
from .geometry import Geometry

_SCALES_TRIED = 32  # between two powers of two. BF16 holds each exactly, and some loaders keep scales in BF16.
_DAMPING = 0.05  # A sample's correlations are partly chance.
# As a share of its column's RMS. Without a limit, the weights of an input that the sample kept small would move far.
_LARGEST_SHIFT = 1 / 8
_ROWS_AT_ONCE = 128


def gram_of(x: Array, contracting: tuple[int, ...]) -> Array:
    """`xᵀx` [k, k], where the axes `contracting`, in that order, make k."""
    tokens = tuple(axis for axis in range(x.ndim) if axis not in contracting)
    x = _replicated(x).astype(jnp.float32).transpose(*tokens, *contracting)
    rows = x.reshape(-1, math.prod(x.shape[len(tokens) :]))
    return rows.T @ rows


def fitted(kernel: Array, nearest: QArray, grams: Array, geometry: Geometry) -> QArray:
    """An improved `nearest`, the plain rounding of a dense kernel. `grams` has a row for each layer of a stack.

    Experts are fitted one by one. A layer's row is one matrix for them all, or one for each.
    """
    stack, grams = geometry.stack_axes(kernel.shape), grams.reshape(-1, *grams.shape[-2:])
    if geometry.is_routed:
        stack, geometry = (*stack, len(stack)), Geometry(geometry.shape[1:])
    data, scale = _fit_stack(kernel, nearest, grams, geometry, stack)
    if any(jax.typeof(kernel).sharding.spec) or len(kernel.devices()) > 1:
        data, scale = jax.device_put((data, scale), (nearest.data.sharding, nearest.scale.sharding))
    return QArray(data, scale, nearest.block, nearest.orig_dtype)


def _replicated(x: Array) -> Array:
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


@functools.partial(jax.jit, static_argnums=(3, 4))
def _fit_stack(
    kernel: Array, nearest: QArray, grams: Array, geometry: Geometry, stack: tuple[int, ...]
) -> tuple[Array, Array]:
    assert nearest.block is not None
    block, dtype = [size for axis, size in enumerate(nearest.block) if axis not in stack], nearest.data.dtype
    by_feature = all(size == (WHOLE if axis in geometry.contracting else 1) for axis, size in enumerate(block))
    front = range(len(stack))

    def layers(x: Array) -> Array:
        x = jnp.moveaxis(_replicated(x), stack, front)
        return x.reshape(-1, *x.shape[len(stack) :])

    def stacked(x: Array) -> Array:
        return jnp.moveaxis(x.reshape(*(kernel.shape[axis] for axis in stack), *x.shape[1:]), front, stack)

    def fit_layer(layer: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        weight, scale, index = layer
        gram = _damped(grams[index])
        matrix = weight.astype(jnp.float32).reshape(len(gram), -1)
        if by_feature:
            scale = _best_scales(matrix, jnp.diag(gram), dtype).reshape(scale.shape)
        scales = jnp.broadcast_to(spread(scale, block, weight.shape), weight.shape).reshape(matrix.shape)
        return _round_in_turn(matrix, scales, gram, dtype).reshape(weight.shape), scale

    count = math.prod(kernel.shape[axis] for axis in stack)
    with jax.default_matmul_precision("highest"):
        indices = jnp.arange(count) // (count // len(grams))
        data, scale = lax.map(fit_layer, (layers(kernel), layers(nearest.scale), indices))
    return stacked(data), stacked(scale)


def _damped(gram: Array) -> Array:
    """Adds to the diagonal, so that the weights of an input that the sample hardly used stay near their values."""
    energy = jnp.diag(gram)
    typical = jnp.nan_to_num(jnp.nanmedian(jnp.where(energy > 0, energy, jnp.nan)), nan=1.0)
    return gram / typical + _DAMPING * jnp.diag(energy / typical + 1)


def _rounded(weights: Array, scales: Array, dtype: DTypeLike) -> Array:
    return formats.saturating_cast(weights / scales, dtype)


def _best_scales(matrix: Array, energy: Array, dtype: DTypeLike) -> Array:
    """For each column, the scale with the least error when row i counts `energy[i]` times. None of them saturates."""
    amax = formats.amax(matrix, 0, keepdims=True)
    unit = formats.scale_for(amax, dtype, pow2=True)

    def tried(mantissa: Array) -> tuple[Array, Array]:
        scale = mantissa * formats.scale_for(amax / mantissa, dtype, pow2=True)
        error = (_rounded(matrix, scale, dtype).astype(jnp.float32) * scale - matrix) / unit
        return scale[0], energy @ (error * error)

    scales, costs = lax.map(tried, 1 + jnp.arange(_SCALES_TRIED, dtype=jnp.float32) / _SCALES_TRIED)
    return jnp.take_along_axis(scales, costs.argmin(0)[None], 0)


def _round_in_turn(matrix: Array, scales: Array, gram: Array, dtype: DTypeLike) -> Array:
    """The rows with the largest inputs go first, while the most rows are left to make up for them."""
    (k, n), order = matrix.shape, jnp.argsort(jnp.diag(gram), descending=True)
    # gram = Fᵀ D F with F unit lower triangular, so row i is best rounded from matrix[i] + F[i, :i] @ errors[:i].
    factor = jnp.linalg.cholesky(gram[order[::-1]][:, order[::-1]])
    feedback = (factor / jnp.diag(factor)[None]).T[::-1, ::-1]
    limit = _LARGEST_SHIFT * jnp.sqrt(jnp.mean(matrix * matrix, 0))
    extra = (0, -k % _ROWS_AT_ONCE)
    feedback = jnp.pad(feedback, (extra, extra))
    matrix, scales = (jnp.pad(x[order], (extra, (0, 0)), mode="edge") for x in (matrix, scales))

    def round_rows(errors: Array, start: Array) -> tuple[Array, Array]:
        weights, scale, from_all = (
            lax.dynamic_slice_in_dim(x, start, _ROWS_AT_ONCE) for x in (matrix, scales, feedback)
        )
        from_these = lax.dynamic_slice_in_dim(from_all, start, _ROWS_AT_ONCE, axis=1)
        shifts = from_all @ errors

        def round_row(recent: Array, i: Array) -> tuple[Array, Array]:
            data = _rounded(weights[i] + jnp.clip(shifts[i] + from_these[i] @ recent, -limit, limit), scale[i], dtype)
            return recent.at[i].set(weights[i] - data.astype(jnp.float32) * scale[i]), data.astype(jnp.float32)

        recent, data = lax.scan(round_row, jnp.zeros_like(weights), jnp.arange(_ROWS_AT_ONCE))
        return lax.dynamic_update_slice_in_dim(errors, recent, start, 0), data

    _, data = lax.scan(round_rows, jnp.zeros_like(matrix), jnp.arange(0, len(matrix), _ROWS_AT_ONCE))
    return data.reshape(-1, n)[jnp.argsort(order)].astype(dtype)
