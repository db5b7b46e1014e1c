"""Latent attention (arXiv 2405.04434): every head makes its keys and values from one narrow vector of each token."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fp8jax.nnx import RMSNormLinear

from ...config import ModelConfig

EPSILON = 1e-6
"""Of the norms on the latents, whatever the model's other norms have."""


class Latent(NamedTuple):
    """What attention takes in place of fused Q, K and V."""

    queries: jax.Array  # [batch, seq, heads × head width]
    latent: jax.Array  # [batch, seq, kv_rank], before its norm
    key: jax.Array  # [batch, seq, rope_dim]: the end of every head's key
    kv_up: RMSNormLinear  # From the latent to the rest of each head's key, and then its value.


def by_head(queries: jax.Array, expanded: jax.Array, config: ModelConfig) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The queries, the keys without their RoPE part, and the values. `expanded` is the result of `kv_up`."""
    leading, plain = queries.shape[:-1], config.head_width - config.rope_width
    keys, values = jnp.split(expanded.reshape(*leading, -1, plain + config.value_width), [plain], axis=-1)
    return queries.reshape(*leading, -1, config.head_width), keys, values
