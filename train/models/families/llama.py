"""Llama, with Mistral and Qwen2: the block, its costs, and the names that transformers gives its weights."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec as P

import fp8jax

from ...config import Config, ModelConfig
from ...parallel.mesh import FSDP, HEADS, RESIDUAL
from ..layers.block import DTYPES, INIT_STD, Attend, Block, Gains, Norm, normal
from .hf_config import HfConfig

QK_NORMS = {"q_norm/scale": "self_attn.q_norm.weight", "k_norm/scale": "self_attn.k_norm.weight"}
_LAYER_TYPES = ("full_attention", "sliding_attention")
MISTRAL_DEFAULTS = {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096}


class ModelType(NamedTuple):
    """A model_type of config.json."""

    architecture: str
    defaults: dict[str, Any]  # What transformers assumes for a key that is left out.


class LlamaBlock(Block):
    zero_centered, activation = False, "silu"

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        model, precision = config.model, config.precision
        recipe = precision.build_recipe()
        # The projections that write to the residual stream start smaller, so that it does not grow with depth.
        into_residual = functools.partial(normal, std=INIT_STD / (2 * model.layers) ** 0.5, spec=P("tensor", FSDP))
        shared: dict[str, Any] = {
            "dtype": DTYPES[model.dtype],
            "param_dtype": DTYPES[config.param_dtype],
            "recipe": recipe,
            "backend": precision.backend,
            "health": config.tracks_health,
            "rngs": rngs,
        }
        self.qkv = fp8jax.nnx.RMSNormLinear(
            model.width,
            Llama(model).qkv_width,
            epsilon=model.norm_epsilon,
            zero_centered=self.zero_centered,
            use_bias=model.qkv_bias,
            kernel_init=functools.partial(normal, std=INIT_STD, spec=P(FSDP, "tensor")),
            **shared,
        )
        self.out = fp8jax.nnx.Linear(
            model.heads * model.head_width, model.width, use_bias=False, kernel_init=into_residual, **shared
        )
        kernel_init = functools.partial(normal, std=INIT_STD, spec=P(FSDP, "tensor"))
        self.mlp = self.make_mlp(
            config, norm=True, epsilon=model.norm_epsilon, kernel_init=kernel_init, down_init=into_residual, **shared
        )
        if model.qk_norm:
            self.q_norm, self.k_norm = (Norm(model.head_width, config, self.zero_centered) for _ in range(2))

    def make_mlp(self, config: Config, **options: Any) -> Any:
        uses_fp8 = options["recipe"].uses_fp8
        return fp8jax.nnx.SwiGLU(
            config.model.width,
            config.model.mlp_width,
            zero_centered=self.zero_centered,
            activation=self.activation,
            fp8_residuals=config.precision.fp8_residuals and uses_fp8,
            smooth=config.precision.smooth_swiglu and uses_fp8,
            **options,
        )

    def qk_gains(self) -> Gains:
        return (self.q_norm.gain, self.k_norm.gain) if hasattr(self, "q_norm") else None

    def __call__(self, x: jax.Array, attend: Attend) -> jax.Array:
        x += self.out(attend(self.qkv(x, out_sharding=HEADS), gains=self.qk_gains()), out_sharding=RESIDUAL)
        return x + self.mlp(x, out_sharding=RESIDUAL)


def read_window(hf: HfConfig, model: ModelConfig, slides: Callable[[int], bool]) -> None:
    """`slides` decides for each layer, unless layer_types does."""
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
    """Other families are subclasses, and state what differs."""

    block: ClassVar[type[LlamaBlock]] = LlamaBlock
    model_types: ClassVar = {
        "llama": ModelType("LlamaForCausalLM", {"max_position_embeddings": 2048}),
        "mistral": ModelType("MistralForCausalLM", MISTRAL_DEFAULTS),
        "ministral": ModelType("MinistralForCausalLM", MISTRAL_DEFAULTS),  # A Mistral with layer_types.
        "qwen2": ModelType(
            "Qwen2ForCausalLM", MISTRAL_DEFAULTS | {"max_position_embeddings": 32_768, "num_key_value_heads": 32}
        ),
    }
    # Our names -> those of transformers. A projection is one kernel here, and one or more modules there.
    projections: ClassVar = {
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "out": ("self_attn.o_proj",),
        "mlp/gate_up": ("mlp.gate_proj", "mlp.up_proj"),
        "mlp/down": ("mlp.down_proj",),
    }
    norms: ClassVar = {"qkv/scale": "input_layernorm.weight", "mlp/scale": "post_attention_layernorm.weight"}
    routers: ClassVar[dict[str, str]] = {}  # Matrices that are never quantized, and their modules.
    routed: ClassVar[tuple[str, ...]] = ()  # The projections that each expert has its own of.
    ends: ClassVar = {"embedding": "model.embed_tokens.weight", "norm": "model.norm.weight", "head": "lm_head.weight"}

    def __init__(self, model: ModelConfig) -> None:
        self.model = model
        self.biased = ("qkv",) if model.qkv_bias else ()
        self.qkv_width = (model.heads + 2 * model.kv_heads) * model.head_width
        self.cache_shape = (model.kv_heads, model.head_width)  # of one token's keys, or values, in one layer
        self.block_weights = sum(map(math.prod, self.gemm_shapes().values()))  # in the kernels of one block
        self.active_weights, self.routed_weights = self.block_weights, 0  # that a token meets there; of experts

    @staticmethod
    def includes(model: ModelConfig) -> bool:
        return True

    @property
    def embedding_scale(self) -> float:
        return 1

    def norm_widths(self) -> dict[str, int]:
        return {name: self.model.head_width if name in QK_NORMS else self.model.width for name in self.norms}

    def gemm_shapes(self, tensor: int = 1) -> dict[str, tuple[int, int]]:
        """The [in, out] of each projection, on one of `tensor` devices."""
        model, hidden = self.model, self.model.mlp_width // tensor
        qkv, out = (model.width, self.qkv_width // tensor), (model.heads * model.head_width // tensor, model.width)
        return {"qkv": qkv, "out": out, "mlp/gate_up": (model.width, 2 * hidden), "mlp/down": (hidden, model.width)}

    def weight_count(self) -> int:
        model = self.model
        block = self.block_weights + model.qkv_bias * self.qkv_width + sum(self.norm_widths().values())
        return model.layers * block + ((2 - model.tie_embeddings) * model.vocab_size + 1) * model.width

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward, with only the scores that attention can see, and nothing recomputed."""
        model = self.model
        spans = (min(model.window or seq_len, seq_len) if model.slides(i) else seq_len for i in range(model.layers))
        attention = sum(2 * span - span * span // seq_len for span in spans) * model.heads * model.head_width
        return 6 * (model.layers * self.active_weights + attention + model.vocab_size * model.width)

    def residual_bytes(
        self, remat: str, size: int, fp8_size: float | None, gate_up_size: float | None, parallel: int = 1
    ) -> float:
        """What one block keeps of each token for the backward pass, where `parallel` devices share its experts.

        A size is an element's bytes; None is `size`.
        """
        model, stash = self.model, gate_up_size is not None
        attended, gate_up = model.heads * model.head_width, 2 * model.mlp_width * (gate_up_size or size)
        if remat == "full" or (remat == "fp8" and fp8_size is None):
            return size * model.width
        # A scan stacks attention's output twice: for attention, and for the projection after it.
        inputs: float = size * (2 * model.width + model.mlp_width + attended * model.scan) * (remat == "none")
        if fp8_size is not None:
            inputs = fp8_size * (2 * model.width + attended + (0 if stash else model.mlp_width))
        outputs = gate_up * stash if remat == "fp8" else size * (self.qkv_width + attended + model.width) + gate_up
        before_norms = size * self.qkv_width * (model.qk_norm and remat == "none")
        return size * model.width + inputs + outputs + before_norms

    def mlp_rows(self, parallel: int) -> float:
        """Of the MLP's GEMMs, for each token."""
        return 1

    def cotangent_width(self, tensor: int, parallel: int) -> float:
        """The elements for each token that a block's backward pass works on at once."""
        return 3 * self.model.mlp_width / tensor + 2 * self.model.width

    @staticmethod
    def text_config(values: dict[str, Any]) -> dict[str, Any]:
        """The part of a config.json that describes the language model."""
        return values

    def text_tensor(self, name: str) -> str | None:
        """A stored tensor's name within the language model, or None if it belongs to another part."""
        return name

    @staticmethod
    def read_rope(hf: HfConfig, model: ModelConfig) -> HfConfig:
        """The section that has the RoPE of layers with no window."""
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
        """The inverse of `read`. Biases make a Qwen2 only where they must: transformers gives it Qwen2's tokenizer."""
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
        queries, keys = self.model.heads * self.model.head_width, math.prod(self.cache_shape)
        attention = {"qkv": [(queries, width), (keys, width), (keys, width)], "out": [(width, queries)]}
        return attention | {"mlp/gate_up": [(hidden, width)] * 2, "mlp/down": [(width, hidden)]}

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor of a Hugging Face checkpoint, scales apart."""
        model, table = self.model, (self.model.vocab_size, self.model.width)
        shapes: dict[str, tuple[int, ...]] = {self.ends["embedding"]: table, self.ends["norm"]: (model.width,)}
        for index in range(model.layers):
            shapes |= {self.in_layer(index, self.norms[name]): (width,) for name, width in self.norm_widths().items()}
            for router in self.routers.values():
                shapes[self.in_layer(index, f"{router}.weight")] = (model.experts, model.width)
            for projection, sizes in self.module_shapes().items():
                for module, shape in zip(self.modules(index, projection), sizes, strict=True):
                    shapes[f"{module}.weight"] = shape
                    if projection in self.biased:
                        shapes[f"{module}.bias"] = shape[:1]
        return shapes if model.tie_embeddings else shapes | {self.ends["head"]: table}

    def zero_biases(self) -> dict[str, tuple[int, ...]]:
        """The tensors that `attention_bias` asks for beside the biases of Q, K and V."""
        layers = range(self.model.layers) if self.model.qkv_bias else ()
        return {f"{module}.bias": (self.model.width,) for index in layers for module in self.modules(index, "out")}

    def fuse(self, projection: str, parts: Sequence[np.ndarray]) -> np.ndarray:
        """The modules' [out, in] weights as one kernel, or their [out] biases as one bias."""
        turned = [part.T for part in parts]
        if projection == "qkv":
            leading = turned[0].shape[:-1]
            groups = [part.reshape(*leading, self.model.kv_heads, -1) for part in turned]
            return np.concatenate(groups, axis=-1).reshape(*leading, -1)
        return np.stack(turned, axis=1) if projection == "mlp/gate_up" else turned[0]

    def split(self, projection: str, fused: np.ndarray) -> list[np.ndarray]:
        """The inverse of `fuse`."""
        parts = list(fused.swapaxes(0, 1)) if projection == "mlp/gate_up" else [fused]
        if projection == "qkv":
            leading = fused.shape[:-1]
            groups = fused.reshape(*leading, self.model.kv_heads, -1)
            cuts = [-2 * self.model.head_width, -self.model.head_width]
            parts = [part.reshape(*leading, -1) for part in np.split(groups, cuts, axis=-1)]
        return [np.ascontiguousarray(part.T) for part in parts]

    def fused_block(self, projection: str, size: int) -> int:
        """What `fuse` leaves together of `size` neighbouring outputs. Heads of Q, K and V take turns."""
        return math.gcd(size, self.model.head_width) if projection == "qkv" else size
