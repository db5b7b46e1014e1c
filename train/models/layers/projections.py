"""A block's projections. Q, K and V share one fused kernel, and so do the MLP's gate and up."""

import math
from collections.abc import Sequence

import numpy as np

from ...config import LayerConfig, ModelConfig

PROJECTIONS = ("qkv", "out", "mlp/gate_up", "mlp/down")  # Every block has these.
MLP_PROJECTIONS = PROJECTIONS[2:]  # With experts, their kernels have a leading axis of experts.
SHARED_PROJECTIONS = ("mlp/shared/gate_up", "mlp/shared/down")
ALL_PROJECTIONS = ("qkv", "q_up", "kv_up", *PROJECTIONS[1:], *SHARED_PROJECTIONS)


def gemm_shapes(model: ModelConfig, layer: LayerConfig, tensor: int = 1) -> dict[str, tuple[int, int]]:
    """The [in, out] of each projection of `layer` in the order in which they run, on one of `tensor` devices."""
    hidden, heads, latent = layer.mlp_width // tensor, model.heads // tensor, model.latent
    shapes = {"qkv": (model.width, model.qkv_width // (1 if model.is_latent else tensor))}
    if latent.q_rank:
        shapes["q_up"] = latent.q_rank, heads * model.head_width
    if model.is_latent:
        shapes["kv_up"] = latent.kv_rank, heads * (model.head_width - model.rope_width + model.value_width)
    shapes["out"] = heads * model.value_width, model.width
    for names, count in ((MLP_PROJECTIONS, 1), (SHARED_PROJECTIONS, layer.experts.shared if layer.experts else 0)):
        if count:
            shapes |= zip(names, [(model.width, 2 * count * hidden), (count * hidden, model.width)], strict=True)
    return shapes


def projections_of(model: ModelConfig) -> list[tuple[str, ...]]:
    """The names of each layer's projections."""
    layers = model.layer_configs
    names = {layer: tuple(gemm_shapes(model, layer)) for layer in set(layers)}
    return [names[layer] for layer in layers]


def fuse(model: ModelConfig, projection: str, parts: Sequence[np.ndarray]) -> np.ndarray:
    """Separate [out, in] matrices as the projection's kernel, or separate [out] biases as its bias."""
    transposed = [part.T for part in parts]
    if projection == "qkv" and model.is_latent:
        return np.concatenate(transposed, axis=-1)
    if projection == "qkv":
        leading = transposed[0].shape[:-1]
        groups = [part.reshape(*leading, model.kv_heads, -1) for part in transposed]
        return np.concatenate(groups, axis=-1).reshape(*leading, -1)
    return np.stack(transposed, axis=1) if projection.endswith("gate_up") else transposed[0]


def split(model: ModelConfig, projection: str, fused: np.ndarray) -> list[np.ndarray]:
    """The inverse of `fuse`."""
    parts = list(fused.swapaxes(0, 1)) if projection.endswith("gate_up") else [fused]
    if projection == "qkv" and model.is_latent:
        parts = np.split(fused, [-model.latent.kv_rank - model.rope_width], axis=-1)
    elif projection == "qkv":
        leading = fused.shape[:-1]
        groups = fused.reshape(*leading, model.kv_heads, -1)
        cuts = [-2 * model.head_width, -model.head_width]
        parts = [part.reshape(*leading, -1) for part in np.split(groups, cuts, axis=-1)]
    return [np.ascontiguousarray(part.T) for part in parts]


def fused_block(model: ModelConfig, projection: str, size: int) -> int:
    """How many of `size` neighbouring outputs stay neighbours in `fuse`, which interleaves the heads of Q, K and V."""
    queries = model.latent.q_rank or model.heads * model.head_width
    return math.gcd(size, queries if model.is_latent else model.head_width) if projection == "qkv" else size
