"""Qwen3: a Llama that normalizes each head's queries and keys, with or without a mixture of experts."""

from typing import Any, ClassVar

from ...config import ModelConfig
from .experts import Experts
from .hf_config import HfConfig
from .llama import QK_NORMS, Llama, ModelType, describe_qwen_window, read_qwen_window

_DEFAULTS = {"max_position_embeddings": 32_768, "num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128}
_MOE_DEFAULTS = _DEFAULTS | {"num_key_value_heads": 4, "head_dim": None, "intermediate_size": 6144}


class Qwen3(Llama):
    model_types: ClassVar = {"qwen3": ModelType("Qwen3ForCausalLM", _DEFAULTS)}
    norms = dict(Llama.norms) | QK_NORMS

    @staticmethod
    def includes(model: ModelConfig) -> bool:
        return model.qk_norm

    @staticmethod
    def read(model_type: str, hf: HfConfig, model: ModelConfig) -> None:
        hf.only("hidden_act", "silu", "swish")
        model.qk_norm, model.qkv_bias = True, hf.flag("attention_bias")
        read_qwen_window(hf, model)

    def describe(self, qwen_tokenizer: bool) -> dict[str, Any]:
        own = {"model_type": "qwen3", "hidden_act": "silu", "attention_bias": self.model.qkv_bias}
        return own | describe_qwen_window(self.model)


class Qwen3Moe(Experts):
    model_types: ClassVar = {"qwen3_moe": ModelType("Qwen3MoeForCausalLM", _MOE_DEFAULTS)}
    projections = dict(Llama.projections) | {
        "mlp/gate_up": ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"),
        "mlp/down": ("mlp.experts.{}.down_proj",),
    }
    norms = Qwen3.norms
    routers = {"mlp/router": "mlp.gate"}

    @staticmethod
    def includes(model: ModelConfig) -> bool:
        return model.qk_norm and model.experts > 0

    @staticmethod
    def read(model_type: str, hf: HfConfig, model: ModelConfig) -> None:
        Experts.read_experts(hf, model)
        hf.only("decoder_sparse_step", 1)
        hf.only("mlp_only_layers", [])
        hf.ignore("max_window_layers", "sliding_window")
        model.qk_norm, model.qkv_bias = True, hf.flag("attention_bias")
        model.mlp_width, model.renormalize = hf.number("moe_intermediate_size"), hf.flag("norm_topk_prob")
        model.window = hf.optional("sliding_window") if hf.flag("use_sliding_window") else None

    def describe(self, qwen_tokenizer: bool) -> dict[str, Any]:
        model = self.model
        return {
            "model_type": "qwen3_moe",
            "hidden_act": "silu",
            "attention_bias": model.qkv_bias,
            "use_sliding_window": model.window is not None,
            "sliding_window": model.window,
            "num_experts": model.experts,
            "num_experts_per_tok": model.top_k,
            "moe_intermediate_size": model.mlp_width,
            "norm_topk_prob": model.renormalize,
        }
