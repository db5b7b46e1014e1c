"""Mixtral: a Mistral with a mixture of experts in each block."""

from typing import Any, ClassVar

from ...config import ModelConfig
from .experts import Experts
from .hf_config import HfConfig
from .llama import MISTRAL_DEFAULTS, Llama, ModelType

_DEFAULTS = MISTRAL_DEFAULTS | {"sliding_window": None, "rope_theta": 1e6, "rms_norm_eps": 1e-5}


class Mixtral(Experts):
    model_types: ClassVar = {"mixtral": ModelType("MixtralForCausalLM", _DEFAULTS)}
    projections = dict(Llama.projections) | {
        "mlp/gate_up": ("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
        "mlp/down": ("block_sparse_moe.experts.{}.w2",),
    }
    routers = {"mlp/router": "block_sparse_moe.gate"}

    @staticmethod
    def includes(model: ModelConfig) -> bool:
        return model.experts > 0

    @staticmethod
    def read(model_type: str, hf: HfConfig, model: ModelConfig) -> None:
        Experts.read_experts(hf, model)
        model.window = hf.optional("sliding_window")

    def describe(self, qwen_tokenizer: bool) -> dict[str, Any]:
        model = self.model
        experts = {"num_local_experts": model.experts, "num_experts_per_tok": model.top_k}
        return {"model_type": "mixtral", "hidden_act": "silu", "sliding_window": model.window} | experts
