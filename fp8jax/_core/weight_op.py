"""An op that multiplies by weights, as one equation.

The equation lies outside the op's gradient rule, so `vmap` meets it first and folds a mapped activation into rows,
and `explain` finds it whole. Under `grad`, or when it is lowered, the driver expands it.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh
from jax.tree_util import PyTreeDef

from .._quant.operand import Operand
from .._quant.recipes import LHS, RHS, quant_spec
from .._sharding.layout import Layout, Matrix, Problem, Spec, only_over, partition_spec, spec_of
from .._sharding.meshes import explicit_sizes, mesh_of, reshard, varying_alike, why_no_kernels
from .driver import Kept, Op, Plan, drive
from .linear import LinearPlan
from .operands import has_kernel
from .primitive import jvp_of
from .settings import Settings


class Arguments(NamedTuple):
    """`x` [*batch, *m, *k] goes through each weight [*batch, *k, *n] in turn, after an RMSNorm if there is a gain."""

    x: Operand
    weights: tuple[Operand, ...]
    states: tuple[Array | None, ...]
    gain: Array | None = None
    routing: tuple[Array | None, ...] = ()  # which rows meet which group's weight

    @classmethod
    def gradients(
        cls,
        x: Array | None,
        weights: Sequence[Array | None],
        tallies: Sequence[Array | None],
        **rest: Array | tuple | None,
    ) -> "Arguments":
        return cls(Operand.of(x), tuple(map(Operand.of, weights)), tuple(tallies), **rest)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightPlan(Plan):
    linears: tuple[LinearPlan, ...]  # one for each weight
    shape: tuple[int, ...]  # of the result


PlanType = TypeVar("PlanType", bound=WeightPlan)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightOp(Op[Arguments, Array, PlanType, Kept]):
    settings: tuple[Settings, ...]  # one for each weight
    dtype: jnp.dtype  # of the result
    out: Spec | None = None  # the sharding that the user asked for
    batch_rank: int = 0
    examples: int = 0  # how many of m's dimensions come from `vmap`

    def __call__(self, args: Arguments) -> Array:
        leaves, tree = jax.tree.flatten(varying_alike(args))
        return matmul_p.bind(*leaves, op=self, tree=tree)

    def plan_linear(self, args: Arguments, index: int, problem: Problem, layout: Layout, groups: int = 0) -> LinearPlan:
        """The plan for the weight at `index`."""
        settings, mesh, x, w = self.settings[index], mesh_of(args), args.x, args.weights[index]
        dtypes = (x.value.dtype, w.value.dtype, self.dtype)
        of_gathered = _usable(w, mesh, layout.batch, layout.w.gathered()).columnwise if layout.w.gathered_axes else None
        of_w = of_gathered or _usable(w, mesh, layout.batch, layout.w).columnwise
        given = _usable(x, mesh, layout.batch, layout.x).rowwise, of_w
        specs = tuple(
            spec._replace(dtype=copy.format, block=copy.block) if copy else spec
            for copy, spec in zip(given, (quant_spec(settings.recipe, tensor) for tensor in (LHS, RHS)), strict=True)
        )
        obstacle = None if groups else why_no_kernels(mesh)
        if not has_kernel(*(blocks := [spec.block for spec in specs])):
            obstacle = f"no kernel multiplies scale blocks of {blocks[0]} by {blocks[1]}; use the QArray's own recipe"
        sizes = tuple(math.prod(dim.size for dim in dims) for dims in problem)
        m = sizes[1] if groups else layout.x.rows.gathered_size
        request = settings.request(m, layout.x.cols.gathered_size, layout.w.cols.gathered_size, dtypes, specs)
        constant = x.is_constant, w.is_constant
        return LinearPlan(
            settings=settings,
            request=dataclasses.replace(request, groups=groups, has_foreign_scales=any(constant), obstacle=obstacle),
            layout=layout,
            dtypes=dtypes,
            sizes=sizes,
            specs=specs,
            constant=constant,
            examples=self.examples,
            groups=groups,
            has_gathered_weight=of_gathered is not None,
        )

    def dense_plan(self, linears: Sequence[LinearPlan], problem: Problem) -> WeightPlan:
        """`problem` is that of the last weight."""
        layout = linears[-1].layout
        out = layout.batch + layout.y.spec if self.out is None else self.out
        return WeightPlan(linears=tuple(linears), shape=problem.result_shape, out=out)

    def place(self, plan: PlanType, args: Arguments) -> Arguments:
        mesh, first = mesh_of(args), plan.linears[0]

        def laid_out(x: Operand, batch: Spec, matrix: Matrix, of_copies: Matrix) -> Operand:
            source = Operand.of(reshard(x.value, mesh, batch + matrix.spec)).source
            return dataclasses.replace(_usable(x, mesh, batch, of_copies), source=source, spec=(), is_constant=False)

        states, gain = jax.tree.map(lambda whole: reshard(whole, mesh, ()), (args.states, args.gain))
        pairs = zip(args.weights, plan.linears, strict=True)
        weights = tuple(
            laid_out(w if of.split_side is None else w.without_copies(), of.layout.batch, of.layout.w, of.weight_copies)
            for w, of in pairs
        )
        if first.groups:
            x, weights = Operand.of(args.x.value), tuple(map(_cast_in_shards, plan.linears, weights, states))
        else:
            x = laid_out(args.x, first.layout.batch, first.layout.x, first.layout.x)
        return args._replace(x=x, weights=weights, states=states, gain=gain)


def _usable(x: Operand, mesh: AbstractMesh, batch: Spec, matrix: Matrix) -> Operand:
    """`x`, without its copies if they were made in other shards than the op uses."""
    split = [axis for axis, size in explicit_sizes(mesh).items() if size > 1]

    def splits(spec: Spec) -> list[tuple[int, str]]:
        return [(i, axis) for i, axes in enumerate(only_over(split, spec)) for axis in axes]

    return x if splits(x.spec) == splits(batch + matrix.spec) else x.without_copies()


def _cast_in_shards(linear: LinearPlan, w: Operand, state: Array | None) -> Operand:
    """Casts the groups' weights before the `shard_map`, so that whatever it gathers over Auto axes is FP8."""
    cast = linear.cast_weight(*lax.stop_gradient((w, state)), dx=True)
    share = math.prod(linear.sizes[2:]) / math.prod(w.value.shape[1:])  # of a weight, that one device's tally counts
    return dataclasses.replace(cast, source=w.source, counts=None if cast.counts is None else cast.counts * share)


