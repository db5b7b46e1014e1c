"""The decoder: an embedding, a list of layers, a norm and the head. It is built and called under a mesh."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

import fp8jax
from fp8jax._quant import formats
from fp8jax.nnx._projection import KernelAmax

from ..config import Config
from ..config.layers import stack_ranges
from ..data.batch import Batch, Marks
from ..parallel import prefetch
from ..parallel.mesh import BATCH, VOCABULARY
from .layers.attention import causal_attention, is_fused_attention
from .layers.basics import DTYPES, INIT_STD, normal, rms_norm
from .layers.block import Balance, Block
from .layers.projections import ALL_PROJECTIONS, MLP_PROJECTIONS, projections_of
from .layers.vocabulary import Head, cross_entropy, embed

HEAD, ATTENTION = "head", "attention"
_RUN_AGAIN = ("fp8", "full")  # the remats that repeat the forward GEMMs


class Decoder(nnx.Module):
    """The layers are in `blocks`, one by one, or with `model.scan` in `stacks`.

    A stack is a `Block` whose arrays have a leading axis of consecutive layers with equal shapes.
    """

    embedding_scales: nnx.Param  # One for each row, if LoRA has frozen the embedding in FP8.

    def __init__(self, config: Config, key: jax.Array) -> None:
        model, param_dtype = config.model, DTYPES[config.param_dtype]
        self.config = nnx.static(model)
        precision = config.precision
        reduction = precision.build_recipe().reduction_dtype
        head = Head(recipe=precision.build_head_recipe(), backend=precision.backend, reduction_dtype=reduction)
        self.head_options = nnx.static(head)
        embedding_key, head_key, blocks_key = jax.random.split(key, 3)
        table_shape = (model.vocab_size, model.width)
        self.embedding = nnx.Param(normal(embedding_key, table_shape, param_dtype, INIT_STD, VOCABULARY))
        layers, keys = model.layer_configs, jax.random.split(blocks_key, model.layers)

        def make_stack(indices: range) -> Block:
            return jax.vmap(lambda key: Block(config, layers[indices.start], nnx.Rngs(key)))(keys[_slice(indices)])

        stacks = {indices: make_stack(indices) for indices in stack_ranges(layers)}
        blocks = (_take(stack, offset) for indices, stack in stacks.items() for offset in range(len(indices)))
        self.stacks = nnx.List(stacks.values() if model.scan else [])
        self.blocks = nnx.List([] if model.scan else blocks)
        self.norm = nnx.Param(jnp.full(model.width, not model.zero_centered, param_dtype))
        if not model.tie_embeddings:
            self.head = nnx.Param(normal(head_key, table_shape, param_dtype, INIT_STD, VOCABULARY))

    @property
    def stack_layers(self) -> list[range]:
        """The layers that each stack holds."""
        ends = itertools.accumulate((jax.tree.leaves(stack)[0].shape[0] for stack in self.stacks), initial=0)
        return list(itertools.starmap(range, itertools.pairwise(ends)))

    def block_at(self, index: int) -> Block:
        """Layer `index`, whether or not the model is scanned."""
        for indices, stack in zip(self.stack_layers, self.stacks, strict=True):
            if index in indices:
                return _take(stack, index - indices.start)
        return self.blocks[index]

    @property
    def output_table(self) -> jax.Array:
        return (self.embedding if self.config.tie_embeddings else self.head)[...]

    @property
    def input_table(self) -> jax.Array:
        scales = getattr(self, "embedding_scales", None)
        return self.embedding[...] if scales is None else self.embedding[...].astype(jnp.float32) * scales[...]

    def embed(self, tokens: jax.Array) -> jax.Array:
        x = embed(self.input_table, tokens, DTYPES[self.config.dtype])
        return x * self.config.width**0.5 if self.config.block == "gemma3" else x

    def normalize(self, x: jax.Array) -> jax.Array:
        gain = self.norm[...].astype(jnp.float32)
        return rms_norm(x, 1 + gain if self.config.zero_centered else gain, self.config.norm_epsilon).astype(x.dtype)

    def hidden(self, tokens: jax.Array, documents: jax.Array | None = None, pieces: int = 1) -> jax.Array:
        return self.normalize(self.apply_layers(self.embed(tokens), Marks(documents=documents), pieces)[0])

    def layer_function(
        self, pieces: int, slots: int, sliding: bool | None, remat: str
    ) -> Callable[..., tuple[jax.Array, Balance | None]]:
        """Of `x, block, flag, marks`. With `sliding=None` a stack's windows differ, and `flag` tells the layer's."""

        def apply(x: jax.Array, block: Block, flag: Any, marks: Marks) -> tuple[jax.Array, Balance | None]:
            attend = functools.partial(
                causal_attention,
                config=self.config,
                documents=marks.documents,
                pieces=pieces,
                slots=slots,
                sliding=flag if sliding is None else sliding,
                fp8=getattr(block, ATTENTION, None),
            )
            # XLA would transpose a whole stack of frozen kernels before its loop, and so hold them twice.
            block = prefetch.row_major(block) if self.stacks else block
            if remat in _RUN_AGAIN:  # The second forward pass and dgrad then share one gather.
                block = prefetch.prepared(block)
                block = prefetch.with_gathered(block, prefetch.gather(block))
            return block.with_balance(x, attend, marks.presence)

        if remat == "none":
            return apply
        policy = fp8jax.remat_policy(remat)
        if remat == "gemms":
            policy = jax.checkpoint_policies.save_from_both_policies(policy, is_fused_attention)
        return jax.checkpoint(apply, policy=policy, prevent_cse=not self.config.scan)

    def apply_layers(self, x: jax.Array, marks: Marks, pieces: int, slots: int = 0) -> tuple[jax.Array, Balance | None]:
        """The last layer's output, and the `Balance` of the layers that have experts, along a leading axis."""
        # Layers share a function, so that remat traces it once.
        function = functools.cache(functools.partial(self.layer_function, pieces, slots))

        def remat_of(index: int) -> str:
            return self.config.remat if index < self.config.remat_layers else "none"

        slides, balances = [layer.sliding for layer in self.config.layer_configs], []
        for index, block in enumerate(self.blocks):
            x, balance = function(slides[index], remat_of(index))(x, block, None, marks)
            balances.append(jax.tree.map(lambda array: array[None], balance))
        for indices, stack in _cut(self, remat_of):
            flags = slides[_slice(indices)]
            sliding, traced = (flags[0], None) if len(set(flags)) == 1 else (None, jnp.array(flags))
            apply = function(sliding, remat_of(indices.start))
            if prefetch.can_gather_ahead(stack):
                firsts = "qkv", "qkv" if remat_of(indices.start) in _RUN_AGAIN else ""
                x, balance = prefetch.scan_ahead(apply, x, stack, traced, marks, firsts)
            else:
                x, balance = _scan(apply, x, stack, traced, marks)
            balances.append(balance)
        routed = [balance for balance in balances if balance is not None]
        return x, jax.tree.map(lambda *parts: jnp.concatenate(parts), *routed) if routed else None

    def logits(self, hidden: jax.Array) -> jax.Array:
        table = jax.reshard(self.output_table.astype(hidden.dtype), P("tensor", None))
        hidden = jax.reshard(hidden, P(BATCH, None, None))
        return jnp.einsum("bsd,vd->bsv", hidden, table, preferred_element_type=jnp.float32)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.logits(self.hidden(tokens))

    def loss(self, batch: Batch, z_loss: float = 0.0, count: ArrayLike | None = None) -> jax.Array:
        """The next-token loss, summed over the targets that count and divided by `count`, by default their number."""
        return self.loss_and_balance(batch, z_loss, count)[0]

    def loss_and_balance(
        self, batch: Batch, z_loss: float, count: ArrayLike | None = None
    ) -> tuple[jax.Array, Balance | None]:
        x, balance = self.apply_layers(self.embed(batch.tokens[:, :-1]), batch.marks, batch.pieces, batch.slots)
        return self.loss_of(x, batch, z_loss, count), balance

    def loss_of(self, x: jax.Array, batch: Batch, z_loss: float, count: ArrayLike | None) -> jax.Array:
        """From the last layer's output."""
        hidden, targets = self.normalize(x), batch.tokens[:, 1:]
        counted = jnp.ones_like(targets) if batch.counted is None else batch.counted
        shares = counted.astype(jnp.float32) / (batch.count if count is None else count)
        head = dataclasses.replace(self.head_options, z_loss=z_loss)
        return cross_entropy(hidden, self.output_table, targets, self.config.loss_chunk, shares, head)


