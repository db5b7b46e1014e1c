"""Evaluating a jaxpr with some of its matmuls replaced by ours. `autocast` decides which."""

import collections
import contextlib
import dataclasses
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from .._core.settings import settings_of
from .._ops.conv import conv_general_dilated
from .._ops.matmul import Contraction, contraction_of, fp8_matmul
from .._ops.prepare import is_stored_transposed, prepared
from .._ops.ragged_dot import ragged_dot_general
from .._quant.recipes import LHS, RHS, Recipe, quant_spec
from .._sharding.layout import spec_of
from .explain import LEFT_ALONE
from .interpreter import bind, call, evaluate, open_jaxpr
from .walker import carry_of

MOVES = {"reshape", "squeeze", "broadcast_in_dim", "slice", "dynamic_slice", "split", "unstack", "rev", "gather"}
MOVES |= {"transpose", "concatenate", "stack", "copy", "stop_gradient", "pvary"}
"""The primitives that only move elements, so that a cast gives the same before them as after."""


class Convert(NamedTuple):
    """This matmul becomes ours."""

    weight: int  # which operand it is
    recipe: Recipe
    backend: str
    is_linear: (
        bool  # An operand may be a tangent, so no cast is taken out of the matmul, whose equation can be transposed.
    )


class LeaveAlone(NamedTuple):
    why: str


class Defer(NamedTuple):
    """This equation casts or moves a weight on its way to a matmul of ours."""


class Enter(NamedTuple):
    """The jaxprs that this equation calls have steps of their own."""

    bodies: tuple[tuple[Any, "Steps"], ...]  # by the keys of `Visit.bodies`
    rule: Callable[[Any, int, Sequence[bool]], "Steps"] | None = None  # finds those of a `custom_jvp`'s rule


Steps = tuple[tuple[int, Convert | LeaveAlone | Defer | Enter], ...]  # by the index of an equation


@dataclasses.dataclass(frozen=True)
class _Deferred:
    """`value.transpose(order).astype(dtype)`. Our casts read `value` itself, which saves a pass and a rounding."""

    value: Array
    dtype: Any
    order: tuple[int, ...]

    @classmethod
    def of(cls, x: Any, dtype: Any = None) -> "_Deferred":
        x = x if isinstance(x, _Deferred) else cls(x, x.dtype, tuple(range(x.ndim)))
        return x if dtype is None else dataclasses.replace(x, dtype=dtype)

    @property
    def uncast(self) -> Array:
        return self.value.transpose(self.order)


def _now(x: Any) -> Any:
    return x.uncast.astype(x.dtype) if isinstance(x, _Deferred) else x


