"""Rotary positions and causal attention, on the output of the one Q, K, V projection or on a `Latent`."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

import fp8jax
from fp8jax._gpus.target import compute_capability
from pallas_kernels import jax_private

from ...config import Config, ModelConfig
from ...errors import UserError
from ...parallel import context
from ...parallel.mesh import BATCH, HEADS, TOKENS
from .basics import Gains, rms_norm
from .latent import Latent, by_head
from .packed_attention import packed_attention

MAX_SCORES = 2**26  # The most scores that XLA's attention holds at once.

Sliding = bool | jax.Array  # Whether a layer has the window. It is traced in a scan over layers of both kinds.


def rope_frequencies(config: ModelConfig, sliding: bool = False) -> np.ndarray:
    """Gemma's sliding layers have their own base frequency, and no RoPE scaling."""
    exponents, scaling = -np.arange(0, config.rope_width, 2) / config.rope_width, config.rope_scaling
    if sliding and config.block == "gemma3":
        return (config.rope_local_theta**exponents).astype(np.float32)
    frequencies = config.rope_theta**exponents
    if scaling.kind == "yarn":
        kept = _kept_by_yarn(config)
    else:
        turns = scaling.original_context * frequencies / (2 * np.pi)
        kept = np.clip((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor), 0, 1)
    return (frequencies * (kept + (1 - kept) / scaling.factor)).astype(np.float32)


def _kept_by_yarn(config: ModelConfig) -> np.ndarray:
    """A ramp between the pairs of channels that make beta_fast and beta_slow turns in the original context."""
    scaling, pairs = config.rope_scaling, config.rope_width // 2
    fast, slow = (
        pairs * math.log(scaling.original_context / (2 * math.pi * turns), config.rope_theta)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    first, last = max(math.floor(fast), 0), min(math.ceil(slow), config.rope_width - 1)
    return 1 - np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)


def rope_gain(config: ModelConfig, sliding: bool) -> float:
    scaling = config.rope_scaling
    if scaling.kind != "yarn" or (sliding and config.block == "gemma3"):
        return 1
    return scaling.attention_factor or 1 + 0.1 * math.log(scaling.factor)


def _choose(sliding: Sliding, value: Callable[[bool], Any]) -> Any:
    return value(sliding) if isinstance(sliding, bool) else jnp.where(sliding, value(True), value(False))


def rotate(
    x: jax.Array, positions: jax.Array, config: ModelConfig, gain: jax.Array | None = None, sliding: Sliding = False
) -> jax.Array:
    """RoPE on [batch, seq, heads, head width] at `positions` [seq], after a norm if there is a `gain`.

    It turns the last `rope_width` channels. Of those, i pairs with i + half, or if interleaved, 2i with 2i + 1.
    """
    if x.shape[-1] > config.rope_width:
        plain, turned = jnp.split(x, [x.shape[-1] - config.rope_width], axis=-1)
        return jnp.concatenate([plain, rotate(turned, positions, config)], axis=-1)

    def rotated(x: jax.Array, gain: jax.Array | None) -> jax.Array:
        # The barrier makes cos and sin read the same array, so that XLA computes both in one kernel.
        frequencies = jax.lax.optimization_barrier(_choose(sliding, functools.partial(rope_frequencies, config)))
        angles = jnp.outer(positions.astype(jnp.float32), frequencies)[None, :, None, :]
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        if config.rope_scaling.kind == "yarn":
            cos, sin = (part * _choose(sliding, functools.partial(rope_gain, config)) for part in (cos, sin))
        wide = x.astype(jnp.float32) if gain is None else rms_norm(x, gain, config.norm_epsilon)
        is_interleaved = config.is_latent and config.latent.interleaved  # Scores do not depend on the channels' order.
        first, second = (wide[..., ::2], wide[..., 1::2]) if is_interleaved else jnp.split(wide, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)

    return (rotated if gain is None else jax.checkpoint(rotated))(x, gain)  # The norm would keep float32 copies.


def score_scale(config: ModelConfig) -> float | None:
    if config.is_latent:
        scaling = config.rope_scaling
        return (1 + 0.1 * scaling.mscale_all_dim * math.log(scaling.factor)) ** 2 * config.head_width**-0.5
    return config.query_scalar and config.query_scalar**-0.5


def visible(queries: jax.Array, keys: int, window: int | None) -> jax.Array:
    """The [1, 1, queries, keys] mask for queries at these positions. A window includes the query's own token."""
    back = (queries[:, None] - jnp.arange(keys)[None, :])[None, None]
    return back >= 0 if window is None else (back >= 0) & (back < window)


def split_heads(qkv: jax.Array, config: ModelConfig) -> tuple[jax.Array, jax.Array, jax.Array]:
    """[..., columns] -> Q, K and V, each [..., heads, head width].

    The columns run through the key-value heads, and each has its queries, then its key, then its value. So a shard of
    the columns holds whole groups, and tensor parallelism moves nothing between the projection and attention.
    """
    group, leading = config.heads // config.kv_heads, qkv.shape[:-1]
    grouped = qkv.reshape(*leading, -1, group + 2, config.head_width)
    queries, keys, values = (
        part.reshape(*leading, -1, config.head_width) for part in jnp.split(grouped, [group, group + 1], axis=-2)
    )
    return queries, keys, values


