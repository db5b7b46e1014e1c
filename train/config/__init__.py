"""Every key of a run's config, with its default and its allowed values. docs/config.md describes them."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..errors import UserError
from .layers import ExpertsConfig
from .layers import LayerConfig as LayerConfig
from .precision import PrecisionConfig as PrecisionConfig
from .values import FLOAT32_MAX, INT32_MAX, one_of, validated, within
from .values import choice as choice

_MAX_EXPERTS = 200_000  # In all layers together.
_EXPERT_KEYS = (
    *("top_k", "renormalize", "score", "routed_scale", "expert_groups", "top_groups", "balance_bias"),
    *("shared_experts", "dense_layers", "dense_mlp_width"),
)
TOKEN_DTYPES = ("uint8", "uint16", "uint32", "int16", "int32", "int64")


def _listed(paths: str | list[str] | None) -> list[str]:
    return [paths] if isinstance(paths, str) else paths or []


@dataclass
class RopeScaling:
    """How RoPE's low frequencies are stretched: by Llama 3's rule or by YaRN. A factor of 1 turns it off."""

    kind: str = one_of("llama3", "llama3", "yarn")
    factor: float = within(1.0, 1)
    low_freq_factor: float = within(1.0, 1e-6)
    high_freq_factor: float = within(4.0, 1e-6)
    original_context: int = within(8192, 1)
    beta_slow: float = within(1.0, 1e-6)
    beta_fast: float = within(32.0, 1e-6)
    attention_factor: float | None = within(None, 1e-6)
    mscale_all_dim: float = within(0.0, 0)


@dataclass
class LatentConfig:
    """DeepSeek's latent attention. A `kv_rank` of 0 turns it off, and a `q_rank` of 0 leaves queries uncompressed."""

    kv_rank: int = within(0, 0)
    q_rank: int = within(0, 0)
    rope_dim: int = within(64, 2)
    value_dim: int = within(128, 1)
    interleaved: bool = True


@dataclass
class ModelConfig:
    block: str = one_of("llama", "llama", "gemma3")
    vocab_size: int = within(256, 2)
    width: int = within(128, 1)
    layers: int = within(2, 1, 10_000)
    heads: int = within(4, 1)
    kv_heads: int = within(2, 1)
    head_dim: int | None = within(None, 2)
    mlp_width: int = within(384, 1)
    experts: int = within(0, 0, 4096)
    top_k: int = within(2, 1)
    renormalize: bool = True
    score: str = one_of("softmax", "softmax", "sigmoid")
    routed_scale: float = within(1.0, 1e-6)
    expert_groups: int = within(1, 1)
    top_groups: int = within(1, 1)
    balance_bias: bool = False
    shared_experts: int = within(0, 0)
    dense_layers: int = within(0, 0)
    dense_mlp_width: int | None = within(None, 1)
    latent: LatentConfig = field(default_factory=LatentConfig)
    context: int | None = within(None, 1)
    rope_theta: float = within(10_000.0, 1)
    rope_scaling: RopeScaling = field(default_factory=RopeScaling)
    rope_local_theta: float = within(10_000.0, 1)
    window: int | None = within(None, 1, INT32_MAX)
    full_layers: list[int] | None = None
    qk_norm: bool = False
    query_scalar: int | None = within(None, 1)
    norm_epsilon: float = within(1e-5, 1e-30)
    qkv_bias: bool = False
    tie_embeddings: bool = False
    # The keys below say how the model is computed, not which model it is.
    dtype: str = one_of("bf16", "bf16", "fp32")
    attention: str = one_of("auto", "auto", "cudnn", "xla")
    scan: bool = False
    remat: str = one_of("none", "none", "gemms", "fp8", "full")
    remat_share: float = within(1.0, 0, 1)
    loss_chunk: int = within(2048, 1)

    @property
    def head_width(self) -> int:
        return self.head_dim or self.width // self.heads

    @property
    def is_latent(self) -> bool:
        return self.latent.kv_rank > 0

    @property
    def value_width(self) -> int:
        return self.latent.value_dim if self.is_latent else self.head_width

    @property
    def rope_width(self) -> int:
        """The last channels of each query and key, which RoPE turns."""
        return self.latent.rope_dim if self.is_latent else self.head_width

    @property
    def qkv_width(self) -> int:
        """Under latent attention: the queries or their latent, the latent of the keys and values, and one RoPE key."""
        if self.is_latent:
            return (self.latent.q_rank or self.heads * self.head_width) + self.latent.kv_rank + self.rope_width
        return (self.heads + 2 * self.kv_heads) * self.head_width

    @property
    def cache_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """Of one token's keys and values in one layer; under latent attention, of its RoPE key and its latent."""
        if self.is_latent:
            return (1, self.rope_width), (1, self.latent.kv_rank)
        return (self.kv_heads, self.head_width), (self.kv_heads, self.head_width)

    @property
    def zero_centered(self) -> bool:
        """Whether each norm's gain is stored minus one."""
        return self.block == "gemma3"

    @property
    def remat_layers(self) -> int:
        """How many of the first layers `remat` applies to."""
        return 0 if self.remat == "none" else round(self.remat_share * self.layers)

    def slides(self, layer: int) -> bool:
        return self.window is not None and layer not in (self.full_layers or ())

    @property
    def layer_configs(self) -> tuple[LayerConfig, ...]:
        """The model's layers, from the first to the last."""
        is_gemma = self.block == "gemma3"
        experts = ExpertsConfig(count=self.experts, top_k=self.top_k, shared=self.shared_experts)
        full = LayerConfig(
            mlp_width=self.mlp_width,
            activation="gelu" if is_gemma else "silu",
            experts=experts if self.experts else None,
            post_norms=is_gemma,
        )
        dense = dataclasses.replace(full, experts=None, mlp_width=self.dense_mlp_width or self.mlp_width)
        kinds = [(layer, dataclasses.replace(layer, sliding=True)) for layer in (full, dense)]
        return tuple(kinds[index < self.dense_layers][self.slides(index)] for index in range(self.layers))