def rewritten(jaxpr: Any, steps: Steps, inputs: Sequence[Any], consts: Sequence[Any] = ()) -> list[Any]:
    """The outputs of `jaxpr`, with `steps` applied to its equations."""
    step_of, casts = dict(steps), _SharedCasts(open_jaxpr(jaxpr), steps)

    def rule(index: int, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        step = step_of.get(index)
        if isinstance(step, Convert):
            return [_converted(eqn, step, operands, casts)]
        if isinstance(step, Defer):
            return _deferred(eqn, operands)
        if isinstance(step, Enter):
            return _entered(eqn, step, operands)
        with jax.named_scope(LEFT_ALONE.format(step.why)) if step else contextlib.nullcontext():
            return bind(eqn, list(map(_now, operands)))

    return list(map(_now, evaluate(jaxpr, inputs, rule, consts)))


def _deferred(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    first, name = _Deferred.of(operands[0]), eqn.primitive.name
    if name == "convert_element_type":
        return [_Deferred.of(first, eqn.params["new_dtype"])]
    if name == "transpose":
        return [dataclasses.replace(first, order=tuple(first.order[i] for i in eqn.params["permutation"]))]
    uncast = [x.uncast if isinstance(x, _Deferred) else x for x in operands]
    if len({x.dtype for x in uncast if jnp.issubdtype(x.dtype, jnp.floating)}) > 1:
        return bind(eqn, list(map(_now, operands)))
    return [_Deferred.of(result, first.dtype) for result in bind(eqn, uncast)]


def _contraction(eqn: JaxprEqn, weight: int) -> Contraction:
    """The contraction of `activation @ weight`, with the result's axes in the equation's order."""
    (contracting, batch), avals = eqn.params["dimension_numbers"], [x.aval for x in eqn.invars]
    if weight == RHS:
        return contraction_of(*avals, (contracting, batch))  # type: ignore[call-arg, arg-type]
    contraction = contraction_of(*avals[::-1], (contracting[::-1], batch[::-1]))  # type: ignore[call-arg, arg-type]
    start, end = contraction.batch_rank, len(contraction.lhs_order) - contraction.k_rank
    return contraction._replace(out_order=(*range(start), *contraction.out_order[end:], *range(start, end)))


class _SharedCasts:
    """Finds the operands that several matmuls of one jaxpr quantize alike, and quantizes each once."""

    def __init__(self, jaxpr: Any, steps: Steps) -> None:
        self._same: dict[Any, Hashable] = {}  # Layers repeat `x.astype(dtype)`, each for itself.
        for eqn in jaxpr.eqns:
            if eqn.primitive.name in ("convert_element_type", "reshape", "transpose", "pvary"):
                self._same[eqn.outvars[0]] = self._value(eqn.invars[0]), eqn.primitive, *eqn.params.items()
        dots = [(jaxpr.eqns[i], step) for i, step in steps if isinstance(step, Convert)]
        self._uses = collections.Counter(
            self._key(eqn, step, tensor)
            for eqn, step in dots
            for tensor in (LHS, RHS)
            if eqn.primitive.name == "dot_general"
        )
        self._made: dict[Hashable, Any] = {}

    def operand(self, eqn: JaxprEqn, step: Convert, tensor: int, plain: Array, cast: Callable[[], Any]) -> Any:
        key = self._key(eqn, step, tensor)
        self._uses[key] -= 1
        if key not in self._made and self._uses[key]:
            self._made[key] = cast()
        return self._made[key] if self._uses[key] else self._made.pop(key, plain)

    def _value(self, atom: Any) -> Hashable:
        return id(atom) if isinstance(atom, Literal) else self._same.get(atom, atom)

    def _key(self, eqn: JaxprEqn, step: Convert, tensor: int) -> Hashable:
        atom, contraction = (
            eqn.invars[step.weight if tensor == RHS else 1 - step.weight],
            _contraction(eqn, step.weight),
        )
        spec = quant_spec(step.recipe, tensor), step.recipe.high_precision
        return self._value(atom), tensor, contraction[tensor], contraction.batch_rank, contraction.k_rank, spec


def _converted(eqn: JaxprEqn, step: Convert, operands: list[Any], casts: _SharedCasts) -> Array:
    params, result = eqn.params, eqn.outvars[0].aval
    if eqn.primitive.name != "dot_general":
        uncast = [x.uncast if isinstance(x, _Deferred) else x for x in operands]
        options = {"preferred_element_type": result.dtype, "recipe": step.recipe, "backend": step.backend}  # type: ignore[attr-defined]
        if eqn.primitive.name == "ragged_dot_general":
            given: Any = {key: params.get(key) for key in ("precision", "group_offset", "out_sharding")}
            lhs, rhs, sizes = uncast
            return ragged_dot_general(lhs, rhs, sizes, params["ragged_dot_dimension_numbers"], **given | options)
        return conv_general_dilated(uncast[0], uncast[1], **params | options)
    x, w = jnp.asarray(_now(operands[1 - step.weight])), _Deferred.of(operands[step.weight])
    contraction = _contraction(eqn, step.weight)
    contraction = contraction._replace(rhs_order=tuple(w.order[i] for i in contraction.rhs_order))
    settings, _ = settings_of(x, w.value, step.recipe, None, step.backend, params["precision"])
    lhs, rhs = x, w.value
    if not (contraction.batch_rank or step.is_linear):
        of_x, of_w = contraction.role(LHS), contraction.role(RHS)
        lhs = casts.operand(eqn, step, LHS, x, lambda: prepared(x, settings, of_x))
        rhs = casts.operand(eqn, step, RHS, w.value, lambda: prepared(w.value, settings, of_w))
        if rhs is w.value and is_stored_transposed(of_w):
            rhs = prepared(w.value, settings, of_w)
    return fp8_matmul(lhs, rhs, None, settings, contraction, result.dtype, spec_of(result))  # type: ignore[attr-defined, arg-type]


def _entered(eqn: JaxprEqn, step: Enter, operands: list[Any]) -> list[Any]:
    unchanged, changed = _passed_unchanged(eqn), {}
    operands = [x.uncast if i in unchanged and isinstance(x, _Deferred) else _now(x) for i, x in enumerate(operands)]
    if step.rule is not None:
        changed["jvp_jaxpr_fun"] = _rewritten_rule(eqn.params["jvp_jaxpr_fun"], eqn.params["num_consts"], step.rule)
    return call(eqn, operands, {key: _Body(steps) for key, steps in step.bodies}, **changed)


@dataclasses.dataclass(frozen=True)
class _Body:
    steps: Steps

    def __call__(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        """An input that is wider than the jaxpr expects is a weight whose cast was deferred."""
        dtypes = [getattr(var.aval, "dtype", None) for var in open_jaxpr(jaxpr).invars]
        pairs = zip(inputs, dtypes, strict=True)
        return rewritten(
            jaxpr, self.steps, [x if getattr(x, "dtype", None) == of else _Deferred.of(x, of) for x, of in pairs]
        )


def _passed_unchanged(eqn: JaxprEqn) -> Sequence[int]:
    """The operands that a body only reads, so that their cast can move inside it."""
    name, params, places = eqn.primitive.name, eqn.params, range(len(eqn.invars))
    if name == "while":
        return places[params["cond_nconsts"] :][: params["body_nconsts"]]
    if name == "jit":
        return [i for i in places if not params["donated_invars"][i]]
    return [i for i in places if i not in carry_of(eqn)] if name in ("scan", "remat2", "cond") else ()


def _rewritten_rule(thunk: Any, num_consts: int, steps_of: Callable[[Any, int, Sequence[bool]], Steps]) -> Any:
    """Under `grad` a `custom_jvp` runs its rule, which JAX traces only then, in place of its function."""

    def traced(*zeros: bool) -> Any:
        jaxpr, consts, zeros_out = thunk.call_wrapped(*zeros)
        steps, avals = steps_of(jaxpr, num_consts, zeros), [var.aval for var in (*jaxpr.constvars, *jaxpr.invars)]
        closed = jax.make_jaxpr(lambda *inputs: rewritten(jaxpr, steps, inputs, consts))(*avals[len(consts) :])
        return closed.jaxpr, closed.consts, zeros_out

    return types.SimpleNamespace(call_wrapped=traced, debug_info=thunk.debug_info)
