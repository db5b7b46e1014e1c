"""Writing a Hugging Face folder, in BF16 or FP8: tensors, config and tokenizer. One kernel is converted at a time."""

import itertools
import json
import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
from jax.typing import ArrayLike

import fp8jax

from ..config import Config, ModelConfig, architecture
from ..console import say, warn
from ..data.tokenizer import DEFINITION, GENERATION, SETTINGS, Tokenizer
from ..hf.architecture import describe, read_architecture
from ..hf.layouts import PER_TENSOR, Layout
from ..hf.location import CONFIG
from ..hf.shards import write_shards
from ..hf.stacked_experts import experts_module
from ..inference.pretrained import Pretrained
from ..models.layers.projections import split
from . import nvfp4
from .calibration import Measured

Tensors = Iterator[tuple[str, np.ndarray]]
Modules = list[tuple[ArrayLike, ArrayLike]]  # the FP8 data and the scales of each module of a projection

_quantize = jax.jit(fp8jax.quantize, static_argnames=("block", "pow2"))


def _bf16(weight: np.ndarray) -> np.ndarray:
    return weight.astype(ml_dtypes.bfloat16)


def _by_module(config: ModelConfig, projection: str, whole: fp8jax.QArray, layout: Layout) -> Modules:
    """Splits a kernel that has one scale, or one for each output feature."""
    parts, scale = split(config, projection, np.asarray(whole.data)), np.asarray(whole.scale)
    scales = [scale.reshape(1)] * len(parts) if layout.block == PER_TENSOR else split(config, projection, scale)
    return list(zip(parts, scales, strict=True))


def _in_fp8(config: ModelConfig, projection: str, kernel: np.ndarray, layout: Layout) -> Modules:
    """Quantizes as `fp8jax.nnx.freeze` does, except that each module starts a new block."""
    if layout.block == PER_TENSOR:  # vLLM fuses these modules as we do, and needs one scale for them all.
        return _by_module(config, projection, _quantize(kernel), layout)
    parts = (_quantize(part, block=layout.block, pow2=True) for part in split(config, projection, kernel))
    return [(part.data, part.scale) for part in parts]


def _kernel(
    config: ModelConfig,
    projection: str,
    names: Sequence[str],
    kernel: np.ndarray,
    layout: Layout | None,
    measured: Measured | None,
) -> Tensors:
    """The modules of a dense kernel, or of one expert's."""
    if layout is None:
        for module, weight in zip(names, split(config, projection, _bf16(kernel)), strict=True):
            yield f"{module}.weight", weight
    elif layout.recipe == "nvfp4":
        yield from nvfp4.packed(names, split(config, projection, kernel))
    else:
        fitted = measured.fitted if measured else None
        parts = (
            _by_module(config, projection, fitted, layout) if fitted else _in_fp8(config, projection, kernel, layout)
        )
        for module, (data, scales) in zip(names, parts, strict=True):
            yield f"{module}.weight", np.asarray(data)
            yield f"{module}.{layout.scale_name}", np.asarray(scales)
            if measured and layout.static:
                yield f"{module}.input_scale", np.array([measured.input_scale], np.float32)


def _projection(
    model: Pretrained, index: int, projection: str, layout: Layout | None, measured: Measured | None
) -> Tensors:
    family, prefix = model.family.layer(index), f"blocks/{index}/{projection}"
    names, kernel = family.modules(index, projection), model.weight(f"{prefix}/kernel", to_quantize=layout is not None)
    if projection not in family.routed:
        yield from _kernel(model.config, projection, names, kernel, layout, measured)
    for expert, own in enumerate(np.reshape(names, (len(kernel), -1)).tolist() if projection in family.routed else ()):
        of_expert = measured and measured._replace(fitted=jax.tree.map(operator.itemgetter(expert), measured.fitted))
        yield from _kernel(model.config, projection, own, kernel[expert], layout, of_expert)
    if projection in family.biased:
        for module, bias in zip(names, family.split(projection, model.weight(f"{prefix}/bias")), strict=True):
            yield f"{module}.bias", _bf16(bias)


def _tensors(
    model: Pretrained, layout: Layout | None, measured: Mapping[str, Measured], kept: Collection[str]
) -> Tensors:
    for ours, theirs in model.family.ends.items():
        if ours != "head" or not model.config.tie_embeddings:
            yield theirs, _bf16(model.weight(ours))
    for index, family in model.family.layers():
        for ours, theirs in family.norms.items():
            yield family.in_layer(index, theirs), _bf16(model.weight(f"blocks/{index}/{ours}"))
        for ours, theirs in family.routers.items():
            yield family.in_layer(index, f"{theirs}.weight"), _bf16(model.weight(f"blocks/{index}/{ours}").T)
        for ours, theirs in family.router_biases.items():
            yield family.in_layer(index, theirs), model.weight(f"blocks/{index}/{ours}").astype(np.float32)
        for projection in family.projections:
            name = f"blocks/{index}/{projection}"
            yield from _projection(model, index, projection, None if name in kept else layout, measured.get(name))