EXECUTION_KEYS = tuple(f"model.{name}" for name in ("dtype", "attention", "scan", "remat", "remat_share", "loss_chunk"))


@dataclass
class DataConfig:
    path: str | list[str] | None = None  # One path or glob, or a list of them.
    weights: list[float] | None = None  # With weights, each entry of `path` is a source of a mixture.
    val_path: str | list[str] | None = None
    tokenizer: str | None = None
    text_field: str = "text"
    dtype: str | None = one_of(None, *TOKEN_DTYPES)
    batch_size: int = within(8, 1)
    seq_len: int = within(128, 1)
    val_batches: int = within(32, 1)
    mask_documents: bool | None = None  # None masks chats, and not text.

    @property
    def paths(self) -> list[str]:
        return _listed(self.path)

    @property
    def val_paths(self) -> list[str]:
        return _listed(self.val_path)


@dataclass
class OptimConfig:
    name: str = one_of("adamw", "adamw", "muon")
    learning_rate: float = within(3e-4, 0)
    warmup_steps: int = within(100, 0, INT32_MAX - 1)
    schedule: str = one_of("cosine", "cosine", "wsd", "linear", "constant")
    decay_fraction: float = within(0.2, 0, 1)
    final_fraction: float = within(0.1, 0, 1)
    b1: float = within(0.9, 0, 0.999999)
    b2: float = within(0.95, 0, 0.999999)
    momentum: float = within(0.95, 0, 0.999999)
    eps: float = within(1e-8, 1e-30)
    weight_decay: float = within(0.1, 0)
    clip_norm: float = within(1.0, 0)
    z_loss: float = within(0.0, 0)
    balance_loss: float = within(0.01, 0)
    bias_rate: float = within(1e-3, 0, 1)
    moments: str = one_of("fp32", "fp32", "bf16", "fp8")
    master_weights: str = one_of("fp32", "fp32", "bf16")
    microbatches: int = within(1, 1)


@dataclass
class LoraConfig:
    rank: int = within(0, 0, 4096)
    alpha: float | None = within(None, 1e-6)
    quantize_kept_layers: bool = False


@dataclass
class MeshConfig:
    data: int = within(1, -1)
    fsdp: int = within(-1, -1)
    tensor: int = within(1, -1)
    context: int = within(1, 1)
    expert: int = within(1, 1)
    pipeline: int = within(1, 1)
    interleave: int = within(1, 1)

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: size for axis, size in vars(self).items() if axis != "interleave"}


@dataclass
class DistributedConfig:
    coordinator: str | None = None
    process_count: int | None = within(None, 1, 2**20)
    process_index: int | None = within(None, 0)
    local_devices: list[int] | None = None
    detect: bool = False
    timeout: int = within(300, 1, 10**9)


@dataclass
class CheckpointConfig:
    every: int = within(1000, 0)
    keep: int = within(3, 1)
    keep_every: int = within(0, 0)
    dir: str | None = None


@dataclass
class GuardConfig:
    enabled: bool = True
    health: bool = True
    max_saturated: float = within(0.01, 0, 1)
    max_flushed: float = within(0.2, 0, 1)
    patience: int = within(10, 1)
    divergence: float = within(1.25, 1)
    bf16_steps: int = within(100, 0)
    max_rollbacks: int = within(3, 0)


