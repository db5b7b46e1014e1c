"""Writing a Hugging Face folder, in BF16 or FP8: tensors, config and tokenizer. One kernel is converted at a time."""

import itertools
import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np

import fp8jax

from ..config import Config, architecture
from ..console import warn
from ..data.tokenizer import FILES as TOKENIZER_FILES
from ..data.tokenizer import Tokenizer
from ..hf.architecture import describe, read_architecture
from ..hf.layouts import PER_TENSOR, Layout
from ..hf.location import CONFIG, read_json
from ..hf.shards import write_shards
from ..inference.pretrained import Pretrained
from . import nvfp4
from .calibration import Measured

Tensors = Iterator[tuple[str, np.ndarray]]

_quantize = jax.jit(fp8jax.quantize, static_argnames=("block", "pow2"))


def _bf16(weight: np.ndarray) -> np.ndarray:
    return weight.astype(ml_dtypes.bfloat16)


def _by_module(model: Pretrained, projection: str, whole: fp8jax.QArray, layout: Layout) -> list[tuple[Any, Any]]:
    """Each module's data and scales, out of a kernel that has one scale, or one for each output feature."""
    parts, scale = model.family.split(projection, np.asarray(whole.data)), np.asarray(whole.scale)
    scales = [scale.reshape(1)] * len(parts) if layout.block == PER_TENSOR else model.family.split(projection, scale)
    return list(zip(parts, scales, strict=True))


def _in_fp8(model: Pretrained, projection: str, kernel: np.ndarray, layout: Layout) -> list[tuple[Any, Any]]:
    """Each module's data and scales, by the rules of `fp8jax.nnx.freeze`, but with blocks that start at the module."""
    if layout.block == PER_TENSOR:  # vLLM fuses these modules as we do, and needs one scale for them all.
        return _by_module(model, projection, _quantize(kernel), layout)
    parts = (_quantize(part, block=layout.block, pow2=True) for part in model.family.split(projection, kernel))
    return [(part.data, part.scale) for part in parts]


def _projection(
    model: Pretrained, index: int, projection: str, layout: Layout | None, measured: Measured | None
) -> Tensors:
    names, prefix = model.family.modules(index, projection), f"blocks/{index}/{projection}"
    kernel = model.weight(f"{prefix}/kernel")
    if layout is None:
        for module, weight in zip(names, model.family.split(projection, _bf16(kernel)), strict=True):
            yield f"{module}.weight", weight
    elif layout.recipe == "nvfp4":
        yield from nvfp4.packed(names, model.family.split(projection, kernel))
    else:
        fitted = measured.fitted if measured else None
        parts = _by_module(model, projection, fitted, layout) if fitted else _in_fp8(model, projection, kernel, layout)
        for module, (data, scales) in zip(names, parts, strict=True):
            yield f"{module}.weight", np.asarray(data)
            yield f"{module}.{layout.scale_name}", np.asarray(scales)
            if measured and layout.static:
                yield f"{module}.input_scale", np.array([measured.input_scale], np.float32)
    if projection in model.family.biased:
        for module, bias in zip(names, model.family.split(projection, model.weight(f"{prefix}/bias")), strict=True):
            yield f"{module}.bias", _bf16(bias)


def _tensors(
    model: Pretrained, layout: Layout | None, measured: Mapping[str, Measured], kept: Collection[str]
) -> Tensors:
    for ours, theirs in model.family.ends.items():
        if ours != "head" or not model.config.tie_embeddings:
            yield theirs, _bf16(model.weight(ours))
    for index in range(model.config.layers):
        for ours, theirs in model.family.norms.items():
            yield model.family.in_layer(index, theirs), _bf16(model.weight(f"blocks/{index}/{ours}"))
        for ours, theirs in model.family.routers.items():
            yield model.family.in_layer(index, f"{theirs}.weight"), _bf16(model.weight(f"blocks/{index}/{ours}").T)
        for projection in model.family.projections:
            name = f"blocks/{index}/{projection}"
            yield from _projection(model, index, projection, None if name in kept else layout, measured.get(name))


def _source_config(model: Pretrained) -> dict[str, Any] | None:
    """The config.json that the model came with, if that still describes it."""
    stated = model.source.stated
    if not stated or (stated["model_type"] == "qwen2" and not model.has_own_tokenizer):
        return None
    before, now = (architecture(Config(model=of)) for of in (read_architecture(stated, model.name).model, model.config))
    return dict(stated) if before == now else None


def _config(model: Pretrained, layout: Layout | None, kept: Collection[str], tokenizer_class: str) -> dict[str, Any]:
    is_qwen = tokenizer_class.startswith("Qwen2")
    if (config := _source_config(model)) is None:
        config = describe(model.config, model.context, is_qwen) | model.special_tokens
        if config["model_type"] == "qwen2" and tokenizer_class and not is_qwen:
            warn("Only Qwen2 has biases and a window. Its AutoTokenizer is wrong: use PreTrainedTokenizerFast.")
    for key in ("quantization_config", "auto_map", "_name_or_path"):
        config.pop(key, None)
    config |= {"dtype": "bfloat16", "torch_dtype": "bfloat16"}
    if layout is not None:
        family = model.family
        layers = itertools.product(range(model.config.layers), family.projections)
        skipped = [family.modules(*layer) for layer in layers if "blocks/{}/{}".format(*layer) in kept]
        skipped += [[family.in_layer(i, name) for name in family.routers.values()] for i in range(model.config.layers)]
        head = family.ends["head"].removesuffix(".weight")
        config["quantization_config"] = layout.describe([head, *itertools.chain(*skipped)])
    return config


def _byte_tokenizer() -> dict[str, Any]:
    """A tokenizer.json in which each byte is its own token, spelled with the characters of ByteLevel."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    vocabulary = {chr(byte if byte in printable else next(stand_ins)): byte for byte in range(256)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    return {"version": "1.0", "added_tokens": [], "pre_tokenizer": byte_level, "decoder": byte_level, "model": model}


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")


def _write_tokenizer(tokenizer: Tokenizer, folder: Path) -> str:
    """Gives the class that transformers will load it with."""
    definition, path = (folder / name for name in TOKENIZER_FILES[:2])
    tokenizer.copy_to(folder)
    if tokenizer.path is None:
        _write_json(definition, _byte_tokenizer())
    settings = read_json(path) if path.exists() else {}
    if not settings.get("tokenizer_class"):  # The model's own class would put its rules in place of the file's.
        _write_json(path, settings := settings | {"tokenizer_class": "PreTrainedTokenizerFast"})
    return str(settings["tokenizer_class"])


def write_model(
    model: Pretrained, folder: Path, layout: Layout | None, measured: Mapping[str, Measured], kept: Collection[str]
) -> None:
    """`layout` None means BF16. The layers in `kept` stay in BF16 in any case."""
    config = _config(model, layout, kept, _write_tokenizer(model.tokenizer, folder) if model.has_tokenizer else "")
    _write_json(folder / CONFIG, config)
    has_zeros = config.get("attention_bias") and config["model_type"] != "qwen2"
    zeros = ((name, _bf16(np.zeros(shape))) for name, shape in model.family.zero_biases().items() if has_zeros)
    write_shards(folder, itertools.chain(_tensors(model, layout, measured, kept), zeros))
