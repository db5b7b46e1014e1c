"""The scale state of a function under `autocast`: one `ScaleState` for each weight, stacked where the weight is."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._quant.recipes import Recipe, history_len
from .._quant.state import ScaleState, init_state
from .chooser import Chooser, stacked_paths
from .steps import Address, Extras

_FIX = "Make it with f.init, from the arguments of this call."


class _Weight(NamedTuple):
    recipe: Recipe
    stack: tuple[int, ...]  # the lengths of the scans that slice it
    addresses: list[Address]


def fresh_state(chooser: Chooser) -> dict[str, ScaleState]:
    return {name: _fresh(weight) for name, weight in _weights(chooser).items()}


def state_extras(chooser: Chooser, state: Mapping[str, ScaleState] | None) -> Extras:
    """Each matmul's part of the state, if the state fits the function."""
    weights = _weights(chooser)
    if state is None:
        if any(history_len(weight.recipe) for weight in weights.values()):
            raise ValueError(
                "Delayed scaling needs state. For f = autocast(fn, 'delayed'), make it with state = f.init(*args), and "
                "call f(*args, fp8_state=state). Give its gradient to fp8jax.update_state after each step."
            )
        return {}
    if not isinstance(state, Mapping):
        raise TypeError(f"fp8_state is a dict of ScaleStates, not a {type(state).__name__}. {_FIX}")
    if unknown := sorted(state.keys() - weights.keys()):
        raise ValueError(f"fp8_state has {unknown[0]!r}, which is no weight with state in this function. {_FIX}")
    for name, weight in weights.items():
        given, shape = state.get(name), (*weight.stack, *_shape_of(weight.recipe))
        if not isinstance(given, ScaleState):
            raise ValueError(f"fp8_state has no ScaleState for the weight {name!r}. {_FIX}")
        if given.fp8_scales.shape != shape:
            raise ValueError(
                f"fp8_state[{name!r}] has the shape {given.fp8_scales.shape}, but this function's depth and recipe "
                f"need {shape}. {_FIX} For another history length, use fp8jax.adapt_state."
            )
    return {
        address: ScaleState(jnp.asarray(state[name].fp8_scales), weight.recipe)
        for name, weight in weights.items()
        for address in weight.addresses
    }


def _weights(chooser: Chooser) -> dict[str, _Weight]:
    weights: dict[str, _Weight] = {}
    for site, step in chooser.conversions:
        if not (chooser.selection.health or history_len(step.recipe)) or site.is_in_custom_jvp:
            continue
        paths = site.visit.inputs[step.weight].paths
        hops = tuple(hop._replace(is_sliced=bool(paths & stacked_paths(visit))) for hop, visit in site.around)
        scans = (visit for hop, (_, visit) in zip(hops, site.around, strict=True) if hop.is_sliced)
        stack, name = tuple(visit.eqn.params["length"] for visit in scans), "+".join(sorted(paths)) or "weight"
        weight = weights.setdefault(name, _Weight(step.recipe, stack, []))
        if history_len(weight.recipe) != history_len(step.recipe):
            raise ValueError(f"The weight {name!r} has one state, but its matmuls have recipes with other histories.")
        weight.addresses.append(Address(hops, site.equation, "state"))
        if stack != weight.stack:  # Its uses slice it in different ways, so all layers share one state.
            whole = [
                at._replace(hops=tuple(hop._replace(is_sliced=False) for hop in at.hops)) for at in weight.addresses
            ]
            weights[name] = _Weight(weight.recipe, (), whole)
    return weights


def _fresh(weight: _Weight) -> ScaleState:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, weight.stack + x.shape), init_state(weight.recipe))


def _shape_of(recipe: Recipe) -> tuple[int, ...]:
    return jax.eval_shape(lambda: init_state(recipe)).fp8_scales.shape