@dataclass
class Config:
    steps: int = within(1000, 1)
    stage: int = within(1, 1)
    seed: int = within(0, 0, 2**32 - 1)
    out_dir: str = ""
    log_every: int = within(10, 1)
    eval_every: int = within(1000, 0)
    tensorboard: bool = True
    wandb_project: str | None = None
    profile_steps: list[int] | None = None  # The first and the last step to trace.
    init_from: str | None = None
    model: ModelConfig = field(default_factory=ModelConfig)
    precision: PrecisionConfig = field(default_factory=PrecisionConfig)
    data: DataConfig = field(default_factory=DataConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    mesh: MeshConfig = field(default_factory=MeshConfig)
    distributed: DistributedConfig = field(default_factory=DistributedConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    guard: GuardConfig = field(default_factory=GuardConfig)

    @property
    def param_dtype(self) -> str:
        """Frozen weights need no master copy."""
        return self.model.dtype if self.lora.rank else self.optim.master_weights

    @property
    def tracks_health(self) -> bool:
        return self.guard.health and self.precision.recipe != "bf16"


def entries(section: Any, prefix: str = "") -> Iterator[tuple[str, Any, dataclasses.Field]]:
    """Each key in dotted form, with the section that holds it and its declaration."""
    for declared in dataclasses.fields(section):
        value = getattr(section, declared.name)
        if dataclasses.is_dataclass(value):
            yield from entries(value, f"{prefix}{declared.name}.")
        else:
            yield prefix + declared.name, section, declared


def flatten(config: Config) -> dict[str, Any]:
    return {key: getattr(section, declared.name) for key, section, declared in entries(config)}


def architecture(config: Config) -> dict[str, Any]:
    """The keys that say which model this is."""
    return {key: value for key, value in flatten(config).items() if key[:6] == "model." and key not in EXECUTION_KEYS}


def _check_mixture(data: DataConfig) -> None:
    if data.weights is None:
        return
    if len(data.weights) != len(data.paths) or not data.paths:
        raise UserError(
            f"data.weights has {len(data.weights)} entries, and data.path {len(data.paths)}.\n"
            "Give each source a weight, as in data.path=[web,code] data.weights=[70,30]."
        )
    for path, weight in zip(data.paths, data.weights, strict=True):
        if not 0 < weight <= FLOAT32_MAX:
            raise UserError(f"data.weights gives {path} the weight {weight:g}, which must be positive and finite.")


def _check_experts(config: Config) -> None:
    model, precision, parallel = config.model, config.precision, config.mesh.expert
    if not model.experts:
        stated = [f"model.{name}" for name in _EXPERT_KEYS if getattr(model, name) != getattr(ModelConfig, name)]
        if stated := stated + ["mesh.expert"] * (parallel > 1):
            raise UserError(f"The model has no experts for {', '.join(stated)}. Set model.experts.")
        return
    groups, kept = model.expert_groups, model.top_groups
    if model.experts % groups:
        raise UserError(f"model.expert_groups={groups} does not divide model.experts={model.experts}.")
    if kept > groups:
        raise UserError(f"model.top_groups={kept} is more than model.expert_groups={groups} to choose from.")
    if kept < groups and model.top_k > (held := kept * model.experts // groups):
        raise UserError(f"model.top_k={model.top_k} is more than the {held} experts of model.top_groups={kept} groups.")
    if model.dense_layers >= model.layers:
        raise UserError(f"model.dense_layers={model.dense_layers} leaves none of {model.layers} layers with experts.")
    if model.top_k > model.experts:
        raise UserError(f"model.top_k={model.top_k} is more than model.experts={model.experts} to choose from.")
    if model.experts % parallel:
        raise UserError(f"mesh.expert={parallel} does not divide model.experts={model.experts}.")
    if model.experts * model.layers > _MAX_EXPERTS:
        raise UserError(f"model.experts × model.layers is past the limit of {_MAX_EXPERTS:,}.")
    if precision.smooth_swiglu:
        raise UserError("model.experts does not go with precision.smooth_swiglu.")


def _check_latent(model: ModelConfig) -> None:
    if not model.is_latent:
        if model.latent != LatentConfig() or model.rope_scaling.mscale_all_dim:
            raise UserError("model.latent.* and model.rope_scaling.mscale_all_dim need model.latent.kv_rank. Set that.")
        return
    model.kv_heads = model.heads  # Each head makes its own keys and values from the latent.
    clashes = {"window": model.window, "qk_norm": model.qk_norm, "qkv_bias": model.qkv_bias}
    if found := [f"model.{key}" for key, is_set in (clashes | {"block": model.block != "llama"}).items() if is_set]:
        raise UserError(f"model.latent.kv_rank does not go with {', '.join(found)}.")
    if model.rope_scaling.mscale_all_dim and model.rope_scaling.kind != "yarn":
        raise UserError("model.rope_scaling.mscale_all_dim goes with model.rope_scaling.kind=yarn.")
    if model.rope_width > model.head_width:
        raise UserError(f"model.latent.rope_dim={model.rope_width} is wider than a head. Set model.head_dim.")


def _check_lora(config: Config) -> None:
    if config.lora.alpha and not config.lora.rank:
        raise UserError("lora.alpha is set, but LoRA is off. Set lora.rank, such as 16.")
    clashes = {
        "optim.name=muon": config.optim.name == "muon",
        "mesh.pipeline": config.mesh.pipeline > 1,
        "precision.fp8_residuals": config.precision.fp8_residuals,
        "precision.smooth_swiglu": config.precision.smooth_swiglu,
    }
    if config.lora.rank and (found := [key for key, is_set in clashes.items() if is_set]):
        raise UserError(f"lora.rank does not go with {', '.join(found)}.")


def _check_pipeline(config: Config) -> None:
    stages, interleave, layers = config.mesh.pipeline, config.mesh.interleave, config.model.layers
    dense = config.model.dense_layers  # These run with the embedding.
    if stages == 1:
        if interleave > 1:
            raise UserError("mesh.interleave needs a pipeline. Set mesh.pipeline.")
        return
    if stages > layers:
        nearest = max(count for count in range(1, layers + 1) if stages % count == 0)
        raise UserError(
            f"mesh.pipeline={stages} is more stages than model.layers={layers}. Use mesh.pipeline={nearest}."
        )
    if stages * interleave > layers - dense + 2:  # The embedding and the head may each have a chunk to itself.
        fitting = (layers - dense + 2) // stages
        raise UserError(
            f"mesh.pipeline={stages} × mesh.interleave={interleave} is too many chunks for {layers} layers. "
            f"Use {f'mesh.interleave={fitting}' if fitting else 'fewer stages'}."
        )
    if config.optim.microbatches < stages:
        raise UserError(
            f"optim.microbatches={config.optim.microbatches} cannot fill mesh.pipeline={stages} stages. "
            f"Use optim.microbatches={stages} or more."
        )
    if config.model.remat_layers not in (0, layers):
        raise UserError("Under mesh.pipeline, model.remat applies to all layers. Leave out model.remat_share.")


def check_layout(config: Config) -> None:
    """The checks that depend on the mesh."""
    _check_experts(config)
    _check_lora(config)
    _check_pipeline(config)


def check(config: Config) -> None:
    """Refuses values that no run can use, and puts names into lower case."""
    for key, section, declared in entries(config):
        setattr(section, declared.name, validated(key, declared, getattr(section, declared.name)))
    model, precision = config.model, config.precision
    precision.check_options()
    if config.data.path == []:
        raise UserError("data.path is an empty list. Name a file, or write null for the default corpus.")
    _check_mixture(config.data)
    if (traced := config.profile_steps) and not (len(traced) <= 2 and 1 <= traced[0] <= traced[-1] <= config.steps):
        raise UserError(f"profile_steps must be a first and a last step from 1 to {config.steps}, as in [10,12].")
    _check_latent(model)
    if model.heads % model.kv_heads:
        raise UserError(f"model.kv_heads={model.kv_heads} must divide model.heads={model.heads}.")
    if model.head_dim is None and model.width % model.heads:
        raise UserError(f"model.heads={model.heads} must divide model.width={model.width}, or set model.head_dim.")
    if model.rope_width % 2:
        key = "model.latent.rope_dim" if model.is_latent else "model.head_dim"
        raise UserError(f"Heads are {model.rope_width} wide, but RoPE needs an even width. Set {key}.")
    if model.rope_scaling.high_freq_factor <= model.rope_scaling.low_freq_factor:
        raise UserError("model.rope_scaling.high_freq_factor must be above its low_freq_factor.")
    if model.rope_scaling.kind == "yarn" and model.rope_theta == 1:
        raise UserError("YaRN needs a model.rope_theta above 1.")
    if model.full_layers and (model.window is None or min(model.full_layers) < 0):
        raise UserError("model.full_layers counts from 0 the layers that have no model.window. Set that, or drop it.")
    model.qk_norm |= model.block == "gemma3"
    if model.block != "gemma3" and (model.query_scalar or model.rope_local_theta != ModelConfig.rope_local_theta):
        raise UserError("model.query_scalar and model.rope_local_theta go with model.block=gemma3.")
    check_layout(config)
    if model.context is not None and config.data.seq_len > model.context:
        raise UserError(f"data.seq_len={config.data.seq_len} is past model.context={model.context}. Change either.")
    if precision.keep_first + precision.keep_last > model.layers:
        raise UserError(f"precision.keep_first and keep_last add up to more than the model's {model.layers} layers.")
