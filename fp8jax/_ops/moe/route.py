"""Routing: which experts each token chooses, and which row of a device's buffer each choice becomes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..groups import groups_of


class Routes(NamedTuple):
    """For one device's experts. An index past the end stands for padding, or for an expert on another device."""

    offsets: Array  # [experts + 1]: where each expert's rows start
    choices: Array  # [aligned rows]: each row's index among the choices of all tokens
    slots: Array  # [tokens, top_k]: each choice's row

    @property
    def tokens(self) -> Array:
        """[aligned rows]: each row's token."""
        return self.choices // self.slots.shape[1]


def top_k(scores: Array, k: int) -> Array:
    """The indices of the k best scores, of which the first wins a tie. `lax.top_k` would gather all devices' tokens."""
    scores, best = jnp.maximum(scores, jnp.finfo(scores.dtype).min), []
    for _ in range(k):
        best.append(lax.argmax(scores, scores.ndim - 1, jnp.int32))
        scores = jnp.where(jax.nn.one_hot(best[-1], scores.shape[-1], dtype=jnp.bool_), -jnp.inf, scores)
    return jnp.stack(best, -1)


def most_rows(tokens: int, top_k: int, experts: int) -> int:
    """How many rows so many experts can get. A token chooses each expert at most once."""
    return tokens * min(top_k, experts)


def routes_of(chosen: Array, first: Array | int, experts: int) -> Routes:
    """`chosen` is [tokens, top_k]. The device holds `experts` experts, from `first` on."""
    every = jnp.arange(chosen.size, dtype=jnp.int32)
    in_order, order = lax.sort_key_val(chosen.ravel(), every)
    edges = jnp.searchsorted(in_order, first + jnp.arange(experts + 1), method="compare_all")
    groups = groups_of(edges, chosen.size, most_rows(len(chosen), chosen.shape[1], experts))
    choices = jnp.full(groups.aligned(chosen).shape[0], chosen.size, jnp.int32).at[groups.slots].set(order, mode="drop")
    slots = every.at[order].set(groups.slots, unique_indices=True).reshape(chosen.shape)
    return Routes(offsets=groups.offsets, choices=choices, slots=slots)