def implementation(config: ModelConfig) -> Literal["cudnn", "xla"]:
    if config.attention == "xla":
        return "xla"
    obstacle = _cudnn_obstacle(config)
    if obstacle and config.attention == "cudnn":
        raise UserError(f"model.attention=cudnn cannot run: {obstacle}. Use model.attention=auto.")
    return "xla" if obstacle else "cudnn"


def _cudnn_obstacle(config: ModelConfig) -> str | None:
    """Why cuDNN cannot compute this model's attention on the mesh's devices."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    if device is None or "NVIDIA" not in device.device_kind:
        return f"it needs an NVIDIA GPU from Ampere on, not {getattr(device, 'device_kind', 'this device')}"
    # JAX asks the real GPU for its limits. When it compiles for an absent GPU, it applies those of Ampere.
    capability = float(getattr(jax.local_devices()[0], "compute_capability", 8))
    if config.is_latent:  # That goes past JAX's check.
        capability = float(compute_capability(device.device_kind) or capability)
    # After Hopper, wide heads depend on cuDNN's version, so they must be asked for by name.
    widest = 256 if capability == 9 or (capability > 9 and config.attention == "cudnn") else 128
    if capability < 8:
        return f"it needs an NVIDIA GPU from Ampere on, not {device.device_kind}"
    if config.dtype != "bf16":
        return "it needs model.dtype=bf16"
    if config.head_width % 8 or config.head_width > widest:
        return f"it takes heads of a multiple of 8, up to {widest}, not {config.head_width}"
    if config.value_width != config.head_width and not (capability >= 9 and config.value_width % 8 == 0):
        return "values of another width than the keys need a Hopper GPU, and a multiple of 8"
    if config.value_width != config.head_width and jax_private.has_cudnn() and not jax_private.has_cudnn(91000):
        return "values of another width than the keys need cuDNN 9.10"
    return None if jax_private.has_cudnn() else "cuDNN is not installed, or has no GPU to compile on"


def _same_document(of_queries: jax.Array, of_keys: jax.Array) -> jax.Array:
    return of_queries[:, None, :, None] == of_keys[:, None, None, :]


def _attention(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    documents: jax.Array | None,
    window: int | None,
    function: Callable[..., Any] = jax.nn.dot_product_attention,
    **options: Any,
) -> jax.Array:
    mask = None if documents is None else _same_document(documents, documents)
    if window is not None and mask is not None:  # Not every cuDNN takes a window and a mask together.
        mask &= visible(jnp.arange(keys.shape[1]), keys.shape[1], window)
    elif window is not None:
        options["local_window_size"] = (window - 1, 0)
    return function(queries, keys, values, mask=mask, is_causal=True, **options)


def cudnn_attention(
    queries: jax.Array, keys: jax.Array, values: jax.Array, documents: jax.Array | None, **options: Any
) -> jax.Array:
    """cuDNN refuses a single token, and a mask of odd length. No earlier token can see a padding token at the end."""
    length = queries.shape[1]
    padding = length % 2 if documents is not None or length == 1 else 0

    def padded(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, 0), (0, padding)] + [(0, 0)] * (x.ndim - 2)) if padding else x

    operands = jax.tree.map(padded, (queries, keys, values, documents))
    return _attention(*operands, implementation="cudnn", **options)[:, :length]


def _cudnn_latent_attention(*operands: Any, **options: Any) -> jax.Array:
    def function(queries: Any, keys: Any, values: Any, mask: Any, scale: float, **_: object) -> jax.Array:
        return jax_private.cudnn_causal_attention(queries, keys, values, mask, scale)

    return cudnn_attention(*operands, function=function, **options)


def _with_one_width(kernel: Callable[..., jax.Array], *operands: jax.Array, **options: Any) -> jax.Array:
    """For kernels that take only values as wide as the keys. Channels of zeros change no score."""
    width = max(x.shape[-1] for x in operands)
    padded = (jnp.pad(x, [(0, 0)] * 3 + [(0, width - x.shape[-1])]) for x in operands)
    return kernel(*padded, **options)[..., : operands[2].shape[-1]]


def _attention_in_pieces(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    documents: jax.Array | None,
    window: int | None,
    **options: Any,
) -> jax.Array:
    """XLA's causal attention. A long sequence goes a few queries at a time, and its scores are not kept."""
    batch, length, heads, _ = queries.shape
    if batch * heads * length * length <= MAX_SCORES:
        return _attention(queries, keys, values, documents, window, **options)
    size = max(
        n for n in range(1, length + 1) if length % n == 0 and (n == 1 or batch * heads * length * n <= MAX_SCORES)
    )

    @jax.checkpoint
    def piece(start: jax.Array) -> jax.Array:
        mask = visible(start + jnp.arange(size), length, window)
        if documents is not None:
            mask &= _same_document(jax.lax.dynamic_slice_in_dim(documents, start, size, 1), documents)
        return jax.nn.dot_product_attention(
            jax.lax.dynamic_slice_in_dim(queries, start, size, 1), keys, values, mask=mask, **options
        )

    return jax.lax.map(piece, jnp.arange(0, length, size)).swapaxes(0, 1).reshape(queries.shape)


