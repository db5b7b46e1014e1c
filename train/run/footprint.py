"""The memory that a config needs, by formula. benchmarks/memory.py compares it with the compiler's analysis."""

import copy
import dataclasses
import os
import resource
from collections.abc import Sequence

from ..config import Config, ModelConfig
from ..errors import UserError
from ..models.families import family_of

_BYTES = {"fp32": 4, "bf16": 2}
_MOMENT_BYTES = {"fp32": 8, "bf16": 4, "fp8": 2 + 6 / 128}
# With float32 scales; 1 for the other recipes. Elements of 4 and 6 bits take a byte too.
_FP8_BYTES = {"block": 1 + 4 / 128, "nvfp4": 1 + 4 / 16} | dict.fromkeys(("mxfp8", "mxfp6", "mxfp4"), 1 + 4 / 32)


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


def _device_tokens(config: Config, mesh_shape: Sequence[int]) -> int:
    return config.data.batch_size * config.data.seq_len // (mesh_shape[0] * mesh_shape[1] * config.optim.microbatches)


def device_gemms(config: Config, mesh_shape: Sequence[int]) -> dict[str, tuple[int, int, int]]:
    """The [tokens, in, out] that one device multiplies in each projection."""
    tokens, tensor = _device_tokens(config, mesh_shape), mesh_shape[2]
    family = family_of(config.model)
    rows = {name: tokens * config.model.top_k for name in family.routed}
    return {name: (rows.get(name, tokens), *shape) for name, shape in family.gemm_shapes(tensor).items()}


def training_memory(config: Config, mesh_shape: Sequence[int]) -> Footprint:
    _, fsdp, tensor = mesh_shape
    model, optim, precision, family = config.model, config.optim, config.precision, family_of(config.model)
    itemsize, accumulates = _BYTES[model.dtype], optim.microbatches > 1
    fp8_layers = 0 if precision.recipe == "bf16" else model.layers - precision.keep_first - precision.keep_last
    bf16_layers = model.layers - fp8_layers
    tokens = _device_tokens(config, mesh_shape)
    share, block = family.weight_count() / (fsdp * tensor), family.block_weights / tensor

    # Prepared weights are held in both orientations.
    fp8_copies = 2 if accumulates else model.remat != "full"
    bf16_copies = itemsize * (model.remat == "none")
    weights = (fp8_layers * fp8_copies + bf16_layers * bf16_copies) * block / fsdp
    kept = fp8_layers * _residuals(config, True, model.remat) + bf16_layers * _residuals(config, False, model.remat)
    activations = tokens * kept / tensor
    # cuDNN takes the documents' mask as a 16-bit bias over whole sequences.
    activations += config.data.mask_documents * 2 * tokens * config.mesh.context * config.data.seq_len

    table = model.vocab_size * model.width / tensor
    logits = min(tokens, model.loss_chunk) * model.vocab_size / tensor
    loss = table * (itemsize + 4) + logits * (4 + itemsize) + 3 * itemsize * tokens * model.width
    loss += 2 * (table + logits) * (precision.head != "bf16")  # FP8 copies, in both orientations
    recomputed = _residuals(config, fp8_layers > 0, "none") - _residuals(config, fp8_layers > 0, model.remat)
    cotangents = itemsize * family.cotangent_width(tensor, config.mesh.expert)
    routed, expert = family.routed_weights / tensor, config.mesh.expert
    gathered = (block - routed) * (fsdp > 1) + routed / expert * (fsdp > expert)
    one_block = tokens * (recomputed / tensor + cotangents) + gathered * (4 + (1 if fp8_layers else itemsize))
    ends = table * 4 * (2 if fsdp > 1 else 0)  # the two tables' whole gradients wait to be scattered

    if config.lora.rank:
        return _with_lora(config, fsdp, tensor, activations, tokens * (recomputed / tensor + cotangents), logits)
    master, moments = share * _BYTES[optim.master_weights], share * _MOMENT_BYTES[optim.moments]
    if optim.name == "muon":  # A kernel has one moment, of at least 16 bits.
        saved = _MOMENT_BYTES[optim.moments] - (4 if optim.moments == "fp32" else 2)
        moments -= model.layers * block / fsdp * saved
    gradients, total = master, share * 4 * accumulates
    # A scan allocates all gradients before it frees any activation. Unrolled layers trade one for the other.
    stacked = weights + activations + gradients if model.scan else max(weights + activations, gradients)
    passes = max(weights + activations + loss, stacked + one_block + ends / 2, gradients + ends)
    peak = master + moments + total + passes
    return Footprint(weights, master, gradients + total, moments, activations, max(loss, one_block), peak)


