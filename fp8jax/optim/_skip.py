"""Skipping a step whose loss or gradients are not finite."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array


class SkipState(NamedTuple):
    skipped: Array
    last_finite: Array
    inner_state: Any


def with_extra_args(tx: optax.GradientTransformation | optax.MultiSteps) -> optax.GradientTransformationExtraArgs:
    if isinstance(tx, optax.MultiSteps):  # It takes extra arguments, but optax would drop them.
        return optax.GradientTransformationExtraArgs(tx.init, tx.update)
    return optax.with_extra_args_support(tx)


def skip_nonfinite(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """A step with a NaN or inf changes nothing: not the weights, the state of `tx` or the scale history.

    Pass the loss as `update(grads, state, params, value=loss)` to have it checked too. `state.skipped` counts such
    steps, and `state.last_finite` tells of the newest. Unlike `optax.apply_if_finite` it never applies one, and has no
    branch, which on a GPU would wait for the host. It goes outside `optax.MultiSteps`, where it drops a microbatch.
    """
    inner = with_extra_args(tx)

    def init(params: Any) -> SkipState:
        return SkipState(jnp.zeros((), jnp.int32), jnp.ones((), bool), inner.init(params))

    def update(updates: Any, state: SkipState, params: Any = None, **extra_args: Any) -> tuple[Any, SkipState]:
        checked = jax.tree.leaves((updates, extra_args.get("value")))
        finite = jnp.array([jnp.isfinite(leaf).all() for leaf in checked], bool).all()
        updates, stepped = inner.update(updates, state.inner_state, params, **extra_args)
        updates = jax.tree.map(lambda update: jnp.where(finite, update, 0), updates)
        kept = jax.tree.map(lambda new, old: jnp.where(finite, new, old), stepped, state.inner_state)
        return updates, SkipState(state.skipped + (~finite).astype(jnp.int32), finite, kept)

    return optax.GradientTransformationExtraArgs(init, update)
