"""What devices exchange inside a cast or a GEMM."""

import dataclasses
import math
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.blocks import PER_ROW, WHOLE

from .._quant import formats
from .._quant.qarray import QArray
from .layout import Axes, Matrix, Spec, flat

Stored = TypeVar("Stored", Array, QArray)


def split_axes(spec: Spec) -> Axes:
    """The axes of `spec` that have more than one device."""
    return tuple(axis for axis in flat(spec) if lax.axis_size(axis) > 1)


def all_reduce_max(amax: Array, spec: Spec, is_weight: bool = False) -> Array:
    """The maximum over the devices that `spec` divides a tensor among. A NaN survives it."""
    if not (axes := split_axes(spec)):
        return amax
    # XLA merges all-reduces of one dtype. A weight's amax has its own, so that its gather waits for no activation.
    bits = formats.magnitude_bits(amax).astype(jnp.uint32 if is_weight else jnp.int32)
    return formats.from_bits(lax.pmax(bits, axes))


def gather(operand: Stored, matrix: Matrix) -> Stored:
    """The part of a stored matrix, quantized or not, that this device's GEMM reads."""
    if not isinstance(operand, QArray):
        return _gather(operand, matrix, (1, 1))
    data, scale = _gather(operand.data, matrix, (1, 1)), _gather(operand.scale, matrix, operand.block)
    if operand.tensor_scale is not None and len(operand.tensor_scale) == len(operand.data):
        operand = dataclasses.replace(operand, tensor_scale=_gather(operand.tensor_scale, matrix, PER_ROW))
    return dataclasses.replace(operand, data=data, scale=scale)


def reduce(partial: Array, matrix: Matrix, over: Axes) -> Array:
    """Sums a GEMM's result over the axes that split its contraction, and keeps the part that this device stores."""
    partial = partial.reshape(matrix.rows.gathered_shape + matrix.cols.gathered_shape)
    for dim, axes in enumerate(matrix.rows.extra + matrix.cols.extra):
        if axes:
            # Scattering any axis but the first makes XLA transpose the result, and every stack of it.
            parts = partial.reshape(*partial.shape[:dim], lax.axis_size(axes), -1, *partial.shape[dim + 1 :])
            partial = lax.psum_scatter(jnp.moveaxis(parts, dim, 0), axes)
    rest = tuple(axis for axis in over if axis not in matrix.gathered_axes)
    return (lax.psum(partial, rest) if rest else partial).reshape(matrix.rows.size, matrix.cols.size)


def _gather(x: Array, matrix: Matrix, block: tuple[int, int]) -> Array:
    for axis, (side, size) in enumerate(zip(matrix, block, strict=True)):
        for dim in reversed(range(len(side.shape))):
            if side.extra[dim] and size != WHOLE:
                before, after = x.shape[:axis], x.shape[axis + 1 :]
                pieces = x.reshape(*before, math.prod(side.shape[:dim]), -1, *after)
                # Gathering a new first axis copies whole pieces. For any other, XLA transposes byte by byte.
                x = jnp.moveaxis(lax.all_gather(pieces, side.extra[dim]), 0, axis + 1).reshape(*before, -1, *after)
    return x
