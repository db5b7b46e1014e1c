"""The array behind scale state, and its cotangent, the tally.

It is float32 [..., 3, width], with a row each for lhs, rhs and gradient. A row holds, in order:

- the history, newest first, as biased exponents: small whole numbers, so `old + (new - old)` is exact;
- the largest exponent since the last entry, the steps since then, and the steps that make an entry;
- a bin for each exponent, and four counters. These are all that a tally holds. In the state they are zero, except
  for the last bin, which no amax marks. It holds the seal: `e × (e + 1)`, for the newest entry `e`.

Autodiff adds cotangents, and tallies are right to add: sums and means keep the highest occupied bin.

An optimizer can scale, average or decay the state by mistake. That leaves fractions in the history, or breaks the
seal. Such a history reads as empty, so each cast falls back on its own amax, and results stay right.

Checkpoints store this array, so its layout is part of their format. A seal of 0 matches any history.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from . import formats
from .launches import shared_positions
from .recipes import Delay

UNIT = 2.0**-64  # so small that a tally left in a gradient tree does not change its norm
_BINS = 256
_TOP_EXPONENT = 254
_COUNTERS = 4  # elements that saturated, were flushed, were not finite; all elements
_CLOCK = 3
_TAIL = _CLOCK + _BINS + _COUNTERS
_SEAL = -_COUNTERS - 1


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
    return _power_of_two(_intact_history(array))


def guess(state: Array | None, delay: Delay | None, tensor: int) -> Array | None:
    """The amax that delayed scaling expects of that tensor, or 0 if its history is empty."""
    if state is None or delay is None:
        return None
    length = history_len(state)
    entries = jnp.where(
        shared_positions(length)[None] < (0 if delay.algo == "max" else 1 - length), amax_history(state), 0
    )
    # A reduction with three results is one launch. Three slices of one result would be three.
    return lax.reduce(list(entries), [np.float32(0)] * 3, lambda a, b: list(map(lax.max, a, b)), (0,))[tensor]


def of_one_use(tensors: Sequence[tuple[Array, Array, int] | None], width: int) -> Array:
    """A tally, from the amax, the three counts and the number of elements of each tensor that was measured.

    It is built from selects, which XLA fuses across layers. It would not fuse concatenations.
    """
    rows, columns = jnp.arange(len(tensors))[:, None], shared_positions(width)[None]
    tally = jnp.zeros((len(tensors), width), jnp.float32)
    for index, measured in enumerate(tensors):
        if measured is not None:
            amax, counts, elements = measured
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
    """The state after a step. A row of the tally in which no bin is marked changes nothing."""
    length = history_len(array)
    if tally.shape != array.shape:
        raise ValueError(f"Scale state of shape {array.shape} cannot take a gradient of shape {tally.shape}.")
    if not length:
        return array
    _, pending, steps, interval, rest = jnp.split(array, [length + i for i in range(_CLOCK + 1)], axis=-1)
    seen = _highest_bin(tally)[..., None].astype(jnp.float32)
    pending, steps = jnp.maximum(pending, seen), steps + jnp.sign(seen)
    due, history = (seen > 0) & (steps >= interval), _intact_history(array)
    history = jnp.where(due, jnp.concatenate([pending, history[..., :-1]], axis=-1), history)
    history = jnp.where((_bins(tally) < 0).any(-1, keepdims=True), 0, history)  # Noise was added to the tally.
    rest = jnp.zeros_like(rest).at[..., _SEAL].set(_seal_of(history[..., 0]))
    return jnp.concatenate([history, jnp.where(due, 0, pending), jnp.where(due, 0, steps), interval, rest], axis=-1)


def resized(array: Array, length: int, interval: int) -> Array:
    """`array` with another history length and interval. The newest entries survive."""
    old = history_len(array)
    kept = min(old, length)
    history = jnp.pad(_intact_history(array)[..., :kept], [*[(0, 0)] * (array.ndim - 1), (0, length - kept)])
    clock = array[..., old : old + 2] * min(length, 1)
    rest = array[..., old + _CLOCK :]
    return jnp.concatenate([history, clock, jnp.full_like(clock[..., :1], interval), rest], axis=-1)


def _seal_of(newest: Array) -> Array:
    """Scaling or clipping both the entry and its seal never gives another such pair."""
    return newest * (newest + 1)


def _intact_history(array: Array) -> Array:
    """The history's exponents, with zeros for those that anything but `advance` has changed."""
    history = array[..., : history_len(array)]
    newest, seal = history[..., :1], array[..., _SEAL, None]
    is_whole = (history == jnp.round(history)) & (history >= 0) & (history <= _TOP_EXPONENT)
    return jnp.where(is_whole & ((seal == 0) | (seal == _seal_of(newest))), history, 0)


def _bins(tally: Array) -> Array:
    """The bins that an amax can mark, positive where one did."""
    history_len(tally)
    # Bin 0 is always empty, so subtracting it removes an offset. The count's sign undoes gradient ascent's.
    tally = tally[..., -_BINS - _COUNTERS :] - tally[..., -_BINS - _COUNTERS, None]
    return tally[..., : _TOP_EXPONENT + 1] * jnp.sign(tally[..., -1:])


def _highest_bin(tally: Array) -> Array:
    bins = _bins(tally)
    exponents = jnp.expand_dims(jnp.arange(bins.shape[-1], dtype=jnp.int32), range(bins.ndim - 1))
    return jnp.where(bins > 0, exponents, 0).max(-1)


def _power_of_two(exponent: Array) -> Array:
    return formats.from_bits(exponent.astype(jnp.int32) << formats.MANTISSA_BITS)
