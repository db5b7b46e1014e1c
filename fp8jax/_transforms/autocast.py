"""FP8 for any function: which of its matmuls become ours, and why the others do not."""

import collections
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from .._gpus.speedup import gains_from_fp8
from .._quant.recipes import LHS, RHS, for_layers, is_shaped_like_a_head
from .explain import plain_sizes
from .rewrite import MOVES, Convert, Defer, Enter, LeaveAlone, Steps, rewritten
from .selection import NONE_GAINS, Patterns, Recipes, Selection, why_not_dtypes
from .tracing import Traced
from .walker import CONSTANT, DATA, Body, Origin, Visit, Walker, is_ours, is_plain_matmul

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def autocast(
    fn: Callable[_Arguments, _Result],
    recipe: Recipes = None,
    include: Patterns = None,
    exclude: Patterns = None,
    *,
    weights: int | Sequence[int] = 0,
    backend: str = "auto",
) -> Callable[_Arguments, _Result]:
    """`fn`, with each matmul and convolution between a weight and an activation in FP8, forward and backward.

    A weight is known by where it came from: it is a leaf of the `weights` argument, or is made from such leaves alone.
    If some matmuls gain from FP8, those that are too small to are left alone, unless `include` names them. `explain`
    gives the reason for each matmul that is left alone.

    Args:
        fn: Any function that `jax.jit` could trace. Arguments that are not arrays stay as they are. If it is a model,
            or a model's method, the weights are that model's.
        recipe: A recipe without state, or its name, or a dict from patterns to those.
        include: Patterns over the paths of the leaves, as in `convert`. Only these weights are converted.
        exclude: Patterns of the weights to leave alone.
        weights: The position, or positions, of the arguments that hold the parameters.
        backend: "auto", "mosaic", "triton" or "xla".

    >>> layer = autocast(lambda params, x: jnp.einsum("bd,fd->bf", x, params["w"]), "block")
    >>> layer({"w": jnp.ones((2, 16))}, jnp.ones((1, 16))).tolist()
    [[16.0, 16.0]]
    """
    if not callable(fn):
        raise TypeError(f"autocast takes a function, such as a loss or model.apply, not a {type(fn).__name__}.")
    selection = Selection.of(recipe, include, exclude, backend=backend, for_speed=True)
    if selection.has_state:
        raise ValueError(
            "autocast cannot take delayed scaling, since a function has no place for its state. Use recipe='current', "
            "'rowwise' or 'block', or convert the model's layers with fp8jax.nnx.convert or fp8jax.linen.convert."
        )
    positions = tuple(weights) if isinstance(weights, Sequence) else (weights,)
    if not positions or not all(type(position) is int for position in positions):
        raise TypeError(f"weights is the position of an argument, such as 0 or (0, 1), not {weights!r}.")
    owner, method = (fn.__self__, fn.__func__) if inspect.ismethod(fn) else (fn, lambda fn, /, *a, **k: fn(*a, **k))

    def converted(*args: Any, **kwargs: Any) -> Any:
        traced = Traced(lambda owner, *rest: method(owner, *rest[:-1], **rest[-1]), (owner, *args, kwargs))
        is_model = 0 in traced.positions and not isinstance(owner, functools.partial)
        origins = _origins(traced, [0] if is_model else _checked(positions, traced, len(args)))
        walker = Walker(merges=True)
        body = walker.walk(traced.jaxpr.jaxpr, origins)
        chooser = _Chooser(selection, frozenset(walker.tables))
        chooser.check(body)
        gains = [_gains(visit.eqn, to.weight) for visit, to in chooser.conversions(body)]
        if gains and not any(gains) and selection.for_speed:
            warnings.warn(NONE_GAINS, stacklevel=2)
        chooser = dataclasses.replace(chooser, some_gain=any(gains))
        if not chooser.weights_of(body) and not isinstance(lax.add(0, 0), jax.core.Tracer):
            return fn(*args, **kwargs)  # Outside jit, running its jaxpr would fuse other ops, and round differently.
        return traced.result(rewritten(traced.jaxpr, chooser.steps(body), traced.arrays))

    return functools.wraps(fn, updated=())(converted)


