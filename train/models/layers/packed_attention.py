"""Causal attention over packed documents in cuDNN's packed layout, which needs no mask and skips the masked blocks."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import jax_private


def segments(documents: jax.Array, slots: int) -> tuple[jax.Array, jax.Array]:
    """The length [rows, slots] and the start [rows, slots + 1] of each document, with -1 in the unused slots."""
    slot = documents - documents[:, :1]
    lengths = jax.vmap(functools.partial(jnp.bincount, length=slots))(slot).astype(jnp.int32)
    starts = jnp.where(lengths > 0, jnp.cumsum(lengths, 1) - lengths, -1)
    return jnp.where(lengths > 0, lengths, -1), jnp.pad(starts, [(0, 0), (0, 1)], constant_values=-1)


def packed_attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    documents: jax.Array,
    window: int | None,
    scale: float | None,
    slots: int,
) -> jax.Array:
    """A row holds at most `slots` documents, which are numbered in order.

    XLA gives each slot the workspace of a whole row. To keep that small, the key-value heads take turns.
    """
    (rows, length, heads, width), kv_heads = queries.shape, keys.shape[2]
    lengths, starts = segments(documents, slots)

    def by_kv_head(x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x.reshape(rows, length, kv_heads, -1, width), 2, 0)

    def attend(operands: tuple[jax.Array, ...]) -> jax.Array:
        q, k, v = operands
        return jax_private.cudnn_packed_attention(q, k, v, lengths, starts, scale or width**-0.5, window)

    attended = lax.map(attend, tuple(map(by_kv_head, (queries, keys, values))))
    # cuDNN would leave the tokens of any further document unwritten.
    fits = (documents[:, -1] - documents[:, 0] < slots).all()
    return jnp.where(fits, jnp.moveaxis(attended, 0, 2).reshape(rows, length, heads, width), jnp.nan)


def packed_bytes(tokens: int, heads: int, kv_heads: int, width: int, slots: int, layers: int) -> int:
    """The memory that grows with the slots: the backward pass's workspace, and each layer's softmax statistics."""
    return slots * tokens * (8 * heads // kv_heads * width + 4 * heads * layers)
