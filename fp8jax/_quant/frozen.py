"""A weight that is stored in FP8: its scale blocks, its values and its layout in memory."""

import dataclasses
from collections.abc import Sequence

import jax
from jax import Array
from jax.experimental.layout import Format, Layout

from pallas_kernels.blocks import PER_TENSOR, WHOLE

from . import formats, microscaling
from .blocks import whole_blocks
from .qarray import QArray, quantize, with_one_level
from .recipes import RHS, Recipe, block_of, quant_spec


def weight_block(recipe: Recipe, rank: int, free: Sequence[int], contracting: Sequence[int]) -> tuple[int, ...]:
    """The elements of a weight that share a scale under `recipe`."""
    across, along = block_of(recipe, RHS)
    block = [WHOLE if (across, along) == PER_TENSOR else 1] * rank
    for axes, size in ((free, across), (contracting, along)):
        for axis in axes if size == WHOLE else axes[-1:]:
            block[axis] = size
    return tuple(block)


def frozen_weight(weight: Array, recipe: Recipe, block: tuple[int, ...], stack_axes: Sequence[int]) -> QArray:
    """The layers along `stack_axes` share no scale."""
    spec = quant_spec(recipe, RHS)
    if spec.element is None:
        return quantize(weight, spec.dtype, block=block, pow2=spec.pow2 or spec.block != PER_TENSOR)
    axes = tuple(axis for axis in range(weight.ndim) if axis not in stack_axes)
    frozen = microscaling.quantize(whole_blocks(weight, block), spec, block, lambda of: formats.amax(of, axes, True))
    return dataclasses.replace(with_one_level(frozen), orig_dtype=weight.dtype)


def with_contraction_last(data: Array, contracting: Sequence[int]) -> Array:
    """The same array, with these axes last in memory, where the GEMM reads it in place."""
    if not isinstance(data, jax.Array) or isinstance(data, jax.core.Tracer):
        return data
    if not data.committed and jax.device_count() > 1:  # A layout would tie it to the device that it happens to be on.
        return data
    order = *(axis for axis in range(data.ndim) if axis not in contracting), *contracting
    return jax.device_put(data, Format(Layout(order), data.sharding))
