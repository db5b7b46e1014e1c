"""Running a jaxpr again, with a transform's own rule for each equation. `autocast` and `accumulate` both use it."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from .walker import carry_of

Value = TypeVar("Value")
State = TypeVar("State")
Body = Callable[[Jaxpr | ClosedJaxpr, Sequence[Array], Any], Sequence[Array]]
"""Runs a jaxpr that an equation calls, on its inputs and a pytree of more. It is hashable, so JAX caches its trace."""

StatefulBody = Callable[[Jaxpr | ClosedJaxpr, Sequence[Array], State, Array | int], tuple[list[Array | None], State]]
"""The same with state, and the index of a scan's trip. It may drop an output by giving None."""


def evaluate(
    jaxpr: Jaxpr | ClosedJaxpr,
    inputs: Sequence[Value],
    rule: Callable[[int, JaxprEqn, list[Value]], Sequence[Value]],
    consts: Sequence[Value] = (),
) -> list[Value]:
    """The outputs, where `rule(index, equation, operands)` gives the results of each equation."""
    consts, jaxpr = consts or getattr(jaxpr, "consts", ()), open_jaxpr(jaxpr)
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *inputs), strict=True))
    last_use = {x: i for i, eqn in enumerate(jaxpr.eqns) for x in eqn.invars if not isinstance(x, Literal)}
    last_use |= {x: -1 for x in jaxpr.outvars if not isinstance(x, Literal)}

    def read(atoms: Sequence) -> list[Value]:
        return [x.val if isinstance(x, Literal) else values[x] for x in atoms]

    for index, eqn in enumerate(jaxpr.eqns):
        # What the rule traces keeps the equation's source line, named scope and mesh.
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with source_info_util.user_context(eqn.source_info.traceback, name_stack=names), eqn.ctx.manager:
            values |= zip(eqn.outvars, rule(index, eqn, read(eqn.invars)), strict=True)
        for x in eqn.invars:  # Outside jit, this frees memory.
            if not isinstance(x, Literal) and last_use[x] == index:
                values.pop(x, None)
    return read(jaxpr.outvars)


def open_jaxpr(jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)  # type: ignore[return-value]


def bind(eqn: JaxprEqn, operands: Sequence[object], **changed: object) -> list[Array]:
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changed))
    return list(results) if eqn.primitive.multiple_results else [results]


def call(
    eqn: JaxprEqn, operands: Sequence[Array], bodies: Mapping[Hashable, Body], more: object, **changed: object
) -> list[Array]:
    """A call or a loop with other bodies, keyed as `Visit.bodies` is, which also read the pytree `more`.

    An operand's dtype may have changed. A scan that needs `more` goes through `scan_trips`.
    """
    name, params, leaves = eqn.primitive.name, eqn.params, jax.tree.leaves(more)
    if name == "shard_map":  # Its body can be traced only inside it.
        mapped = jax.shard_map(
            lambda more, *inputs: tuple(bodies["jaxpr"](params["jaxpr"], inputs, more)),
            mesh=params["mesh"],
            in_specs=(jax.P(), *params["in_specs"]),
            out_specs=tuple(params["out_specs"]),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )
        return list(mapped(more, *operands))

    def retraced(key: Hashable, jaxpr: Jaxpr | ClosedJaxpr) -> ClosedJaxpr:
        avals: list = [var.aval for var in open_jaxpr(jaxpr).invars]
        for i in range(-len(avals), 0) if key != "cond_jaxpr" else ():  # A body's inputs are the last of the operands.
            if isinstance(operands[i], jax.Array) and operands[i].dtype != avals[i].dtype:
                avals[i] = avals[i].update(dtype=operands[i].dtype)
        closed = jax.make_jaxpr(_run, static_argnums=(0, 1))(bodies[key], jaxpr, more, *avals)
        return closed

    if name == "cond":
        branches = tuple(retraced(*branch) for branch in enumerate(params["branches"]))
        return bind(eqn, [operands[0], *leaves, *operands[1:]], branches=branches)
    changed |= {str(key): retraced(key, params[str(key)]) for key in bodies}
    if name == "while":
        counts: dict[str, object] = {key: params[key] + len(leaves) for key in ("cond_nconsts", "body_nconsts")}
        of_test, rest = operands[: params["cond_nconsts"]], operands[params["cond_nconsts"] :]
        return bind(eqn, [*leaves, *of_test, *leaves, *rest], **changed | counts)
    if name == "jit" and leaves:  # The new operands get what a `jit` without options gives its own.
        plain = jax.make_jaxpr(jax.jit(lambda *xs: [-x for x in xs]))(*[0.0] * len(leaves)).eqns[0].params
        changed |= {key: (*plain[key], *params[key]) for key in ("in_shardings", "in_layouts", "donated_invars")}
    if name == "remat2":
        return _checkpointed(eqn, changed["jaxpr"], leaves, operands)
    return bind(eqn, [*leaves, *operands], **changed)