def _source_config(model: Pretrained) -> dict[str, object] | None:
    """The config.json that the model came with, if that still describes it."""
    original = model.source.hf_config
    if not original or (original["model_type"] == "qwen2" and not model.has_own_tokenizer):
        return None
    before, now = (
        architecture(Config(model=of)) for of in (read_architecture(original, model.name).model, model.config)
    )
    return dict(original) if before == now else None


def _window_keys(model: Pretrained, config: Mapping[str, object]) -> dict[str, object]:
    """The keys that stop vLLM from computing other attention windows than transformers does."""
    sliding = [index for index in range(model.config.layers) if model.config.slides(index)]
    is_qwen = config["model_type"] in ("qwen2", "qwen3")
    if (
        not sliding
        and isinstance(window := config.get("sliding_window"), int)
        and config.get("use_sliding_window", not is_qwen)
    ):
        return {"sliding_window": max(window, model.context)}  # vLLM gives an unused window to every layer.
    if not (is_qwen and sliding):
        return {}
    if len(sliding) < model.config.layers:
        say("vLLM's own Qwen has no layers with different windows. Serve this model with --model-impl transformers.")
    # With max_window_layers at the number of layers, vLLM's Qwen would load such a model and ignore its window.
    return {"max_window_layers": sliding[0]}


def _unquantized_modules(model: Pretrained, kept: Collection[str]) -> list[str]:
    """The head, the routers and the layers in `kept`, under every name by which a loader looks for them."""
    modules = [model.family.ends["head"].removesuffix(".weight")]
    for index, family in model.family.layers():
        names = [name for name in family.projections if f"blocks/{index}/{name}" in kept]
        modules += [module for name in names for module in family.modules(index, name)]
        modules += [family.in_layer(index, router) for router in family.routers.values()]
        if set(names) & set(family.routed):
            # transformers looks for the experts' common module, and vLLM for these three names in any family.
            experts = experts_module(family, index)
            modules += [experts, *(f"{experts}.0.{name}_proj" for name in ("gate", "up", "down"))]
    return list(dict.fromkeys(modules))


def _config(model: Pretrained, layout: Layout | None, kept: Collection[str], tokenizer_class: str) -> dict[str, object]:
    has_qwen_tokenizer = tokenizer_class.startswith("Qwen2")
    token_ids = {key: model.generation_config[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    if (config := _source_config(model)) is None:
        config = describe(model.config, model.context, has_qwen_tokenizer) | token_ids
        if config["model_type"] == "qwen2" and tokenizer_class and not has_qwen_tokenizer:
            warn(
                "Only Qwen2 has both biases and a window, and transformers' AutoTokenizer gives every Qwen2 the rules "
                "of Qwen's tokenizer. Load this export's tokenizer with PreTrainedTokenizerFast."
            )
    elif not model.has_own_tokenizer:
        config |= token_ids
    for key in ("quantization_config", "auto_map", "_name_or_path"):
        config.pop(key, None)
    config |= _window_keys(model, config) | {"dtype": "bfloat16", "torch_dtype": "bfloat16"}
    if layout is not None:
        config["quantization_config"] = layout.describe(_unquantized_modules(model, kept))
    return config


def _byte_tokenizer() -> dict[str, object]:
    """A tokenizer.json in which each byte is its own token, spelled with the characters of ByteLevel."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    vocabulary = {chr(byte if byte in printable else next(stand_ins)): byte for byte in range(256)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    return {"version": "1.0", "added_tokens": [], "pre_tokenizer": byte_level, "decoder": byte_level, "model": model}


def write_json(path: Path, values: Mapping[str, object]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")


def write_tokenizer(tokenizer: Tokenizer, folder: Path) -> str:
    """Returns the class that transformers will load it with."""
    tokenizer.copy_to(folder)
    if tokenizer.path is None:
        write_json(folder / DEFINITION, _byte_tokenizer())
        write_json(folder / SETTINGS, {"tokenizer_class": tokenizer.class_name})
    return tokenizer.class_name


def write_model(
    model: Pretrained, folder: Path, layout: Layout | None, measured: Mapping[str, Measured], kept: Collection[str]
) -> None:
    """`layout` None means BF16. The layers in `kept` stay in BF16 in any case."""
    config = _config(model, layout, kept, write_tokenizer(model.tokenizer, folder) if model.has_tokenizer else "")
    write_json(folder / CONFIG, config)
    if model.stop_tokens:  # transformers' generate stops at these alone, and not at the tokenizer's end token.
        write_json(folder / GENERATION, model.generation_config)
    has_zeros = config.get("attention_bias") and config["model_type"] != "qwen2"
    shapes = model.family.empty_tensors() | (model.family.zero_biases() if has_zeros else {})
    zeros = ((name, _bf16(np.zeros(shape))) for name, shape in shapes.items())
    write_shards(folder, itertools.chain(_tensors(model, layout, measured, kept), zeros))
