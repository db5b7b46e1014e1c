"""Adding a function's result to a total where each part of it is made, so that the whole result never exists."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, subjaxprs
from jax.interpreters import ad

from pallas_kernels.epilogues import Accumulate, added_at

from .._core.gemm import gemm_p
from .._sharding.layout import spec_of
from .._sharding.meshes import mesh_of, reshard, varying_alike
from .addends import addends_of, body_of_addends, source_of, typed_like
from .interpreter import bind, call_with_state, evaluate, open_jaxpr, takes_state
from .tracing import Traced
from .walker import carry_of


class _Total(NamedTuple):
    """A value is to be added to `stack[place]`. Inside a scan, the stack has an entry for each trip."""

    stack: Array
    place: Array


Totals = list[_Total | None]
"""One for each output of a jaxpr or an equation, or None for an output that is not added to anything."""


def accumulate(fn: Callable[..., Any], has_aux: bool = False) -> Callable[..., Any]:
    """A function of `(total, *args, **kwargs)` that gives `total + fn(*args, **kwargs)`, in the dtypes of `total`.

    It is for the gradients of microbatches. Under `jit`, each layer of a scan adds its share in place, and where the
    tuning table says so, the weight gradient's GEMM does. With `has_aux`, both return a pair, as `jax.grad` does.
    """

    def added(total: Any, /, *args: Any, **kwargs: Any) -> Any:
        leaves: list[Array] = []

        def checked(fn: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
            result = fn(*args, **kwargs)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError("With has_aux=True the function must return a pair: what to add, and anything else.")
            addend = jax.tree.map(jnp.asarray, result[0] if has_aux else result)
            leaves.extend(_checked(total, addend))
            return (addend, result[1]) if has_aux else addend

        traced = Traced(checked, (fn, args, kwargs))
        totals: Totals = [None] * len(traced.jaxpr.out_avals)
        for i, (leaf, aval) in enumerate(zip(leaves, traced.jaxpr.out_avals, strict=False)):
            like = ad.zeros_like_aval(aval)
            stack = varying_alike(reshard(jnp.asarray(*leaf), mesh_of(like), spec_of(like)), like)[None]
            totals[i] = _Total(stack, jnp.int32(0))
        outputs, totals = _add_outputs(traced.jaxpr, traced.arrays, totals)
        return traced.result([to.stack[0] if to else output for output, to in zip(outputs, totals, strict=True)])

    return added


def accumulate_at(stacks: Any, place: Array, fn: Callable[[], tuple[Any, Any]]) -> tuple[Any, Any]:
    """`fn` returns a pair. Its first half is added to entry `place` of each of `stacks`, as `accumulate` does."""
    traced, leaves = Traced(fn, ()), jax.tree.leaves(stacks)
    totals: Totals = [_Total(stack, place) for stack in leaves]
    outputs, totals = _add_outputs(
        traced.jaxpr, traced.arrays, totals + [None] * (len(traced.jaxpr.out_avals) - len(leaves))
    )
    return traced.result([to.stack if to else output for output, to in zip(outputs, totals, strict=True)])


def _checked(total: object, addend: object) -> list:
    """Each leaf of the total, with the dtype of its sum."""
    if jax.tree.structure(total) != jax.tree.structure(addend):  # type: ignore[operator]
        raise ValueError(
            "The total is not the same pytree as the function's result. Make it with "
            "jax.tree.map(jnp.zeros_like, weights), and pass has_aux=True if the function returns a pair."
        )
    pairs = []
    for (path, leaf), x in zip(jax.tree.leaves_with_path(total), jax.tree.leaves(addend), strict=True):
        name, aval = f"total{jax.tree_util.keystr(path)}", jax.typeof(leaf)
        if aval.shape != x.shape:
            raise ValueError(f"{name} has the shape {aval.shape}, but what is added to it has {x.shape}.")
        dtype = jnp.result_type(leaf, x) if aval.weak_type else aval.dtype  # Python's 0 adds as it does in `0 + x`.
        if jnp.issubdtype(x.dtype, jnp.inexact) and not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(
                f"{name} is {dtype}, which would truncate the {x.dtype} that is added. Start it as a float."
            )
        pairs.append((leaf, dtype))
    return pairs


def _add_outputs(
    jaxpr: Jaxpr | ClosedJaxpr, inputs: Sequence[Array], totals: Totals, trip: Array | int = 0
) -> tuple[list[Array | None], Totals]:
    """The outputs that have no total, and the totals with the other outputs added."""
    places = addends_of(open_jaxpr(jaxpr), {i: to.stack.dtype for i, to in enumerate(totals) if to})
    sums = [to and to._replace(place=to.place + trip) for to in totals]

    def rule(_: int, eqn: JaxprEqn, operands: list) -> list:
        # A scan's carry is whole only after the last trip.
        owed = [sums[places[x]] if x in places and i >= len(carry_of(eqn)) else None for i, x in enumerate(eqn.outvars)]
        if not any(owed):
            return bind(eqn, operands)
        typed = [
            to and to._replace(stack=typed_like(to.stack, x.aval)) for to, x in zip(owed, eqn.outvars, strict=True)
        ]
        is_added = any(x is None for x in operands)
        if (added := (_pass_on if is_added else _add_results)(eqn, operands, typed)) is None:
            return bind(eqn, operands)
        for x, before, to in zip(eqn.outvars, owed, added[1], strict=True):
            if before and to:
                sums[places[x]] = to._replace(stack=typed_like(to.stack, before.stack))
        return added[0]

    outputs = evaluate(jaxpr, inputs, rule)
    for i, (to, output) in enumerate(zip(sums, outputs, strict=True)):
        if to and output is not None:
            sums[i] = to._replace(stack=added_at(to.stack, to.place, jnp.asarray(output, to.stack.dtype)))
    stacks = [to and new and to._replace(stack=new.stack) for to, new in zip(totals, sums, strict=True)]
    return [None if to else output for to, output in zip(totals, outputs, strict=True)], stacks


def _add_results(eqn: JaxprEqn, operands: list[Array], totals: Totals) -> tuple[list[Array | None], Totals] | None:
    """As `_add_outputs`, or None if the equation has no better place for the sums than after it."""
    params = eqn.params
    if eqn.primitive.name == "scan" and takes_state(eqn):
        # What the scan would stack is added to totals that it carries.
        by_trip = [to and _Total(lax.collapse(to.stack, 0, 2), to.place * params["length"]) for to in totals]
        outputs, by_trip = call_with_state(eqn, operands, by_trip, _add_outputs)
        pairs = zip(totals, by_trip, strict=True)
        return outputs, [to and new and to._replace(stack=new.stack.reshape(to.stack.shape)) for to, new in pairs]
    if takes_state(eqn):
        return call_with_state(eqn, operands, totals, _add_outputs)
    if eqn.primitive.name == "shard_map" and _has_grouped_gemm(params["jaxpr"]):
        outputs_and_specs = list(zip(totals, params["out_specs"], strict=True))
        specs = [to and _Total(*cast(Any, (jax.P(None, *spec), jax.P()))) for to, spec in outputs_and_specs]
        return jax.shard_map(
            lambda totals, *inputs: _add_outputs(params["jaxpr"], inputs, totals),
            mesh=params["mesh"],
            in_specs=(specs, *params["in_specs"]),
            out_specs=([None if to else spec for to, spec in outputs_and_specs], specs),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(totals, *operands)
    if eqn.primitive is gemm_p and not (params["op"].epilogue or params["batch_rank"]):
        (total,), op, (a, b, *more) = totals, params["op"], jax.tree.unflatten(params["tree"], operands)
        if total and total.stack.dtype == op.dtype and op.fuses(a, b, Accumulate.name):
            return [None], [total._replace(stack=op.added_to(a, b, *varying_alike(total, a), *more))]
    return None


def _pass_on(eqn: JaxprEqn, operands: list, totals: Totals) -> tuple[list[Array | None], Totals]:
    """For an equation of which some operands are None, since they are in their totals already."""
    sources = [source_of(eqn, index) for index in range(len(totals))]
    totals = [
        to if source is not None and operands[source] is None else None
        for to, source in zip(totals, sources, strict=True)
    ]
    if eqn.primitive.name == "optimization_barrier":
        return lax.optimization_barrier((operands, totals))
    if eqn.primitive.name != "while":  # It only changes the type of its one operand.
        return [None], totals
    of_test, of_body = operands[: eqn.params["cond_nconsts"]], operands[eqn.params["cond_nconsts"] : -len(totals)]
    body = body_of_addends(eqn, [index for index, to in enumerate(totals) if to])
    return lax.while_loop(
        lambda state: evaluate(eqn.params["cond_jaxpr"], [*of_test, *state[0]], lambda _, *call: bind(*call))[0],
        lambda state: _add_outputs(body, [*of_body, *state[0]], state[1]),
        (operands[-len(totals) :], totals),
    )


def _has_grouped_gemm(jaxpr: Jaxpr) -> bool:
    has_own = any(eqn.primitive is gemm_p and eqn.params["op"].groups for eqn in jaxpr.eqns)
    return has_own or any(map(_has_grouped_gemm, subjaxprs(jaxpr)))
