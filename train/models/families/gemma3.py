"""Gemma 3's text model: GeGLU, a norm on both sides of each half of a block, and gains that are stored minus one."""

import re
from typing import Any, ClassVar

from ...config import ModelConfig
from .hf_config import HfConfig
from .llama import QK_NORMS, Llama, ModelType, layer_types, read_window

_DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
    "sliding_window": 4096,
}


class Gemma3(Llama):
    model_types: ClassVar = {"gemma3_text": ModelType("Gemma3ForCausalLM", _DEFAULTS)}
    norms = QK_NORMS | {
        "qkv/scale": "input_layernorm.weight",
        "out_norm/scale": "post_attention_layernorm.weight",
        "mlp/scale": "pre_feedforward_layernorm.weight",
        "mlp_norm/scale": "post_feedforward_layernorm.weight",
    }

    @staticmethod
    def includes(model: ModelConfig) -> bool:
        return model.block == "gemma3"

    @staticmethod
    def text_config(values: dict[str, Any]) -> dict[str, Any]:
        """From 4B on, Gemma 3 is published together with a vision model."""
        if values.get("model_type") != "gemma3" or not isinstance(text := values.get("text_config"), dict):
            return values
        shared = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "quantization_config")
        own = {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
        return text | {key: values[key] for key in shared if values.get(key) is not None} | own

    def text_tensor(self, name: str) -> str | None:
        if re.match(r"(model\.)?(vision_tower|multi_modal_projector)\.", name):
            return None
        return name.removeprefix("language_model.").replace("model.language_model.", "model.")

    @staticmethod
    def read_rope(hf: HfConfig, model: ModelConfig) -> HfConfig:
        both = hf.section("rope_parameters")
        local = both.section("sliding_attention")
        for key in ("rope_type", "type"):
            local.only(key, "default")
        model.rope_local_theta = local.number("rope_theta", float, hf.number("rope_local_base_freq", float, 1e4))
        return hf.section("rope_scaling", over=both.section("full_attention"))

    @staticmethod
    def read(model_type: str, hf: HfConfig, model: ModelConfig) -> None:
        hf.only("hidden_activation", "gelu_pytorch_tanh")
        hf.only("use_bidirectional_attention", False)
        hf.only("attn_logit_softcapping", None)
        hf.only("final_logit_softcapping", None)
        hf.ignore("cache_implementation", "_sliding_window_pattern")
        model.block, model.qk_norm, model.qkv_bias = "gemma3", True, hf.flag("attention_bias")
        model.query_scalar = hf.number("query_pre_attn_scalar", default=256)
        period = hf.number("sliding_window_pattern", default=6)
        read_window(hf, model, lambda index: (index + 1) % period != 0)

    def describe(self, qwen_tokenizer: bool) -> dict[str, Any]:
        model = self.model
        return {
            "model_type": "gemma3_text",
            "hidden_activation": "gelu_pytorch_tanh",
            "attention_bias": model.qkv_bias,
            "query_pre_attn_scalar": model.query_scalar or model.head_width,
            "rope_local_base_freq": model.rope_local_theta,
            "sliding_window": model.window or _DEFAULTS["sliding_window"],  # transformers needs one, used or not
            "layer_types": layer_types(model),
        }
