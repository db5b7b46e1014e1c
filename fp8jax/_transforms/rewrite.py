"""Evaluating a jaxpr with some of its matmuls replaced by ours. `chooser` decides which."""

import collections
import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from .._core.settings import Settings, settings_of
from .._gpus.target import target_of
from .._ops.conv import conv_general_dilated
from .._ops.matmul import Contraction, contraction_of, fp8_matmul
from .._ops.prepare import is_stored_transposed, prepared
from .._ops.ragged_dot import ragged_dot_general
from .._quant.operand import Prepared
from .._quant.qarray import QArray
from .._quant.recipes import LHS, RHS, quant_spec
from .._quant.state import ScaleState
from .._sharding.layout import spec_of
from .._sharding.meshes import mesh_of
from .deferred import Deferred, computed, deferred
from .explain import LEFT_ALONE
from .fusion.region import fused
from .interpreter import Body, bind, call, evaluate, open_jaxpr, scan_trips
from .routes import Use, cast_ahead, uses_in_loop
from .steps import Convert, Defer, Enter, Extras, Steps
from .walker import carry_of

_KEPT = "one of the first or last layers, by keep_first or keep_last"


def rewritten(
    jaxpr: Any, steps: Steps, inputs: Sequence[Any], consts: Sequence[Any] = (), extras: Extras | None = None
) -> list[Any]:
    """The outputs of `jaxpr`, with `steps` applied to its equations."""
    step_of, casts = dict(steps), _SharedCasts(open_jaxpr(jaxpr), steps)
    extras_of: dict[int, Extras] = collections.defaultdict(dict)
    for address, extra in (extras or {}).items():
        extras_of[address.hops[0].equation if address.hops else address.equation][address] = extra

    def rule(index: int, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        step, given = step_of.get(index), jax.tree.map(_on_this_mesh, extras_of.get(index, {}))
        if isinstance(step, Convert):
            named = {address.argument: extra for address, extra in given.items()}
            return [_converted(eqn, step, operands, casts, named.get("state"), named.get("weight"))]
        if isinstance(step, Defer):
            return deferred(eqn, operands)
        if isinstance(step, Enter):
            return _entered(eqn, step, operands, given | _hoisted(index, eqn, step, operands, given))
        with jax.named_scope(LEFT_ALONE.format(step.why)) if step else contextlib.nullcontext():
            return bind(eqn, list(map(computed, operands)))

    def outputs() -> list[Any]:
        return list(map(computed, evaluate(jaxpr, inputs, rule, consts)))

    return fused(outputs) if any(isinstance(step, Convert) and not step.is_linear for _, step in steps) else outputs()


def _on_this_mesh(x: Array) -> Array:
    """The model's own values enter `auto_axes` and `explicit_axes` through an equation. Ours have none."""
    mesh, context = jax.typeof(x).sharding.mesh, jax.sharding.get_abstract_mesh()
    return x if mesh.empty or context.empty or mesh == context else jax.sharding.reshard(x, jax.P())


def _hoisted(index: int, eqn: JaxprEqn, step: Enter, operands: list[Any], given: Extras) -> Extras:
    """The FP8 copies of the weights that are the same in every trip of a loop."""

    def copies(use: Use, w: Deferred) -> Prepared:
        settings = Settings(
            recipe=use.step.recipe, backend=use.step.backend, target=target_of(mesh_of(w.value), w.value)
        )
        role = _with_order(_contraction(use.eqn, use.step.weight), w.order).role(RHS)
        return prepared(w.value, settings, role).with_weight(None)

    return {
        use.address: cast_ahead(operands[use.route.start], use.route.moves, functools.partial(copies, use))
        for use in (uses_in_loop(index, eqn, step) if eqn.primitive.name in ("scan", "while") else ())
        if use.address not in given and use.eqn.primitive.name == "dot_general"
        if not _contraction(use.eqn, use.step.weight).batch_rank
    }


def _with_order(contraction: Contraction, order: Sequence[int]) -> Contraction:
    """For a weight that the equation sees transposed by `order`."""
    return contraction._replace(rhs_order=tuple(order[i] for i in contraction.rhs_order))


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
            if eqn.primitive.name in ("convert_element_type", "reshape", "transpose", "pvary", "sharding_constraint"):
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


def _converted(
    eqn: JaxprEqn,
    step: Convert,
    operands: list[Any],
    casts: _SharedCasts,
    state: ScaleState | None,
    ready: Prepared | QArray | None,
) -> Array:
    """`ready` has the weight's FP8 copies, if it is frozen or was cast before a loop."""
    params, result, recipe = eqn.params, eqn.outvars[0].aval, step.recipe
    x, w = jnp.asarray(computed(operands[1 - step.weight])), Deferred.of(operands[step.weight])
    if w.dtype == jnp.bfloat16 != w.value.dtype:  # The model itself sums this gradient between devices in bfloat16.
        recipe = dataclasses.replace(recipe, reduction_dtype=w.dtype)
    if eqn.primitive.name != "dot_general":
        options: Any = {"preferred_element_type": result.dtype, "recipe": recipe, "backend": step.backend}  # type: ignore[attr-defined]
        if eqn.primitive.name == "ragged_dot_general":  # Autodiff sums its gradient, in the dtype of its operand.
            options |= {key: params.get(key) for key in ("precision", "group_offset", "out_sharding")}
            numbers = params["ragged_dot_dimension_numbers"]
            return ragged_dot_general(x, ready or computed(w), operands[2], numbers, state=state, **options)
        pair = x, ready or w.uncast
        return conv_general_dilated(pair[1 - step.weight], pair[step.weight], state=state, **params | options)
    if isinstance(ready, QArray):
        w = Deferred.of(computed(w))
    contraction = _with_order(_contraction(eqn, step.weight), w.order)
    settings, scales = settings_of(x, w.value, recipe, state, step.backend, params["precision"])
    lhs, rhs = x, ready or w.value
    if not (contraction.batch_rank or step.is_linear):
        of_x, of_w = contraction.role(LHS), contraction.role(RHS)
        lhs = casts.operand(eqn, step, LHS, x, lambda: prepared(x, settings, of_x, scales))
        if isinstance(ready, Prepared):
            rhs = dataclasses.replace(ready, role=of_w).with_weight(w.value)
        elif ready is None:
            rhs = casts.operand(eqn, step, RHS, w.value, lambda: prepared(w.value, settings, of_w, scales))
            if rhs is w.value and is_stored_transposed(of_w):
                rhs = prepared(w.value, settings, of_w, scales)
    return fp8_matmul(lhs, rhs, scales, settings, contraction, result.dtype, spec_of(result))  # type: ignore[attr-defined, arg-type]


def _entered(eqn: JaxprEqn, step: Enter, operands: list[Any], extras: Extras) -> list[Any]:
    unchanged, changed = _passed_unchanged(eqn), {}
    operands = [x.uncast if i in unchanged and isinstance(x, Deferred) else computed(x) for i, x in enumerate(operands)]
    # Without the equation's index, layers that share a jitted function go on sharing its trace.
    extras = {to._replace(hops=(to.hops[0]._replace(equation=0), *to.hops[1:])): x for to, x in extras.items()}
    bodies: dict[Hashable, Body] = {key: _Body(str(key), steps) for key, steps in step.bodies}
    if eqn.primitive.name == "scan" and (extras or any(step.kept)):
        return _scanned(eqn, step.kept, operands, bodies["jaxpr"], extras)
    if step.rule is not None:
        changed["jvp_jaxpr_fun"] = _rewritten_rule(eqn.params["jvp_jaxpr_fun"], eqn.params["num_consts"], step.rule)
    return call(eqn, operands, bodies, extras, **changed)


def _scanned(eqn: JaxprEqn, kept: tuple[int, int], operands: list[Any], body: Body, extras: Extras) -> list[Any]:
    """A scan with extras. If its first or last trips are left alone, it becomes up to three scans."""
    trips, carry, direction = range(eqn.params["length"]), carry_of(eqn), -1 if eqn.params["reverse"] else 1
    first, last = kept[::direction]
    end = max(len(trips) - last, first)
    sliced = {address: extra for address, extra in extras.items() if address.hops[0].is_sliced}
    parts = [(trips[:first], False), (trips[first:end], True), (trips[end:], False)][::direction]
    stacks = []

    def with_extras(jaxpr: Any, inputs: Sequence[Array], slices: Extras) -> Sequence[Array]:
        return body(jaxpr, inputs, extras | slices)

    for part, in_fp8 in [pair for pair in parts if pair[0]] or [(trips, True)]:
        if in_fp8:
            results = scan_trips(eqn, operands, with_extras, sliced, part)
        else:
            with jax.named_scope(LEFT_ALONE.format(_KEPT)):
                results = scan_trips(eqn, operands, _Body("", ()), {}, part)
        operands = [*operands[: carry.start], *results[: len(carry)], *operands[carry.stop :]]
        stacks.append(results[len(carry) :])
    return [*results[: len(carry)], *map(jnp.concatenate, zip(*stacks[::direction], strict=True))]


@dataclasses.dataclass(frozen=True)
class _Body:
    key: str
    steps: Steps

    def __call__(self, jaxpr: Any, inputs: Sequence[Any], extras: Extras) -> list[Any]:
        """An input that is wider than the jaxpr expects is a weight whose cast was deferred."""
        dtypes = [getattr(var.aval, "dtype", None) for var in open_jaxpr(jaxpr).invars]
        pairs = zip(inputs, dtypes, strict=True)
        inputs = [x if getattr(x, "dtype", None) == dtype else Deferred.of(x, dtype) for x, dtype in pairs]
        own = {to._replace(hops=to.hops[1:]): extra for to, extra in extras.items() if to.hops[0].body == self.key}
        return rewritten(jaxpr, self.steps, inputs, extras=own)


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
