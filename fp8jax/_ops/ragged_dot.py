"""`ragged_dot` and `ragged_dot_general`."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from .._core import operands
from .._core.linear import Residuals
from .._core.operands import Checked, OperandLike, high_precision
from .._core.settings import Settings, settings_of
from .._core.weight_op import Arguments, WeightOp, WeightPlan
from .._quant.operand import Operand
from .._quant.qarray import QArray
from .._quant.recipes import GEMMS, Recipe
from .._quant.state import ScaleState
from .._sharding.layout import Axes, dims_of, partition, partition_spec, shard_count, spec_of
from .._sharding.meshes import OutSharding, mesh_of, out_spec, reshard, varying_alike
from .groups import Groups, edges_of, first_index, groups_of, plan_grouped, rows_at, token_dims, without
from .matmul import Contraction, contraction_of, fp8_matmul, result_dtype


def ragged_dot(
    lhs: OperandLike,
    rhs: OperandLike,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: OutSharding = None,
    recipe: Recipe | str | None = None,
    state: ScaleState | None = None,
    backend: str = "auto",
) -> Array:
    """`lax.ragged_dot` in FP8, forward and backward: the next `group_sizes[g]` rows of `lhs` times `rhs[g]`.

    Each group has its own scales, unless they come from a history. Rows in no group give zeros and get zero
    gradient, whatever they hold.

    Args:
        lhs: The activation, [rows, k].
        rhs: The weights, [groups, k, n]: an array, or a `QArray`, which gets no gradient.
        group_sizes: Integers, [groups]. If they are traced they cannot be checked: a negative one then counts as 0,
            and the groups stop where the rows do. The other arguments are those of `dot_general`.

    >>> ragged_dot(jnp.ones((3, 2)), jnp.arange(4.0).reshape(2, 2, 1), jnp.array([1, 1]), recipe="block").tolist()
    [[1.0], [5.0], [0.0]]
    """
    lhs, rhs = operands.checked(lhs, "lhs"), operands.checked(rhs, "rhs")
    if (lhs.ndim, rhs.ndim) != (2, 3):
        raise ValueError(f"ragged_dot takes [rows, k] and [groups, k, n], not shapes {lhs.shape} and {rhs.shape}.")
    numbers = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), (0,), (0,))
    arguments = lhs, rhs, group_sizes, numbers, precision, preferred_element_type
    return ragged_dot_general(*arguments, out_sharding=out_sharding, recipe=recipe, state=state, backend=backend)


def ragged_dot_general(
    lhs: OperandLike,
    rhs: OperandLike,
    group_sizes: ArrayLike,
    ragged_dot_dimension_numbers: lax.RaggedDotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: Array | None = None,
    out_sharding: OutSharding = None,
    *,
    recipe: Recipe | str | None = None,
    state: ScaleState | None = None,
    backend: str = "auto",
) -> Array:
    """`lax.ragged_dot_general` in FP8, with a ragged free, contracting or batch axis. See `ragged_dot`."""
    if group_offset is not None:
        raise ValueError("group_offset is not supported, as in lax. Slice the rows and group_sizes instead.")
    lhs, rhs = operands.checked(lhs, "lhs"), operands.checked(rhs, "rhs")
    sizes, numbers = _sizes(group_sizes), ragged_dot_dimension_numbers
    contraction = contraction_of(lhs, rhs, numbers.dot_dimension_numbers)
    dtype = result_dtype(lhs, rhs, preferred_element_type)
    shapes = (jax.ShapeDtypeStruct(x.shape, of) for x, of in ((lhs, "float32"), (rhs, "float32"), (sizes, "int32")))
    try:
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):  # lax has no rule for Explicit axes.
            shape = jax.eval_shape(lambda a, b, c: lax.ragged_dot_general(a, b, c, numbers), *shapes).shape
    except TypeError as error:
        raise ValueError(f"For shapes {lhs.shape}, {rhs.shape} and {sizes.shape}: {error}") from None
    (ragged,) = numbers.lhs_ragged_dimensions
    if not isinstance(sizes, jax.core.Tracer):
        _check(np.asarray(sizes), lhs.shape[ragged])
    settings, scales = settings_of(lhs, rhs, recipe, state, backend, precision)
    mesh, at = mesh_of(lhs, rhs), contraction.lhs_order.index(ragged)
    out = out_spec(out_sharding, mesh, len(shape))
    if at < contraction.batch_rank:  # As in lax, the groups then change nothing.
        return fp8_matmul(lhs, rhs, scales, settings, contraction, dtype, out)
    if not (math.prod(lhs.shape) and math.prod(rhs.shape) and math.prod(shape)):
        y = varying_alike(jnp.zeros(shape, dtype), lhs, rhs)
    else:
        y = _general(lhs, rhs, sizes, scales, settings, contraction, at, tuple(numbers.rhs_group_dimensions), dtype)
    return y.reshape(shape) if out is None else reshard(y.reshape(shape), mesh, out)


def _sizes(given: ArrayLike) -> Array | np.ndarray:
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(given))
    sizes = given if isinstance(given, jax.Array) else jnp.asarray(given) if is_traced else np.asarray(given)
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"group_sizes must be integers, not {sizes.dtype}.")
    return sizes


def _check(sizes: np.ndarray, rows: int) -> None:
    if (sizes < 0).any():
        raise ValueError(f"group_sizes cannot be negative, but has {sizes.min()}.")
    if (total := sizes.sum(-1, dtype=np.float64).max(initial=0)) > rows:
        raise ValueError(f"group_sizes add up to {total:.0f}, which is more than the {rows} rows.")


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7, 8))
def _general(
    lhs: Checked,
    rhs: Checked,
    sizes: Array,
    state: Array | None,
    settings: Settings,
    contraction: Contraction,
    at: int,
    group: tuple[int, ...],
    dtype: jnp.dtype,
) -> Array:
    """Axes before the ragged one are mapped over, and those after it make each group longer."""
    x, batch, k_start = (
        high_precision(lhs).transpose(contraction.lhs_order),
        contraction.batch_rank,
        lhs.ndim - contraction.k_rank,
    )
    y_dtype = jnp.dtype(jnp.float32) if dtype == jnp.float64 else dtype
    order = [axis for axis in contraction.rhs_order if axis not in group]
    if group:
        lead, inner, k = x.shape[:at], math.prod(x.shape[at + 1 : k_start]), math.prod(x.shape[k_start:])
        x, w, order = x.reshape(*lead, -1, k), rhs, [*order[:batch], *group, *order[batch:]]
        if not (isinstance(rhs, QArray) and order == [0, 1, 2] and contraction.k_rank == 1 and not batch):
            w = high_precision(rhs).transpose(order)
            w = w.reshape(*w.shape[: batch + 1], k, -1)
        run = functools.partial(_grouped_dot, state=state, settings=settings, dtype=y_dtype)
    else:
        lead, inner = x.shape[:batch] + x.shape[k_start:at], math.prod(x.shape[at + 1 :])
        x = jnp.moveaxis(x.reshape(*x.shape[:batch], -1, *x.shape[k_start:]), batch, -1)
        x, w = (
            a.reshape(*lead, lhs.shape[contraction.lhs_order[at]] * inner, -1)
            for a in (x, high_precision(rhs).transpose(order))
        )
        run = functools.partial(_ragged_contraction, settings=settings, dtype=y_dtype)
    for axis in reversed(range(len(lead))):
        run = jax.vmap(run, (0, None if group and axis >= batch else 0, 0))
    edges = jnp.vectorize(functools.partial(edges_of, rows=x.shape[-2] // inner), signature="(g)->(e)")(sizes) * inner
    y = run(x, w, jnp.broadcast_to(edges, (*lead, edges.shape[-1])))
    return (y if group else jnp.moveaxis(y.sum(range(batch, len(lead))), batch, 0)).astype(dtype)


def _grouped_dot(
    x: Array, w: Checked, edges: Array, state: Array | None, settings: Settings, dtype: jnp.dtype
) -> Array:
    weight = operands.operand_of(w, operands.weight_role(w.ndim), settings.recipe, batch_rank=1)
    arguments = Arguments(x=Operand.of(x), weights=(weight,), states=(state,), routing=(edges,))
    return RaggedDot(settings=(settings,), dtype=dtype)(arguments)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Plan(WeightPlan):
    row_axes: Axes


@dataclasses.dataclass(frozen=True, kw_only=True)
class RaggedDot(WeightOp[_Plan, tuple[Residuals, Groups]]):
    """[rows, k] and [groups, k, n]. The routing is the row at which each group starts, and the last one ends.

    A device that has only some of the groups gives zeros for the rows of the others.
    """

    def plan(self, mesh: AbstractMesh, args: Arguments) -> _Plan:
        sizes, (groups, *of_w) = mesh.shape, dims_of(args.weights[0].value)
        of_x = without(token_dims(args.x.value, mesh), groups.axes)
        _, (m,), (k,), (n,) = partition(sizes, of_x, tuple(of_w), 0, 1, [None])
        rows, x_spec = m.size // shard_count(sizes, m.axes), partition_spec((m.axes, k.axes))
        return _Plan(
            linears=(
                plan_grouped(self, args, 0, (groups, k, n), m.axes, rows // shard_count(sizes, groups.axes), rows),
            ),
            shape=(m.size, n.size),
            out=(m.axes, n.axes),
            manual_axes=(*mesh.explicit_axes, *mesh.auto_axes),
            in_specs=Arguments(x=x_spec, weights=None, states=None, routing=PartitionSpec()),  # type: ignore[arg-type]
            summed_over=groups.axes + k.axes,
            row_axes=m.axes,
        )

    def forward(self, plan: _Plan, args: Arguments, keep: bool) -> tuple[Array, tuple[Residuals, Groups]]:
        (linear,), (edges,), rows = plan.linears, args.routing, len(args.x.value)
        assert edges is not None
        edges = lax.dynamic_slice_in_dim(edges, first_index(linear.layout.batch[0], linear.groups), linear.groups + 1)
        groups = groups_of(jnp.clip(edges - first_index(plan.row_axes, rows), 0, rows), rows, rows)
        x = Operand(source=groups.aligned(args.x.value))
        result = linear.forward(x, args.weights[0], args.states[0], dx=keep, dw=keep, offsets=groups.offsets)
        return rows_at(result.y, groups.slots), (result.residuals, groups)

    def backward(self, plan: _Plan, residuals: tuple[Residuals, Groups], dy: Array) -> Arguments:
        kept, groups = residuals
        dx, _, dw, tally, _ = plan.linears[0].backward(kept, Operand(source=groups.aligned(dy)))
        assert dx is not None
        return Arguments.gradients(rows_at(dx, groups.slots), [dw], [tally], routing=(None,))


def _ragged_contraction(a: Array, b: Array, edges: Array, settings: Settings, dtype: jnp.dtype) -> Array:
    """[rows, m] and [rows, n] give [groups, m, n]. It is a `ragged_dot`'s wgrad, and its gradients are two more."""

    def dot(gemm: str, x: Array, w: Array, edges: Array, dtype: jnp.dtype) -> Array:
        """A `ragged_dot` whose three GEMMs all have the options that the recipe gives to `gemm`."""
        recipe = settings.recipe
        recipe = dataclasses.replace(
            recipe,
            gradient_dtype=recipe.forward_dtype,
            high_precision=GEMMS * (gemm in recipe.high_precision),
            fast_accumulation=GEMMS * (gemm in (recipe.fast_accumulation or ())),
        )
        return _grouped_dot(x, w, edges, None, dataclasses.replace(settings, recipe=recipe), dtype)

    def product(a: Array, b: Array, edges: Array) -> Array:
        zeros = varying_alike(jnp.zeros((len(edges) - 1, a.shape[1], b.shape[1]), dtype), a)
        y, pull = jax.vjp(lambda w: dot("forward", a, w, edges, b.dtype), zeros)
        return pull(reshard(b, mesh_of(y), spec_of(y)))[0]

    def backward(kept: tuple[Array, Array, Array], dy: Array) -> tuple[Array | None, ...]:
        a, b, edges = kept
        da, db = dot("dgrad", b, dy.mT, edges, a.dtype), dot("wgrad", a, dy, edges, b.dtype)
        return *(reshard(d, mesh_of(x), spec_of(x)) for d, x in ((da, a), (db, b))), None

    differentiable = jax.custom_vjp(product)
    differentiable.defvjp(lambda *args: (product(*args), args), backward)
    return differentiable(*varying_alike((a, b, edges)))