def is_fused_attention(primitive: Any, *_: Any, **__: Any) -> bool:
    """A remat policy for cuDNN's forward call, whose softmax statistics no `checkpoint_name` can reach."""
    return primitive.name.startswith("dot_product_attention_fwd")


class Fp8Attention(nnx.Module):
    """A block's attention under `precision.attention`. The guard treats it as it does a projection."""

    def __init__(self, config: Config) -> None:
        self.backend = "xla" if config.precision.backend == "xla" else "auto"
        self.recipe = fp8jax.get_recipe("current")  # Attention has scales of its own, whichever recipe is named.
        if isinstance(recipe := config.precision.build_recipe(), fp8jax.DelayedScaling):
            # All scale state of a run must have one shape, because the health figures are stacked.
            self.recipe = fp8jax.DelayedScaling(history_len=recipe.history_len)
        if config.tracks_health:
            self.fp8_scales = fp8jax.nnx.Scales(fp8jax.init_state(self.recipe).fp8_scales)


def causal_attention(
    qkv: jax.Array | Latent,
    config: ModelConfig,
    documents: jax.Array | None = None,
    pieces: int = 1,
    gains: Gains = None,
    sliding: Sliding = False,
    fp8: Fp8Attention | None = None,
    slots: int = 0,
) -> jax.Array:
    """[batch, seq, Q, K and V columns] -> [batch, seq, heads × value width]. `Batch` explains the other arguments."""
    state, in_fp8 = None, fp8 is not None and fp8.recipe.uses_fp8
    on_cudnn = not in_fp8 and implementation(config) == "cudnn"
    kernel: Callable[..., jax.Array] = cudnn_attention if on_cudnn else _attention_in_pieces
    if slots and documents is not None and not in_fp8:
        kernel, on_cudnn = functools.partial(packed_attention, slots=slots), True
    if fp8 is not None and in_fp8:
        kernel = functools.partial(
            _attention, function=fp8jax.dot_product_attention, recipe=fp8.recipe, backend=fp8.backend
        )
        state = {"state": fp8jax.ScaleState(fp8.fp8_scales[...], fp8.recipe)} if hasattr(fp8, "fp8_scales") else None
    traced = None if isinstance(sliding, bool) else sliding
    inputs: Any = qkv
    specs: Any = HEADS
    if isinstance(qkv, Latent):
        kernel = _cudnn_latent_attention if kernel is cudnn_attention else functools.partial(_with_one_width, kernel)
        specs = HEADS, HEADS, jax.P(BATCH, None, None)
        inputs = qkv.queries, qkv.kv_up(qkv.latent, out_sharding=HEADS), jax.reshard(qkv.key, specs[2])

    @jax.shard_map(in_specs=(specs, TOKENS, jax.P(), jax.P(), jax.P()), out_specs=HEADS, check_vma=False)
    def on_shard(
        inputs: Any, documents: jax.Array | None, gains: Gains, traced: jax.Array | None, state: Any
    ) -> jax.Array:
        rows, length, _ = jax.tree.leaves(inputs)[0].shape
        positions, slides = context.positions(length, pieces), sliding if traced is None else traced
        if config.is_latent:
            queries, keys, values = by_head(inputs[0], inputs[1], config)
            queries, key = (rotate(x, positions, config) for x in (queries, inputs[2][:, :, None]))
            keys = jnp.concatenate([keys, jnp.broadcast_to(key, (*keys.shape[:-1], config.rope_width))], axis=-1)
        else:
            queries, keys, values = split_heads(inputs, config)
            pairs = zip((queries, keys), gains or (None, None), strict=True)
            queries, keys = (rotate(x, positions, config, gain, slides) for x, gain in pairs)
        documents = None if documents is None else context.whole_sequences(documents, pieces)
        attend = full = functools.partial(
            kernel, documents=documents, window=None, scale=score_scale(config), **state or {}
        )
        if slides is not False and config.window is not None and config.window < length * pieces:
            attend = functools.partial(full, window=config.window)
            attend = attend if traced is None else functools.partial(jax.lax.cond, traced, attend, full)
        return context.attend_across(attend, queries, keys, values, pieces).reshape(rows, length, -1)

    attended = on_shard(inputs, documents, gains, traced, state)
    # Remat already keeps cuDNN's output, by `is_fused_attention`, and FP8 attention's. A name would keep it twice.
    return attended if in_fp8 or on_cudnn else checkpoint_name(attended, "attention")
