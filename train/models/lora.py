"""LoRA (arXiv 2106.09685): low-rank adapters that train beside frozen FP8 weights."""

import math
import re
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import fp8jax

from ..config import Config
from ..parallel.mesh import BATCH, abstract_on
from .decoder import Decoder
from .families import family_of
from .layers.basics import DTYPES, normal
from .weights import Reader, weight_reader


class Adapter(nnx.Module):
    """Of a kernel `shape`, or of a `stack` of them. Every device holds all of it."""

    def __init__(self, config: Config, stack: tuple[int, ...], shape: tuple[int, ...], key: jax.Array) -> None:
        rank, dtype = config.lora.rank, DTYPES[config.optim.master_weights]
        self.factor = (config.lora.alpha or rank) / rank
        self.a = nnx.LoRAParam(normal(key, (*stack, shape[0], rank), dtype, 1 / math.sqrt(3 * shape[0]), P()))
        self.b = nnx.LoRAParam(jnp.zeros((*stack, rank, *shape[1:]), dtype))

    def __call__(self, x: jax.Array, y: jax.Array) -> jax.Array:
        narrow = jnp.einsum("bsi,ir->bsr", x, self.a[...].astype(x.dtype), out_sharding=P(BATCH, None, None))
        b = (self.factor * self.b[...]).astype(x.dtype)
        return y + jnp.einsum("bsr,r...->bs...", narrow, b, out_sharding=jax.typeof(y).sharding.spec)

    def update(self) -> jax.Array:
        a, b = (param[...].astype(jnp.float32) for param in (self.a, self.b))
        return self.factor * jnp.tensordot(a, b, 1, precision="highest")


def trained(config: Config) -> Any:
    """The filter of the weights that the optimizer changes."""
    return nnx.LoRAParam if config.lora.rank else nnx.Param


def with_adapters(config: Config, model: Decoder) -> Decoder:
    """A copy with an adapter on each projection. Under an FP8 recipe its kernels and its own embedding are FP8."""
    if not config.lora.rank:
        return model
    model, key, is_fp8 = nnx.clone(model), jax.random.key(config.seed), config.precision.recipe != "bf16"
    for block in (*model.blocks, *model.stacks):
        shapes = {name: block.projection(name).kernel.shape for name in family_of(config.model).projections}
        if is_fp8:
            fp8jax.nnx.freeze(block)
        for name, shape in shapes.items():
            (key, own), lead = jax.random.split(key), int(config.model.scan)
            block.projection(name).adapter = Adapter(config, shape[:lead], shape[lead:], own)
    if is_fp8 and not config.model.tie_embeddings:
        table = fp8jax.quantize(model.embedding[...], block=(1, -1), pow2=True)
        model.embedding, model.embedding_scales = nnx.Param(table.data), nnx.Param(table.scale)
    return model


def abstract_adapted(config: Config, mesh: Mesh) -> Decoder:
    return abstract_on(mesh, lambda: with_adapters(config, Decoder(config, jax.random.key(0))))


def merged_reader(model: Decoder) -> Reader:
    """The weights of the plain model that computes what `model` does with its adapters."""
    plain, projections = weight_reader(model), family_of(model.config).projections

    def read(name: str) -> Any:
        kernel = re.fullmatch(r"blocks/(\d+)/(.*)/kernel", name)
        if not (kernel and int(kernel[1]) < model.config.layers and kernel[2] in projections):
            return model.input_table if name == "embedding" else plain(name)
        index = int(kernel[1])
        layer = (model.stacks[0] if model.config.scan else model.blocks[index]).projection(kernel[2])
        layer = jax.tree.map(lambda array: array[index], layer) if model.config.scan else layer
        base = layer.kernel[...] if layer.frozen_kernel is None else layer.frozen_kernel.dequantize()
        return base + layer.adapter.update()

    return read