def _checked(positions: Sequence[int], traced: Traced, count: int) -> list[int]:
    """The weights' places among the traced arguments, the first of which is the function itself."""
    holding = sorted({place - 1 for place in traced.positions if 0 < place <= count})
    for position in positions:
        if not -count <= position < count or position % count not in holding:
            found = "holds no arrays" if -count <= position < count else "was not given by position"
            raise ValueError(
                f"weights={position}, but argument {position} {found}. Pass the parameters as a positional argument, "
                f"and give its position as weights=. The positions that hold arrays are {holding}."
            )
    return [position % count + 1 for position in positions]


def _origins(traced: Traced, places: Sequence[int]) -> list[Origin]:
    def origin(array: Any, place: int, path: str) -> Origin:
        if place not in places or jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
            return DATA
        return Origin(frozenset([path])) if jnp.issubdtype(array.dtype, jnp.inexact) else CONSTANT

    return list(map(origin, traced.arrays, traced.positions, traced.paths))


@dataclasses.dataclass(frozen=True)
class _Chooser:
    selection: Selection
    tables: frozenset[str]
    is_linear: bool = False  # in the rule of a `custom_jvp`
    some_gain: bool = False  # whether any selected matmul is estimated to gain from FP8

    def check(self, body: Body) -> None:
        matmuls = list(_matmuls(body))
        reached = {path for visit, _ in matmuls for origin in visit.inputs[:2] for path in origin.paths}
        self.selection.check(sorted(reached), {path for origin in body.inputs for path in origin.paths})
        everything = dataclasses.replace(self, selection=Selection.of(None, None, None))
        choices = [everything._choose(*matmul) for matmul in matmuls]
        has_fp8 = self.weights_of(body) or any(is_ours(visit.eqn) for visit in body.all_visits())
        if not has_fp8 and all(isinstance(choice, LeaveAlone) for choice in choices):
            reasons = collections.Counter(choice.why for choice in choices)  # type: ignore[union-attr]
            found = "; ".join(f"{count} left alone: {why}" for why, count in reasons.items()) or "it has no plain one"
            raise ValueError(
                f"autocast found no matmul to convert in this function ({found}). The weights must come in through "
                "the argument that weights= names, not through a closure."
            )

    def conversions(self, body: Body) -> list[tuple[Visit, Convert]]:
        choices = ((visit, self._choose(visit, sealed)) for visit, sealed in _matmuls(body))
        return [(visit, to) for visit, to in choices if isinstance(to, Convert)]

    def weights_of(self, body: Body) -> set[str]:
        """The paths of the weights that are converted."""
        return {path for visit, to in self.conversions(body) for path in visit.inputs[to.weight].paths}

    def steps(self, top: Body) -> Steps:
        converted = self.weights_of(top)

        @functools.cache
        def steps_of(body: Body) -> Steps:
            return tuple((i, step) for i, step in enumerate(map(step_of, body.visits)) if step is not None)

        def step_of(visit: Visit) -> Convert | LeaveAlone | Defer | Enter | None:
            if is_plain_matmul(visit.eqn):
                return self._choose(visit, None)
            if visit.sealed:
                has_matmuls = any(next(_matmuls(body), None) for body in visit.bodies.values())
                return self._choose(visit, visit.sealed) if has_matmuls else None
            bodies = tuple((key, steps_of(body)) for key, body in visit.bodies.items())
            if any(not isinstance(step, Defer) for _, steps in bodies for _, step in steps):
                has_rule = visit.eqn.primitive.name == "custom_jvp_call"
                return Enter(bodies, _RuleSteps(self, tuple(visit.inputs)) if has_rule else None)
            return Defer() if visit.inputs and visit.inputs[0].paths & converted and _can_wait(visit.eqn) else None

        return steps_of(top)

    def _choose(self, visit: Visit, sealed: str | None) -> Convert | LeaveAlone:
        why = f"inside {sealed}" if sealed else self._why_not(visit)
        if why is not None:
            return LeaveAlone(why)
        weight = RHS if visit.inputs[RHS].paths else LHS
        paths, precision = sorted(visit.inputs[weight].paths), visit.eqn.params["precision"]
        is_outpaced = self.some_gain and not _gains(visit.eqn, weight)
        recipe = self.selection.choose(
            *paths, precision=precision, contraction=plain_sizes(visit.eqn)[2], is_outpaced=is_outpaced
        )
        if isinstance(recipe, str) or not recipe.uses_fp8:
            return LeaveAlone(recipe if isinstance(recipe, str) else "its recipe quantizes no GEMM")
        _, m, k, n = plain_sizes(visit.eqn)
        recipe = for_layers(recipe, is_shaped_like_a_head(k, n if weight == RHS else m))
        return Convert(weight=weight, recipe=recipe, backend=self.selection.backend, is_linear=self.is_linear)

    def _why_not(self, visit: Visit) -> str | None:
        """The reasons that only a jaxpr shows."""
        eqn, (lhs, rhs) = visit.eqn, visit.inputs[:2]
        avals: list[Any] = [var.aval for var in (*eqn.invars[:2], *eqn.outvars)]
        if reason := why_not_dtypes(*(aval.dtype for aval in avals)):
            return reason
        if bool(lhs.paths) == bool(rhs.paths):
            is_backward = "transpose(" in str(eqn.source_info.name_stack)
            hint = "; for weight gradients in FP8, write grad(autocast(fn))" if is_backward else ""
            return "weight × weight" if lhs.paths else f"activation × activation{hint}"
        if (lhs.paths | rhs.paths) & self.tables:
            return "a table that is also gathered from"
        if any(aval.sharding.spec.unreduced or aval.sharding.spec.reduced for aval in avals):
            return "a sharding with unreduced or reduced axes"
        if eqn.primitive.name == "ragged_dot_general" and (lhs.paths or self.is_linear):
            return "a ragged_dot with the weight on the left" if lhs.paths else "a ragged_dot in a custom_jvp's rule"
        return None


