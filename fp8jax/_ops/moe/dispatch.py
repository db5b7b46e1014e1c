"""Moving tokens to the rows of their experts, and the rows back. All that devices exchange of tokens is here.

There are two ways. Each device sends a token only to the devices that hold its experts, in an all-to-all. Or each
gathers all its neighbours' tokens, and takes those that chose its experts. Buffers have fixed sizes either way, so a
load that does not fit takes further rounds.
"""

import dataclasses
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.blocks import PER_ROW, PER_TENSOR, SCALE_BLOCK, WHOLE
from pallas_kernels.cost import Work
from pallas_kernels.layer_chains import gathered
from pallas_kernels.prologues import InUse

from ..._core.cast import CastEquation
from ..._core.linear import LinearPlan
from ..._gpus.network import Collective
from ..._quant import formats, tally
from ..._quant.descriptors import Cast
from ..._quant.operand import Operand
from ..._quant.qarray import QArray, from_bytes
from ..._quant.recipes import LHS, quant_spec
from ..._sharding.layout import Axes, Sizes, shard_count, unsharded
from ..groups import first_index, rows_at
from .route import Places, by_device, by_expert

MOST_LOAD = 2
"""The rows that a device has room for, over those of an even load."""
_SENT_LOAD = 1.4  # The same for what one device sends to another. Empty rows travel too.


class Routes(NamedTuple):
    """Of one round."""

    sent: Places | None  # of this device's own choices, in the all-to-all
    rows: Places  # of the choices that reach this device, among its experts' rows
    offsets: Array  # [experts + 1]: where each expert's rows start
    rounds: Array  # how many this device needs


class Results(NamedTuple):
    """What goes back to each token."""

    sums: Array  # [tokens, width]: of its rows
    gates: Array | None  # [tokens, choices]: in the backward pass, the gradients of its gates


