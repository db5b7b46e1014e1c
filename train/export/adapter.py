"""A LoRA run as a PEFT folder, with the frozen weights that its adapters were trained on in a subfolder."""

from pathlib import Path

import numpy as np

from ..hf.layouts import Layout
from ..hf.location import ADAPTER_CONFIG
from ..hf.shards import save_tensors
from ..inference.pretrained import Pretrained
from .model import write_json, write_model, write_tokenizer

_BASE = "base"


def write_adapter(model: Pretrained, folder: Path, layout: Layout | None, out: Path) -> None:
    """`folder` will become `out`. `layout` is that of the base, and `model` must not merge its adapters."""
    assert model.run is not None
    (folder / _BASE).mkdir()
    write_model(model, folder / _BASE, layout, {}, model.kept_in_bf16)
    if model.has_tokenizer:
        write_tokenizer(model.tokenizer, folder)
    # Modules that we fuse, such as Q, K and V, each get a copy of their shared A, and their own columns of B.
    family, lora, tensors = model.family, model.run.lora, {}
    for index in range(model.config.layers):
        for projection in family.projections:
            a, b = (model.weight(f"blocks/{index}/{projection}/adapter/{name}").astype(np.float32) for name in "ab")
            for module, own_b in zip(family.modules(index, projection), family.split(projection, b), strict=True):
                tensors[f"base_model.model.{module}.lora_A.weight"] = np.ascontiguousarray(a.T)
                tensors[f"base_model.model.{module}.lora_B.weight"] = own_b
    save_tensors(folder / "adapter_model.safetensors", tensors)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(out / _BASE),
        "r": lora.rank,
        "lora_alpha": lora.alpha or lora.rank,
        "target_modules": [name.rpartition(".")[2] for names in family.projections.values() for name in names],
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / ADAPTER_CONFIG, config)
