"""One layer's key-value cache, in the model's dtype or in FP8, and attention over it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

import fp8jax
from fp8jax.nnx import Projection

from ..config import ModelConfig
from .layers.attention import rotate, score_scale, split_heads, visible
from .layers.basics import DTYPES, Gains, rms_norm
from .layers.latent import EPSILON, Latent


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
    """Under latent attention, the keys are the one RoPE key of each token, and the values its latent."""

    keys: Entries
    values: Entries


def empty_cache(config: ModelConfig, batch: int, length: int, fp8: bool) -> Cache:
    def entries(of_token: tuple[int, int]) -> Entries:
        shape = (batch, length, *of_token)
        data = jnp.zeros(shape, fp8jax.E4M3 if fp8 else DTYPES[config.dtype])
        return Entries(data, jnp.zeros((*shape[:-1], 1), jnp.bfloat16) if fp8 else None)

    return Cache(*map(entries, config.cache_shapes))


def cached_attention(
    qkv: jax.Array | Latent,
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
    if isinstance(qkv, Latent):
        queries, keys, values = (jax.reshard(x, PartitionSpec()) for x in (qkv.queries, qkv.key, qkv.latent))
        queries, keys = queries.reshape(*queries.shape[:2], config.heads, -1), keys[:, :, None]
        values = rms_norm(values, qkv.kv_up.scale[...], EPSILON).astype(values.dtype)[:, :, None]
    else:
        queries, keys, values = split_heads(jax.reshard(qkv, PartitionSpec()), config)
    positions, pairs = start + jnp.arange(queries.shape[1]), zip((queries, keys), gains or (None, None), strict=True)
    queries, keys = (rotate(x, positions, config, gain, sliding) for x, gain in pairs)
    cache = Cache(cache.keys.written(keys, start), cache.values.written(values, start))
    keys, values = (entries.dequantized(queries.dtype) for entries in cache)
    mask = visible(positions, keys.shape[1], config.window if sliding else None)
    if documents is not None:
        mask &= (documents[:, :, None] == documents[:, None, :])[:, None]
    attend = functools.partial(jax.nn.dot_product_attention, mask=mask, scale=score_scale(config))
    if isinstance(qkv, Latent):
        attend = functools.partial(_over_latents, attend, qkv.kv_up)
    return attend(queries, keys, values).reshape(*queries.shape[:2], -1), cache


def _over_latents(
    attend: Callable[..., jax.Array], kv_up: Projection, queries: jax.Array, keys: jax.Array, latents: jax.Array
) -> jax.Array:
    """`kv_up` is applied to the queries and to the result, so no head's keys or values are ever made."""
    kernel = kv_up.kernel[...] if kv_up.frozen_kernel is None else kv_up.frozen_kernel.dequantize()
    kernel = jax.reshard(kernel, PartitionSpec()).astype(queries.dtype).reshape(len(kernel), queries.shape[2], -1)
    plain = queries.shape[-1] - keys.shape[-1]
    absorbed = jnp.einsum("bshd,rhd->bshr", queries[..., :plain], kernel[..., :plain])
    both = jnp.concatenate([latents, keys], axis=-1)
    attended = attend(jnp.concatenate([absorbed, queries[..., plain:]], axis=-1), both, both)
    return jnp.einsum("bshr,rhd->bshd", attended[..., : len(kernel)], kernel[..., plain:])
