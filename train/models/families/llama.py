"""Llama, with Mistral and Qwen2: the keys of its config.json, and the names that transformers gives its weights."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ...config import ModelConfig
from ..layers import projections
from .hf_config import HfConfig

QK_NORMS = {"q_norm/scale": "self_attn.q_norm.weight", "k_norm/scale": "self_attn.k_norm.weight"}
_LAYER_TYPES = ("full_attention", "sliding_attention")
MISTRAL_DEFAULTS = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}


class ModelType(NamedTuple):
    """A model_type of config.json."""

    architecture: str
    defaults: dict[str, Any]  # What transformers assumes for a key that is left out.


def read_window(hf: HfConfig, model: ModelConfig, slides: Callable[[int], bool]) -> None:
    """Sets the window. Where config.json has no layer_types, `slides(index)` says whether a layer has it."""
    kinds = hf.get("layer_types") or [_LAYER_TYPES[slides(index)] for index in range(model.layers)]
    if not isinstance(kinds, list) or len(kinds) != model.layers or any(kind not in _LAYER_TYPES for kind in kinds):
        raise hf.refusal("layer_types", f"{' or '.join(_LAYER_TYPES)} for each of the {model.layers} layers")
    window, full = hf.optional("sliding_window"), [i for i, kind in enumerate(kinds) if kind == _LAYER_TYPES[0]]
    if window and len(full) < model.layers:
        model.window, model.full_layers = window, full or None


def layer_types(model: ModelConfig) -> list[str]:
    return [_LAYER_TYPES[model.slides(index)] for index in range(model.layers)]


def read_qwen_window(hf: HfConfig, model: ModelConfig) -> None:
    hf.ignore("sliding_window", "layer_types", "max_window_layers")
    if hf.flag("use_sliding_window"):
        if type(first := hf.get("max_window_layers", 28)) is not int:
            raise hf.refusal("max_window_layers", "a whole number")
        read_window(hf, model, lambda index: index >= first)


def describe_qwen_window(model: ModelConfig) -> dict[str, Any]:
    window = {"use_sliding_window": True, "sliding_window": model.window, "layer_types": layer_types(model)}
    return window if model.window else {}


class Llama:
    """Maps a model to and from transformers' form. Other families are subclasses, which state what differs."""

    model_types: ClassVar = {
        "llama": ModelType("LlamaForCausalLM", {"max_position_embeddings": 2048}),
        "mistral": ModelType("MistralForCausalLM", MISTRAL_DEFAULTS),
        "ministral": ModelType("MinistralForCausalLM", MISTRAL_DEFAULTS),  # A Mistral with layer_types.
        "qwen2": ModelType(
            "Qwen2ForCausalLM", MISTRAL_DEFAULTS | {"max_position_embeddings": 32_768, "num_key_value_heads": 32}
        ),
    }
    # Our names -> those of transformers. A projection is one kernel here, and one or more modules there.
    projections: Mapping[str, tuple[str, ...]] = {
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "out": ("self_attn.o_proj",),
        "mlp/gate_up": ("mlp.gate_proj", "mlp.up_proj"),
        "mlp/down": ("mlp.down_proj",),
    }
    norms: Mapping[str, str] = {"qkv/scale": "input_layernorm.weight", "mlp/scale": "post_attention_layernorm.weight"}
    routers: Mapping[str, str] = {}  # Matrices that are never quantized, and their modules.
    router_biases: Mapping[str, str] = {}  # These stay in float32.
    routed: tuple[str, ...] = ()  # The projections that have a kernel for each expert.
    ends: ClassVar = {"embedding": "model.embed_tokens.weight", "norm": "model.norm.weight", "head": "lm_head.weight"}
    other_parts: ClassVar = "only the text model is used"  # What to say of the tensors that `text_tensor` leaves out.
    has_own_code: ClassVar = False  # Whether its files come with code that computes what transformers does.

    def __init__(self, model: ModelConfig) -> None:
        self.model = model
        self.biased = ("qkv",) if model.qkv_bias else ()

    @staticmethod
    def includes(model: ModelConfig) -> bool:
        return True

    def layer(self, index: int) -> "Llama":
        """The family whose projections, norms and routers are those of this layer."""
        return self

    def layers(self) -> Iterator[tuple[int, "Llama"]]:
        return ((index, self.layer(index)) for index in range(self.model.layers))

    def norm_widths(self) -> dict[str, int]:
        return {name: self.model.head_width if name in QK_NORMS else self.model.width for name in self.norms}

    @staticmethod
    def text_config(values: dict[str, Any]) -> dict[str, Any]:
        """The part of a config.json that describes the language model."""
        return values

    def text_tensor(self, name: str) -> str | None:
        """A stored tensor's name within the language model, or None if it belongs to another part."""
        return name

    @staticmethod
    def read_rope(hf: HfConfig, model: ModelConfig) -> HfConfig:
        """The section of config.json that describes RoPE in the layers without a window."""
        older, newer = hf.section("rope_scaling"), hf.section("rope_parameters")
        return older or newer

    @staticmethod
    def read(model_type: str, hf: HfConfig, model: ModelConfig) -> None:
        """Sets the keys of `model` that not every family has."""
        hf.only("hidden_act", "silu", "swish")
        if model_type == "llama":
            hf.only("mlp_bias", False)
            model.qkv_bias = hf.flag("attention_bias")
        elif model_type == "qwen2":
            model.qkv_bias = True
            read_qwen_window(hf, model)
        else:
            read_window(hf, model, lambda _: True)

    def describe(self, qwen_tokenizer: bool) -> dict[str, Any]:
        """The inverse of `read`.

        A model with biases becomes a Llama where it can, because transformers gives any Qwen2 Qwen2's tokenizer.
        """
        model, shared = self.model, {"hidden_act": "silu"}
        if model.qkv_bias and (qwen_tokenizer or model.window):
            return {"model_type": "qwen2"} | shared | describe_qwen_window(model)
        if not model.window:
            return {"model_type": "llama", "attention_bias": model.qkv_bias} | shared
        mixed = {"model_type": "ministral", "layer_types": layer_types(model)} if model.full_layers else {}
        return {"model_type": "mistral", "sliding_window": model.window} | shared | mixed

    def in_layer(self, index: int, name: str) -> str:
        return f"model.layers.{index}.{name}"

    def modules(self, index: int, projection: str) -> list[str]:
        return [self.in_layer(index, module) for module in self.projections[projection]]

    def module_shapes(self) -> dict[str, list[tuple[int, int]]]:
        """The [out, in] of each module of each projection."""
        width, hidden = self.model.width, self.model.mlp_width
        queries, keys = self.model.heads * self.model.head_width, math.prod(self.model.cache_shapes[0])
        attention = {"qkv": [(queries, width), (keys, width), (keys, width)], "out": [(width, queries)]}
        return attention | {"mlp/gate_up": [(hidden, width)] * 2, "mlp/down": [(width, hidden)]}

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of a Hugging Face checkpoint, except for quantization scales."""
        model, table = self.model, (self.model.vocab_size, self.model.width)
        shapes: dict[str, tuple[int, ...]] = {self.ends["embedding"]: table, self.ends["norm"]: (model.width,)}
        for index, layer in self.layers():
            shapes |= {self.in_layer(index, layer.norms[name]): (size,) for name, size in layer.norm_widths().items()}
            for router in layer.routers.values():
                shapes[self.in_layer(index, f"{router}.weight")] = (model.experts, model.width)
            shapes |= {self.in_layer(index, bias): (model.experts,) for bias in layer.router_biases.values()}
            for projection, sizes in layer.module_shapes().items():
                for module, shape in zip(layer.modules(index, projection), sizes, strict=True):
                    shapes[f"{module}.weight"] = shape
                    if projection in self.biased:
                        shapes[f"{module}.bias"] = shape[:1]
        return shapes if model.tie_embeddings else shapes | {self.ends["head"]: table}

    def zero_biases(self) -> dict[str, tuple[int, ...]]:
        """The output projections' biases. `attention_bias` requires them, and our model has none."""
        layers = range(self.model.layers) if self.model.qkv_bias else ()
        return {f"{module}.bias": (self.model.width,) for index in layers for module in self.modules(index, "out")}

    def empty_tensors(self) -> dict[str, tuple[int, ...]]:
        """Those that transformers stores and looks for, though they have no elements."""
        return {}

    def fuse(self, projection: str, parts: Sequence[np.ndarray]) -> np.ndarray:
        """The modules' [out, in] weights as one kernel, or their [out] biases as one bias."""
        return projections.fuse(self.model, projection, parts)

    def split(self, projection: str, fused: np.ndarray) -> list[np.ndarray]:
        return projections.split(self.model, projection, fused)

    def fused_block(self, projection: str, size: int) -> int:
        return projections.fused_block(self.model, projection, size)
