"""One layer's key-value cache, in the model's dtype or in FP8, and attention over it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

import fp8jax

from ..config import ModelConfig
from .layers.attention import rotate, score_scale, split_heads, visible
from .layers.basics import DTYPES, Gains


class Entries(NamedTuple):
    """Keys or values, [batch, positions, heads, head width]. In FP8, each head of each token has a 16-bit scale."""

    data: jax.Array
    scale: jax.Array | None

    def written(self, new: jax.Array, start: jax.Array | int) -> "Entries":
        entries = Entries(new, None)
        if self.scale is not None:
            scale = fp8jax.quantize(new, block=(-1,)).scale.astype(self.scale.dtype)
            entries = Entries(fp8jax.quantize(new, block=(-1,), scale=scale).data, scale)
        return jax.tree.map(lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, start, 1), self, entries)

    def dequantized(self, dtype: jnp.dtype) -> jax.Array:
        return self.data if self.scale is None else (self.data.astype(jnp.float32) * self.scale).astype(dtype)


class Cache(NamedTuple):
    keys: Entries
    values: Entries


def empty_cache(config: ModelConfig, batch: int, length: int, fp8: bool) -> Cache:
    def entries() -> Entries:
        shape = (batch, length, *config.cache_shape)
        data = jnp.zeros(shape, fp8jax.E4M3 if fp8 else DTYPES[config.dtype])
        return Entries(data, jnp.zeros((*shape[:-1], 1), jnp.bfloat16) if fp8 else None)

    return Cache(entries(), entries())


def cached_attention(
    qkv: jax.Array,
    cache: Cache,
    start: jax.Array | int,
    config: ModelConfig,
    gains: Gains,
    sliding: bool,
    documents: jax.Array | None = None,
) -> tuple[jax.Array, Cache]:
    """Attention for the tokens from position `start` on. They read their own keys and values from the cache too.

    With `documents`, the tokens must fill the whole cache, and each sees only those of its own document.
    """
    queries, keys, values = split_heads(jax.reshard(qkv, PartitionSpec()), config)
    positions, pairs = start + jnp.arange(qkv.shape[1]), zip((queries, keys), gains or (None, None), strict=True)
    queries, keys = (rotate(x, positions, config, gain, sliding) for x, gain in pairs)
    cache = Cache(cache.keys.written(keys, start), cache.values.written(values, start))
    keys, values = (entries.dequantized(qkv.dtype) for entries in cache)
    mask = visible(positions, keys.shape[1], config.window if sliding else None)
    if documents is not None:
        mask &= (documents[:, :, None] == documents[:, None, :])[:, None]
    attended = jax.nn.dot_product_attention(queries, keys, values, mask=mask, scale=score_scale(config))
    return attended.reshape(*qkv.shape[:2], -1), cache
