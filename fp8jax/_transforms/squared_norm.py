"""The squared norm of gradients, from the GEMMs that make them, where the tuning table has a kernel for that."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from pallas_kernels.epilogues import SquaredNorm

from .._core.gemm import gemm_p
from .interpreter import bind, call_with_state, evaluate, open_jaxpr, takes_state
from .tracing import Traced
from .walker import carry_of

_KEEP_THE_NORM = ("reshape", "transpose", "reshard")


def with_squared_norm(fn: Callable[..., Any], *args: Any) -> tuple[Any, Array]:
    """`fn(*args)`, which is a pair, and the sum of the squares of all arrays in its first half."""
    count = 0

    def counting(*args: Any) -> Any:
        nonlocal count
        result = fn(*args)
        count = len(jax.tree.leaves(result[0]))
        return result

    traced, covered = Traced(counting, args), set[int]()
    outputs, total = _run(range(count), covered, traced.jaxpr, traced.arrays, jnp.float32(0), 0)
    others = (jnp.sum(jnp.square(x.astype(jnp.float32))) for i, x in enumerate(outputs[:count]) if i not in covered)
    return traced.result(outputs), sum(others, total)


def _run(
    wanted: Collection[int],
    covered: set[int],
    jaxpr: Jaxpr | ClosedJaxpr,
    inputs: Sequence[Array],
    total: Array,
    _: Array | int,
) -> tuple[list, Array]:
    """Adds to `total` the squares of the `wanted` outputs that a GEMM can sum, and puts their places into `covered`."""
    outvars = open_jaxpr(jaxpr).outvars
    places = {outvars[i]: i for i in wanted if not isinstance(outvars[i], Literal)}
    for eqn in reversed(open_jaxpr(jaxpr).eqns):
        if eqn.primitive.name in _KEEP_THE_NORM and eqn.outvars[0] in places and not isinstance(eqn.invars[0], Literal):
            places.setdefault(eqn.invars[0], places[eqn.outvars[0]])

    def rule(_: int, eqn: JaxprEqn, operands: list) -> list:
        nonlocal total
        # A scan's carry is whole only after the last trip.
        own = [i for i, x in enumerate(eqn.outvars) if x in places and i >= len(carry_of(eqn))]
        if own and takes_state(eqn):
            results, total = call_with_state(eqn, operands, total, functools.partial(_run, own, inner := set[int]()))
            covered.update(places[eqn.outvars[i]] for i in inner)
            return results
        if own and eqn.primitive is gemm_p and not (eqn.params["op"].epilogue or eqn.params["batch_rank"]):
            op, (a, b, *_) = eqn.params["op"], jax.tree.unflatten(eqn.params["tree"], operands)
            if op.fuses(a, b, SquaredNorm.name):
                product, squares = op.with_epilogue(a, b, SquaredNorm())
                total += squares
                covered.add(places[eqn.outvars[0]])
                return [product]
        return bind(eqn, operands)

    return evaluate(jaxpr, inputs, rule), total
