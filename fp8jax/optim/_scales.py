"""Advancing scale state in the optimizer's step."""

from collections.abc import Mapping
from typing import Any

import jax
import optax

from .._quant.state import SCALES_NAME, advanced, holds_scales
from ._skip import SkipState

_OUTSIDE_ONLY = {
    optax.MultiStepsState: "optax.MultiSteps",
    optax.ApplyIfFiniteState: "optax.apply_if_finite",
    SkipState: "fp8jax.optim.skip_nonfinite",
}


def with_scales(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Updates the scale state among the parameters, and gives `tx` the rest.

    `tx` never sees scale state: it makes no moments for it, and neither clips nor decays it. `MultiSteps`,
    `apply_if_finite` and `skip_nonfinite` go outside, because they decide whether a step counts. Whatever
    changes the updates goes inside.
    """
    if isinstance(tx, optax.MultiSteps):
        raise _wrong_order(optax.MultiStepsState)
    inner = optax.with_extra_args_support(tx)

    def init(params: Any) -> Any:
        try:
            state = inner.init(_without_scales(params))
        except ValueError as error:
            if not any(holds_scales(path) for path, _ in jax.tree.leaves_with_path(params)):
                raise
            raise ValueError(
                f"with_scales gives its optimizer the parameters without {SCALES_NAME!r}. Leave that out of any mask "
                f"or labels too, or pass a function that makes them from the tree. The optimizer said: {error}"
            ) from error
        for node in jax.tree.leaves(state, is_leaf=lambda node: type(node) in _OUTSIDE_ONLY):
            if type(node) in _OUTSIDE_ONLY:
                raise _wrong_order(type(node))
        return state

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        old = dict(jax.tree.leaves_with_path(params))
        weight_updates, state = inner.update(_without_scales(updates), state, _without_scales(params), **extra_args)
        remaining = iter(jax.tree.leaves(weight_updates))
        tallies = {path: observed for path, observed in jax.tree.leaves_with_path(updates) if holds_scales(path)}
        if tallies.keys() - old.keys():
            raise ValueError("with_scales needs the scale state itself: call tx.update(grads, opt_state, params).")
        new = advanced({path: old[path] for path in tallies}, tallies)

        def update_of(path: jax.tree_util.KeyPath, _: Any) -> Any:
            return new[path] - old[path] if path in new else next(remaining)

        return jax.tree.map_with_path(update_of, updates), state

    return optax.GradientTransformationExtraArgs(init, update)


def _without_scales(tree: Any) -> Any:
    return _pruned(jax.tree.map_with_path(lambda path, leaf: None if holds_scales(path) else leaf, tree))


def _pruned(node: Any) -> Any:
    """Drops the emptied entries too, so that the optimizer's state is that of a model with no scale state."""
    if isinstance(node, Mapping) and SCALES_NAME in node:
        node = type(node)({key: child for key, child in node.items() if key != SCALES_NAME})  # type: ignore[call-arg]
    return jax.tree.map(lambda child: child if child is node else _pruned(child), node, is_leaf=lambda x: x is not node)


def _wrong_order(state_type: type) -> ValueError:
    name = _OUTSIDE_ONLY[state_type]
    return ValueError(
        f"{name} inside with_scales would advance the scale history on steps that it holds back. "
        f"Put it outside: {name}(fp8jax.optim.with_scales(tx), ...)."
    )
