"""The memory that a config needs, by formula. benchmarks/memory.py compares it with the compiler's analysis."""

import copy
import dataclasses
from collections.abc import Sequence

from .config import Config, ModelConfig

_BYTES = {"fp32": 4, "bf16": 2}
_MOMENT_BYTES = {"fp32": 8, "bf16": 4, "fp8": 2 + 6 / 128}
_FP8_BYTES = {"block": 1 + 4 / 128, "mxfp8": 1 + 4 / 32}  # with float32 scales; 1 for the other recipes


@dataclasses.dataclass(frozen=True)
class Footprint:
    """Bytes on each device. Not all parts are alive at once, so `peak` is below their sum."""

    weights: float  # the copies that GEMMs read
    master_copy: float
    gradients: float
    optimizer: float
    activations: float
    workspace: float  # of the loss, or of one block's backward pass
    peak: float


def table_weights(model: ModelConfig) -> int:
    return model.vocab_size * model.width * (1 if model.tie_embeddings else 2)


def weight_count(model: ModelConfig) -> int:
    norms = (2 * model.layers + 1) * model.width
    return model.layers * (model.block_weights + model.qkv_bias * model.qkv_width) + table_weights(model) + norms


def training_memory(config: Config, mesh_shape: Sequence[int]) -> Footprint:
    data, fsdp, tensor = mesh_shape
    model, optim, precision = config.model, config.optim, config.precision
    wide, accumulates = _BYTES[model.dtype], optim.microbatches > 1
    fp8_layers = 0 if precision.recipe == "bf16" else model.layers - precision.keep_first - precision.keep_last
    wide_layers = model.layers - fp8_layers
    tokens = config.data.batch_size // (data * fsdp * optim.microbatches) * config.data.seq_len
    share, block = weight_count(model) / (fsdp * tensor), model.block_weights / tensor

    # Prepared weights are held in both orientations.
    fp8_copies = 2 if accumulates else model.remat != "full"
    wide_copies = wide * (model.remat == "none")
    weights = (fp8_layers * fp8_copies + wide_layers * wide_copies) * block / fsdp
    kept = fp8_layers * _kept(config, True, model.remat) + wide_layers * _kept(config, False, model.remat)
    activations = tokens * kept / tensor

    table = model.vocab_size * model.width / tensor
    logits = min(tokens, model.loss_chunk) * model.vocab_size / tensor
    loss = table * (wide + 4) + logits * (4 + wide) + 3 * wide * tokens * model.width
    recomputed = _kept(config, fp8_layers > 0, "none") - _kept(config, fp8_layers > 0, model.remat)
    cotangents = wide * (3 * model.mlp_width / tensor + 2 * model.width)
    one_block = tokens * (recomputed / tensor + cotangents) + block * (4 + (1 if fp8_layers else wide)) * (fsdp > 1)
    ends = table * 4 * (2 if fsdp > 1 else 0)  # the two tables' whole gradients wait to be scattered

    master, moments = share * _BYTES[optim.master_weights], share * _MOMENT_BYTES[optim.moments]
    gradients, total = master, share * 4 * accumulates
    # A scan allocates all gradients before it frees any activation. Unrolled layers trade one for the other.
    stacked = weights + activations + gradients if model.scan else max(weights + activations, gradients)
    passes = max(weights + activations + loss, stacked + one_block + ends / 2, gradients + ends)
    return Footprint(
        weights,
        master,
        gradients + total,
        moments,
        activations,
        max(loss, one_block),
        master + moments + total + passes,
    )


def largest_batch(config: Config, mesh_shape: Sequence[int], capacity: float) -> int:
    """The most sequences a step that fit; 0 if none do."""
    unit, trial = mesh_shape[0] * mesh_shape[1] * config.optim.microbatches, copy.deepcopy(config)
    count = 0
    for bit in reversed(range(40)):
        trial.data.batch_size = (count + 2**bit) * unit
        count += 2**bit * (training_memory(trial, mesh_shape).peak <= capacity)
    return count * unit


def serving_memory(model: ModelConfig, tokens: int, fp8: bool) -> tuple[float, float]:
    """Bytes of all weights, and of a key-value cache for `tokens`. FP8 leaves the embedding and the head in BF16."""
    weights = 2 * weight_count(model) - fp8 * model.layers * model.block_weights
    per_head = model.head_width + 4 if fp8 else 2 * model.head_width
    return weights, tokens * model.layers * 2 * model.kv_heads * per_head


def _kept(config: Config, fp8: bool, remat: str) -> float:
    """Bytes that one block keeps of each token for the backward pass."""
    model, wide = config.model, _BYTES[config.model.dtype]
    narrow = _FP8_BYTES.get(config.precision.recipe, 1)
    attended, stash = model.heads * model.head_width, fp8 and config.precision.fp8_residuals
    block_input = wide * model.width
    gate_up = 2 * model.mlp_width * (_FP8_BYTES["block"] if stash else wide)
    gemm_outputs = wide * (model.qkv_width + attended + model.width) + gate_up
    fp8_inputs = narrow * (2 * model.width + attended + (0 if stash else model.mlp_width))
    if remat == "full" or (remat == "fp8" and not fp8):
        return block_input
    if remat == "fp8":
        return block_input + fp8_inputs + gate_up * stash
    # A scan stacks attention's output twice: for attention, and for the projection after it.
    wide_inputs = wide * (2 * model.width + model.mlp_width + attended * model.scan) * (remat == "none")
    return block_input + gemm_outputs + (fp8_inputs if fp8 else wide_inputs)
