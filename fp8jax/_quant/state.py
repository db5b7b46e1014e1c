"""Scale state as users hold it: making it, advancing it, and reading the health of what it saw."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import KeyPath

from . import tally
from .recipes import Recipe, as_recipe, history_len

SCALES_NAME = "fp8_scales"
Tree = TypeVar("Tree")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ScaleState:
    """The amax history of one matmul. Its gradient is a tally of what the matmul saw: see `update_state`."""

    fp8_scales: Array
    recipe: Recipe = dataclasses.field(metadata={"static": True})

    @property
    def amax_history(self) -> Array:
        """[..., 3, history_len], for lhs, rhs and gradient. The newest entry is first, and 0 is empty."""
        return tally.amax_history(self.fp8_scales)


class Health(NamedTuple):
    """What a matmul saw in one step. Each field is [..., 3], for lhs, rhs and gradient."""

    amax: Array  # the power of two above the largest finite amax; 0 if there was none
    saturated: Array  # this and the next two are shares of all elements
    flushed: Array
    nonfinite: Array


def init_state(recipe: Recipe | str | None = None) -> ScaleState:
    """Fresh state for one matmul. `DelayedScaling` needs it; for the other recipes it only reports `health`."""
    recipe = as_recipe(recipe)
    return ScaleState(tally.fresh(history_len(recipe), _interval(recipe)), recipe)


def update_state(state: Tree, observed: Any, axis_name: Hashable | None = None) -> Tree:
    """Enters what a step observed into the history. Call it once for each optimizer step.

    Args:
        state: A `ScaleState`, or any pytree that holds scale state. Its other leaves come back unchanged.
        observed: The gradient with respect to `state`, or a sum or mean of such gradients.
        axis_name: Axes to sum `observed` over, for a `grad` taken inside `shard_map(check_vma=False)`.
    """
    seen = dict(jax.tree.leaves_with_path(observed))
    arrays = {path: leaf for path, leaf in jax.tree.leaves_with_path(state) if holds_scales(path)}
    if path := next((path for path in arrays if path not in seen), None):
        raise ValueError(f"observed has no {jax.tree_util.keystr(path)}. Pass the gradient with respect to state.")
    tallies = {path: seen[path] if axis_name is None else lax.psum(seen[path], axis_name) for path in arrays}
    return jax.tree.map_with_path(advanced(arrays, tallies).get, state)


def advanced(arrays: dict[KeyPath, Array], tallies: dict[KeyPath, Array]) -> dict[KeyPath, Array]:
    """Each state after a step. Under `jit`, equal shapes are stacked, so that all layers take a few kernels."""
    alike: dict[Any, list[KeyPath]] = {}
    for path, array in arrays.items():
        can_stack = tally.has_history(array) and isinstance(array, jax.core.Tracer)
        alike.setdefault((jax.typeof(array), jax.typeof(tallies[path])) if can_stack else path, []).append(path)
    updated = {}
    for paths in alike.values():
        if len(paths) == 1:
            updated[paths[0]] = tally.advance(arrays[paths[0]], tallies[paths[0]])
        else:
            old, seen = (jnp.stack([of[path] for path in paths]) for of in (arrays, tallies))
            new = tally.advance(old, seen)
            # Each plain slice would be a launch. XLA fuses these selects into one, since they all read `moved`.
            moved = (new != old).any(range(1, new.ndim))
            updated |= {path: jnp.where(moved[i], new[i], arrays[path]) for i, path in enumerate(paths)}
    return updated


def health(observed: Any) -> Any:
    """The `Health` in the gradient of a `ScaleState`; for a tree of gradients, a dict of them by layer path."""
    by_layer = {
        _layer_path(path): Health(tally.observed_amax(leaf), *tally.shares(leaf))
        for path, leaf in jax.tree.leaves_with_path(observed)
        if holds_scales(path)
    }
    if not by_layer:
        raise ValueError(
            "These gradients hold no scale state, so they say nothing of health. Pass health=True to the layers or to "
            "convert. For f = autocast(fn, health=True), pass the gradient with respect to fp8_state=f.init(...)."
        )
    return by_layer[""] if isinstance(observed, ScaleState) else by_layer


def adapt_state(state: Any, recipe: Recipe | str) -> Any:
    """A `ScaleState`, or a layer's array, refitted to another recipe. The newest entries of the history survive."""
    recipe = as_recipe(recipe)
    if isinstance(state, ScaleState):
        return ScaleState(adapt_state(state.fp8_scales, recipe), recipe)
    return tally.resized(jnp.asarray(state), history_len(recipe), _interval(recipe))


def holds_scales(path: KeyPath) -> bool:
    """The field of a `ScaleState`, the variable of an NNX layer and the Linen collection share one name."""
    return SCALES_NAME in _names(path)


def checked_scales(state: ScaleState | None, recipe: Recipe) -> Array | None:
    """The array of `state`, if it suits one matmul with `recipe`."""
    if state is None:
        if history_len(recipe) and recipe.uses_fp8:
            raise ValueError(
                "DelayedScaling needs a state. Make one with state = fp8jax.init_state(recipe), pass state=state, "
                "and give its gradient to fp8jax.update_state after each step."
            )
        return None
    array = state.fp8_scales
    if tally.history_len(array) != history_len(recipe):
        raise ValueError(
            f"The state has a history of {tally.history_len(array)}, but the recipe needs {history_len(recipe)}. "
            "Refit it with fp8jax.adapt_state(state, recipe)."
        )
    if array.ndim != 2:
        raise ValueError(
            f"The state is a stack of shape {array.shape[:-2]}. Take one from it, or scan or vmap over it."
        )
    return array


def _interval(recipe: Recipe) -> int:
    return getattr(recipe, "interval", 1)


def _names(path: KeyPath) -> list[str]:
    return [jax.tree_util.keystr((key,), simple=True) for key in path]


def _layer_path(path: KeyPath) -> str:
    names = _names(path)
    last = len(names) - 1 - names[::-1].index(SCALES_NAME)
    # A layer's own variable ends its path; Linen's collection starts it.
    is_variable = names[last + 1 :] in ([], ["value"])
    return "/".join(name for name in (names[:last] if is_variable else names) if name != SCALES_NAME)