def _scan(apply: Callable[..., Any], x: jax.Array, stack: Block, flags: jax.Array | None, marks: Marks) -> Any:
    return jax.lax.scan(lambda x, own: apply(x, *own, marks), x, (stack, flags))


def _slice(indices: range) -> slice:
    return slice(indices.start, indices.stop)


def _take(stack: Block, index: int | slice) -> Block:
    return jax.tree.map(lambda array: array[index], stack)


def _cut(model: Decoder, key: Callable[[int], object]) -> Iterator[tuple[range, Block]]:
    """The model's stacks, cut wherever two neighbouring layers have different keys, each with its layers."""
    for indices, stack in zip(model.stack_layers, model.stacks, strict=True):
        for run in (list(run) for _, run in itertools.groupby(indices, key)):
            yield range(run[0], run[-1] + 1), _take(stack, slice(run[0] - indices.start, run[-1] + 1 - indices.start))


def _parts(projections: tuple[str, ...], with_attention: bool) -> tuple[str, ...]:
    """The parts of a block that can be in FP8, in the order in which they run."""
    at = projections.index("out")
    return (*projections[:at], ATTENTION, *projections[at:]) if with_attention else projections


def fp8_parts(block: Block) -> tuple[str, ...]:
    return _parts(block.projection_names, hasattr(block, ATTENTION))