def _expanded(*leaves: Array, op: WeightOp, tree: PyTreeDef) -> Array:
    args = jax.tree.unflatten(tree, leaves)
    if all(operand.value.size for operand in (args.x, *args.weights)):
        return drive(op, args)
    mesh = mesh_of(args)
    plan = op.plan(mesh, args)
    return varying_alike(reshard(jnp.zeros(plan.shape, op.dtype), mesh, only_over(mesh.explicit_axes, plan.out)), args)


def _abstract_eval(*avals: ShapedArray, op: WeightOp, tree: PyTreeDef) -> ShapedArray:
    mesh = mesh_of(avals)
    plan = op.plan(mesh, jax.tree.unflatten(tree, avals))
    sharding = jax.NamedSharding(mesh, partition_spec(only_over(mesh.explicit_axes, plan.out)))
    return avals[0].update(shape=plan.shape, dtype=op.dtype, weak_type=False, sharding=sharding)


def _batch(leaves: Sequence[Array], axes: Sequence[int | None], *, op: WeightOp, tree: PyTreeDef) -> tuple[Array, int]:
    """If only the activation of a dense op is mapped, its examples become more rows."""
    args = jax.tree.unflatten(tree, leaves)
    axis, others = axes[0], axes[len(jax.tree.leaves(args.x)) :]
    is_quantized = args.x.is_constant and args.x.amax is not None
    if axis is None or any(other is not None for other in others) or is_quantized or args.routing:
        return jax.vmap(functools.partial(_expanded, op=op, tree=tree), tuple(axes))(*leaves), 0
    x, out, at = jnp.moveaxis(leaves[0], axis, op.batch_rank), op.out, op.batch_rank
    out = None if out is None else (*out[:at], spec_of(x)[at], *out[at:])
    rows = dataclasses.replace(Operand.of(x), is_constant=args.x.is_constant)
    leaves, tree = jax.tree.flatten(args._replace(x=rows))
    return matmul_p.bind(*leaves, op=dataclasses.replace(op, out=out, examples=op.examples + 1), tree=tree), at


def _transpose(dy: Array | ad.Zero, *leaves: Array, op: WeightOp, tree: PyTreeDef) -> list[Array | None]:
    """For an operand that is a tangent, as in the rule of a `custom_jvp` under `autocast`."""
    (index,) = (i for i, leaf in enumerate(leaves) if ad.is_undefined_primal(leaf))

    def of_tangent(tangent: Array) -> Array:
        return _expanded(*leaves[:index], tangent, *leaves[index + 1 :], op=op, tree=tree)

    (gradient,) = jax.vjp(of_tangent, ad.zeros_like_aval(leaves[index].aval))[1](ad.instantiate_zeros(dy))
    return [gradient if i == index else None for i in range(len(leaves))]


matmul_p = Primitive("fp8jax_matmul")
matmul_p.def_impl(_expanded)
matmul_p.def_abstract_eval(_abstract_eval)
mlir.register_lowering(matmul_p, mlir.lower_fun(_expanded, multiple_results=False))
ad.primitive_jvps[matmul_p] = lambda *pair, **params: jvp_of(functools.partial(_expanded, **params), *pair)
ad.primitive_transposes[matmul_p] = _transpose
batching.primitive_batchers[matmul_p] = _batch
