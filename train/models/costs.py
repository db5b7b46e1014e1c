"""A model's weights, FLOPs and activations, by formula."""

import collections
import functools
import math

from fp8jax._ops.moe.dispatch import Dispatcher

from ..config import LayerConfig, ModelConfig
from .layers.projections import MLP_PROJECTIONS, gemm_shapes


class LayerCosts:
    """The costs of one layer, whose experts are divided among `expert_shards` devices."""

    def __init__(self, model: ModelConfig, layer: LayerConfig, expert_shards: int = 1) -> None:
        self._model, self._layer, experts, latent = model, layer, layer.experts, model.latent
        sizes = {name: math.prod(shape) for name, shape in gemm_shapes(model, layer).items()}
        mlp = sum(sizes[name] for name in MLP_PROJECTIONS)
        others = sum(sizes.values()) - mlp
        count, top_k = (experts.count, experts.top_k) if experts else (1, 1)
        router = model.width * count if experts else 0
        norms = (4 if layer.post_norms else 2) * model.width + 2 * model.head_width * model.qk_norm
        self.kernel_weights = others + count * mlp
        self.expert_weights = count * mlp if experts else 0
        self.routed_weights = top_k * mlp if experts else 0
        self.active_weights = others + top_k * mlp + router  # Those that each token is multiplied with.
        self.weights = self.kernel_weights + router + norms + model.qkv_width * model.qkv_bias
        self.weights += latent.q_rank + latent.kv_rank
        self.rows, self.moved = _buffers(expert_shards, count, top_k, model.width) if experts else (1.0, 0.0)
        self.sends = bool(self.moved) and self.moved != expert_shards
        # The elements of one token's queries, keys and values, as attention reads them.
        self.qkv = model.heads * (2 * model.head_width + model.value_width) if model.is_latent else model.qkv_width
        self._hidden = (self.rows + (experts.shared if experts else 0)) * layer.mlp_width

    def residual_bytes(self, remat: str, size: int, fp8_size: float | None, gate_up_size: float | None) -> float:
        """What the layer keeps of each token for the backward pass.

        Args:
            remat: The value of `model.remat`.
            size: The bytes of an activation's element.
            fp8_size: The bytes of an element of a GEMM's quantized input, or None if the layer is not in FP8.
            gate_up_size: The bytes of an element of SwiGLU's input under `fp8_residuals`, or else None.
        """
        model, hidden, is_stashed, experts = self._model, self._hidden, gate_up_size is not None, self._layer.experts
        attended, gate_up = model.heads * model.value_width, 2 * hidden * (gate_up_size or size)
        if remat == "full" or (remat == "fp8" and fp8_size is None):
            return size * model.width
        keeps_all, latents = remat == "none", model.latent.q_rank + model.latent.kv_rank
        # Each expert keeps its own copy of a token. With `fp8_residuals`, they share the one that reached the device.
        copies = (max(self.moved, 1) if is_stashed else self.rows) + bool(experts.shared) if experts else 1
        narrow = (1 + copies) * model.width + latents
        if fp8_size is None:  # A scan stacks attention's output twice: for attention, and for the next projection.
            inputs: float = size * (narrow + hidden + attended * model.scan) * keeps_all
        else:
            inputs = fp8_size * (narrow + attended + (0 if is_stashed else hidden))
        if remat == "fp8":
            return size * model.width + inputs + gate_up * is_stashed
        outputs = size * (self.qkv + latents + attended + model.width) + gate_up
        norm_inputs = model.qkv_width * (model.qk_norm and keeps_all)
        norm_inputs += model.width * (1 + keeps_all) * self._layer.post_norms
        router_input = model.width * (keeps_all and experts is not None)
        return size * (model.width + norm_inputs + router_input) + inputs + outputs

    def cotangent_width(self, tensor: int) -> float:
        """The elements for each token that the layer's backward pass works on at once."""
        of_mlp = 3 * self._hidden / tensor + (self.rows + self.moved + 1) * self._model.width
        return max(of_mlp, 2 * self.qkv / tensor * self._model.is_latent)


@functools.cache
def _buffers(ways: int, experts: int, top_k: int, width: int) -> tuple[float, float]:
    """For each of a device's tokens: the rows that its experts have room for, and the tokens that reach it."""
    tokens, axes = 4096, ("expert",)
    of = Dispatcher.of({"expert": ways}, axes, axes, experts=experts // ways, tokens=tokens, top_k=top_k, width=width)
    return of.most_rows / tokens, of.most_rows / tokens if of.capacity else ways * (ways > 1)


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
    attention = spans * model.heads * (model.head_width + model.value_width) // 2
    return 6 * (active_weights(model) + attention + model.vocab_size * model.width)
