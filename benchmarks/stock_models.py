"""Small models made of stock Flax layers. They know nothing of FP8, and compute in BF16 from float32 weights."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

BF16 = jnp.bfloat16


class CNN(nn.Module):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.relu(nn.Conv(16, (3, 3), dtype=BF16)(images))
        x = nn.relu(nn.Conv(32, (3, 3), strides=2, dtype=BF16)(x))
        return nn.Dense(10, dtype=BF16)(x.reshape(len(x), -1))


class LSTM(nnx.Module):
    def __init__(self, vocabulary: int, width: int, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(vocabulary, width, embedding_init=nnx.initializers.normal(1.0), dtype=BF16, rngs=rngs)
        self.cell = nnx.OptimizedLSTMCell(width, width, dtype=BF16, rngs=rngs)
        self.head = nnx.Linear(width, vocabulary, dtype=BF16, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed(tokens.T)
        _, hidden = jax.lax.scan(lambda carry, x: self.cell(carry, x), (jnp.zeros_like(x[0]),) * 2, x)
        return self.head(hidden.swapaxes(0, 1))


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(width, dtype=BF16, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, width, decode=False, keep_rngs=False, dtype=BF16, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(width, dtype=BF16, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, dtype=BF16, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, dtype=BF16, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.attention_norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    def __init__(self, vocabulary: int, width: int, depth: int, context: int, scan: bool, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(vocabulary, width, dtype=BF16, rngs=rngs)
        self.position = nnx.Embed(context, width, dtype=BF16, rngs=rngs)
        keys = jax.random.split(rngs.params(), depth)
        self.stacks = nnx.List([jax.vmap(lambda key: Block(width, nnx.Rngs(key)))(keys)] if scan else [])
        self.blocks = nnx.List([] if scan else [Block(width, nnx.Rngs(key)) for key in keys])
        self.norm = nnx.LayerNorm(width, dtype=BF16, rngs=rngs)
        self.head = nnx.Linear(width, vocabulary, dtype=BF16, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed(tokens) + self.position(jnp.arange(tokens.shape[1])[None])
        for block in self.blocks:
            x = block(x)
        for stack in self.stacks:
            x, _ = jax.lax.scan(lambda x, block: (block(x), None), x, stack)
        return self.head(self.norm(x))