@dataclasses.dataclass(frozen=True, kw_only=True)
class Dispatcher:
    experts: int  # on one device
    expert_axes: Axes  # the axes that shard the experts
    gathered_axes: Axes  # the axes over which tokens are gathered
    capacity: int  # the rows that a device sends to each other one, or 0 with no all-to-all
    most_rows: int  # that one round gives to a device's experts
    has_rounds: bool  # whether any load can need a second
    seconds: float  # that the tokens travel in both passes, by the cost model

    @classmethod
    def of(
        cls, sizes: Sizes, expert_axes: Axes, shared_axes: Axes, *, experts: int, tokens: int, top_k: int, width: int
    ) -> Self:
        """`shared_axes` shard both the tokens and the work on each. `experts` and `tokens` count for one device."""
        ways, worst = shard_count(sizes, expert_axes), tokens * min(top_k, experts)
        capacity = min(math.ceil(_SENT_LOAD * tokens * top_k / ways), worst)
        can_send = ways > 1 and all(axis in shared_axes or sizes[axis] == 1 for axis in expert_axes)
        if can_send and _sending_wins(sizes, expert_axes, tokens, top_k, width):
            shared_axes = tuple(axis for axis in shared_axes if axis not in expert_axes)
            most, has_rounds = ways * capacity * shard_count(sizes, shared_axes), capacity < worst
        else:
            neighbours, capacity = shard_count(sizes, shared_axes), 0
            most = min(-(-MOST_LOAD * neighbours * tokens * top_k // ways), neighbours * worst)
            has_rounds = most < neighbours * worst
        # They go out in FP8, and come back in 16 bits.
        sent = over_axes("all-to-all", 6 * ways * capacity * width, sizes, expert_axes if capacity else ())
        received = (ways * capacity or tokens) * shard_count(sizes, shared_axes)
        seconds = sent.seconds() + over_axes("all-gather", 6 * received * width, sizes, shared_axes).seconds()
        own = {"experts": experts, "expert_axes": expert_axes, "gathered_axes": shared_axes, "seconds": seconds}
        return cls(capacity=capacity, most_rows=most, has_rounds=has_rounds, **own)  # type: ignore[arg-type]

    def route(self, chosen: Array, round: Array | int) -> Routes:
        """`chosen` is [tokens, top_k]. A choice past the last expert goes nowhere."""
        first = first_index(self.expert_axes, self.experts)
        if not self.capacity:
            return Routes(None, *by_expert(self._of_neighbours(chosen), first, self.experts, self.most_rows, round))
        ways = lax.axis_size(self.expert_axes)
        sent, rounds = by_device(chosen // self.experts, ways, self.capacity, round)
        chosen = self._traded(rows_at(chosen.reshape(-1, 1), sent.choices, fill=ways * self.experts))
        rows, offsets, _ = by_expert(self._of_neighbours(chosen), first, self.experts, self.most_rows, 0)
        return Routes(sent, rows, offsets, rounds)

    def dispatch(self, own: Operand, routes: Routes) -> Array | QArray:
        """The tokens that reach this device, if each has its `own` from `cast_tokens`."""

        def moved(x: Array) -> Array:
            return self._of_neighbours(x if routes.sent is None else self._traded(rows_at(x, routes.sent.tokens)))

        return jax.tree.map(moved, own.rowwise or own.value)

    def dispatch_gates(self, gates: Array, routes: Routes) -> Array:
        """From [tokens, top_k] to [rows, 1]."""
        if routes.sent is not None:
            gates = self._traded(rows_at(gates.reshape(-1, 1), routes.sent.choices))
        return rows_at(self._of_neighbours(gates).reshape(-1, 1), routes.rows.choices)

    def combine(self, rows: Array, gates: Array | None, routes: Routes) -> Results:
        """From the experts' rows to the tokens that reached this device."""
        return _by_token(rows, gates, routes.rows)

    def send_back(self, results: Results, routes: Routes) -> Results:
        """From the tokens that reached this device to its own."""
        results = jax.tree.map(self._own_sum, results)
        if routes.sent is None:
            return results
        rows, gates = jax.tree.map(self._traded, results)
        return _by_token(rows, gates, routes.sent)

    def _traded(self, x: Array) -> Array:
        return lax.all_to_all(x, self.expert_axes, 0, 0, tiled=True)

    def _of_neighbours(self, x: Array) -> Array:
        return lax.all_gather(x, self.gathered_axes, tiled=True) if self.gathered_axes else x

    def _own_sum(self, x: Array) -> Array:
        """The sum over the neighbours, for this device's own tokens."""
        return lax.psum_scatter(x, self.gathered_axes, tiled=True) if self.gathered_axes else x


def _by_token(rows: Array, gates: Array | None, places: Places) -> Results:
    sums = rows_at(rows, places.slots).sum(1, jnp.float32).astype(rows.dtype)
    return Results(sums=sums, gates=None if gates is None else rows_at(gates, places.slots)[..., 0])


def cast_tokens(x: Array, linear: LinearPlan, tensor: int, state: Array | None) -> Operand:
    """The tokens as they travel: `rowwise`, or `source` if a GEMM needs high precision or has fewer bits than FP8."""
    recipe, (tokens, width) = linear.settings.recipe, x.shape
    spec, readers = quant_spec(recipe, tensor), {"forward" if tensor == LHS else "dgrad", "wgrad"}
    if readers & set(recipe.high_precision) or spec.element is not None:
        return Operand.of(x)
    if spec.block == PER_TENSOR and not spec.delay:
        # Tokens are quantized before they are in groups, so a scale for each group becomes one for each token.
        spec = spec._replace(block=PER_ROW, pow2=True)
    cast = Cast(spec=spec, columnwise=False, count=state is not None)
    equation = CastEquation(
        matrices=(unsharded((tokens,), (width,)),), request=linear.request, cast=cast, is_whole=True
    )
    made = equation(Operand.of(x), guess=tally.guess(state, spec.delay, tensor))
    assert made.rowwise is not None
    # Each token takes its scales along, since its neighbours' may differ.
    scale = jnp.broadcast_to(made.rowwise.scale, (tokens, made.rowwise.scale.shape[1]))
    copy = dataclasses.replace(made.rowwise, scale=scale, block=(1, made.rowwise.block[1]))
    counts = None if made.counts is None else made.counts * (linear.sizes[1] / tokens)  # The tally counts rows.
    return Operand(rowwise=copy, amax=made.amax, counts=counts)


def as_rows(tokens: Array | QArray, places: Places, linear: LinearPlan, in_use: InUse) -> Operand:
    """The experts' rows, which their cast gathers from the tokens. Its scales leave FP8 values as they are."""
    dtype = linear.dtypes[LHS]
    if not isinstance(tokens, QArray):
        return Operand.of(rows_at(tokens, places.tokens))
    tokens, scales = from_bytes(tokens), rows_at(tokens.scale, places.tokens)
    if tokens.block[1] not in (WHOLE, SCALE_BLOCK):
        return Operand.of(rows_at(tokens.dequantize(dtype), places.tokens))
    source = gathered(tokens.data, places.tokens[:, None], scales, dtype, in_use)
    is_per_tensor = quant_spec(linear.settings.recipe, LHS).block == PER_TENSOR
    return Operand(source=source, row_amax=scales * formats.largest(tokens.format) if is_per_tensor else None)


def over_axes(kind: str, size: float, sizes: Sizes, axes: Axes) -> Collective:
    """On a mesh whose devices are in order."""
    names = list(sizes)
    split = [names.index(axis) for axis in axes if sizes[axis] > 1]
    stride = shard_count(sizes, tuple(names[max(split, default=0) + 1 :]))
    return Collective.among(kind, size, range(0, shard_count(sizes, axes) * stride, stride))


def _sending_wins(sizes: Sizes, axes: Axes, tokens: int, top_k: int, width: int) -> bool:
    """By the cost model, for FP8 on the way out and 16 bits on the way back. Gathered tokens must fit a buffer too."""
    if (ways := shard_count(sizes, axes)) > MOST_LOAD * top_k:
        return True

    def seconds(kind: str, rows: float, passes: float) -> float:
        wire = over_axes(kind, 3 * rows * width, sizes, axes).seconds()
        return wire + Work(kind="xla", bytes=passes * rows * width).seconds()

    return seconds("all-to-all", _SENT_LOAD * tokens * top_k, 8) < seconds("all-gather", ways * tokens, 2)
