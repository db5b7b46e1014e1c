"""Adding a function's result to a total where each part of it is made, so that the whole result never exists."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal
from jax.interpreters import ad

from pallas_kernels.epilogues import Accumulate, added_at

from .._ops import fused_gemm
from .._ops.gemm import Gemm, gemm_p
from .._sharding.layout import spec_of
from .._sharding.meshes import mesh_of, placed, varying_alike
from .equations import bind, in_place_of
from .walker import carry_of


class _Total(NamedTuple):
    """A value is to be added to `stack[place]`. Inside a scan, the stack has an entry for each trip."""

    stack: Array
    place: Array

    def plus(self, value: Array) -> Array:
        return added_at(self.stack, self.place, jnp.asarray(value, self.stack.dtype))


Totals = Sequence[_Total | None]


def accumulate(fn: Callable[..., Any], has_aux: bool = False) -> Callable[..., Any]:
    """A function of `(total, *args, **kwargs)` that gives `total + fn(*args, **kwargs)`, in the dtypes of `total`.

    It is for the gradients of microbatches. Under `jit`, each layer of a scan adds its share in place, and where the
    tuning table says so, the weight gradient's GEMM does. With `has_aux`, both return a pair, as `jax.grad` does.
    """

    def added(total: Any, /, *args: Any, **kwargs: Any) -> Any:
        closed, shapes = jax.make_jaxpr(lambda: fn(*args, **kwargs), return_shape=True)()
        if has_aux and not (isinstance(shapes, tuple | list) and len(shapes) == 2):
            raise TypeError("With has_aux=True the function must return a pair: what to add, and anything else.")
        totals: list[_Total | None] = []
        for leaf, aval in zip(_checked(total, shapes[0] if has_aux else shapes), closed.out_avals, strict=False):
            like = ad.zeros_like_aval(aval)
            totals.append(_Total(varying_alike(placed(leaf, mesh_of(like), spec_of(like)), like)[None], jnp.int32(0)))
        count = len(totals)
        outputs = _evaluate(closed.jaxpr, closed.consts, totals + [None] * (len(closed.out_avals) - count))
        return jax.tree.unflatten(jax.tree.structure(shapes), [x[0] for x in outputs[:count]] + outputs[count:])

    return added


def _checked(total: Any, shapes: Any) -> list[Array]:
    given: Any = jax.tree.structure(total)
    if given != jax.tree.structure(shapes):
        raise ValueError(
            "The total is not the same pytree as the function's result. Make it with "
            "jax.tree.map(jnp.zeros_like, weights), and pass has_aux=True if the function returns a pair."
        )
    for (path, leaf), result in zip(jax.tree.leaves_with_path(total), jax.tree.leaves(shapes), strict=True):
        if jnp.shape(leaf) != result.shape:
            name = f"total{jax.tree_util.keystr(path)}"
            raise ValueError(f"{name} has the shape {jnp.shape(leaf)}, but what is added to it has {result.shape}.")
    return list(map(jnp.asarray, jax.tree.leaves(total)))


def _evaluate(jaxpr: Any, inputs: Sequence[Any], totals: Totals) -> list[Any]:
    """The outputs. In the place of one that has a total comes that total's new stack."""
    env = dict(zip((*jaxpr.constvars, *jaxpr.invars), inputs, strict=True))
    atoms = [*jaxpr.outvars, *(x for eqn in jaxpr.eqns for x in eqn.invars)]
    uses = collections.Counter(x for x in atoms if not isinstance(x, Literal))
    owed = {x: to for x, to in zip(jaxpr.outvars, totals, strict=True) if not isinstance(x, Literal) and uses[x] == 1}
    added = set()

    def read(x: Any) -> Any:
        return x.val if isinstance(x, Literal) else env[x]

    for eqn in jaxpr.eqns:
        operands, own = list(map(read, eqn.invars)), [owed.get(x) for x in eqn.outvars]
        if eqn.primitive.name == "scan":  # A carry is whole only after the last trip.
            own[: len(carry_of(eqn))] = [None] * len(carry_of(eqn))
        with in_place_of(eqn):
            results = _adding(eqn, operands, own) if any(own) else None
            if results is not None:
                added |= {x for x, to in zip(eqn.outvars, own, strict=True) if to}
            env |= zip(eqn.outvars, bind(eqn, operands) if results is None else results, strict=True)
    pairs = zip(jaxpr.outvars, totals, strict=True)
    return [to.plus(read(x)) if to and (isinstance(x, Literal) or x not in added) else read(x) for x, to in pairs]


