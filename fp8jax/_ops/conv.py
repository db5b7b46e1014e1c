"""Convolution as a `dot_general` over patches, so that all three of its passes are FP8 GEMMs."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from .._core import operands
from .._core.operands import Checked, OperandLike
from .._quant.qarray import QArray, full_block
from .._quant.recipes import Recipe
from .._quant.state import ScaleState
from .._sharding.meshes import OutSharding
from .einsum import reordered
from .matmul import dot_general


class _Window(NamedTuple):
    """How the kernel moves along one spatial axis."""

    taps: int
    positions: int
    stride: int
    tap_spacing: int
    padding: tuple[int, int, int]  # before, after and between the input's elements


def conv_general_dilated(
    lhs: OperandLike,
    rhs: OperandLike,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    *,
    recipe: Recipe | str | None = None,
    state: ScaleState | None = None,
    backend: str = "auto",
) -> Array:
    """`lax.conv_general_dilated` in FP8, forward and backward. See `dot_general` for the last arguments.

    A 1×1 convolution is a plain matmul. A larger one first copies its input once for each tap of the kernel, and keeps
    that copy, in FP8, for the backward pass.

    >>> conv_general_dilated(jnp.ones((1, 1, 4)), jnp.ones((1, 1, 3)), (1,), "SAME", recipe="block").tolist()
    [[[2.0, 3.0, 3.0, 2.0]]]
    """
    x, w = operands.checked(lhs, "lhs"), operands.checked(rhs, "rhs")
    geometry = (window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers)
    out_shape = jax.eval_shape(  # lax checks the arguments
        lambda x, w: lax.conv_general_dilated(x, w, *geometry, feature_group_count, batch_group_count),
        *(jax.ShapeDtypeStruct(operand.shape, jnp.float32) for operand in (x, w)),
    ).shape
    x_axes, w_axes, y_axes = lax.conv_dimension_numbers(x.shape, w.shape, dimension_numbers)
    if preferred_element_type is None:
        preferred_element_type = jnp.promote_types(operands.dtype_of(x), operands.dtype_of(w))

    rank, groups = x.ndim - 2, feature_group_count * batch_group_count
    taps, spacings = [w.shape[axis] for axis in w_axes[2:]], rhs_dilation or (1,) * rank
    if isinstance(padding, str):
        spans = [(count - 1) * spacing + 1 for count, spacing in zip(taps, spacings, strict=True)]
        padding = lax.padtype_to_pads([x.shape[axis] for axis in x_axes[2:]], spans, window_strides, padding)
    pads = [(int(lo), int(hi), step - 1) for (lo, hi), step in zip(padding, lhs_dilation or (1,) * rank, strict=True)]
    windows = tuple(map(_Window, taps, (out_shape[axis] for axis in y_axes[2:]), window_strides, spacings, pads))
    x = _rearranged(x, lambda array: _patches(array, tuple(x_axes), windows))  # [batch, *positions, *taps, channels]
    w = _rearranged_kernel(w, [*w_axes[2:], w_axes[1], w_axes[0]])  # [*taps, channels, features]
    k_rank, y_order = w.ndim - 1, [y_axes[0], *y_axes[2:], y_axes[1]]
    multiply = functools.partial(
        dot_general,
        precision=precision,
        preferred_element_type=preferred_element_type,
        recipe=recipe,
        state=state,
        backend=backend,
    )
    sharding = reordered(out_sharding, y_order)
    if groups == 1:
        y = multiply(x, w, ((range(x.ndim - k_rank, x.ndim), range(k_rank)), ((), ())), out_sharding=sharding)
    else:
        x = _rearranged(x, lambda array: _groups_first(array, -1 if feature_group_count > 1 else 0, groups))
        w = _rearranged(w, lambda array: _groups_first(array, -1, groups))
        y = multiply(x, w, ((range(x.ndim - k_rank, x.ndim), range(1, k_rank + 1)), ((0,), (0,))))
        y = jnp.moveaxis(y, 0, -2).reshape([out_shape[axis] for axis in y_order])
        y = y if sharding is None else jax.sharding.reshard(y, sharding)
    return y.transpose([y_order.index(axis) for axis in range(y.ndim)])


@functools.partial(jax.jit, static_argnums=(1, 2))
def _patches(x: Array, axes: tuple[int, ...], windows: tuple[_Window, ...]) -> Array:
    """Made of slices, since lax's own patch op is a convolution, which rounds. A single tap gets no axis."""
    x = x.transpose(axes[0], *axes[2:], axes[1])
    if any(any(window.padding) for window in windows):
        x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *(window.padding for window in windows), (0, 0, 0)])
    for axis, (taps, positions, stride, spacing, _) in enumerate(windows, start=1):
        if taps == 1 and positions == x.shape[axis]:
            continue
        starts = [tap * spacing if positions else 0 for tap in range(taps)]
        reach = max((positions - 1) * stride + 1, 0)
        shifted = [lax.slice_in_dim(x, start, start + reach, stride, axis) for start in starts]
        x = shifted[0] if taps == 1 else jnp.stack(shifted, axis=-2)
    return x


def _groups_first(x: Array, axis: int, groups: int) -> Array:
    axis %= x.ndim
    return jnp.moveaxis(x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]), axis, 0)


def _rearranged(x: Checked, move: Callable[[Array], Array]) -> Checked:
    """FP8 data with one scale moves as it is. Any other operand is quantized after it has moved."""
    if isinstance(x, QArray) and x.scale.size == 1:
        data = move(x.data)
        return QArray(data, x.scale.reshape((1,) * data.ndim), None, x.orig_dtype)
    return move(operands.high_precision(x))


def _rearranged_kernel(w: Checked, order: list[int]) -> Checked:
    """`w.transpose(order)`, without the spatial axes that have one tap."""
    single = [i for i, axis in enumerate(order[:-2]) if w.shape[axis] == 1]

    def move(array: Array) -> Array:
        return lax.squeeze(array.transpose(order), single)

    if not isinstance(w, QArray):
        return move(operands.high_precision(w))
    block = tuple(full_block(w.block, w.ndim)[axis] for i, axis in enumerate(order) if i not in single)
    return QArray(move(w.data), move(w.scale), block, w.orig_dtype)
