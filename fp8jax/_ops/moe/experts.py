"""Each token through the gated MLP of each expert that it chose, as one op. Rows stay aligned from end to end."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh

from pallas_kernels.blocks import PER_TENSOR
from pallas_kernels.plans import BLOCK_128X128
from pallas_kernels.prologues import InUse

from ..._core.linear import LinearPlan, saved
from ..._core.weight_op import Arguments, WeightOp, WeightPlan
from ..._quant.descriptors import with_padding
from ..._quant.operand import Operand
from ..._quant.qarray import QArray
from ..._quant.recipes import GRADIENT, LHS
from ..._sharding.collectives import split_axes
from ..._sharding.layout import Dim, dims_of, flat, partition, partition_spec, shard_count
from ..fused import GatedMlp, Rows
from ..groups import plan_grouped, token_dims, without
from .adapters import AdaptedMlp
from .dispatch import Dispatcher, Routes, as_rows, cast_tokens

RARELY = "trips[0]"
"""The named scope of the further rounds. `estimate` and `explain` count none."""
_EXPERT_AXES = ("expert", "experts", "ep")
Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Plan(WeightPlan):
    dispatcher: Dispatcher


class _Round(NamedTuple):
    """The residuals of one round."""

    routes: Routes
    tokens: QArray | None  # those that reached this device, if the MLP did not keep its input
    mlp: Any
    down_state: Array | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts(WeightOp[_Plan, tuple[_Round, Arguments | None]]):
    """`x` is [..., d], and the weights are [experts, d, 2, f] and [experts, f, d], with any adapters after them.

    The routing is each token's distinct experts and their float32 gates, both [..., top_k]. Only the first round keeps
    residuals. The backward pass computes any further round again.
    """

    mlp: GatedMlp | AdaptedMlp

    def plan(self, mesh: AbstractMesh, args: Arguments) -> _Plan:
        sizes, (experts, *of_w), of_x = mesh.shape, dims_of(args.weights[0].value), token_dims(args.x.value, mesh)
        experts = experts if experts.axes else _over_auto_axes(experts, mesh)
        _, m, (d,), (_, f) = partition(sizes, without(of_x, experts.axes), tuple(of_w), 0, 1, [None], whole_k=True)
        spec, fsdp = tuple(dim.axes for dim in of_x[:-1]), flat([dim.axes for dim in m])
        # Over each axis that shards the work on a token, either the tokens move or all devices hold them.
        shared = tuple(axis for axis in experts.axes + f.axes if axis in flat(spec))
        tokens, top_k = math.prod(args.x.value.shape[:-1]), args.routing[0].shape[-1]  # type: ignore[union-attr]
        dispatcher = Dispatcher.of(
            sizes,
            experts.axes,
            shared,
            experts=experts.size // shard_count(sizes, experts.axes),
            tokens=tokens // shard_count(sizes, flat(spec)),
            top_k=top_k,
            width=d.size,
        )
        expected, rank = tokens * top_k // shard_count(sizes, fsdp + experts.axes), Dim(args.weights[-1].value.shape[1])
        shapes = (d, Dim(2), f), (f, d), (d, rank), (f, rank), (rank, Dim(2), f), (rank, d)
        each_token, of_weights = partition_spec(spec), partition_spec((experts.axes,)) if mesh.auto_axes else None
        return _Plan(
            linears=tuple(
                plan_grouped(self, args, index, (experts, *dims), fsdp, expected, dispatcher.most_rows)
                for index, dims in enumerate(shapes[: len(args.weights)])
            ),
            shape=args.x.value.shape,
            out=spec,
            manual_axes=(*mesh.explicit_axes, *mesh.auto_axes),
            in_specs=Arguments(x=each_token, weights=of_weights, states=None, routing=each_token),  # type: ignore[arg-type]
            summed_over=tuple(axis for axis in experts.axes + f.axes if axis not in shared),
            dispatcher=dispatcher,
        )

    def forward(self, plan: _Plan, args: Arguments, keep: bool) -> tuple[Array, tuple[_Round, Arguments | None]]:
        shape, tokens = args.x.value.shape, cast_tokens(_matrix(args.x.value), plan.linears[0], LHS, args.states[0])
        args = args._replace(x=tokens, routing=jax.tree.map(_matrix, args.routing))
        y, first = self._forward(plan, args, 0, keep)
        if not plan.dispatcher.has_rounds:
            return y.reshape(shape), (first, None)
        y = _with_further_rounds(plan, first, y, lambda round: self._forward(plan, args, round, False)[0])
        return y.reshape(shape), (first, args._replace(weights=tuple(map(_packed, plan.linears, args.weights))))

    def backward(self, plan: _Plan, residuals: tuple[_Round, Arguments | None], dy: Array) -> Arguments:
        first, args = residuals
        tokens = cast_tokens(_matrix(dy), plan.linears[1], GRADIENT, first.down_state)
        gradients = self._backward(plan, first, tokens)
        if args is not None:

            def again(round: Array) -> Arguments:
                whole = args._replace(weights=tuple(map(_unpacked, args.weights)))
                return self._backward(plan, self._forward(plan, whole, round, True)[1], tokens)

            gradients = _with_further_rounds(plan, first, gradients, again)
        (d_gates,) = gradients.routing
        assert d_gates is not None
        routing = None, d_gates.reshape(*dy.shape[:-1], -1)
        return gradients._replace(x=Operand.of(gradients.x.value.reshape(dy.shape)), routing=routing)

    def _forward(self, plan: _Plan, args: Arguments, round: Array | int, keep: bool) -> tuple[Array, _Round]:
        dispatcher, (chosen, gates) = plan.dispatcher, args.routing
        assert chosen is not None
        assert gates is not None
        routes = dispatcher.route(chosen, round)
        x, tokens = _dispatched(plan, args.x, routes)
        kept = saved(tokens) if keep and self.mlp.fp8_residuals and isinstance(tokens, QArray) else None
        rows = Rows(
            offsets=routes.offsets, gates=dispatcher.dispatch_gates(gates, routes), in_use=_in_use(plan, routes)
        )
        y, mlp = self.mlp.forward(plan.linears, args._replace(x=x), keep, keep and kept is None, rows)
        return dispatcher.combine(y, routes), _Round(routes=routes, tokens=kept, mlp=mlp, down_state=args.states[1])

    def _backward(self, plan: _Plan, residuals: _Round, dy: Operand) -> Arguments:
        dispatcher, up, (routes, tokens, mlp, _) = plan.dispatcher, plan.linears[0], residuals
        if tokens is not None and not up.constant[1]:
            # Without this tie to the cotangent, XLA may copy the rows in the forward pass, and keep them.
            tokens, dy = lax.optimization_barrier((tokens, dy))
            mlp = mlp._replace(up=up.with_x(mlp.up, as_rows(tokens, routes.rows, up, _in_use(plan, routes))))
        gradients = self.mlp.backward(plan.linears, mlp, _dispatched(plan, dy, routes, 1)[0])
        (d_gates,) = gradients.routing
        assert d_gates is not None
        dx, d_gates = dispatcher.combine(gradients.x.value, routes), dispatcher.combine_gates(d_gates, routes)
        return gradients._replace(x=Operand.of(dx), routing=(d_gates,))


def _over_auto_axes(experts: Dim, mesh: AbstractMesh) -> Dim:
    """No type tells which Auto axis shards the experts. It is taken to be one named for them, or else the last."""
    axes = [axis for axis in mesh.auto_axes if mesh.shape[axis] > 1 and experts.size % mesh.shape[axis] == 0]
    return Dim(experts.size, tuple([axis for axis in axes if axis in _EXPERT_AXES][-1:] or axes[-1:]))


def _dispatched(plan: _Plan, own: Operand, routes: Routes, linear: int = 0) -> tuple[Operand, Array | QArray]:
    """The experts' rows, and the tokens that they come from. The cast of this device's own tokens did the counting."""
    tokens = plan.dispatcher.dispatch(own.rowwise or own.value, routes)
    rows = as_rows(tokens, routes.rows, plan.linears[linear], _in_use(plan, routes))
    return dataclasses.replace(rows, amax=own.amax, counts=own.counts), tokens


def _in_use(plan: _Plan, routes: Routes) -> InUse:
    up = plan.linears[0]
    return InUse(rows=routes.offsets[-1].reshape(1, 1), expected=with_padding(up.sizes[1], up.groups))


def _with_further_rounds(plan: _Plan, first: _Round, total: Tree, of_round: Callable[[Array], Tree]) -> Tree:
    """All devices take the same number, since a round has collectives."""
    rounds = lax.pmax(first.routes.rounds, split_axes((plan.manual_axes,)))
    with jax.named_scope(RARELY):
        return lax.fori_loop(1, rounds, lambda round, total: jax.tree.map(jnp.add, total, of_round(round)), total)


def _packed(linear: LinearPlan, w: Operand) -> Operand:
    """The least that a further round needs of a weight: often only what the first round keeps anyway."""
    source = Operand.of(w.value.astype(linear.dtypes[LHS])).source if linear.settings.recipe.high_precision else None
    blocks = {copy and copy.block for copy in (w.rowwise, w.columnwise)}
    is_transpose = blocks in ({PER_TENSOR}, {BLOCK_128X128})
    return dataclasses.replace(w, source=source, columnwise=None if is_transpose else w.columnwise)


def _unpacked(w: Operand) -> Operand:
    return dataclasses.replace(w, columnwise=w.columnwise or jax.tree.map(lambda x: jnp.moveaxis(x, 1, -1), w.rowwise))


def _matrix(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])
