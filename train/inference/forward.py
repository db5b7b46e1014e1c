"""Forward passes, a block at a time. Blocks that are alike share one compiled function, however deep the model is."""

import functools
from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from ..config import ModelConfig
from ..models.cache import Cache, cached_attention, empty_cache
from ..models.decoder import Decoder
from ..models.layers.attention import causal_attention
from ..models.layers.basics import Gains
from ..models.layers.block import Block
from ..models.layers.latent import Latent
from ..models.layers.vocabulary import cross_entropy
from ..parallel.mesh import TOKENS
from .windows import Sample

Tree = TypeVar("Tree")


class Forward:
    """The compiled functions of one model. With `fp8_cache`, keys and values are rounded as that cache holds them."""

    def __init__(self, config: ModelConfig, fp8_cache: bool = False) -> None:
        def attend(qkv: jax.Array | Latent, gains: Gains, sliding: bool, documents: jax.Array | None) -> jax.Array:
            if not fp8_cache:
                documents = None if documents is None else jax.reshard(documents, TOKENS)
                return causal_attention(qkv, config, documents, gains=gains, sliding=sliding)
            rows, length, _ = jax.tree.leaves(qkv)[0].shape
            cache = empty_cache(config, rows, length, fp8=True)
            return cached_attention(qkv, cache, 0, config, gains, sliding, documents)[0]

        def through(block: Block, x: jax.Array, sliding: bool, documents: jax.Array | None) -> jax.Array:
            return block(x, functools.partial(attend, sliding=sliding, documents=documents))

        def through_cached(
            block: Block, x: jax.Array, cache: Cache, start: jax.Array, sliding: bool
        ) -> tuple[jax.Array, Cache]:
            def attend(qkv: jax.Array | Latent, gains: Gains) -> jax.Array:
                nonlocal cache
                attended, cache = cached_attention(qkv, cache, start, config, gains, sliding)
                return attended

            return block(x, attend), cache

        self.config, self.fp8_cache = config, fp8_cache
        self.attend, self.through = (jax.jit(function, static_argnames="sliding") for function in (attend, through))
        self.through_cached = jax.jit(through_cached, static_argnames="sliding", donate_argnames="cache")

    def hidden(
        self, ends: Decoder, blocks: Sequence[Block], tokens: np.ndarray, documents: np.ndarray | None = None
    ) -> jax.Array:
        """The last block's output, before the norm."""
        x = embed(ends, tokens)
        for index, block in enumerate(blocks):
            with jax.set_mesh(mesh := mesh_of(block)):
                x = self.through(block, moved(x, mesh), self.config.slides(index), documents)
        return moved(x, mesh_of(ends))

    def loss(self, ends: Decoder, blocks: Sequence[Block], sample: Sample) -> float:
        """The mean next-token loss, in nats, over the targets that count."""
        total = 0.0
        for batch in sample.batches():
            x = self.hidden(ends, blocks, batch.tokens[:, :-1], batch.documents)
            total += float(_summed_loss(ends, x, batch.tokens[:, 1:], batch.counted.astype(np.float32)))
        return total / int(sample.counted.sum())


def mesh_of(module: Block | Decoder) -> Mesh:
    return jax.tree.leaves(module)[0].sharding.mesh


def moved(arrays: Tree, mesh: Mesh) -> Tree:
    """Arrays of one device, on the one device of `mesh`."""
    return jax.tree.map(lambda x: jax.device_put(x, x.sharding.update(mesh=mesh)), arrays)


embed = jax.jit(Decoder.embed)


@jax.jit
def logits(ends: Decoder, x: jax.Array) -> jax.Array:
    return ends.logits(ends.normalize(x))


@jax.jit
def _summed_loss(ends: Decoder, x: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
    return cross_entropy(ends.normalize(x), ends.output_table, targets, ends.config.loss_chunk, weights)