def _adding(eqn: JaxprEqn, operands: list[Any], totals: Totals) -> list[Any] | None:
    """As `_evaluate`, or None if the equation has no better place for the sums than after it."""
    name, params = eqn.primitive.name, eqn.params
    if name == "scan" and params["length"]:
        return _scan(eqn, operands, totals)
    if name == "jit":
        if any(isinstance(x, jax.sharding.Sharding) for x in (*params["in_shardings"], *params["out_shardings"])):
            return None
        return _evaluate(params["jaxpr"].jaxpr, [*params["jaxpr"].consts, *operands], totals)
    if name == "remat2":
        body = jax.make_jaxpr(functools.partial(_evaluate, params["jaxpr"]))(operands, totals)
        more, barriers = jax.tree.leaves(totals), params["prevent_cse"]
        if body.consts:  # Those of an inlined jit. The equation can hold none, so they become operands.
            more += map(jnp.asarray, body.consts)
            body = _with_constants_last(body, [*operands, *more])
        barriers = barriers if isinstance(barriers, tuple) else (barriers,) * len(operands)
        return bind(eqn, [*operands, *more], jaxpr=body.jaxpr, prevent_cse=barriers + (False,) * len(more))
    if eqn.primitive is gemm_p and type(op := params["op"]) is Gemm and not params["lead"]:
        (total,), (a, b) = totals, jax.tree.unflatten(params["tree"], operands)
        if total and total.stack.dtype == op.dtype and fused_gemm.fuses(op, a, b, Accumulate.name):
            return [fused_gemm.added_to(op, a, b, *total)]
    return None


def _with_constants_last(closed: Any, inputs: list[Any]) -> Any:
    count = len(closed.consts)
    return jax.make_jaxpr(lambda xs: jax.core.eval_jaxpr(closed.jaxpr, xs[-count:], *xs[:-count]))(inputs)


def _scan(eqn: JaxprEqn, operands: list[Any], totals: Totals) -> list[Any]:
    """What the scan would stack is added to totals that it carries."""
    body, length, carry = eqn.params["jaxpr"], eqn.params["length"], carry_of(eqn)
    of_ys = totals[len(carry) :]

    def trip(state: Any, inputs: Any) -> Any:
        (carried, stacks), (index, xs) = state, inputs
        own = [to and _Total(stack, to.place * length + index) for stack, to in zip(stacks, of_ys, strict=True)]
        given = [*body.consts, *operands[: carry.start], *carried, *xs]
        outputs = _evaluate(body.jaxpr, given, [None] * len(carry) + own)
        pairs = list(zip(outputs[len(carry) :], of_ys, strict=True))
        return (outputs[: len(carry)], [to and y for y, to in pairs]), [None if to else y for y, to in pairs]

    start: Any = (operands[carry.start : carry.stop], [to and lax.collapse(to.stack, 0, 2) for to in of_ys])
    inputs = jnp.arange(length, dtype=jnp.int32), operands[carry.stop :]
    (carried, stacks), ys = lax.scan(trip, start, inputs, reverse=eqn.params["reverse"], unroll=eqn.params["unroll"])
    return [*carried, *(s.reshape(to.stack.shape) if to else y for s, y, to in zip(stacks, ys, of_ys, strict=True))]
