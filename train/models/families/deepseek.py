"""DeepSeek-V3, with Kimi K2 and Moonlight: latent attention, and dense layers before routed and shared experts."""

import dataclasses
import functools
from typing import Any, ClassVar

from ...config import LatentConfig, ModelConfig
from ..layers.projections import MLP_PROJECTIONS, gemm_shapes
from .experts import Experts
from .hf_config import HfConfig
from .llama import Llama, ModelType

_DEFAULTS = {
    "vocab_size": 129_280,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "n_shared_experts": 1,
    "n_routed_experts": 256,
    "routed_scaling_factor": 2.5,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "n_group": 8,
    "topk_group": 4,
    "num_experts_per_tok": 8,
    "first_k_dense_replace": 3,
    "norm_topk_prob": True,
    "rope_interleave": True,
}
_FIXED = {
    "attention_bias": False,
    "moe_layer_freq": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "ep_size": 1,
}


def _mlp(at: str, ours: str = "mlp") -> dict[str, tuple[str, ...]]:
    return {f"{ours}/gate_up": (f"{at}.gate_proj", f"{at}.up_proj"), f"{ours}/down": (f"{at}.down_proj",)}


class DeepSeekV3(Experts):
    model_types: ClassVar = {"deepseek_v3": ModelType("DeepseekV3ForCausalLM", _DEFAULTS)}
    other_parts: ClassVar = "the module for multi-token prediction is not used"
    has_own_code: ClassVar = True

    def __init__(self, model: ModelConfig) -> None:
        super().__init__(model)
        has_q_up = model.latent.q_rank > 0
        self.projections = {
            "qkv": (f"self_attn.q{'_a' * has_q_up}_proj", "self_attn.kv_a_proj_with_mqa"),
            **({"q_up": ("self_attn.q_b_proj",)} if has_q_up else {}),
            "kv_up": ("self_attn.kv_b_proj",),
            "out": ("self_attn.o_proj",),
            **_mlp("mlp.experts.{}" if model.experts else "mlp"),
            **(_mlp("mlp.shared_experts", "mlp/shared") if model.shared_experts else {}),
        }
        latents = [name for name in ("q", "kv") if f"{name}_up" in self.projections]
        self.norms = {**Llama.norms, **{f"{name}_up/scale": f"self_attn.{name}_a_layernorm.weight" for name in latents}}
        self.routed = MLP_PROJECTIONS if model.experts else ()
        self.routers = {"mlp/router": "mlp.gate"} if model.experts else {}
        self.router_biases = {"mlp/router_bias": "mlp.gate.e_score_correction_bias"} if model.experts else {}

    @staticmethod
    def includes(model: ModelConfig) -> bool:
        return model.is_latent

    def layer(self, index: int) -> Llama:
        return self._dense if index < self.model.dense_layers else self

    @functools.cached_property
    def _dense(self) -> Llama:
        width = self.model.layer_configs[0].mlp_width
        return DeepSeekV3(dataclasses.replace(self.model, experts=0, shared_experts=0, dense_layers=0, mlp_width=width))

    def norm_widths(self) -> dict[str, int]:
        ranks = {"q_up/scale": self.model.latent.q_rank, "kv_up/scale": self.model.latent.kv_rank}
        return {name: ranks.get(name, self.model.width) for name in self.norms}

    def module_shapes(self) -> dict[str, list[tuple[int, int]]]:
        model, shapes = self.model, {}
        for name, (inputs, outputs) in gemm_shapes(model, model.layer_configs[-1]).items():
            parts = [outputs // 2] * 2 if name.endswith("gate_up") else [outputs]
            if name == "qkv":
                parts = [outputs - (latent := model.latent.kv_rank + model.rope_width), latent]
            shapes[name] = [(part, inputs) for part in parts] * (model.experts if name in self.routed else 1)
        return shapes

    def empty_tensors(self) -> dict[str, tuple[int, ...]]:
        model = self.model
        shapes = {"gate": (0, model.width), "up": (0, model.width), "down": (model.width, 0)}
        layers = range(model.dense_layers, model.layers) if model.experts and not model.shared_experts else ()
        return {
            self.in_layer(index, f"mlp.shared_experts.{name}_proj.weight"): shape
            for index in layers
            for name, shape in shapes.items()
        }

    @staticmethod
    def text_config(values: dict[str, Any]) -> dict[str, Any]:
        """Kimi K2 has a name of its own. The module for multi-token prediction is left behind."""
        if values.get("model_type") not in ("deepseek_v3", "kimi_k2"):
            return values
        values = {key: value for key, value in values.items() if key != "num_mtp_layers"}
        return values | {"model_type": "deepseek_v3", "num_nextn_predict_layers": 0}

    def text_tensor(self, name: str) -> str | None:
        """That module is stored as one more layer."""
        return None if name.startswith(self.in_layer(self.model.layers, "")) else name

    @staticmethod
    def read(model_type: str, hf: HfConfig, model: ModelConfig) -> None:
        hf.only("hidden_act", "silu", "swish")
        hf.only("num_key_value_heads", model.heads)
        for key, value in _FIXED.items():
            hf.only(key, value)
        # The loss that balances the experts is a run's own choice.
        hf.ignore("qk_head_dim", "aux_loss_alpha", "seq_aux", "output_router_logits", *_DEFAULTS)
        model.latent = LatentConfig(
            kv_rank=hf.number("kv_lora_rank"),
            q_rank=hf.optional("q_lora_rank") or 0,
            rope_dim=hf.number("qk_rope_head_dim"),
            value_dim=hf.number("v_head_dim"),
            interleaved=hf.flag("rope_interleave"),
        )
        model.head_dim = hf.count("qk_nope_head_dim") + model.latent.rope_dim
        if (dense := hf.count("first_k_dense_replace")) >= model.layers:
            return
        model.dense_layers, model.dense_mlp_width = dense, model.mlp_width if dense else None
        model.mlp_width, model.shared_experts = hf.number("moe_intermediate_size"), hf.count("n_shared_experts")
        model.experts, model.top_k = hf.number("n_routed_experts"), hf.number("num_experts_per_tok")
        model.expert_groups, model.top_groups = hf.number("n_group", default=1), hf.number("topk_group", default=1)
        model.renormalize, model.routed_scale = hf.flag("norm_topk_prob"), hf.number("routed_scaling_factor", float)
        model.score, model.balance_bias = "sigmoid", True
        if model.experts % model.expert_groups:
            raise hf.refusal("n_group", f"a divisor of n_routed_experts={model.experts}")
        if model.top_groups > model.expert_groups:
            raise hf.refusal("topk_group", f"at most n_group={model.expert_groups}")
        if model.top_k > (held := model.top_groups * model.experts // model.expert_groups):
            raise hf.refusal(
                "num_experts_per_tok", f"at most the {held} experts of topk_group={model.top_groups} groups"
            )

    def describe(self, qwen_tokenizer: bool) -> dict[str, Any]:
        model, latent = self.model, self.model.latent
        return _FIXED | {
            "model_type": "deepseek_v3",
            "hidden_act": "silu",
            "head_dim": latent.rope_dim,
            "kv_lora_rank": latent.kv_rank,
            "q_lora_rank": latent.q_rank or None,
            "qk_rope_head_dim": latent.rope_dim,
            "qk_nope_head_dim": model.head_width - latent.rope_dim,
            "v_head_dim": latent.value_dim,
            "rope_interleave": latent.interleaved,
            "intermediate_size": model.dense_mlp_width or model.mlp_width,
            "first_k_dense_replace": model.dense_layers if model.experts else model.layers,
            "moe_intermediate_size": model.mlp_width,
            "n_routed_experts": model.experts or model.top_k,
            "n_shared_experts": model.shared_experts,
            "num_experts_per_tok": model.top_k,
            "n_group": model.expert_groups,
            "topk_group": model.top_groups,
            "norm_topk_prob": model.renormalize,
            "routed_scaling_factor": model.routed_scale,
            "num_nextn_predict_layers": 0,
        }
