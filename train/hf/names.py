"""Our weights and transformers' tensors: their names, and how the fused kernels are cut into modules."""

from collections.abc import Sequence

import numpy as np

from ..config import ModelConfig

MODULES = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "mlp/gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp/down": ("mlp.down_proj",),
}
NORMS = {"qkv/scale": "input_layernorm.weight", "mlp/scale": "post_attention_layernorm.weight"}
ENDS = {"embedding": "model.embed_tokens.weight", "norm": "model.norm.weight", "head": "lm_head.weight"}


def in_layer(index: int, name: str) -> str:
    return f"model.layers.{index}.{name}"


def modules(index: int, projection: str) -> list[str]:
    return [in_layer(index, module) for module in MODULES[projection]]


def module_shapes(model: ModelConfig) -> dict[str, list[tuple[int, int]]]:
    """The [out, in] of each module of each projection."""
    queries, keys = model.heads * model.head_width, model.kv_heads * model.head_width
    return {
        "qkv": [(queries, model.width), (keys, model.width), (keys, model.width)],
        "out": [(model.width, queries)],
        "mlp/gate_up": [(model.mlp_width, model.width)] * 2,
        "mlp/down": [(model.width, model.mlp_width)],
    }


def tensor_shapes(model: ModelConfig) -> dict[str, tuple[int, ...]]:
    """Every tensor of a checkpoint, scales apart."""
    table = (model.vocab_size, model.width)
    shapes: dict[str, tuple[int, ...]] = {ENDS["embedding"]: table, ENDS["norm"]: (model.width,)}
    for index in range(model.layers):
        shapes |= {in_layer(index, norm): (model.width,) for norm in NORMS.values()}
        for projection, sizes in module_shapes(model).items():
            for module, shape in zip(modules(index, projection), sizes, strict=True):
                shapes[f"{module}.weight"] = shape
                if model.qkv_bias and projection == "qkv":
                    shapes[f"{module}.bias"] = shape[:1]
    return shapes if model.tie_embeddings else shapes | {ENDS["head"]: table}


def fuse(projection: str, parts: Sequence[np.ndarray], model: ModelConfig) -> np.ndarray:
    """The modules' [out, in] weights as one kernel, or their [out] biases as one bias."""
    turned = [part.T for part in parts]
    if projection == "qkv":
        leading = turned[0].shape[:-1]
        groups = [part.reshape(*leading, model.kv_heads, -1) for part in turned]
        return np.concatenate(groups, axis=-1).reshape(*leading, -1)
    return np.stack(turned, axis=1) if projection == "mlp/gate_up" else turned[0]


def split(projection: str, fused: np.ndarray, model: ModelConfig) -> list[np.ndarray]:
    """The inverse of `fuse`."""
    parts = list(fused.swapaxes(0, 1)) if projection == "mlp/gate_up" else [fused]
    if projection == "qkv":
        leading = fused.shape[:-1]
        groups = fused.reshape(*leading, model.kv_heads, -1)
        cuts = [-2 * model.head_width, -model.head_width]
        parts = [part.reshape(*leading, -1) for part in np.split(groups, cuts, axis=-1)]
    return [np.ascontiguousarray(part.T) for part in parts]
