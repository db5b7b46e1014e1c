"""A Llama-family decoder. It is built and called under a mesh from `mesh.py`, and is sharded from the start."""

import functools
import itertools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import PartitionSpec as P

import fp8jax

from .attention import causal_attention, is_fused_attention
from .config import Config
from .mesh import BATCH, HEADS, RESIDUAL, VOCABULARY
from .vocabulary import cross_entropy, embed

DTYPES = {"bf16": jnp.bfloat16, "fp32": jnp.float32}
PROJECTIONS = ("qkv", "out", "mlp/gate_up", "mlp/down")
INIT_STD = 0.02

Attend = Callable[[jax.Array], jax.Array]


def _normal(key: jax.Array, shape: tuple[int, ...], dtype: Any, std: float, spec: P) -> jax.Array:
    return (std * jax.random.normal(key, shape, out_sharding=spec)).astype(dtype)


class Block(nnx.Module):
    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        model, precision = config.model, config.precision
        recipe = precision.build_recipe()
        # The projections that write to the residual stream start smaller, so that it does not grow with depth.
        into_residual = functools.partial(_normal, std=INIT_STD / (2 * model.layers) ** 0.5, spec=P("tensor", "fsdp"))
        shared: dict[str, Any] = {
            "dtype": DTYPES[model.dtype],
            "param_dtype": DTYPES[config.optim.master_weights],
            "recipe": recipe,
            "backend": precision.backend,
            "health": config.tracks_health,
            "rngs": rngs,
        }
        self.qkv = fp8jax.nnx.RMSNormLinear(
            model.width,
            model.qkv_width,
            epsilon=model.norm_epsilon,
            use_bias=model.qkv_bias,
            kernel_init=functools.partial(_normal, std=INIT_STD, spec=P("fsdp", "tensor")),
            **shared,
        )
        self.out = fp8jax.nnx.Linear(
            model.heads * model.head_width, model.width, use_bias=False, kernel_init=into_residual, **shared
        )
        self.mlp = fp8jax.nnx.SwiGLU(
            model.width,
            model.mlp_width,
            norm=True,
            epsilon=model.norm_epsilon,
            fp8_residuals=precision.fp8_residuals and recipe.uses_fp8,
            smooth=precision.smooth_swiglu and recipe.uses_fp8,
            kernel_init=functools.partial(_normal, std=INIT_STD, spec=P("fsdp", "tensor")),
            down_init=into_residual,
            **shared,
        )

    def __call__(self, x: jax.Array, attend: Attend) -> jax.Array:
        x += self.out(attend(self.qkv(x, out_sharding=HEADS)), out_sharding=RESIDUAL)
        return x + self.mlp(x, out_sharding=RESIDUAL)

    def projection(self, name: str) -> Any:
        return functools.reduce(getattr, name.split("/"), self)


class Decoder(nnx.Module):
    """Its layers are in `blocks`, one by one, or with `model.scan` in `stacks`, with a leading axis of layers."""

    def __init__(self, config: Config, key: jax.Array) -> None:
        model, param_dtype = config.model, DTYPES[config.optim.master_weights]
        self.config = nnx.static(model)
        embedding_key, head_key, blocks_key = jax.random.split(key, 3)
        table_shape = (model.vocab_size, model.width)
        self.embedding = nnx.Param(_normal(embedding_key, table_shape, param_dtype, INIT_STD, VOCABULARY))
        stack = jax.vmap(lambda key: Block(config, nnx.Rngs(key)))(jax.random.split(blocks_key, model.layers))
        self.stacks = nnx.List([stack] if model.scan else [])
        self.blocks = nnx.List([] if model.scan else [_layers(stack, index) for index in range(model.layers)])
        self.norm = nnx.Param(jnp.ones(model.width, param_dtype))
        if not model.tie_embeddings:
            self.head = nnx.Param(_normal(head_key, table_shape, param_dtype, INIT_STD, VOCABULARY))

    @property
    def output_table(self) -> jax.Array:
        return (self.embedding if self.config.tie_embeddings else self.head)[...]

    def embed(self, tokens: jax.Array) -> jax.Array:
        return embed(self.embedding[...], tokens, DTYPES[self.config.dtype])

    def normalize(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.config.norm_epsilon)
        return (wide * self.norm[...][None, None, :]).astype(x.dtype)

    def hidden(self, tokens: jax.Array) -> jax.Array:
        def through(x: jax.Array, block: Block) -> tuple[jax.Array, None]:
            return block(x, functools.partial(causal_attention, config=self.config)), None

        layer = through
        if self.config.remat != "none":
            policy = fp8jax.remat_policy(self.config.remat)
            if self.config.remat == "gemms":
                policy = jax.checkpoint_policies.save_from_both_policies(policy, is_fused_attention)
            layer = jax.checkpoint(through, policy=policy, prevent_cse=not self.config.scan)
        x = self.embed(tokens)
        for block in self.blocks:
            x, _ = layer(x, block)
        for stack in self.stacks:
            x, _ = jax.lax.scan(layer, x, stack)
        return self.normalize(x)

    def logits(self, hidden: jax.Array) -> jax.Array:
        table = jax.reshard(self.output_table.astype(hidden.dtype), P("tensor", None))
        hidden = jax.reshard(hidden, P(BATCH, None, None))
        return jnp.einsum("bsd,vd->bsv", hidden, table, preferred_element_type=jnp.float32)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return self.logits(self.hidden(tokens))

    def loss(self, windows: jax.Array) -> jax.Array:
        """The mean next-token loss over `windows`, [batch, seq + 1]."""
        return cross_entropy(self.hidden(windows[:, :-1]), self.output_table, windows[:, 1:], self.config.loss_chunk)


def _layers(stack: Block, index: int | slice) -> Block:
    return jax.tree.map(lambda array: array[index], stack)


def layer_names(config: Config) -> list[str]:
    """Every projection, as logs name it, whether or not the model is scanned."""
    return [f"blocks/{index}/{name}" for index in range(config.model.layers) for name in PROJECTIONS]


def kept_in_bf16(config: Config) -> frozenset[str]:
    """The projections of the `keep_first` and `keep_last` blocks."""
    names, precision = layer_names(config), config.precision
    first, last = precision.keep_first * len(PROJECTIONS), precision.keep_last * len(PROJECTIONS)
    return frozenset(names[:first] + names[len(names) - last :])


def with_bf16(model: Decoder, names: Collection[str]) -> Decoder:
    """A copy in which the named projections leave FP8. A stack is cut wherever two neighbouring layers differ."""

    def chosen(index: int) -> tuple[str, ...]:
        return tuple(name for name in PROJECTIONS if f"blocks/{index}/{name}" in names)

    def widened(block: Block, projections: tuple[str, ...]) -> Block:
        for projection in map(block.projection, projections):
            projection.recipe = projection.recipe.without_fp8()
        return block

    model = nnx.clone(model)
    for index, block in enumerate(model.blocks):
        widened(block, chosen(index))
    if model.config.scan:
        runs = [list(run) for _, run in itertools.groupby(range(model.config.layers), chosen)]
        (stack,) = model.stacks
        model.stacks = nnx.List([widened(_layers(stack, slice(run[0], run[-1] + 1)), chosen(run[0])) for run in runs])
    return model


def with_prepared_weights(model: Decoder) -> Decoder:
    """A copy whose kernels are already quantized, for many calls with the same weights."""
    model = nnx.clone(model)
    model.blocks = nnx.List([fp8jax.nnx.prepare(block) for block in model.blocks])
    model.stacks = nnx.List([jax.lax.map(fp8jax.nnx.prepare, stack) for stack in model.stacks])
    return model
