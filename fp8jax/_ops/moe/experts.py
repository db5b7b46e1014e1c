"""Each token through the gated MLP of each expert that it chose, as one op. Rows stay aligned from end to end."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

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
from ..._sharding.layout import Dim, dims_of, flat, partition, partition_spec, shard_count
from ..fused import GatedMlp, Rows
from ..groups import plan_grouped, token_dims, without
from .adapters import AdaptedMlp
from .dispatch import Dispatcher, Routes, as_rows, cast_tokens
from .exchange import Worked, exchange, pieces_of

_EXPERT_AXES = ("expert", "experts", "ep")


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Plan(WeightPlan):
    dispatcher: Dispatcher  # for one piece
    pieces: int  # of a device's tokens


class _Piece(NamedTuple):
    x: Operand
    chosen: Array
    gates: Array


class _Arrived(NamedTuple):
    routes: Routes
    tokens: Array | QArray
    gates: Array  # [rows, 1]


class _Round(NamedTuple):
    """The residuals of one round of one piece."""

    routes: Routes
    tokens: QArray | None  # those that reached this device, if the MLP did not keep its input
    mlp: Any


class _Kept(NamedTuple):
    firsts: list[_Round]
    down_state: Array | None
    pieces: list[_Piece] | None  # This and the next are for further rounds, if there can be any.
    args: Arguments | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts(WeightOp[_Plan, _Kept]):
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
        own, ways = tokens // shard_count(sizes, flat(spec)), shard_count(sizes, experts.axes)
        of_tokens = functools.partial(
            Dispatcher.of, sizes, experts.axes, shared, experts=experts.size // ways, top_k=top_k, width=d.size
        )
        weights = 3 * experts.size // ways * d.size * f.size // shard_count(sizes, f.axes)
        pieces = pieces_of(sizes, of_tokens(tokens=own), own, weights, fsdp)
        dispatcher, rank = of_tokens(tokens=own // pieces), Dim(args.weights[-1].value.shape[1])
        expected = tokens * top_k // shard_count(sizes, fsdp + experts.axes) // pieces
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
            pieces=pieces,
        )

    def forward(self, plan: _Plan, args: Arguments, keep: bool) -> tuple[Array, _Kept]:
        x, *routing = (jnp.split(_matrix(array), plan.pieces) for array in (args.x.value, *args.routing))  # type: ignore[arg-type]
        tokens = (cast_tokens(piece, plan.linears[0], LHS, args.states[0]) for piece in x)
        pieces = list(map(_Piece, tokens, *routing))
        results, _, firsts = exchange(
            plan.dispatcher,
            plan.manual_axes,
            pieces,
            send=lambda _, piece: _sent(plan, piece, 0),
            work=lambda index, arrived: self._forward(plan, args, pieces[index].x, arrived, keep),
            again=lambda index, round: self._round(plan, args, pieces[index], round, keep=False),
        )
        kept = _Kept(firsts=firsts, down_state=args.states[1], pieces=None, args=None)
        if plan.dispatcher.has_rounds:
            packed = args._replace(x=Operand(), routing=(), weights=tuple(map(_packed, plan.linears, args.weights)))
            kept = kept._replace(pieces=pieces, args=packed)
        return results.sums.reshape(args.x.value.shape), kept

    def backward(self, plan: _Plan, residuals: _Kept, dy: Array) -> Arguments:
        firsts, down_state, pieces, args = residuals
        tokens = [
            cast_tokens(piece, plan.linears[1], GRADIENT, down_state) for piece in jnp.split(_matrix(dy), plan.pieces)
        ]

        def again(index: int, round: Array) -> Worked:
            assert args is not None
            assert pieces is not None
            whole = args._replace(weights=tuple(map(_unpacked, args.weights)))
            kept = self._round(plan, whole, pieces[index], round, keep=True).kept
            return self._backward(plan, kept, tokens[index], plan.dispatcher.dispatch(tokens[index], kept.routes))

        results, gradients, _ = exchange(
            plan.dispatcher,
            plan.manual_axes,
            tokens,
            send=lambda index, piece: plan.dispatcher.dispatch(piece, firsts[index].routes),
            work=lambda index, arrived: self._backward(plan, firsts[index], tokens[index], arrived),
            again=again,
        )
        dx, d_gates = jax.tree.map(lambda x: x.reshape(*dy.shape[:-1], -1), results)
        return gradients._replace(x=Operand.of(dx), routing=(None, d_gates))

    def _round(self, plan: _Plan, args: Arguments, piece: _Piece, round: Array, keep: bool) -> Worked:
        return self._forward(plan, args, piece.x, _sent(plan, piece, round), keep)

    def _forward(self, plan: _Plan, args: Arguments, own: Operand, arrived: _Arrived, keep: bool) -> Worked:
        routes, tokens, gates = arrived
        kept = saved(tokens) if keep and self.mlp.fp8_residuals and isinstance(tokens, QArray) else None
        rows = Rows(offsets=routes.offsets, gates=gates, in_use=_in_use(plan, routes))
        args = args._replace(x=_rows_of(plan, own, tokens, routes))
        y, mlp = self.mlp.forward(plan.linears, args, keep, keep and kept is None, rows)
        results = plan.dispatcher.combine(y, None, routes)
        return Worked(routes=routes, results=results, kept=_Round(routes=routes, tokens=kept, mlp=mlp))

    def _backward(self, plan: _Plan, residuals: _Round, own: Operand, arrived: Array | QArray) -> Worked:
        up, (routes, tokens, mlp) = plan.linears[0], residuals
        if tokens is not None and not up.constant[1]:
            # Without this tie to the cotangent, XLA may copy the rows in the forward pass, and keep them.
            tokens, arrived = lax.optimization_barrier((tokens, arrived))
            mlp = mlp._replace(up=up.with_x(mlp.up, as_rows(tokens, routes.rows, up, _in_use(plan, routes))))
        gradients = self.mlp.backward(plan.linears, mlp, _rows_of(plan, own, arrived, routes, linear=1))
        results = plan.dispatcher.combine(gradients.x.value, gradients.routing[0], routes)
        return Worked(routes=routes, results=results, sums=gradients._replace(x=Operand(), routing=()))


def _over_auto_axes(experts: Dim, mesh: AbstractMesh) -> Dim:
    """No type tells which Auto axis shards the experts. It is taken to be one named for them, or else the last."""
    axes = [axis for axis in mesh.auto_axes if mesh.shape[axis] > 1 and experts.size % mesh.shape[axis] == 0]
    return Dim(experts.size, tuple([axis for axis in axes if axis in _EXPERT_AXES][-1:] or axes[-1:]))


def _sent(plan: _Plan, piece: _Piece, round: Array | int) -> _Arrived:
    dispatcher, routes = plan.dispatcher, plan.dispatcher.route(piece.chosen, round)
    return _Arrived(routes, dispatcher.dispatch(piece.x, routes), dispatcher.dispatch_gates(piece.gates, routes))


def _rows_of(plan: _Plan, own: Operand, arrived: Array | QArray, routes: Routes, linear: int = 0) -> Operand:
    """The experts' rows, from the tokens that arrived. The cast of this device's own tokens did the counting."""
    rows = as_rows(arrived, routes.rows, plan.linears[linear], _in_use(plan, routes))
    return dataclasses.replace(rows, amax=own.amax, counts=own.counts)


def _in_use(plan: _Plan, routes: Routes) -> InUse:
    up = plan.linears[0]
    return InUse(rows=routes.offsets[-1].reshape(1, 1), expected=with_padding(up.sizes[1], up.groups))


def _packed(linear: LinearPlan, w: Operand) -> Operand:
    """The least that a further round needs of a weight: often only what the first round keeps anyway."""
    source = Operand.of(w.value.astype(linear.dtypes[LHS])).source if linear.settings.recipe.high_precision else None
    blocks = {copy and copy.block for copy in (w.rowwise, w.columnwise)}
    is_transpose = blocks in ({PER_TENSOR}, {BLOCK_128X128}) and w.layer is None
    return dataclasses.replace(w, source=source, columnwise=None if is_transpose else w.columnwise)


def _unpacked(w: Operand) -> Operand:
    return dataclasses.replace(w, columnwise=w.columnwise or jax.tree.map(lambda x: jnp.moveaxis(x, 1, -1), w.rowwise))


def _matrix(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])
