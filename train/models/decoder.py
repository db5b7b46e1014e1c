"""The decoder around a family's blocks. It is built and called under a mesh, and is sharded from the start."""

import dataclasses
import functools
import itertools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import PartitionSpec as P

import fp8jax

from ..config import Config, ModelConfig
from ..data.batch import Batch
from ..parallel.mesh import BATCH, VOCABULARY
from .families import family_of
from .layers.attention import Fp8Attention, causal_attention, is_fused_attention
from .layers.block import DTYPES, INIT_STD, Balance, Block, normal, rms_norm
from .layers.vocabulary import Head, cross_entropy, embed

HEAD, ATTENTION = "head", "attention"


class Decoder(nnx.Module):
    """Its layers are in `blocks`, one by one, or with `model.scan` in `stacks`, with a leading axis of layers."""

    embedding_scales: nnx.Param  # Of each row, where LoRA has frozen the table in FP8.

    def __init__(self, config: Config, key: jax.Array) -> None:
        model, param_dtype = config.model, DTYPES[config.param_dtype]
        self.config = nnx.static(model)
        precision = config.precision
        reduction = precision.build_recipe().reduction_dtype
        self.head_options = nnx.static(Head(precision.build_head_recipe(), precision.backend, 0.0, reduction))
        embedding_key, head_key, blocks_key = jax.random.split(key, 3)
        table_shape = (model.vocab_size, model.width)
        self.embedding = nnx.Param(normal(embedding_key, table_shape, param_dtype, INIT_STD, VOCABULARY))
        block: Any = family_of(model).block

        def one_block(key: jax.Array) -> Block:
            made = block(config, nnx.Rngs(key))
            if precision.attention != "bf16":
                setattr(made, ATTENTION, Fp8Attention(config))
            return made

        stack = jax.vmap(one_block)(jax.random.split(blocks_key, model.layers))
        self.stacks = nnx.List([stack] if model.scan else [])
        self.blocks = nnx.List([] if model.scan else [_layers(stack, index) for index in range(model.layers)])
        self.norm = nnx.Param(jnp.full(model.width, not block.zero_centered, param_dtype))
        if not model.tie_embeddings:
            self.head = nnx.Param(normal(head_key, table_shape, param_dtype, INIT_STD, VOCABULARY))

    @property
    def output_table(self) -> jax.Array:
        return (self.embedding if self.config.tie_embeddings else self.head)[...]

    @property
    def input_table(self) -> jax.Array:
        scales = getattr(self, "embedding_scales", None)
        return self.embedding[...] if scales is None else self.embedding[...].astype(jnp.float32) * scales[...]

    def embed(self, tokens: jax.Array) -> jax.Array:
        x, scale = embed(self.input_table, tokens, DTYPES[self.config.dtype]), family_of(self.config).embedding_scale
        return x if scale == 1 else x * scale

    def normalize(self, x: jax.Array) -> jax.Array:
        gain = self.norm[...].astype(jnp.float32)
        gain = 1 + gain if family_of(self.config).block.zero_centered else gain
        return rms_norm(x, gain, self.config.norm_epsilon).astype(x.dtype)

    def hidden(self, tokens: jax.Array, documents: jax.Array | None = None, pieces: int = 1) -> jax.Array:
        return self._hidden(tokens, documents, pieces)[0]

    def _hidden(self, tokens: jax.Array, documents: jax.Array | None, pieces: int) -> tuple[jax.Array, Balance | None]:
        attend = functools.partial(causal_attention, config=self.config, documents=documents, pieces=pieces)

        @functools.cache  # Layers of one kind are one function, which remat traces once.
        def layer(kind: bool | None) -> Any:
            def through(x: jax.Array, inputs: tuple[Block, Any]) -> tuple[jax.Array, Balance | None]:
                block, sliding = inputs[0], inputs[1] if kind is None else kind
                fp8 = getattr(block, ATTENTION, None)
                block = jax.tree.map(_as_stored, block) if self.stacks else block
                return block.with_balance(x, functools.partial(attend, sliding=sliding, fp8=fp8))

            if self.config.remat == "none":
                return through
            policy = fp8jax.remat_policy(self.config.remat)
            if self.config.remat == "gemms":
                policy = jax.checkpoint_policies.save_from_both_policies(policy, is_fused_attention)
            return jax.checkpoint(through, policy=policy, prevent_cse=not self.config.scan)

        x, kinds, balances = self.embed(tokens), map(self.config.slides, itertools.count()), []
        for block in self.blocks:
            x, balance = layer(next(kinds))(x, (block, None))
            balances.append(jax.tree.map(lambda one: one[None], balance))
        for stack in self.stacks:
            own = list(itertools.islice(kinds, len(jax.tree.leaves(stack)[0])))
            kind, each = (own[0], None) if len(set(own)) == 1 else (None, jnp.array(own))
            x, balance = jax.lax.scan(layer(kind), x, (stack, each))
            balances.append(balance)
        return self.normalize(x), jax.tree.map(lambda *parts: jnp.concatenate(parts), *balances)

    def logits(self, hidden: jax.Array) -> jax.Array:
        table = jax.reshard(self.output_table.astype(hidden.dtype), P("tensor", None))
        hidden = jax.reshard(hidden, P(BATCH, None, None))
        return jnp.einsum("bsd,vd->bsv", hidden, table, preferred_element_type=jnp.float32)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.logits(self.hidden(tokens))

    def loss(self, batch: Batch | jax.Array, z_loss: float = 0.0, count: Any = None) -> jax.Array:
        """The next-token loss, summed over the targets that count and divided by `count`, by default their number."""
        return self.loss_and_balance(Batch.of(batch), z_loss, count)[0]

    def loss_and_balance(self, batch: Batch, z_loss: float, count: Any = None) -> tuple[jax.Array, Balance | None]:
        """With the `Balance` of each block along a leading axis, if the model has experts."""
        hidden, balance = self._hidden(batch.tokens[:, :-1], batch.documents, batch.pieces)
        targets = batch.tokens[:, 1:]
        counted = jnp.ones_like(targets) if batch.counted is None else batch.counted
        shares = counted.astype(jnp.float32) / (batch.count if count is None else count)
        head = dataclasses.replace(self.head_options, z_loss=z_loss)
        return cross_entropy(hidden, self.output_table, targets, self.config.loss_chunk, shares, head), balance