def scan_trips(eqn: JaxprEqn, operands: Sequence[Array], body: Body, sliced: object, trips: range) -> list[Array]:
    """Some trips of a scan, with another body, which also gets its trip's slice of the pytree `sliced`."""
    params, carry = eqn.params, carry_of(eqn)

    def trip(carried: list[Array], slices: tuple[list[Array], object]) -> tuple[list[Array], list[Array]]:
        outputs = list(body(params["jaxpr"], [*operands[: carry.start], *carried, *slices[0]], slices[1]))
        return outputs[: len(carry)], outputs[len(carry) :]

    xs = jax.tree.map(lambda x: x[trips.start : trips.stop], (list(operands[carry.stop :]), sliced))
    start = list(operands[carry.start : carry.stop])
    carried, ys = lax.scan(trip, start, xs, len(trips), reverse=params["reverse"], unroll=params["unroll"])
    return [*carried, *ys]


def takes_state(eqn: JaxprEqn) -> bool:
    """Whether `call_with_state` can run this equation."""
    name, params = eqn.primitive.name, eqn.params
    if name == "jit":  # It is inlined, which would lose its shardings.
        return not any(
            isinstance(x, jax.sharding.Sharding) for x in (*params["in_shardings"], *params["out_shardings"])
        )
    return name == "remat2" or (name == "scan" and params["length"] > 0)


def call_with_state(
    eqn: JaxprEqn, operands: list[Array], state: State, body: StatefulBody[State]
) -> tuple[list[Array | None], State]:
    """A call or a scan with more operands, the pytree `state`. A scan carries it from trip to trip."""
    name, params = eqn.primitive.name, eqn.params
    run = functools.partial(body, params["jaxpr"])
    if name == "jit":
        return run(operands, state, 0)
    if name == "scan":
        carry = carry_of(eqn)

        def trip(carried: tuple[list, State], inputs: tuple[Array, list[Array]]) -> tuple[tuple[list, State], list]:
            outputs, state = run([*operands[: carry.start], *carried[0], *inputs[1]], carried[1], inputs[0])
            return (outputs[: len(carry)], state), outputs[len(carry) :]

        start = operands[carry.start : carry.stop], state
        inputs = jnp.arange(params["length"], dtype=jnp.int32), operands[carry.stop :]
        (carried, state), ys = lax.scan(trip, start, inputs, reverse=params["reverse"], unroll=params["unroll"])
        return [*carried, *ys], state

    closed, results = jax.make_jaxpr(lambda state, xs: run(xs, state, 0), return_shape=True)(state, operands)
    leaves = _checkpointed(eqn, closed, jax.tree.leaves(state), operands)
    return jax.tree.unflatten(jax.tree.structure(results), leaves)


def _checkpointed(eqn: JaxprEqn, closed: Any, more: list[Array], operands: Sequence[Array]) -> list[Array]:
    """A `checkpoint` around a body of `more` and the operands. It can hold no constants, so those become operands."""
    jaxpr, count, barriers = closed.jaxpr, len(closed.consts), eqn.params["prevent_cse"]
    more = [*map(jnp.asarray, closed.consts), *more]
    if count:
        hoisted = jax.make_jaxpr(lambda xs: jax.core.eval_jaxpr(closed.jaxpr, xs[:count], *xs[count:]))
        jaxpr = hoisted([*more[:count], *closed.in_avals]).jaxpr
    if more and barriers:
        barriers = (False,) * len(more) + (barriers if isinstance(barriers, tuple) else (True,) * len(operands))
    return bind(eqn, [*more, *operands], jaxpr=jaxpr, prevent_cse=barriers)


def _run(body: Body, jaxpr: Jaxpr | ClosedJaxpr, more: object, *inputs: Array) -> Sequence[Array]:
    """JAX caches this function's traces, so layers that share a jitted function go on sharing it."""
    return body(jaxpr, inputs, more)
