"""Each token through the gated MLP of each expert that it chose, as one op. Rows stay aligned from end to end."""

import dataclasses
import math
from typing import NamedTuple

from jax import Array, lax
from jax.sharding import AbstractMesh

from ..._core.weight_op import Arguments, WeightOp, WeightPlan
from ..._quant.operand import Operand
from ..._quant.qarray import QArray
from ..._sharding.layout import Dim, dims_of, flat, partition, partition_spec, shard_count
from ..fused import GatedMlp, MlpResiduals, Norm, norm_gradients, normalized
from ..groups import plan_grouped, token_dims, without
from .dispatch import Dispatcher
from .route import Routes, most_rows


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Plan(WeightPlan):
    dispatcher: Dispatcher


class _Residuals(NamedTuple):
    norm: Norm | None
    tokens: QArray | None
    mlp: MlpResiduals
    rows: Array
    gates: Array
    routes: Routes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts(WeightOp[_Plan, _Residuals]):
    """`x` is [..., d], and the weights are [experts, d, 2, f] and [experts, f, d].

    The routing is each token's distinct experts and their float32 gates, both [..., top_k].
    """

    epsilon: float
    mlp: GatedMlp

    def plan(self, mesh: AbstractMesh, args: Arguments) -> _Plan:
        sizes, (experts, *of_w), of_x = mesh.shape, dims_of(args.weights[0].value), token_dims(args.x.value, mesh)
        _, m, (d,), (_, f) = partition(sizes, without(of_x, experts.axes), tuple(of_w), 0, 1, [None], whole_k=True)
        spec, fsdp = tuple(dim.axes for dim in of_x[:-1]), flat([dim.axes for dim in m])
        # Over each axis that shards the work on a token, either the tokens are gathered or all devices hold them.
        gathered = tuple(axis for axis in experts.axes + f.axes if axis in flat(spec))
        replicated = tuple(axis for axis in experts.axes + f.axes if axis not in gathered)
        local_experts = experts.size // shard_count(sizes, experts.axes)
        tokens, top_k = math.prod(args.x.value.shape[:-1]), args.routing[0].shape[-1]  # type: ignore[union-attr]
        most = most_rows(tokens // shard_count(sizes, flat(spec)) * shard_count(sizes, gathered), top_k, local_experts)
        expected = tokens * top_k // shard_count(sizes, fsdp + experts.axes)
        weight_dims = (experts, d, Dim(2), f), (experts, f, d)
        each_token = partition_spec(spec)
        return _Plan(
            linears=tuple(
                plan_grouped(self, args, i, dims, fsdp, expected, most) for i, dims in enumerate(weight_dims)
            ),
            shape=args.x.value.shape,
            out=spec,
            manual_axes=(*mesh.explicit_axes, *mesh.auto_axes),
            in_specs=Arguments(x=each_token, weights=None, states=None, routing=each_token),  # type: ignore[arg-type]
            summed_over=replicated,
            dispatcher=Dispatcher(experts=local_experts, expert_axes=experts.axes, gathered_axes=gathered),
        )

    def forward(self, plan: _Plan, args: Arguments, keep: bool) -> tuple[Array, _Residuals]:
        dispatcher, (chosen, gates) = plan.dispatcher, args.routing
        assert chosen is not None
        assert gates is not None
        x, norm = normalized(Operand.of(_matrix(args.x.value)), args.gain, self.epsilon)
        routes = dispatcher.route(_matrix(chosen))
        x, tokens = dispatcher.dispatch(x, routes, plan.linears[0], args.states[0])
        rows, mlp = self.mlp.forward(plan.linears, args._replace(x=x), keep, keep and not tokens, routes.offsets)
        y = dispatcher.combine(rows, _matrix(gates), routes).reshape(args.x.value.shape)
        return y, _Residuals(norm=norm, tokens=tokens, mlp=mlp, rows=rows, gates=gates, routes=routes)

    def backward(self, plan: _Plan, residuals: _Residuals, dy: Array) -> Arguments:
        dispatcher, up, (norm, tokens, mlp, rows, gates, routes) = plan.dispatcher, plan.linears[0], residuals
        d_rows, d_gates = dispatcher.combine_gradients(rows, _matrix(gates), routes, _matrix(dy))
        if tokens is not None and not up.constant[1]:
            # Without this tie to the cotangent, XLA may copy the rows in the forward pass, and keep them.
            tokens, d_rows = lax.optimization_barrier((tokens, d_rows))
            mlp = mlp._replace(up=up.with_x(mlp.up, dispatcher.dispatch_again(tokens, routes, dy.dtype)))
        gradients = self.mlp.backward(plan.linears, mlp, d_rows)
        dx, d_gain = norm_gradients(norm, dispatcher.dispatch_gradient(gradients.x.value, routes))
        assert dx is not None
        routing = None, d_gates.reshape(gates.shape)
        return gradients._replace(x=Operand.of(dx.reshape(dy.shape)), gain=d_gain, routing=routing)


def _matrix(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])