def _as_stored(array: jax.Array) -> jax.Array:
    """XLA would transpose a whole stack of frozen kernels before its loop, and so hold them twice."""
    return with_layout_constraint(array, Layout(tuple(range(array.ndim)))) if array.dtype.itemsize == 1 else array


def _layers(stack: Block, index: int | slice) -> Block:
    return jax.tree.map(lambda array: array[index], stack)


def _parts(config: ModelConfig, with_attention: bool) -> tuple[str, ...]:
    """Those of a block that can be in FP8, in the order in which they run."""
    first, *others = family_of(config).projections
    return first, *[ATTENTION] * with_attention, *others


def fp8_parts(model: Decoder) -> tuple[str, ...]:
    return _parts(model.config, hasattr((*model.blocks, *model.stacks)[0], ATTENTION))


def layer_names(config: Config) -> list[str]:
    """Every projection and FP8 attention, as logs name it, whether or not the model is scanned."""
    projections = _parts(config.model, config.precision.attention != "bf16")
    return [f"blocks/{index}/{name}" for index in range(config.model.layers) for name in projections]


def kept_in_bf16(config: Config) -> frozenset[str]:
    """The projections of the `keep_first` and `keep_last` blocks."""
    names = layer_names(config)
    per_block = len(names) // config.model.layers
    first, last = config.precision.keep_first * per_block, config.precision.keep_last * per_block
    return frozenset(names[:first] + names[len(names) - last :])


def with_bf16(model: Decoder, names: Collection[str]) -> Decoder:
    """A copy in which the named projections leave FP8. A stack is cut wherever two neighbouring layers differ."""

    def chosen(index: int) -> tuple[str, ...]:
        return tuple(name for name in fp8_parts(model) if f"blocks/{index}/{name}" in names)

    def without_fp8(block: Block, projections: tuple[str, ...]) -> Block:
        for projection in map(block.projection, projections):
            projection.recipe = projection.recipe.without_fp8()
        return block

    model = nnx.clone(model)
    if HEAD in names:
        model.head_options = dataclasses.replace(model.head_options, recipe=None)
    for index, block in enumerate(model.blocks):
        without_fp8(block, chosen(index))
    if model.config.scan:
        (stack,), spans = model.stacks, [list(of) for _, of in itertools.groupby(range(model.config.layers), chosen)]
        model.stacks = nnx.List([without_fp8(_layers(stack, slice(s[0], s[-1] + 1)), chosen(s[0])) for s in spans])
    return model


def with_prepared_weights(model: Decoder) -> Decoder:
    """A copy whose kernels are already quantized, for many calls with the same weights."""
    model = nnx.clone(model)
    model.blocks = nnx.List([fp8jax.nnx.prepare(block) for block in model.blocks])
    model.stacks = nnx.List([jax.lax.map(fp8jax.nnx.prepare, stack) for stack in model.stacks])
    return model
