"""The memory that a config needs, by formula. benchmarks/memory.py compares it with the compiler's analysis."""

import collections
import copy
import dataclasses
import os

import fp8jax
from fp8jax._quant.recipes import LHS, block_of
from pallas_kernels.blocks import WHOLE

from ..config import Config, LayerConfig, ModelConfig
from ..models.costs import LayerCosts, kernel_weights, weight_count
from ..models.layers.projections import MLP_PROJECTIONS, gemm_shapes
from ..parallel.mesh import MeshShape
from ..pipeline.schedule import Schedule

_BYTES = {"fp32": 4, "bf16": 2}
_MOMENT_BYTES = {"fp32": 8, "bf16": 4, "fp8": 2 + 6 / 128}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Footprint:
    """Bytes on each device. Not all parts are alive at once, so `peak` is below their sum."""

    weights: float  # the copies that GEMMs read
    master_copy: float
    gradients: float
    optimizer: float
    activations: float
    workspace: float  # of the loss, or of one block's backward pass
    peak: float


def device_tokens(config: Config, shape: MeshShape) -> int:
    parts = shape.batch_shards * shape.context * config.optim.microbatches
    return config.data.batch_size * config.data.seq_len // parts


def device_gemms(config: Config, shape: MeshShape) -> dict[str, tuple[int, int, int]]:
    """The [tokens, in, out] that one device multiplies in each projection of the last layer."""
    tokens, layer = device_tokens(config, shape), config.model.layer_configs[-1]
    rows = dict.fromkeys(MLP_PROJECTIONS, tokens * layer.experts.top_k) if layer.experts else {}
    sizes = gemm_shapes(config.model, layer, shape.tensor)
    return {name: (rows.get(name, tokens), *size) for name, size in sizes.items()}


def layer_counts(config: Config) -> collections.Counter[tuple[LayerConfig, bool, str]]:
    """How many layers there are with each config, in FP8 (True) or in BF16 (False), and under each remat."""
    precision, model, layers = config.precision, config.model, config.model.layer_configs
    in_fp8 = range(precision.keep_first, len(layers) - precision.keep_last) if precision.recipe != "bf16" else ()
    remats = [model.remat] * model.remat_layers + ["none"] * (len(layers) - model.remat_layers)
    return collections.Counter((layer, index in in_fp8, remats[index]) for index, layer in enumerate(layers))


def _quantized_bytes(recipe: fp8jax.Recipe) -> float:
    """An activation's element with its share of a float32 scale. Elements of 4 and 6 bits take a byte too."""
    length = block_of(recipe, LHS)[-1]
    return 1 if length == WHOLE else 1 + 4 / length


def residual_bytes(config: Config, costs: LayerCosts, fp8: bool, remat: str) -> float:
    fp8 &= not config.lora.rank  # The adapters keep their inputs in high precision.
    fp8_size = _quantized_bytes(config.precision.build_recipe()) if fp8 else None
    gate_up_size = _quantized_bytes(fp8jax.BlockScaling()) if fp8 and config.precision.fp8_residuals else None
    return costs.residual_bytes(remat, _BYTES[config.model.dtype], fp8_size, gate_up_size)


def _activations(config: Config, shape: MeshShape) -> float:
    """What all layers keep for the backward pass."""
    per_token = sum(
        count * residual_bytes(config, LayerCosts(config.model, layer, shape.expert), fp8, remat)
        for (layer, fp8, remat), count in layer_counts(config).items()
    )
    if shape.pipeline > 1:
        per_token *= Schedule.of(config).stashed_layers / config.model.layers
    # cuDNN takes the documents' mask as a 16-bit bias over whole sequences.
    mask = 2 * shape.context * config.data.seq_len if config.data.mask_documents else 0
    return device_tokens(config, shape) * (per_token / shape.tensor + mask)


def _block_workspace(config: Config, shape: MeshShape, layer: LayerConfig, fp8: bool) -> float:
    """What the backward pass of one layer needs: recomputed activations, cotangents and gathered kernels."""
    costs, itemsize = LayerCosts(config.model, layer, shape.expert), _BYTES[config.model.dtype]
    recomputed = residual_bytes(config, costs, fp8, "none") - residual_bytes(config, costs, fp8, config.model.remat)
    per_token = recomputed / shape.tensor + itemsize * costs.cotangent_width(shape.tensor)
    if config.lora.rank:  # Frozen kernels have no gradient.
        kernels: float = itemsize * costs.kernel_weights
    else:
        kernels = (costs.kernel_weights - costs.expert_weights) * (shape.weight_shards > 1)
        kernels += costs.expert_weights / shape.expert * (shape.weight_shards > shape.expert)
        kernels *= 4 + (1 if fp8 else itemsize)
    return device_tokens(config, shape) * per_token + kernels / shape.tensor


def _kernels_in_fp8(config: Config) -> int:
    counts = layer_counts(config).items()
    return sum(count * LayerCosts(config.model, layer).kernel_weights for (layer, fp8, _), count in counts if fp8)


