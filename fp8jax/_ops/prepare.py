"""Quantizing an operand once for many matmuls."""

import dataclasses
import functools

import jax
from jax import Array, lax
from jax.typing import ArrayLike

from .._core.cast import CastEquation
from .._core.linear import with_residual_named
from .._core.operands import high_precision, weight_role
from .._core.settings import Settings, settings_of
from .._quant import tally
from .._quant.descriptors import Cast
from .._quant.operand import Operand, Prepared, Role
from .._quant.qarray import checked_array
from .._quant.recipes import RHS, Recipe, as_recipe, quant_spec
from .._sharding.layout import Matrix, dims_of, side, spec_of
from .._sharding.meshes import explicit_sizes, has_auto_axes, mesh_of, varying_alike, why_no_kernels


def prepare(w: ArrayLike, recipe: Recipe | str | None = None, *, backend: str = "auto") -> Prepared:
    """Quantizes a weight once, for every op that is given the result in its place. Gradients go to `w`.

    The first axis of `w` is the contraction. An op that contracts another axis, or has another recipe, quantizes `w`
    again. Under `DelayedScaling` the scale comes from the weight's own amax.
    """
    w = checked_array(w, "w")
    if not w.ndim:
        raise ValueError("prepare needs a weight with at least one axis, not a scalar.")
    settings = dataclasses.replace(settings_of(w, None, None, None, backend)[0], recipe=as_recipe(recipe))
    return dataclasses.replace(prepared(w, settings, weight_role(w.ndim)), role=None)


def prepared(x: Array, settings: Settings, role: Role, state: Array | None = None) -> Prepared:
    """An activation or a weight with both of its FP8 copies, cast in the shards that hold it."""
    mesh, copies = mesh_of(x), Operand()
    if settings.recipe.uses_fp8 and x.size and not (mesh.explicit_axes and has_auto_axes(mesh)):
        copies = fp8_prepare(*lax.stop_gradient((high_precision(x), state)), settings, role)
    copies = dataclasses.replace(copies, spec=tuple(spec_of(x)[i] for i in role.order))
    return Prepared(**vars(copies), recipe=settings.recipe, role=role).with_weight(x)


def with_amax(w: Array, amax: Array, recipe: Recipe) -> Prepared:
    """A weight that has no copies yet, and whose cast needs no pass to find `amax`."""
    return Prepared(amax=amax, spec=spec_of(w), recipe=recipe).with_weight(w)


def is_stored_transposed(role: Role) -> bool:
    """Whether a weight is stored as [n, k]. It is then cast as it is stored, and its two copies trade places."""
    order, rank = role.order, role.rows_rank
    return role.tensor == RHS and 0 < rank < len(order) and order[rank:] + order[:rank] == tuple(sorted(order))


@functools.partial(jax.jit, static_argnums=(2, 3))
def fp8_prepare(x: Array, state: Array | None, settings: Settings, role: Role) -> Operand:
    flipped = is_stored_transposed(role)
    x, rank = (x, x.ndim - role.rows_rank) if flipped else (x.transpose(role.order), role.rows_rank)
    dims, sizes = dims_of(x), explicit_sizes(mesh_of(x))
    matrix = Matrix(side(sizes, dims[:rank]), side(sizes, dims[rank:]))
    request = settings.request(matrix.rows.size, matrix.rows.size, matrix.cols.size, [x.dtype])
    request = dataclasses.replace(request, obstacle=why_no_kernels(mesh_of(x)))
    cast = Cast(spec=quant_spec(settings.recipe, role.tensor), count=role.tensor == RHS or state is not None)
    x, guess = varying_alike((x, tally.guess(state, cast.spec.delay, role.tensor)))
    copies = CastEquation(matrices=(matrix,), request=request, cast=cast)(Operand.of(x), guess=guess)
    if flipped:
        copies = dataclasses.replace(copies, rowwise=copies.columnwise, columnwise=copies.rowwise)
    return with_residual_named(copies, role.tensor)
