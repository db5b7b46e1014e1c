"""The driver, which plans, shards and differentiates every op.

For a dense op, the gradient rule lies outside the sharding, and each cast and each GEMM is partitioned on its own.
Grouped ops align the rows that each device holds, and attention works on each device's heads. For those, the driver
puts the gradient rule inside one `shard_map`.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Generic, TypeVar

import jax
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

from .._sharding.layout import Axes, Spec, only_over, partition_spec, spec_of
from .._sharding.meshes import has_auto_axes, mesh_of, reshard, varying_alike


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    out: Spec  # of each array of the result
    manual_axes: Axes = ()  # The gradient rule runs inside a `shard_map` over these.
    # For that `shard_map`, a prefix of the arguments, with a `PartitionSpec`, or None to keep an argument's sharding.
    in_specs: object = None
    summed_over: Axes = ()  # the manual axes over which each device's result is a partial sum


Args = TypeVar("Args")
Result = TypeVar("Result")
PlanType = TypeVar("PlanType", bound=Plan)
Kept = TypeVar("Kept")


class Op(abc.ABC, Generic[Args, Result, PlanType, Kept]):
    """`Args` and `Result` are pytrees of arrays, and so is `Kept`, the residuals."""

    @abc.abstractmethod
    def plan(self, mesh: AbstractMesh, args: Args) -> PlanType:
        """Partitions the work over the mesh. It reads only the types of `args`."""

    def place(self, plan: PlanType, args: Args) -> Args:
        """What happens to whole arrays before the gradient rule. Autodiff differentiates it as usual."""
        return args

    @abc.abstractmethod
    def forward(self, plan: PlanType, args: Args, keep: bool) -> tuple[Result, Kept]:
        """The result and the residuals. Without `keep`, no backward pass will follow."""

    @abc.abstractmethod
    def backward(self, plan: PlanType, residuals: Kept, dy: Result) -> Args:
        """The gradient of each argument, where None stands for zero."""


def drive(op: Op[Args, Result, PlanType, Kept], args: Args) -> Result:
    """The op as casts and GEMMs under its gradient rule."""
    mesh = mesh_of(args)
    plan = op.plan(mesh, args)
    if mesh.explicit_axes and has_auto_axes(mesh):  # With both kinds of axis, the op sees them all as Auto.
        out = partition_spec(only_over(mesh.explicit_axes, plan.out))
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(lambda args: drive(op, args), axes=mesh.explicit_axes, out_sharding=out)(args)

    rule = jax.custom_vjp(lambda args: op.forward(plan, args, False)[0])
    rule.defvjp(lambda args: op.forward(plan, args, True), lambda kept, dy: (op.backward(plan, kept, dy),))
    args = op.place(plan, args)
    result = _on_each_device(rule, plan, mesh, args) if plan.manual_axes else rule(varying_alike(args))
    return jax.tree.map(lambda y: reshard(y, mesh, plan.out), result)


def _on_each_device(rule: Callable[[Args], Result], plan: Plan, mesh: AbstractMesh, args: Args) -> Result:
    def local(args: Args) -> Result:
        result = rule(varying_alike(args))
        return lax.psum(result, plan.summed_over) if plan.summed_over else result

    def specs_for(spec: PartitionSpec | None, arg: object) -> object:
        return jax.tree.map(lambda x: partition_spec(spec_of(x)) if spec is None else spec, arg)

    specs = jax.tree.map(specs_for, plan.in_specs, args, is_leaf=lambda node: node is None)
    if mesh.explicit_axes:
        args = jax.tree.map(lambda x, spec: jax.sharding.reshard(x, jax.NamedSharding(mesh, spec)), args, specs)
    out, axes = partition_spec(plan.out), frozenset(plan.manual_axes)
    return jax.shard_map(local, mesh=mesh, in_specs=(specs,), out_specs=out, axis_names=axes)(args)
