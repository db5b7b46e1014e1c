"""Stochastic rounding. Rounding to nearest would drop every update below half of a weight's last place."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import DTypeLike

from .._quant.formats import MANTISSA_BITS
from ._skip import with_extra_args

_GOLDEN = 0x9E3779B9  # 2³² over the golden ratio: its multiples spread evenly


class RoundingState(NamedTuple):
    steps: Array
    inner_state: Any


def stochastic_rounding(tx: optax.GradientTransformation, seed: int = 0) -> optax.GradientTransformationExtraArgs:
    """For bfloat16 master weights: runs `tx` in float32, and rounds each new weight up or down at random, unbiased.

    Parameters of other dtypes are updated as usual. The result does not depend on the mesh.
    """
    inner = with_extra_args(tx)

    def init(params: Any) -> RoundingState:
        return RoundingState(jnp.zeros((), jnp.uint32), inner.init(_upcast(params)))

    def update(grads: Any, state: RoundingState, params: Any = None, **extra_args: Any) -> tuple[Any, RoundingState]:
        if params is None:
            raise ValueError("stochastic_rounding needs the weights: call tx.update(grads, opt_state, params).")
        updates, inner_state = inner.update(_upcast(grads), state.inner_state, _upcast(params), **extra_args)
        tree: Any
        leaves, tree = jax.tree.flatten(updates)
        triples = zip(leaves, tree.flatten_up_to(params), tree.flatten_up_to(grads), strict=True)
        rounded = [
            _onto_bfloat16(update, weight, grad.dtype, key_of(seed % 2**32, state.steps, index))
            for index, (update, weight, grad) in enumerate(triples)
        ]
        return tree.unflatten(rounded), RoundingState(state.steps + 1, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _onto_bfloat16(update: Array, weight: Array, dtype: DTypeLike, key: Array) -> Array:
    """The update that takes a bfloat16 weight to a random neighbour of its new value. It has the gradient's `dtype`,
    as the branches of `optax.apply_if_finite` need."""
    if weight.dtype != jnp.bfloat16:
        return update
    old = weight.astype(jnp.float32)
    new = round_at_random(old + update, jnp.bfloat16, key)
    if dtype != jnp.bfloat16:
        return new - old
    # A step as large as the weight may not fit in bfloat16 itself. Past 128 times its size, a tie can bias it.
    nearest = lax.reduce_precision(new - old, 8, 7)
    lands = lax.reduce_precision(old + nearest, 8, 7) == new
    return jnp.where(lands, nearest, round_at_random(new - old, jnp.bfloat16, key_of(key))).astype(dtype)


def round_at_random(x: Array, dtype: DTypeLike, key: Array) -> Array:
    """Float32 `x` on the grid of `dtype`, right on average over keys.

    The noise is a hash of each element's value and position, so it fuses into the update and needs no memory.
    """
    info = jnp.finfo(dtype)
    # Subnormals are as far apart as the smallest normal numbers. bfloat16's are float32's own.
    smallest = float(info.smallest_normal) if info.nexp < 8 else 0.0
    lift = jnp.where(jnp.abs(x) < smallest, jnp.sign(x) * smallest, 0)
    bits = lax.bitcast_convert_type(jnp.clip(x + lift, float(info.min), float(info.max)), jnp.uint32)
    position = jnp.zeros_like(bits)
    for axis, size in enumerate(x.shape):  # An iota of the whole shape would not be sharded.
        along = lax.expand_dims(jnp.arange(size, dtype=jnp.uint32), [i for i in range(x.ndim) if i != axis])
        position = position * size + along
    dropped = jnp.uint32((1 << (MANTISSA_BITS - info.nmant)) - 1)
    noise = _scrambled(bits ^ _scrambled(position + key)) & dropped
    return jnp.where(jnp.isfinite(x), lax.bitcast_convert_type((bits + noise) & ~dropped, jnp.float32) - lift, x)


def key_of(*numbers: Array | int) -> Array:
    key = jnp.uint32(0)
    for number in numbers:
        key = _scrambled(key + jnp.uint32(number) + jnp.uint32(_GOLDEN))
    return key


def _scrambled(bits: Array) -> Array:
    """The finalizer of MurmurHash3."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * jnp.uint32(factor)
    return bits ^ (bits >> 16)


def _upcast(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.astype(jnp.float32) if leaf.dtype == jnp.bfloat16 else leaf, tree)
