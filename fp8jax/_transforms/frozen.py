"""Weights that are stored in FP8, for a function under `autocast`: making them, and taking them in."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from pallas_kernels.blocks import WHOLE

from .._quant.frozen import frozen_weight, weight_block, with_contraction_last
from .._quant.qarray import QArray, quantize
from .._quant.recipes import RHS, Recipe, quant_spec
from .chooser import Chooser
from .routes import Use, frozen_operand, uses_of
from .steps import Extras, Steps


def frozen_arrays(chooser: Chooser, arrays: Sequence[Any]) -> list[Any]:
    """The function's inputs, with a `QArray` for each weight that a matmul of ours reads."""
    places = [i for i, origin in enumerate(chooser.top.inputs) if origin.paths and not isinstance(arrays[i], QArray)]
    uses = uses_of(chooser.top.jaxpr, chooser.steps(), places)
    direct = {use.route.start: use for use in uses if use.route.keeps_axes}
    matmuls = {site.visit.inputs[step.weight].paths: (site.visit.eqn, step) for site, step in chooser.conversions}
    frozen = list(arrays)
    for i in places:
        if i in direct:
            frozen[i] = _for_its_matmul(arrays[i], direct[i])
        elif (paths := chooser.top.inputs[i].paths) in matmuls and len(arrays[i].shape) > 1:
            eqn, step = matmuls[paths]
            frozen[i] = _by_matrix(arrays[i], step.recipe, math.prod(eqn.invars[step.weight].aval.shape))  # type: ignore[attr-defined]
    return frozen


def taken_in(jaxpr: Any, steps: Steps, arrays: Sequence[Any]) -> tuple[list[Array], Extras]:
    """The jaxpr's inputs, and the FP8 data for each matmul that can read it as it is stored.

    Whatever else reads a frozen weight gets its values. Under `jit`, they are computed only if something does.
    """
    places = [i for i, x in enumerate(arrays) if isinstance(x, QArray)]
    uses = [use for use in uses_of(jaxpr, steps, places) if use.route.keeps_axes] if places else []
    extras = {use.address: frozen_operand(arrays[use.route.start], use.route) for use in uses}
    return [x.dequantize(x.orig_dtype) if isinstance(x, QArray) else x for x in arrays], extras


def _for_its_matmul(weight: Array, use: Use) -> QArray:
    (stack, axes), rank = use.route.axes(weight.ndim), weight.ndim
    contracting, batch = ([axes[i] for i in of_operand] for of_operand in _contracting_and_batch(use))
    stack += batch
    free = [axis for axis in axes if axis not in stack + contracting]
    block = tuple(
        1 if i in stack else size for i, size in enumerate(weight_block(use.step.recipe, rank, free, contracting))
    )
    frozen = _frozen_weight(weight, use.step.recipe, block, tuple(stack))
    return dataclasses.replace(frozen, data=with_contraction_last(frozen.data, contracting))


_frozen_weight = jax.jit(frozen_weight, static_argnums=(1, 2, 3))


def _by_matrix(weight: Array, recipe: Recipe, elements: int) -> QArray:
    """One scale for each matrix of a stack, where the function reshapes or slices it in ways that we do not follow."""
    block = [1 if math.prod(weight.shape[i + 1 :]) >= elements else WHOLE for i in range(weight.ndim)]
    return quantize(weight, quant_spec(recipe, RHS).dtype, block=block)


def _contracting_and_batch(use: Use) -> tuple[Sequence[int], Sequence[int]]:
    """The axes of the matmul's weight operand."""
    params, side = use.eqn.params, use.step.weight
    if use.eqn.primitive.name == "conv_general_dilated":
        _, features, *window = params["dimension_numbers"][side]
        return [*window, features], ()
    ragged = params.get("ragged_dot_dimension_numbers")
    contracting, batch = ragged.dot_dimension_numbers if ragged else params["dimension_numbers"]
    return contracting[side], (*batch[side], *(ragged.rhs_group_dimensions if ragged else ()))
