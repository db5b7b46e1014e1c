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
    lora, tensors, targets = model.run.lora, {}, dict[str, None]()
    for index, family in model.family.layers():
        for projection in family.projections:
            a, b = (model.weight(f"blocks/{index}/{projection}/adapter/{name}").astype(np.float32) for name in "ab")
            modules, of_experts = family.modules(index, projection), a.reshape(-1, *a.shape[-2:])
            each_a = np.repeat(of_experts, len(modules) // len(of_experts), axis=0)
            for module, own_a, own_b in zip(modules, each_a, family.split(projection, b), strict=True):
                targets[module.rpartition(".")[2]] = None
                tensors[f"base_model.model.{module}.lora_A.weight"] = own_a.T
                tensors[f"base_model.model.{module}.lora_B.weight"] = own_b
    save_tensors(folder / "adapter_model.safetensors", tensors.items())
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(out / _BASE),
        "r": lora.rank,
        "lora_alpha": lora.alpha or lora.rank,
        "target_modules": list(targets),
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / ADAPTER_CONFIG, config)
