"""One layer of the decoder: attention, then a dense MLP or a mixture of experts."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec as P

from fp8jax.nnx import Linear, MoE, RMSNormLinear, SwiGLU

from ...config import Config, LayerConfig
from ...parallel import prefetch
from ...parallel.mesh import FSDP, HEADS, RESIDUAL
from .attention import Fp8Attention
from .basics import DTYPES, INIT_STD, Norm, normal
from .latent import EPSILON, Latent
from .projections import ALL_PROJECTIONS, SHARED_PROJECTIONS, gemm_shapes

Attend = Callable[..., jax.Array]  # Takes the output of the Q, K, V projection or a `Latent`, and `gains=`.

_EXPERT_SPECS = {"gate_up": P("expert", "fsdp", None, "tensor"), "down": P("expert", "tensor", "fsdp")}


class Balance(NamedTuple):
    """How evenly a block's experts were chosen."""

    loss: jax.Array
    load: jax.Array  # [experts]: each expert's share of the tokens' choices


class Block(nnx.Module):
    """Its attributes' names are the names of the weights in a checkpoint."""

    q_up: RMSNormLinear
    kv_up: RMSNormLinear

    def __init__(self, config: Config, layer: LayerConfig, rngs: nnx.Rngs) -> None:
        model = config.model
        from_residual = functools.partial(normal, std=INIT_STD, spec=P(FSDP, "tensor"))
        # The projections that write to the residual stream start smaller, so that it does not grow with depth.
        into_residual = functools.partial(normal, std=INIT_STD / (2 * model.layers) ** 0.5, spec=P("tensor", FSDP))
        shared: dict[str, Any] = {
            "dtype": DTYPES[model.dtype],
            "param_dtype": DTYPES[config.param_dtype],
            "recipe": config.precision.build_recipe(),
            "backend": config.precision.backend,
            "health": config.tracks_health,
            "rngs": rngs,
        }
        self.qkv = RMSNormLinear(
            model.width,
            model.qkv_width,
            epsilon=model.norm_epsilon,
            zero_centered=model.zero_centered,
            use_bias=model.qkv_bias,
            # A latent is narrow, and every head reads all of it.
            kernel_init=functools.partial(from_residual, spec=P(FSDP, None)) if model.is_latent else from_residual,
            **shared,
        )
        shapes, self.rope_width = gemm_shapes(model, layer), model.rope_width
        for name in (name for name in ("q_up", "kv_up") if name in shapes):
            setattr(self, name, RMSNormLinear(*shapes[name], epsilon=EPSILON, kernel_init=from_residual, **shared))
        self.out = Linear(*shapes["out"], use_bias=False, kernel_init=into_residual, **shared)
        self.mlp = _make_mlp(config, layer, kernel_init=from_residual, down_init=into_residual, **shared)
        if model.qk_norm:
            self.q_norm, self.k_norm = Norm(model.head_width, config), Norm(model.head_width, config)
        if layer.post_norms:
            self.out_norm, self.mlp_norm = Norm(model.width, config), Norm(model.width, config)
        if config.precision.attention != "bf16":
            self.attention = Fp8Attention(config)

    def __call__(self, x: jax.Array, attend: Attend) -> jax.Array:
        return self.with_balance(x, attend)[0]

    def with_balance(
        self, x: jax.Array, attend: Attend, presence: jax.Array | None = None
    ) -> tuple[jax.Array, Balance | None]:
        gains = (self.q_norm.gain, self.k_norm.gain) if hasattr(self, "q_norm") else None
        attended = attend(self._once_gathered("out", self._qkv(x)), gains=gains)
        y = self.out(self._once_gathered("mlp/gate_up", attended), out_sharding=RESIDUAL)
        # Under delayed scaling, XLA may not overlap down's gather with the GEMM of gate and up, so `out` hides it.
        if self.out.recipe.name == "delayed":
            y = self._once_gathered("mlp/down", y)
        x += self.out_norm(y) if hasattr(self, "out_norm") else y
        if isinstance(self.mlp, MoE):
            mask = None if presence is None else presence > 0
            y, routing = self.mlp(x, out_sharding=RESIDUAL, mask=mask, return_routing=True)
            weight = 1 if presence is None else presence.mean()  # A microbatch counts by its tokens.
            balance = Balance(loss=routing.balance_loss * weight, load=routing.load * weight)
        else:
            y, balance = self.mlp(x, out_sharding=RESIDUAL), None
        return x + (self.mlp_norm(y) if hasattr(self, "mlp_norm") else y), balance

    def projection(self, name: str) -> Any:
        """The submodule with a name such as "mlp/down"."""
        return functools.reduce(getattr, name.split("/"), self)

    @property
    def projection_names(self) -> tuple[str, ...]:
        absent = [name for name in ("q_up", "kv_up") if not hasattr(self, name)]
        absent += SHARED_PROJECTIONS if getattr(self.mlp, "shared", None) is None else ()
        return tuple(name for name in ALL_PROJECTIONS if name not in absent)

    def _once_gathered(self, name: str, x: Any) -> Any:
        """Overlaps the named kernel's gather with the work that makes `x`. XLA orders a block with experts itself."""
        is_tied = isinstance(x, jax.Array) and not isinstance(self.mlp, MoE)
        return prefetch.once_gathered(self.projection(name), x) if is_tied else x

    def _qkv(self, x: jax.Array) -> jax.Array | Latent:
        if not hasattr(self, "kv_up"):
            return self.qkv(x, out_sharding=HEADS)
        cuts = np.array([self.kv_up.in_features + self.rope_width, self.rope_width])
        queries, latent, key = jnp.split(self.qkv(x, out_sharding=RESIDUAL), self.qkv.out_features - cuts, axis=-1)
        queries = self.q_up(queries, out_sharding=HEADS) if hasattr(self, "q_up") else jax.reshard(queries, HEADS)
        return Latent(queries=queries, latent=latent, key=key, kv_up=self.kv_up)


def _make_mlp(config: Config, layer: LayerConfig, **options: Any) -> SwiGLU | MoE:
    model, precision, experts = config.model, config.precision, layer.experts
    options |= {
        "norm": True,
        "epsilon": model.norm_epsilon,
        "zero_centered": model.zero_centered,
        "activation": layer.activation,
        "fp8_residuals": precision.fp8_residuals and options["recipe"].uses_fp8,
    }
    if experts is None:
        smooth = precision.smooth_swiglu and options["recipe"].uses_fp8
        return SwiGLU(model.width, layer.mlp_width, smooth=smooth, **options)
    options |= {name: getattr(model, name) for name in ("renormalize", "score", "routed_scale", "balance_bias")}
    options |= {"groups": model.expert_groups, "top_groups": model.top_groups, "shared_experts": experts.shared}
    options["router_init"] = functools.partial(normal, std=INIT_STD, spec=P())
    mlp = MoE(model.width, layer.mlp_width, experts.count, experts.top_k, **options)
    for name, spec in _EXPERT_SPECS.items():
        getattr(mlp, name).kernel = nnx.Param(jax.reshard(getattr(mlp, name).kernel[...], spec))
    return mlp
