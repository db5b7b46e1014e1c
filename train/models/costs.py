"""A model's weights, FLOPs and activations, by formula."""

import collections
import math

from ..config import LayerConfig, ModelConfig
from .layers.projections import MLP_PROJECTIONS, gemm_shapes


class LayerCosts:
    """The costs of one layer, whose experts are divided among `expert_shards` devices."""

    def __init__(self, model: ModelConfig, layer: LayerConfig, expert_shards: int = 1) -> None:
        self._model, self._layer = model, layer
        sizes = {name: math.prod(shape) for name, shape in gemm_shapes(model, layer).items()}
        mlp = sum(sizes[name] for name in MLP_PROJECTIONS)
        attention = sum(sizes.values()) - mlp
        count, top_k = (layer.experts.count, layer.experts.top_k) if layer.experts else (1, 1)
        router = model.width * count if layer.experts else 0
        norms = (4 if layer.post_norms else 2) * model.width + 2 * model.head_width * model.qk_norm
        self.kernel_weights = attention + count * mlp
        self.expert_weights = count * mlp if layer.experts else 0
        self.active_weights = attention + top_k * mlp + router  # Those that each token is multiplied with.
        self.weights = self.kernel_weights + router + norms + model.qkv_width * model.qkv_bias
        # The MLP's rows for each token. A device has room for its neighbours' tokens, in case all choose its experts.
        self.rows = expert_shards * min(top_k, count // expert_shards) if layer.experts else 1

    def residual_bytes(self, remat: str, size: int, fp8_size: float | None, gate_up_size: float | None) -> float:
        """What the layer keeps of each token for the backward pass.

        Args:
            remat: The value of `model.remat`.
            size: The bytes of an activation's element.
            fp8_size: The bytes of an element of a GEMM's quantized input, or None if the layer is not in FP8.
            gate_up_size: The bytes of an element of SwiGLU's input under `fp8_residuals`, or else None.
        """
        model, hidden, is_stashed = self._model, self.rows * self._layer.mlp_width, gate_up_size is not None
        attended, gate_up = model.heads * model.head_width, 2 * hidden * (gate_up_size or size)
        if remat == "full" or (remat == "fp8" and fp8_size is None):
            return size * model.width
        keeps_all = remat == "none"
        if fp8_size is None:  # A scan stacks attention's output twice: for attention, and for the next projection.
            inputs: float = size * (2 * model.width + hidden + attended * model.scan) * keeps_all
        else:
            inputs = fp8_size * (2 * model.width + attended + (0 if is_stashed else hidden))
        if remat == "fp8":
            return size * model.width + inputs + gate_up * is_stashed
        outputs = size * (model.qkv_width + attended + model.width) + gate_up
        norm_inputs = model.qkv_width * (model.qk_norm and keeps_all)
        norm_inputs += model.width * (1 + keeps_all) * self._layer.post_norms
        # The gates' gradient needs each expert's output. Without FP8, each expert also keeps its own copy of a token.
        routed = self.rows * model.width * (1 + (keeps_all and fp8_size is None)) if self._layer.experts else 0
        return size * (model.width + norm_inputs + routed) + inputs + outputs

    def cotangent_width(self, tensor: int) -> float:
        """The elements for each token that the layer's backward pass works on at once."""
        return self.rows * (3 * self._layer.mlp_width / tensor + self._model.width) + self._model.width


def _total(model: ModelConfig, cost: str) -> int:
    counts = collections.Counter(model.layer_configs)
    return sum(count * getattr(LayerCosts(model, layer), cost) for layer, count in counts.items())


def kernel_weights(model: ModelConfig) -> int:
    """The weights in the projections of all layers."""
    return _total(model, "kernel_weights")


def active_weights(model: ModelConfig) -> int:
    """The weights in all layers that each token is multiplied with."""
    return _total(model, "active_weights")


def weight_count(model: ModelConfig) -> int:
    return _total(model, "weights") + ((2 - model.tie_embeddings) * model.vocab_size + 1) * model.width


def attention_span(model: ModelConfig, layer: LayerConfig, seq_len: int) -> int:
    """Twice the mean number of keys that a query sees."""
    span = min(model.window or seq_len, seq_len) if layer.sliding else seq_len
    return 2 * span - span * span // seq_len


def flops_per_token(model: ModelConfig, seq_len: int) -> int:
    """Forward and backward, with only the scores that attention can see, and nothing recomputed."""
    spans = sum(attention_span(model, layer, seq_len) for layer in model.layer_configs)
    attention = spans * model.heads * model.head_width
    return 6 * (active_weights(model) + attention + model.vocab_size * model.width)