@dataclasses.dataclass(frozen=True)
class _RuleSteps:
    """The steps of a `custom_jvp`'s rule. A tangent counts as a weight if its primal does."""

    chooser: _Chooser
    origins: tuple[Origin, ...]

    def __call__(self, jaxpr: Any, num_consts: int, zeros: Sequence[bool]) -> Steps:
        primals = self.origins[num_consts:]
        inputs = [*primals, *(origin for origin, is_zero in zip(primals, zeros, strict=True) if not is_zero)]
        body = Walker(merges=True).walk(jaxpr, [DATA] * (len(jaxpr.invars) - len(inputs)) + inputs)
        return dataclasses.replace(self.chooser, is_linear=True).steps(body)


def _gains(eqn: Any, weight: int) -> bool:
    _, m, k, n = plain_sizes(eqn)
    if eqn.primitive.name != "conv_general_dilated":
        return gains_from_fp8(m, k, n) if weight == RHS else gains_from_fp8(n, k, m)
    taps = k // max(eqn.invars[1].aval.shape[eqn.params["dimension_numbers"].rhs_spec[1]], 1)
    return gains_from_fp8(m, k, n // eqn.params["feature_group_count"], taps)


def _matmuls(body: Body, sealed: str | None = None) -> Iterator[tuple[Visit, str | None]]:
    for visit in body.visits:
        if is_plain_matmul(visit.eqn):
            yield visit, sealed
        for inner in visit.bodies.values():
            yield from _matmuls(inner, sealed or visit.sealed)


def _can_wait(eqn: Any) -> bool:
    """Whether it only moves floats, or narrows them to 16 bits or more."""
    before, after = eqn.invars[0].aval, eqn.outvars[0].aval
    if not all(jnp.issubdtype(aval.dtype, jnp.floating) for aval in (before, after)):
        return False
    if eqn.primitive.name == "convert_element_type":
        return before.dtype.itemsize > after.dtype.itemsize >= 2 and before.sharding == after.sharding
    return eqn.primitive.name in MOVES
