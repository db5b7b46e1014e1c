"""LoRA (arXiv 2106.09685): low-rank adapters that train beside frozen FP8 weights."""

import dataclasses
import math
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike, DTypeLike

import fp8jax
from fp8jax.nnx import Projection

from ..config import Config
from ..parallel.mesh import BATCH, abstract_on
from .decoder import Decoder, kept_in_bf16, with_bf16
from .layers.basics import DTYPES, normal
from .layers.projections import MLP_PROJECTIONS, projections_of
from .weights import Reader, weight_reader

_ENOUGH_OF_AN_UPDATE = 0.9


class Adapter(nnx.Module):
    """The matrices A and B for a kernel of `shape`, with leading `stack` axes for layers and experts.

    Only the experts are sharded.
    """

    def __init__(self, config: Config, stack: tuple[int, ...], shape: tuple[int, ...], spec: P, key: jax.Array) -> None:
        rank, dtype = config.lora.rank, DTYPES[config.optim.master_weights]
        self.factor = (config.lora.alpha or rank) / rank
        self.a = nnx.LoRAParam(normal(key, (*stack, shape[0], rank), dtype, 1 / math.sqrt(3 * shape[0]), spec))
        self.b = nnx.LoRAParam(jnp.zeros((*stack, rank, *shape[1:]), dtype, out_sharding=spec))

    def __call__(self, x: jax.Array, y: jax.Array) -> jax.Array:
        narrow = jnp.einsum("bsi,ir->bsr", x, self.a[...].astype(x.dtype), out_sharding=P(BATCH, None, None))
        b = (self.factor * self.b[...]).astype(x.dtype)
        return y + jnp.einsum("bsr,r...->bs...", narrow, b, out_sharding=jax.typeof(y).sharding.spec)

    def matrices(self) -> tuple[jax.Array, jax.Array]:
        return self.a[...], self.factor * self.b[...]

    def update(self) -> jax.Array:
        a, b = (param[...].astype(jnp.float32) for param in (self.a, self.b))
        product = jnp.matmul(a, b.reshape(*b.shape[: a.ndim - 1], -1), precision="highest")
        return self.factor * product.reshape(*a.shape[:-1], *b.shape[a.ndim - 1 :])


def trained(config: Config) -> type[nnx.Param]:
    """The filter of the weights that the optimizer changes."""
    return nnx.LoRAParam if config.lora.rank else nnx.Param


def with_adapters(config: Config, model: Decoder) -> Decoder:
    """A copy with an adapter on each projection. Under an FP8 recipe, its kernels and an untied embedding are in FP8.

    The blocks that are kept in BF16 keep their kernels, so under a scan they become stacks of their own.
    """
    if not config.lora.rank:
        return model
    model = with_bf16(model, () if config.lora.quantize_kept_layers else kept_in_bf16(config))
    key, stack_axes = jax.random.key(config.seed), int(config.model.scan)
    for block in (*model.blocks, *model.stacks):
        shapes = {name: block.projection(name).kernel.shape for name in block.projection_names}
        if block.qkv.recipe.uses_fp8:
            fp8jax.nnx.freeze(block)
        for name, shape in shapes.items():
            key, own_key = jax.random.split(key)
            is_routed = name in MLP_PROJECTIONS and isinstance(block.mlp, fp8jax.nnx.MoE)
            rank, spec = stack_axes + is_routed, P(*[None] * stack_axes, "expert") if is_routed else P()
            block.projection(name).adapter = Adapter(config, shape[:rank], shape[rank:], spec, own_key)
    if config.precision.recipe != "bf16" and not config.model.tie_embeddings:
        table = fp8jax.quantize(model.embedding[...], block=(1, -1), pow2=True)
        model.embedding, model.embedding_scales = nnx.Param(table.data), nnx.Param(table.scale)
    return model


def abstract_adapted(config: Config, mesh: Mesh) -> Decoder:
    return abstract_on(mesh, lambda: with_adapters(config, Decoder(config, jax.random.key(0))))


def base_kernel(layer: Projection) -> jax.Array:
    """The frozen kernel that the adapter was trained beside."""
    return layer.kernel[...] if layer.frozen_kernel is None else layer.frozen_kernel.dequantize()


def merged_kernel(layer: Projection) -> jax.Array:
    return base_kernel(layer) + layer.adapter.update()


def fp8_step(values: np.ndarray, scale: np.ndarray | np.float32, dtype: DTypeLike) -> np.ndarray:
    """The distance between the two numbers around each of `values` that `dtype` can hold under `scale`."""
    grid = jnp.finfo(dtype)
    _, exponent = np.frexp(np.maximum(np.abs(values) / scale, np.float32(grid.tiny)))
    return np.maximum(np.ldexp(scale, exponent - 1 - grid.nmant), np.finfo(np.float32).tiny)


def round_stochastically(values: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Rounds up or down, with odds that keep each value's mean. The seed is fixed, so an export can be repeated."""
    below, chance = np.divmod(values / step, 1)
    return (below + (np.random.default_rng(0).random(values.shape, np.float32) < chance)) * step


def merged_for_quantizing(layer: Projection) -> jax.Array | np.ndarray:
    """The merged kernel, in a form whose update survives rounding to FP8.

    A frozen kernel lies on FP8's grid, so rounding to nearest takes back every change of less than half a step. Where
    that would lose a tenth of the update or more, the kernel is rounded to that grid stochastically.
    """
    if (frozen := layer.frozen_kernel) is None:
        return merged_kernel(layer)
    base, update = np.asarray(frozen.dequantize()), np.asarray(layer.adapter.update())
    scale = np.asarray(dataclasses.replace(frozen, data=jnp.ones_like(frozen.data)).dequantize())
    step = fp8_step(merged := base + update, scale, layer.recipe.forward_dtype)
    kept_by_nearest = np.vdot(np.round(merged / step) * step - base, update)
    is_safe = kept_by_nearest > _ENOUGH_OF_AN_UPDATE * np.vdot(update, update)
    return merged if is_safe else round_stochastically(merged, step)


def merged_reader(model: Decoder, kernel_of: Callable[[Projection], ArrayLike] = merged_kernel) -> Reader:
    """Reads `model` as a model without adapters, in which each projection has the kernel `kernel_of` it."""
    plain, names = weight_reader(model), projections_of(model.config)

    def read(name: str) -> ArrayLike | None:
        kernel = re.fullmatch(r"blocks/(\d+)/(.*)/kernel", name)
        if kernel and int(kernel[1]) < len(names) and kernel[2] in names[int(kernel[1])]:
            return kernel_of(jax.tree.map(jnp.asarray, model.block_at(int(kernel[1])).projection(kernel[2])))
        return model.input_table if name == "embedding" else plain(name)

    return read
