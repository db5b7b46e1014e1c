"""A block's four projections. Q, K and V share one fused kernel, and so do the MLP's gate and up."""

import math
from collections.abc import Sequence

import numpy as np

from ...config import LayerConfig, ModelConfig

PROJECTIONS = ("qkv", "out", "mlp/gate_up", "mlp/down")  # In the order in which they run.
MLP_PROJECTIONS = PROJECTIONS[2:]  # With experts, their kernels have a leading axis of experts.


def gemm_shapes(model: ModelConfig, layer: LayerConfig, tensor: int = 1) -> dict[str, tuple[int, int]]:
    """The [in, out] of each projection, on one of `tensor` devices."""
    hidden = layer.mlp_width // tensor
    return {
        "qkv": (model.width, model.qkv_width // tensor),
        "out": (model.heads * model.head_width // tensor, model.width),
        "mlp/gate_up": (model.width, 2 * hidden),
        "mlp/down": (hidden, model.width),
    }


def fuse(model: ModelConfig, projection: str, parts: Sequence[np.ndarray]) -> np.ndarray:
    """Separate [out, in] matrices as the projection's kernel, or separate [out] biases as its bias."""
    transposed = [part.T for part in parts]
    if projection == "qkv":
        leading = transposed[0].shape[:-1]
        groups = [part.reshape(*leading, model.kv_heads, -1) for part in transposed]
        return np.concatenate(groups, axis=-1).reshape(*leading, -1)
    return np.stack(transposed, axis=1) if projection == "mlp/gate_up" else transposed[0]


def split(model: ModelConfig, projection: str, fused: np.ndarray) -> list[np.ndarray]:
    """The inverse of `fuse`."""
    parts = list(fused.swapaxes(0, 1)) if projection == "mlp/gate_up" else [fused]
    if projection == "qkv":
        leading = fused.shape[:-1]
        groups = fused.reshape(*leading, model.kv_heads, -1)
        cuts = [-2 * model.head_width, -model.head_width]
        parts = [part.reshape(*leading, -1) for part in np.split(groups, cuts, axis=-1)]
    return [np.ascontiguousarray(part.T) for part in parts]


def fused_block(model: ModelConfig, projection: str, size: int) -> int:
    """How many of `size` neighbouring outputs stay neighbours in `fuse`, which interleaves the heads of Q, K and V."""
    return math.gcd(size, model.head_width) if projection == "qkv" else size