def _with_lora(
    config: Config, fsdp: int, tensor: int, activations: float, one_block: float, logits: float
) -> Footprint:
    model, optim, family = config.model, config.optim, family_of(config.model)
    itemsize, is_fp8 = _BYTES[model.dtype], config.precision.recipe != "bf16"
    in_fp8 = model.layers * family.block_weights + model.vocab_size * model.width * (not model.tie_embeddings)
    frozen = (itemsize * family.weight_count() - (itemsize - 1) * in_fp8 * is_fp8) / (fsdp * tensor)
    adapters = model.layers * config.lora.rank * sum(map(sum, family.gemm_shapes().values()))
    master, moments = adapters * _BYTES[optim.master_weights], adapters * _MOMENT_BYTES[optim.moments]
    workspace = max(one_block + itemsize * family.block_weights / tensor, logits * (4 + itemsize))
    parts = frozen, master, 4 * adapters, moments, activations, workspace
    return Footprint(*parts, sum(parts))


def host_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def check_fits(config: Config, mesh_shape: Sequence[int]) -> None:
    """Refuses a run that cannot fit, before it allocates. The formula is an estimate, so a near miss is tried."""
    import jax

    devices, found = jax.local_devices(), training_memory(config, mesh_shape)
    if not (capacity := (devices[0].memory_stats() or {}).get("bytes_limit")):
        allowed = resource.getrlimit(resource.RLIMIT_AS)[0]
        capacity = (host_memory() if allowed < 0 else min(allowed, host_memory())) / len(devices)
    if found.master_copy + found.optimizer > capacity or found.peak > 1.5 * capacity:
        weights = family_of(config.model).weight_count()
        raise UserError(
            f"This run of {weights:,} weights needs about {found.peak / 1e9:,.1f} GB of memory on each device, which "
            f"has {capacity / 1e9:,.1f}.\nUse a smaller model or batch, or more devices. `fp8jax plan` shows what fits."
        )


def largest_batch(config: Config, mesh_shape: Sequence[int], capacity: float) -> int:
    """The most sequences a step that fit; 0 if none do."""
    unit = mesh_shape[0] * mesh_shape[1] // config.mesh.context * config.optim.microbatches
    trial, count = copy.deepcopy(config), 0
    for bit in reversed(range(40)):
        trial.data.batch_size = (count + 2**bit) * unit
        count += 2**bit * (training_memory(trial, mesh_shape).peak <= capacity)
    return count * unit


def serving_memory(model: ModelConfig, tokens: int, fp8: bool) -> tuple[float, float]:
    """Bytes of all weights, and of a key-value cache for `tokens`. FP8 leaves the embedding and the head in BF16."""
    family = family_of(model)
    heads, width = family.cache_shape
    weights = 2 * family.weight_count() - fp8 * model.layers * family.block_weights
    return weights, tokens * model.layers * 2 * heads * (width + 2 if fp8 else 2 * width)


def _residuals(config: Config, fp8: bool, remat: str) -> float:
    fp8 &= not config.lora.rank  # The adapters keep their inputs in high precision.
    stash = _FP8_BYTES["block"] if fp8 and config.precision.fp8_residuals else None
    fp8_size = _FP8_BYTES.get(config.precision.recipe, 1) if fp8 else None
    size = _BYTES[config.model.dtype]
    return family_of(config.model).residual_bytes(remat, size, fp8_size, stash, config.mesh.expert)
