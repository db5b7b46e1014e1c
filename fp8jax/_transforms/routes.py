"""The way from an array to the matmuls whose weight it is, so that its FP8 copies can be made before it sets out.

For example, a decoding loop scans over layers, and each multiplies by `w.astype(bfloat16).T`. From the stack of all
layers, that route is a slice, a cast and a transpose. Before the loop, it is taken under `vmap`, for all layers.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal

from .._quant.blocks import spread
from .._quant.qarray import QArray, full_block, with_one_level
from .deferred import Deferred, can_wait, computed, deferred
from .interpreter import bind, open_jaxpr
from .steps import Address, Convert, Enter, Hop, Steps
from .walker import MOVES, carry_of

_SAME = ("copy", "name", "sharding_constraint", "stop_gradient")
_FOLLOWED = {*MOVES, "convert_element_type", "mul", "div"}


class Move(NamedTuple):
    eqn: JaxprEqn  # Its first operand is the weight, and any others are literals.
    output: int


class Slice(NamedTuple):
    """A scan takes one entry along the first axis."""

    depth: int  # which of an address's hops that scan is


class Route(NamedTuple):
    start: int  # the index of the array, as the caller counts
    moves: tuple[Move | Slice, ...] = ()

    def then(self, move: Move | Slice) -> "Route":
        return Route(self.start, (*self.moves, move))

    @property
    def keeps_axes(self) -> bool:
        """Whether each axis of the matmul's operand is a whole axis of the array, with the same values."""
        moves = (move.eqn for move in self.moves if isinstance(move, Move))
        return all(eqn.primitive.name in ("transpose", "convert_element_type") for eqn in moves)

    def axes(self, rank: int) -> tuple[list[int], list[int]]:
        """If it keeps axes: the array's axes that scans slice, and its axis for each axis of the operand."""
        stack, axes = [], list(range(rank))
        for move in self.moves:
            if isinstance(move, Slice):
                stack.append(axes.pop(0))
            elif move.eqn.primitive.name == "transpose":
                axes = [axes[i] for i in move.eqn.params["permutation"]]
        return stack, axes


class Use(NamedTuple):
    """A matmul of ours at the end of a route."""

    address: Address
    eqn: JaxprEqn
    step: Convert
    route: Route


def uses_of(jaxpr: Any, steps: Steps, starts: Sequence[int]) -> list[Use]:
    """The uses of these inputs of a jaxpr."""
    uses: list[Use] = []
    _follow(jaxpr, steps, [Route(i) if i in starts else None for i in range(len(open_jaxpr(jaxpr).invars))], (), uses)
    return uses


def uses_in_loop(index: int, eqn: JaxprEqn, step: Enter) -> list[Use]:
    """The uses of the operands that every trip of a loop reads alike."""
    uses: list[Use] = []
    count = carry_of(eqn).start if eqn.primitive.name == "scan" else len(eqn.invars)
    _enter(index, eqn, step, [Route(i) if i < count else None for i in range(len(eqn.invars))], (), uses)
    return uses


def cast_ahead(w: Any, moves: Sequence[Move | Slice], cast: Callable[[Deferred], Any]) -> Any:
    """`cast` of what arrives at the end of a route, stacked over the trips of the scans that slice it."""
    w = Deferred.of(w)
    if not moves:
        return cast(w)
    move, *rest = moves
    if isinstance(move, Slice):
        return jax.vmap(lambda layer: cast_ahead(Deferred.of(layer, w.dtype), rest, cast))(w.uncast)
    literals = [x.val for x in move.eqn.invars[1:] if isinstance(x, Literal)]
    results = deferred(move.eqn, [w, *literals]) if can_wait(move.eqn) else bind(move.eqn, [computed(w), *literals])
    return cast_ahead(results[move.output], rest, cast)


def frozen_operand(w: QArray, route: Route) -> QArray:
    """A frozen weight as it arrives by a route that keeps axes, stacked as `cast_ahead` stacks."""
    (stack, axes), block = route.axes(w.ndim), full_block(w.block, w.ndim)
    scale = spread(with_one_level(w).scale, [size if i in stack else 1 for i, size in enumerate(block)], w.shape)
    scale = jnp.broadcast_to(scale, [w.shape[i] if i in stack else size for i, size in enumerate(scale.shape)])
    data, scale = (x.transpose(*stack, *axes) for x in (w.data, scale))
    return dataclasses.replace(w, data=data, scale=scale, tensor_scale=None, block=tuple(block[i] for i in axes))


def _follow(
    jaxpr: Any, steps: Steps, inputs: Sequence[Route | None], hops: tuple[Hop, ...], uses: list[Use]
) -> list[Route | None]:
    """Adds to `uses`, and returns the routes to the jaxpr's outputs."""
    jaxpr, step_of = open_jaxpr(jaxpr), dict(steps)
    routes = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[Route | None]:
        return [None if isinstance(x, Literal) else routes.get(x) for x in atoms]

    for index, eqn in enumerate(jaxpr.eqns):
        operands, step, name = read(eqn.invars), step_of.get(index), eqn.primitive.name
        if not any(operands):
            continue
        if isinstance(step, Convert):
            if route := operands[step.weight]:
                sliced = [move.depth for move in route.moves if isinstance(move, Slice)]
                marked = tuple(hop._replace(is_sliced=depth in sliced) for depth, hop in enumerate(hops))
                uses.append(Use(Address(marked, index, "weight"), eqn, step, route))
        elif isinstance(step, Enter) or name == "jit":
            entering = step if isinstance(step, Enter) else Enter((("jaxpr", ()),))
            routes |= zip(eqn.outvars, _enter(index, eqn, entering, operands, hops, uses), strict=False)
        elif name in _SAME:
            routes[eqn.outvars[0]] = operands[0]
        elif name in _FOLLOWED and operands[0] and all(isinstance(x, Literal) for x in eqn.invars[1:]):
            routes |= {var: operands[0].then(Move(eqn, i)) for i, var in enumerate(eqn.outvars)}
    return read(jaxpr.outvars)


def _enter(
    index: int, eqn: JaxprEqn, step: Enter, operands: list[Route | None], hops: tuple[Hop, ...], uses: list[Use]
) -> list[Route | None]:
    """Follows routes into an equation's bodies. They come out again only from a plain call."""
    name, params, outputs = eqn.primitive.name, eqn.params, []
    for key, steps in step.bodies if name in ("jit", "remat2", "scan", "while", "cond") else ():
        jaxpr, inputs = params["branches"][key] if name == "cond" else params[key], operands
        if name == "cond":
            inputs = operands[1:]
        elif name == "scan":
            carry = carry_of(eqn)
            sliced = [route and route.then(Slice(len(hops))) for route in operands[carry.stop :]]
            inputs = [*operands[: carry.start], *[None] * len(carry), *sliced]
        elif name == "while":
            start, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            inputs = [
                *(operands[:start] if key == "cond_jaxpr" else operands[start:end]),
                *[None] * len(operands[end:]),
            ]
        outputs = _follow(jaxpr, steps, inputs, (*hops, Hop(index, str(key))), uses)
    return outputs if name in ("jit", "remat2") else []
