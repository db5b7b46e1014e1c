"""A config.json as the trainer's `model.*` keys, and back. What the decoder would not compute exactly is refused."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

from ..config import Config, ModelConfig, architecture, check
from ..errors import UserError
from ..models.families import families, family_of
from ..models.families.hf_config import HfConfig

_SIZES = {
    "vocab_size": "vocab_size",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
    "context": "max_position_embeddings",
}
_LLAMA3_ROPE = {
    "factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_context": "original_max_position_embeddings",
}
_YARN = {"factor": "factor", "original_context": "original_max_position_embeddings"}
_YARN |= {name: name for name in ("beta_slow", "beta_fast", "attention_factor")}
# Keys of which we compute one value only.
_FIXED: dict[str, Any] = {"rope_interleaved": False, "partial_rotary_factor": 1, "is_causal": True}
# Keys that are read elsewhere, or change no result.
_INERT = (
    *("quantization_config", "bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype", "use_cache"),
    *("transformers_version", "initializer_range", "pretraining_tp", "is_llama_config", "_name_or_path"),
)
# In a context of one token no frequency completes a turn, so Llama 3's rule stretches them all: that is linear scaling.
_LINEAR_CONTEXT = 1
_MAX_LAYERS = 10_000


@dataclasses.dataclass(frozen=True)
class Architecture:
    model: ModelConfig
    dynamic_rope_after: int | None  # The length past which the model rescales RoPE, which we do not compute.
    unused: tuple[str, ...]  # The keys that are set, and that fp8jax neither reads nor knows to change nothing.

    def check_length(self, length: int, what: str) -> None:
        if self.dynamic_rope_after is not None and length > self.dynamic_rope_after:
            raise UserError(
                f"{what}, but the model has dynamic RoPE scaling, which fp8jax does not compute.\n"
                f"Stay within {self.dynamic_rope_after} tokens, where it changes nothing."
            )


def text_config(values: dict[str, Any]) -> dict[str, Any]:
    return functools.reduce(lambda values, family: family.text_config(values), families(), values)


def _read_rope(rope: HfConfig, hf: HfConfig, model: ModelConfig) -> str:
    """Sets the RoPE keys of `model`, and returns the kind of scaling."""
    model.rope_theta = rope.number("rope_theta", float, hf.number("rope_theta", float, 10_000))
    kind, scaling = rope.get("rope_type", rope.get("type", "default")), model.rope_scaling
    if kind not in (kinds := ("default", "llama3", "linear", "yarn", "dynamic")):
        raise UserError(f"rope_scaling of type {kind!r:.80} is not supported, only {', '.join(kinds[1:])}.")
    if kind in ("llama3", "yarn"):
        key = _YARN["original_context"]
        scaling.original_context = hf.number(key, default=rope.number(key, default=model.context))
    if model.is_latent and kind not in ("default", "yarn"):
        rope.only("mscale_all_dim", 0)
    if kind == "llama3":
        for name in ("factor", "low_freq_factor", "high_freq_factor"):
            setattr(scaling, name, rope.number(name, float))
    elif kind == "yarn":
        rope.only("truncate", True)
        scaling.kind = kind
        scaling.factor = rope.number("factor", float, hf.number(_SIZES["context"]) / scaling.original_context)
        # Qwen's instructions for YaRN add rope_scaling, and leave max_position_embeddings as it was.
        model.context = max(model.context or 0, int(scaling.factor * scaling.original_context))
        for name in ("beta_slow", "beta_fast"):
            setattr(scaling, name, rope.number(name, float, getattr(scaling, name)))
        scaling.attention_factor = rope.optional("attention_factor", float)
        if scaling.attention_factor is None and rope.get("mscale") and rope.get("mscale_all_dim"):
            over, under = (rope.number(key, float) * math.log(scaling.factor) for key in ("mscale", "mscale_all_dim"))
            scaling.attention_factor = (10 + over) / (10 + under)
        if model.is_latent and rope.get("mscale_all_dim"):
            scaling.mscale_all_dim = rope.number("mscale_all_dim", float)
            rope.ignore("mscale")
    elif kind == "linear":
        scaling.factor, scaling.original_context = rope.number("factor", float), _LINEAR_CONTEXT
    elif kind == "dynamic":
        rope.ignore("factor")
    return kind


def _read(values: Mapping[str, Any]) -> Architecture:
    name, known = values.get("model_type"), {name: family for family in families() for name in family.model_types}
    if not isinstance(name, str) or name not in known:
        raise UserError(
            f"the architecture {name!r:.80} is not supported. model_type must be {', '.join(sorted(known))}."
        )
    family, model_type = known[name], known[name].model_types[name]
    hf = HfConfig(values, model_type.defaults)
    hf.ignore("model_type", *_INERT)
    if (classes := hf.get("architectures")) and classes != [model_type.architecture]:
        raise UserError(f"the architecture {classes!s:.200} is not supported, only {model_type.architecture}.")
    if (
        isinstance(own_code := hf.get("auto_map"), dict)
        and "AutoModelForCausalLM" in own_code
        and not family.has_own_code
    ):
        raise UserError("auto_map asks for the model's own code, which fp8jax never runs.")

    model = ModelConfig(**{ours: hf.number(theirs) for ours, theirs in _SIZES.items()})
    if model.layers > _MAX_LAYERS:
        raise UserError(f"num_hidden_layers is {model.layers}, past the limit of {_MAX_LAYERS}.")
    model.kv_heads = hf.number("num_key_value_heads", default=model.heads)
    model.head_dim = hf.number("head_dim", default=model.width // model.heads)
    model.norm_epsilon = hf.number("rms_norm_eps", float, 1e-6)
    model.tie_embeddings = hf.flag("tie_word_embeddings")
    family.read(name, hf, model)
    rope = family.read_rope(hf, model)
    for section, (key, value) in itertools.product((hf, rope), _FIXED.items()):
        section.only(key, value)
    is_dynamic = _read_rope(rope, hf, model) == "dynamic"
    trial = Config(model=model)
    trial.data.seq_len = 1
    check(trial)
    return Architecture(model, dynamic_rope_after=model.context if is_dynamic else None, unused=tuple(hf.unused()))


def read_architecture(values: Mapping[str, Any], where: str) -> Architecture:
    try:
        return _read(values)
    except UserError as error:
        raise UserError(f"{where}: {error}") from error


def describe(model: ModelConfig, context: int, qwen_tokenizer: bool = True) -> dict[str, Any]:
    """The config.json of `model`, with the spelling of RoPE that both transformers 4 and 5 read."""
    family, stretch = family_of(model), model.rope_scaling
    scaling: dict[str, Any] | None = None
    if stretch.factor != 1 or stretch.kind == "yarn":
        keys = _YARN if stretch.kind == "yarn" else _LLAMA3_ROPE
        scaling = {theirs: value for ours, theirs in keys.items() if (value := getattr(stretch, ours)) is not None}
        scaling["rope_type"] = stretch.kind
        if model.is_latent and stretch.kind == "yarn" and stretch.factor > 1:
            # vLLM's DeepSeek reads no attention_factor, but takes it from these two.
            step, under = 0.1 * math.log(stretch.factor), stretch.mscale_all_dim
            gain = scaling["attention_factor"] = stretch.attention_factor or 1 + step
            scaling |= {"mscale": (gain * (1 + step * under) - 1) / step, "mscale_all_dim": under}
        if stretch.kind == "llama3" and stretch.original_context == _LINEAR_CONTEXT and stretch.low_freq_factor >= 1:
            scaling = {"rope_type": "linear", "factor": stretch.factor}
    own = family.describe(qwen_tokenizer)
    return {
        "architectures": [family.model_types[own["model_type"]].architecture],
        **{theirs: getattr(model, ours) for ours, theirs in _SIZES.items()},
        "max_position_embeddings": context,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_width,
        "rms_norm_eps": model.norm_epsilon,
        "rope_theta": model.rope_theta,
        "rope_scaling": scaling,
        "tie_word_embeddings": model.tie_embeddings,
        **own,
    }


def _structure(model: ModelConfig) -> dict[str, object]:
    """The keys of `model` that a family may lack, spelled so that equal models compare equal."""
    in_every_config = ("model.head_dim", "model.context", "model.query_scalar", "model.rope_scaling")
    keys = {
        key: value for key, value in architecture(Config(model=model)).items() if not key.startswith(in_every_config)
    }
    full_layers = [index for index in range(model.layers) if not model.slides(index)]
    window = model.window if len(full_layers) < model.layers else None
    keys["model.dense_mlp_width"] = model.layer_configs[0].mlp_width
    return keys | {"model.window": window, "model.full_layers": full_layers if window else None}


def check_describable(model: ModelConfig, name: str) -> None:
    """Refuses a model whose config.json would read back as another model."""
    ours, theirs = _structure(model), _structure(read_architecture(describe(model, 1), name).model)
    if lost := [f"{key}={ours[key]}" for key in ours if ours[key] != theirs[key]]:
        raise UserError(
            f"{name} cannot be exported: {describe(model, 1)['model_type']}, the nearest architecture in transformers, "
            f"cannot have {', '.join(lost)}.\nfp8jax eval, generate and init_from still read it."
        )