def training_memory(config: Config, shape: MeshShape) -> Footprint:
    model, optim, itemsize = config.model, config.optim, _BYTES[config.model.dtype]
    tokens, shards = device_tokens(config, shape), shape.weight_shards * shape.tensor
    kernels, in_fp8, accumulates = kernel_weights(model), _kernels_in_fp8(config), optim.microbatches > 1
    activations = _activations(config, shape)
    one_block = max(_block_workspace(config, shape, layer, in_fp8 > 0) for layer in set(model.layer_configs))
    logits = min(tokens, model.loss_chunk) * model.vocab_size / shape.tensor
    if config.lora.rank:
        return _lora_memory(config, shards, activations, workspace=max(one_block, logits * (4 + itemsize)))

    # Prepared weights are held in both orientations.
    fp8_copies = 2 if accumulates else 1 - (model.remat == "full") * model.remat_share
    weights = (in_fp8 * fp8_copies + (kernels - in_fp8) * itemsize * (model.remat == "none")) / shards
    table = model.vocab_size * model.width / shape.tensor
    loss = table * (itemsize + 4) + logits * 2 * itemsize + 3 * itemsize * tokens * model.width
    loss += 2 * (table + logits) * (config.precision.head != "bf16")  # FP8 copies, in both orientations
    head_gradient = 4 * table * (shape.weight_shards > 1)  # It is whole until it is scattered.

    share = weight_count(model) / shards
    master, moments = share * _BYTES[optim.master_weights], share * _MOMENT_BYTES[optim.moments]
    if optim.name == "muon":  # A kernel has one moment, of at least 16 bits.
        moments -= kernels / shards * (_MOMENT_BYTES[optim.moments] - (4 if optim.moments == "fp32" else 2))
    if shape.pipeline > 1:  # A stage has its layers' copies and totals, and both tables with theirs.
        own = Schedule.of(config).held.shape[1] / model.layers
        copies, ends = own * (2 * in_fp8 + 4 * (kernels - in_fp8)) / shards, 4 * share - 4 * kernels / shards
        stage = {"weights": copies + ends, "gradients": 4 * own * kernels / shards + ends, "activations": activations}
        spread = shape.pipeline * shape.data
        stage |= {"master_copy": master / spread, "optimizer": moments / spread, "workspace": max(loss, 2 * one_block)}
        return Footprint(**stage, peak=sum(stage.values()))
    gradients, accumulator = master, share * 4 * accumulates
    # A scan allocates all gradients before it frees any activation. Unrolled layers trade one for the other.
    backward = weights + activations + gradients if model.scan else max(weights + activations, gradients)
    passes = max(weights + activations + loss, backward + one_block, gradients + head_gradient)
    return Footprint(
        weights=weights,
        master_copy=master,
        gradients=gradients + accumulator,
        optimizer=moments,
        activations=activations,
        workspace=max(loss, one_block),
        peak=master + moments + accumulator + passes,
    )


def _lora_memory(config: Config, shards: int, activations: float, workspace: float) -> Footprint:
    model, optim, itemsize = config.model, config.optim, _BYTES[config.model.dtype]
    in_fp8 = 0
    if config.precision.recipe != "bf16":
        in_fp8 = kernel_weights(model) if config.lora.quantize_kept_layers else _kernels_in_fp8(config)
        in_fp8 += model.vocab_size * model.width * (not model.tie_embeddings)
    widths = sum(
        sum(size) * (layer.experts.count / config.mesh.expert if layer.experts and name in MLP_PROJECTIONS else 1)
        for layer in model.layer_configs
        for name, size in gemm_shapes(model, layer).items()
    )
    adapters = config.lora.rank * widths
    parts = {
        "weights": (itemsize * weight_count(model) - (itemsize - 1) * in_fp8) / shards,
        "master_copy": adapters * _BYTES[optim.master_weights],
        "gradients": 4 * adapters,
        "optimizer": adapters * _MOMENT_BYTES[optim.moments],
        "activations": activations,
        "workspace": workspace,
    }
    return Footprint(**parts, peak=sum(parts.values()))


def host_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def largest_batch(config: Config, shape: MeshShape, capacity: float) -> int:
    """The most sequences a step that fit; 0 if none do."""
    unit = shape.batch_shards * config.optim.microbatches
    trial, count = copy.deepcopy(config), 0
    for bit in reversed(range(40)):
        trial.data.batch_size = (count + 2**bit) * unit
        count += 2**bit * (training_memory(trial, shape).peak <= capacity)
    return count * unit


def serving_memory(model: ModelConfig, tokens: int, fp8: bool) -> tuple[float, float]:
    """Bytes of all weights, and of a key-value cache for `tokens`. FP8 leaves the embedding and the head in BF16."""
    of_token = sum(heads * (width + 2 if fp8 else 2 * width) for heads, width in model.cache_shapes)
    weights = 2 * weight_count(model) - fp8 * kernel_weights(model)
    return weights, tokens * model.layers * of_token
