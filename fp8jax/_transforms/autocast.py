"""FP8 for any function."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import lax

from .._quant.qarray import QArray
from .._quant.state import ScaleState
from .chooser import Chooser
from .frozen import frozen_arrays, taken_in
from .rewrite import rewritten
from .scales import fresh_state, state_extras
from .selection import Patterns, Recipes, Selection
from .tracing import Traced
from .walker import CONSTANT, DATA, STORED, Origin, Walker

_Result_co = TypeVar("_Result_co", covariant=True)


class Autocast(Protocol[_Result_co]):
    """A function from `autocast`. Its methods take the function's own arguments, and run nothing of it."""

    def __call__(self, *args: Any, fp8_state: Mapping[str, ScaleState] | None = None, **kwargs: Any) -> _Result_co: ...

    def init(self, *args: Any, **kwargs: Any) -> dict[str, ScaleState]:
        """Fresh scale state: a `ScaleState` for each weight's path, stacked where the weight is."""

    def freeze(self, *args: Any, **kwargs: Any) -> Any:
        """The argument that holds the weights, or a tuple of those, with a `QArray` for each converted weight."""


class _Call(NamedTuple):
    traced: Traced
    places: list[int]  # of the weights among the traced arguments, the first of which is the function itself
    chooser: Chooser  # It does not look at sizes, so that state and frozen weights suit every batch.


def autocast(
    fn: Callable[..., _Result_co],
    recipe: Recipes = None,
    include: Patterns = None,
    exclude: Patterns = None,
    *,
    weights: int | Sequence[int] = 0,
    health: bool = False,
    keep_first: int = 0,
    keep_last: int = 0,
    backend: str = "auto",
) -> Autocast[_Result_co]:
    """`fn`, with each matmul and convolution between a weight and an activation in FP8, forward and backward.

    A weight is known by where it came from: it is a leaf of the `weights` argument, or is made from such leaves alone.
    Lookups, routers and heads are left alone unless `include` names them, and so are matmuls that are too small to
    gain while others gain. `explain` gives the reason for each matmul that is left alone.

    Args:
        fn: Any function that `jax.jit` could trace. Arguments that are not arrays stay as they are. If it is a model,
            or a model's method, the weights are that model's.
        recipe: A recipe or its name, or a dict from patterns to those. `delayed` needs `fp8_state=`, from `init`.
        include: Patterns over the paths of the leaves, or else over named scopes. Only these weights are converted.
        exclude: Patterns of the weights to leave alone.
        weights: The position, or positions, of the arguments that hold the parameters.
        health: Give state to every recipe, so that `fp8jax.health` can read its gradient.
        keep_first: How many of the first layers of each scanned stack to leave alone.
        keep_last: The same for its last layers.
        backend: "auto", "mosaic", "triton" or "xla".

    >>> layer = autocast(lambda params, x: jnp.einsum("bd,fd->bf", x, params["w"]), "block")
    >>> layer({"w": jnp.ones((2, 16))}, jnp.ones((1, 16))).tolist()
    [[16.0, 16.0]]
    """
    if not callable(fn):
        raise TypeError(f"autocast takes a function, such as a loss or model.apply, not a {type(fn).__name__}.")
    selection = Selection.of(recipe, include, exclude, health, backend, for_speed=True)
    positions = tuple(weights) if isinstance(weights, Sequence) else (weights,)
    if not positions or not all(type(position) is int for position in positions):
        raise TypeError(f"weights is the position of an argument, such as 0 or (0, 1), not {weights!r}.")
    if not all(type(count) is int and count >= 0 for count in (keep_first, keep_last)):
        raise ValueError(f"keep_first and keep_last are numbers of layers, not {keep_first!r} and {keep_last!r}.")
    owner, method = (fn.__self__, fn.__func__) if inspect.ismethod(fn) else (fn, lambda fn, /, *a, **k: fn(*a, **k))

    def examined(args: tuple, kwargs: dict[str, Any]) -> _Call:
        traced = _traced(lambda owner, *rest: method(owner, *rest[:-1], **rest[-1]), (owner, *args, kwargs))
        is_model = 0 in traced.positions and not isinstance(owner, functools.partial)
        places = [0] if is_model else _checked(positions, traced, len(args))
        walker, origins = Walker(merges=True), _origins(traced, places)
        walker.caches |= traced.statistics
        body = walker.walk(traced.jaxpr.jaxpr, origins)
        paths = {path for origin in origins for path in origin.paths}
        chooser = Chooser(selection.with_scopes(paths), walker, body, (keep_first, keep_last))
        chooser.check()
        return _Call(traced, places, chooser)

    def converted(*args: Any, fp8_state: Mapping[str, ScaleState] | None = None, **kwargs: Any) -> Any:
        traced, _, selected = examined(args, kwargs)
        states, chooser = state_extras(selected, fp8_state), selected.by_size()
        has_frozen = any(isinstance(x, QArray) for x in traced.arrays)
        if has_frozen:  # Reading FP8 pays at any size.
            chooser = selected
        for message in chooser.warnings(about_size=not has_frozen):
            warnings.warn(message, stacklevel=2)
        if not (chooser.converted or has_frozen or isinstance(lax.add(0, 0), jax.core.Tracer)):
            return fn(*args, **kwargs)  # Outside jit, running its jaxpr would fuse other ops, and round differently.
        steps = chooser.steps()
        inputs, frozen = taken_in(traced.jaxpr, steps, traced.arrays)
        return traced.result(rewritten(traced.jaxpr, steps, inputs, extras=states | frozen))

    def init(*args: Any, **kwargs: Any) -> dict[str, ScaleState]:
        if not selection.has_state:
            raise ValueError("This recipe keeps no state. For state that reports health, pass health=True to autocast.")
        return fresh_state(examined(args, kwargs).chooser)

    def freeze(*args: Any, **kwargs: Any) -> Any:
        traced, places, chooser = examined(args, kwargs)
        if keep_first or keep_last:
            raise ValueError("A stack is frozen whole, so freeze cannot follow keep_first and keep_last.")
        frozen = traced.arguments(frozen_arrays(chooser, traced.arrays))
        return frozen[places[0]] if len(places) == 1 else tuple(frozen[place] for place in places)

    functools.update_wrapper(converted, fn, updated=())
    vars(converted).update(init=init, freeze=freeze)
    return cast(Autocast[_Result_co], converted)


def _traced(function: Callable[..., Any], arguments: Sequence[Any]) -> Traced:
    """A function that was written for `QArray`s gets them. Any other gets arrays in their place."""
    try:
        return Traced(function, arguments)
    except Exception:
        if not any(isinstance(x, QArray) for x in jax.tree.leaves(arguments, lambda x: isinstance(x, QArray))):
            raise
        return Traced(function, arguments, dequantizes=True)  # If this fails too, the traceback shows both errors.


def _checked(positions: Sequence[int], traced: Traced, count: int) -> list[int]:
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
    def origin(aval: Any, place: int, path: str) -> Origin:
        if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
            return DATA
        if place not in places:
            return STORED
        return Origin(frozenset([path])) if jnp.issubdtype(aval.dtype, jnp.inexact) else CONSTANT

    return list(map(origin, traced.jaxpr.in_avals, traced.positions, traced.paths))
