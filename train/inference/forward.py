"""Forward passes, a block at a time. Blocks that are alike share one compiled function, however deep the model is."""

import functools
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from ..config import ModelConfig
from ..models.cache import Cache, cached_attention, empty_cache
from ..models.decoder import Decoder
from ..models.layers.attention import causal_attention
from ..models.layers.basics import Gains
from ..models.layers.block import Block
from ..models.layers.vocabulary import cross_entropy

_BATCH_TOKENS = 2048


def batches(windows: np.ndarray) -> Iterator[np.ndarray]:
    size = max(1, _BATCH_TOKENS // (windows.shape[1] - 1))
    return (windows[start : start + size] for start in range(0, len(windows), size))


class Forward:
    def __init__(self, config: ModelConfig, fp8_cache: bool = False) -> None:
        def attend(qkv: jax.Array, gains: Gains, sliding: bool) -> jax.Array:
            if not fp8_cache:
                return causal_attention(qkv, config, gains=gains, sliding=sliding)
            cache = empty_cache(config, qkv.shape[0], qkv.shape[1], fp8=True)
            return cached_attention(qkv, cache, 0, config, gains, sliding)[0]

        def through(block: Block, x: jax.Array, sliding: bool) -> jax.Array:
            return block(x, functools.partial(attend, sliding=sliding))

        def through_cached(
            block: Block, x: jax.Array, cache: Cache, start: jax.Array, sliding: bool
        ) -> tuple[jax.Array, Cache]:
            def attend(qkv: jax.Array, gains: Gains) -> jax.Array:
                nonlocal cache
                attended, cache = cached_attention(qkv, cache, start, config, gains, sliding)
                return attended

            return block(x, attend), cache

        self.config, self.fp8_cache = config, fp8_cache
        self.attend, self.through = (jax.jit(function, static_argnames="sliding") for function in (attend, through))
        self.through_cached = jax.jit(through_cached, static_argnames="sliding", donate_argnames="cache")

    def hidden(self, ends: Decoder, blocks: Sequence[Block], tokens: np.ndarray) -> jax.Array:
        """The last block's output, before the norm."""
        x = embed(ends, tokens)
        for index, block in enumerate(blocks):
            x = self.through(block, x, self.config.slides(index))
        return x

    def loss(self, ends: Decoder, blocks: Sequence[Block], windows: np.ndarray) -> float:
        """The mean next-token loss, in nats, over `windows` [count, seq + 1]."""
        total = 0.0
        for batch in batches(windows):
            total += len(batch) * float(_loss(ends, self.hidden(ends, blocks, batch[:, :-1]), batch[:, 1:]))
        return total / len(windows)


embed = jax.jit(Decoder.embed)


@jax.jit
def logits(ends: Decoder, x: jax.Array) -> jax.Array:
    return ends.logits(ends.normalize(x))


@jax.jit
def _loss(ends: Decoder, x: jax.Array, targets: jax.Array) -> jax.Array:
    return cross_entropy(ends.normalize(x), ends.output_table, targets, ends.config.loss_chunk)
