"""The array behind scale state, and its cotangent, the tally.

It is float32 [..., 3, width], with a row each for lhs, rhs and gradient. A row holds, in order:

- the history, newest first, as biased exponents: small whole numbers, so `old + (new - old)` is exact;
- the largest exponent since the last entry, the steps since then, and the steps that make an entry;
- a bin for each exponent, and four counters. These are zero in the state, and all that a tally holds.

Autodiff adds cotangents, and tallies are right to add: sums and means keep the highest occupied bin.
Checkpoints store this array, so its layout is part of their format.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from . import formats
from .launches import shared_positions

UNIT = 2.0**-64  # so small that a tally left in a gradient tree does not change its norm
_BINS = 256
_TOP_EXPONENT = 254
_COUNTERS = 4  # elements that saturated, were flushed, were not finite; all elements
_CLOCK = 3
_TAIL = _CLOCK + _BINS + _COUNTERS


def fresh(history_len: int, interval: int) -> Array:
    return jnp.zeros((3, history_len + _TAIL), jnp.float32).at[:, history_len + 2].set(interval)


def history_len(array: Array) -> int:
    if array.ndim < 2 or array.shape[-2] != 3 or array.shape[-1] < _TAIL or array.dtype != jnp.float32:
        raise ValueError(
            f"Scale state is float32 [..., 3, history_len + {_TAIL}], not {array.dtype}{list(array.shape)}. "
            "Make it with fp8jax.init_state, and leave it out when you cast parameters."
        )
    return array.shape[-1] - _TAIL


def has_history(array: Array) -> bool:
    return jnp.ndim(array) > 1 and array.shape[-1] > _TAIL


def amax_history(array: Array) -> Array:
    return _power_of_two(array[..., : history_len(array)])


def of_one_use(tensors: Sequence[tuple[Array, Array, int] | None], width: int) -> Array:
    """From the amax, the three counts and the elements of each tensor that was measured.

    It selects, where stacking would be plainer, since XLA joins no concatenation with another layer's.
    """
    rows, columns = jnp.arange(len(tensors))[:, None], shared_positions(width)[None]
    tally = jnp.zeros((len(tensors), width), jnp.float32)
    for index, found in enumerate(tensors):
        if found is not None:
            amax, counts, elements = found
            upper_edge = jnp.minimum((formats.bits(amax) >> formats.MANTISSA_BITS) + 1, _TOP_EXPONENT)
            row = ((columns == upper_edge - _BINS - _COUNTERS) & jnp.isfinite(amax) & (amax > 0)).astype(jnp.float32)
            for column, count in enumerate((*counts, float(elements)), -_COUNTERS):
                row = jnp.where(columns == column, count, row)
            tally = jnp.where(rows == index, row, tally)
    return tally * UNIT


def observed_amax(tally: Array) -> Array:
    return _power_of_two(_highest_bin(tally))


def shares(tally: Array) -> list[Array]:
    """The shares of elements that saturated, were flushed, and were not finite."""
    elements = tally[..., -1]
    return [tally[..., i - _COUNTERS] / jnp.where(elements > 0, elements, 1) for i in range(_COUNTERS - 1)]


def advance(array: Array, tally: Array) -> Array:
    """The state after a step. A row in which no bin is marked stands still."""
    length = history_len(array)
    if tally.shape != array.shape:
        raise ValueError(f"Scale state of shape {array.shape} cannot take a gradient of shape {tally.shape}.")
    if not length:
        return array
    history, pending, steps, interval, rest = jnp.split(array, [length + i for i in range(_CLOCK + 1)], axis=-1)
    seen = _highest_bin(tally)[..., None].astype(jnp.float32)
    pending, steps = jnp.maximum(pending, seen), steps + jnp.sign(seen)
    due = (seen > 0) & (steps >= interval)
    history = jnp.where(due, jnp.concatenate([pending, history[..., :-1]], axis=-1), history)
    return jnp.concatenate([history, jnp.where(due, 0, pending), jnp.where(due, 0, steps), interval, rest], axis=-1)


def resized(array: Array, length: int, interval: int) -> Array:
    """`array` with another history length and interval. The newest entries survive."""
    old = history_len(array)
    kept = min(old, length)
    lead = [(0, 0)] * (array.ndim - 1)
    history = jnp.pad(array[..., :kept], [*lead, (0, length - kept)])
    clock = array[..., old : old + 2] * min(length, 1)
    tail = [jnp.full_like(clock[..., :1], interval), jnp.zeros_like(array[..., old + _CLOCK :])]
    return jnp.concatenate([history, clock, *tail], axis=-1)


def _highest_bin(tally: Array) -> Array:
    history_len(tally)
    # No amax marks the first bin. Going by it and by the count undoes a shift, or gradient ascent's change of sign.
    tally = tally[..., -_BINS - _COUNTERS :] - tally[..., -_BINS - _COUNTERS, None]
    bins = tally[..., :_BINS] * jnp.sign(tally[..., -1:])
    return jnp.max(
        jnp.where(bins > 0, jnp.arange(_BINS, dtype=jnp.int32).reshape((1,) * (bins.ndim - 1) + (-1,)), 0), -1
    )


def _power_of_two(exponent: Array) -> Array:
    # An optimizer that was given the state by mistake leaves any numbers in it. They still make a usable guess.
    whole = jnp.clip(jnp.nan_to_num(jnp.round(exponent)), 0, _TOP_EXPONENT).astype(jnp.int32)
    return formats.from_bits(whole << formats.MANTISSA_BITS)
