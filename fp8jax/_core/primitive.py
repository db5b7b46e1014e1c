"""A cast or a GEMM as one equation. Its backend, and its partition over Auto axes, are chosen when it is lowered."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

from pallas_kernels.jax_private import allow_custom_partitioning

from .._backends.base import Backend, Request
from .._backends.select import choose_and_warn
from .._gpus.target import target_of_lowering
from .._sharding.auto import over_auto_axes
from .._sharding.layout import partition_spec
from .._sharding.local import LocalOp, Operands, batch_shape, batch_spec, over_explicit_axes
from .._sharding.meshes import explicit_sizes, has_auto_axes, mesh_of

Results = TypeVar("Results")
Tangents = Sequence[Array | ad.Zero]
_NOT_EXPORTABLE = "jax.export cannot store how kernels are partitioned over Auto axes"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Equation(LocalOp[Backend | None]):
    """The parameters of a cast's or a GEMM's equation."""

    request: Request | None  # None if it needs no backend
    is_whole: bool = False  # XLA may not partition it over Auto axes.

    @property
    def quantizes(self) -> bool:
        return self.request is not None and bool(self.request.specs)

    def bind(self, primitive: Primitive, batch_rank: int, *operands: object) -> list[Array]:
        leaves, tree = jax.tree.flatten(operands)
        return primitive.bind(*leaves, op=self, batch_rank=batch_rank, tree=tree)


def local_primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(jax.jit(primitive.bind, static_argnames=("op", "batch_rank", "tree")))
    primitive.def_abstract_eval(_abstract_eval)
    mlir.register_lowering(primitive, _lower)
    ad.primitive_jvps[primitive] = _jvp
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive)
    return primitive


def backend_at_lowering(ctx: mlir.LoweringRuleContext, request: Request, obstacle: str | None) -> Backend:
    target = target_of_lowering(ctx.module_context, request.target)
    return choose_and_warn(dataclasses.replace(request, target=target, obstacle=request.obstacle or obstacle))


def partitioned_devices(ctx: mlir.LoweringRuleContext) -> int:
    """Over how many devices XLA partitions the program. Inside a `shard_map` that is 1."""
    axes = ctx.module_context.axis_context
    return axes.num_devices if isinstance(axes, mlir.ShardingContext) else 1


def jvp_of(function: Callable[..., Results], primals: Sequence[Array], tangents: Tangents) -> tuple[Results, Results]:
    """A primitive's JVP rule, from a function that computes the primitive. Operands with no tangent stay constants."""
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def of_moving(*values: Array) -> Results:
        given = dict(zip(moving, values, strict=True))
        return function(*(given.get(i, primal) for i, primal in enumerate(primals)))

    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def _abstract_eval(*avals: ShapedArray, op: Equation, batch_rank: int, tree: PyTreeDef) -> list[ShapedArray]:
    mesh, shape, spec = mesh_of(avals), batch_shape(avals, batch_rank), batch_spec(avals, batch_rank)
    return [
        avals[0].update(
            shape=shape + result.shape(explicit_sizes(mesh)),
            dtype=jnp.dtype(result.dtype),
            weak_type=False,
            sharding=jax.NamedSharding(mesh, partition_spec(spec + result.spec)),
        )
        for result in jax.tree.leaves(op.results)
    ]


def _lower(ctx: mlir.LoweringRuleContext, *values: object, op: Equation, batch_rank: int, tree: PyTreeDef) -> list:
    mesh, devices = mesh_of(ctx.avals_in), partitioned_devices(ctx)
    is_auto = devices > 1 and (mesh.empty or has_auto_axes(mesh)) and not op.is_whole
    exported = ctx.module_context.lowering_parameters.for_export
    obstacle = _NOT_EXPORTABLE if is_auto and exported else None
    backend: Backend | None = None if op.request is None else backend_at_lowering(ctx, op.request, obstacle)
    # Pallas's interpreter calls back to the host, which a partitioned op cannot do.
    is_partitioned = is_auto and not exported and not (backend and backend.interpret)

    def run(*leaves: Array) -> list[Array]:
        operands: Operands = jax.tree.unflatten(tree, leaves)
        if is_partitioned:
            return over_auto_axes(op, backend, batch_rank, operands, devices)
        return over_explicit_axes(op, backend, batch_rank, operands, mesh)

    ctx = allow_custom_partitioning(ctx, devices) if is_partitioned else ctx
    return mlir.lower_fun(run, multiple_results=True)(ctx, *values)


def _jvp(
    primals: Sequence[Array], tangents: Tangents, *, op: Equation, batch_rank: int, tree: PyTreeDef
) -> tuple[list[Array], list[Array]]:
    if op.quantizes:  # Tangents would pass through the casts, and be flushed to zero.
        raise NotImplementedError(
            "fp8jax has first-order, reverse-mode gradients only. For a second-order derivative, such as grad of grad "
            "or a Hessian, run these layers with recipe.without_fp8()."
        )

    def run(*leaves: Array) -> list[Array]:
        return over_explicit_axes(op, None, batch_rank, jax.tree.unflatten(tree, leaves), mesh_of(primals))

    return jvp_of(run, primals, tangents)


def _batch(
    primitive: Primitive, leaves: Sequence[Array], axes: Sequence[int | None], *, batch_rank: int, **params: object
) -> tuple[list[Array], list[int]]:
    """Adds a batch dimension. An operand that is not mapped gets length 1 there, and is not copied."""
    leaves = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(leaves, axes, strict=True)]
    results = primitive.bind(*leaves, batch_rank=batch_rank + 1, **params)
    return results, [0] * len(results)
