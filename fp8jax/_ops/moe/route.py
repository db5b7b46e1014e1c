"""Routing: which experts each token chooses, and which row of a device's buffer each choice becomes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..groups import groups_of


class Places(NamedTuple):
    """Between the choices of some tokens and the rows of a buffer. An index past the end stands for none."""

    choices: Array  # [rows]: each row's index among the choices of all tokens
    slots: Array  # [tokens, top_k]: each choice's row

    @property
    def tokens(self) -> Array:
        """[rows]: each row's token."""
        return self.choices // self.slots.shape[1]


def top_k(scores: Array, k: int) -> Array:
    """The indices of the k best scores, of which the first wins a tie. `lax.top_k` would gather all devices' tokens."""
    scores, best = jnp.maximum(scores, jnp.finfo(scores.dtype).min), []
    for _ in range(k):
        best.append(lax.argmax(scores, scores.ndim - 1, jnp.int32))
        scores = jnp.where(jax.nn.one_hot(best[-1], scores.shape[-1], dtype=jnp.bool_), -jnp.inf, scores)
    return jnp.stack(best, -1)


def within_best_groups(scores: Array, groups: int, kept: int) -> Array:
    """-inf outside the `kept` best of so many groups of experts. A group scores the sum of its two best."""
    grouped = scores.reshape(*scores.shape[:-1], groups, scores.shape[-1] // groups)
    of_groups = jnp.where(_are_chosen(grouped, 2), grouped, 0)
    return jnp.where(_are_chosen(of_groups.sum(-1), kept)[..., None], grouped, -jnp.inf).reshape(scores.shape)


def by_expert(chosen: Array, first: Array | int, experts: int, most: int, round: Array | int) -> tuple:
    """The `Places` of one round among aligned rows, where each expert's rows start, and how many rounds all take.

    `chosen` is [tokens, top_k]. The device holds `experts` experts from `first` on, and has room for `most` choices.
    """
    order, edges = _sorted(chosen, first + jnp.arange(experts + 1))
    start = edges[0] + round * most
    groups = groups_of(jnp.clip(edges, start, start + most), chosen.size, most)
    places = _places(chosen, order, groups.slots, groups.aligned(chosen).shape[0])
    return places, groups.offsets, -((edges[0] - edges[-1]) // most)


def by_device(devices: Array, count: int, capacity: int, round: Array | int) -> tuple[Places, Array]:
    """The `Places` of one round in a buffer with `capacity` rows for each device, and how many rounds all take."""
    order, edges = _sorted(devices, jnp.arange(count + 1))
    device = devices.ravel()[order]
    rank = jnp.arange(devices.size) - edges[jnp.minimum(device, count)] - round * capacity
    slots = jnp.where((rank >= 0) & (rank < capacity) & (device < count), device * capacity + rank, count * capacity)
    return _places(devices, order, slots.astype(jnp.int32), count * capacity), -(-jnp.diff(edges).max() // capacity)


def _are_chosen(scores: Array, k: int) -> Array:
    return jax.nn.one_hot(top_k(scores, min(k, scores.shape[-1])), scores.shape[-1], dtype=jnp.bool_).any(-2)


def _sorted(keys: Array, bounds: Array) -> tuple[Array, Array]:
    """The order of the choices by their keys, and where each of `bounds` falls in it."""
    in_order, order = lax.sort_key_val(keys.ravel(), jnp.arange(keys.size, dtype=jnp.int32))
    return order, jnp.searchsorted(in_order, bounds, method="compare_all")


def _places(chosen: Array, order: Array, slots: Array, rows: int) -> Places:
    """`slots` has the row of each choice of `order`."""
    choices = jnp.full(rows, chosen.size, jnp.int32).at[slots].set(order, mode="drop")
    slots = jnp.zeros_like(order).at[order].set(slots, unique_indices=True)
    return Places(choices=choices, slots=slots.reshape(chosen.shape))