def layer_names(config: Config) -> list[str]:
    """Every projection and FP8 attention, as logs name it, whether or not the model is scanned."""
    blocks = (_parts(names, config.precision.attention != "bf16") for names in projections_of(config.model))
    return [f"blocks/{index}/{name}" for index, parts in enumerate(blocks) for name in parts]


def kept_in_bf16(config: Config) -> frozenset[str]:
    """The projections of the `keep_first` and `keep_last` blocks."""
    in_fp8 = range(config.precision.keep_first, config.model.layers - config.precision.keep_last)
    return frozenset(name for name in layer_names(config) if int(name.split("/")[1]) not in in_fp8)


def bf16_parts(names: Collection[str], index: int) -> tuple[str, ...]:
    """The parts of layer `index` that are among `names`."""
    return tuple(part for part in (*ALL_PROJECTIONS, ATTENTION) if f"blocks/{index}/{part}" in names)


def without_fp8(block: Block, parts: Collection[str]) -> Block:
    """Changes `block` in place."""
    for projection in map(block.projection, parts):
        projection.recipe = projection.recipe.without_fp8()
    return block


def with_bf16(model: Decoder, names: Collection[str]) -> Decoder:
    """A copy in which the named projections leave FP8. A stack is cut wherever two neighbouring layers differ."""
    parts_of, model = functools.partial(bf16_parts, names), nnx.clone(model)
    if HEAD in names:
        model.head_options = dataclasses.replace(model.head_options, recipe=None)
    for index, block in enumerate(model.blocks):
        without_fp8(block, parts_of(index))
    model.stacks = nnx.List([without_fp8(stack, parts_of(layers.start)) for layers, stack in _cut(model, parts_of)])
    return model


def with_prepared_weights(model: Decoder) -> Decoder:
    """A copy whose kernels are already quantized, for many calls with the same weights."""
    model = nnx.clone(model)
    model.blocks = nnx.List([fp8jax.nnx.prepare(block) for block in model.blocks])
    model.stacks = nnx.List([jax.lax.map(fp8jax.nnx.prepare, stack) for stack in model.stacks])
    return model


def with_balanced_biases(model: Decoder, load: jax.Array, rate: jax.Array) -> Decoder:
    """A copy after one step of each router's bias. `load` has a row for each layer with experts."""
    model, start = nnx.clone(model), 0
    for mlp in (block.mlp for block in (*model.blocks, *model.stacks) if isinstance(block.mlp, fp8jax.nnx.MoE)):
        assert mlp.router_bias is not None
        count = mlp.router_bias.size // mlp.experts
        mlp.update_bias(load[start : start + count].reshape(mlp.router_bias.shape), rate)
        start += count
    return model


def kernel_amaxes(model: Decoder) -> list[jax.Array]:
    """Of each dense kernel that `current` scales as a whole, with one entry for each layer of a stack."""

    def amax(layer: Any, stack_rank: int) -> jax.Array:
        # By rows first: XLA fuses that into the optimizer's pass over the kernel.
        of_rows = formats.amax(layer.kernel[...], -1)
        return jax.reshard(formats.amax(of_rows, tuple(range(stack_rank, of_rows.ndim))), P())

    return [amax(layer, int(bool(model.stacks))) for layer in _scaled_as_a_whole(model)]


def with_kernel_amaxes(model: Decoder, amaxes: Sequence[jax.Array]) -> Decoder:
    """A copy whose casts take the results of `kernel_amaxes`, and read each kernel once."""
    model = nnx.clone(model)
    for layer, amax in zip(_scaled_as_a_whole(model), amaxes, strict=True):
        layer.kernel_amax = KernelAmax(amax)
    return model


def _scaled_as_a_whole(model: Decoder) -> list[Any]:
    blocks = (*model.blocks, *model.stacks)
    layers = [
        block.projection(name)
        for block in blocks
        for name in block.projection_names
        if not (name in MLP_PROJECTIONS and isinstance(block.mlp, fp8jax.nnx.MoE))
    ]
    return [layer for layer in layers if layer.recipe.name == "current" and hasattr(layer, "kernel")]
