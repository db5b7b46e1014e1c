"""One layer of the decoder: attention, then a dense MLP or a mixture of experts."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.sharding import PartitionSpec as P

from fp8jax.nnx import Linear, MoE, RMSNormLinear, SwiGLU

from ...config import Config, LayerConfig
from ...parallel.mesh import FSDP, HEADS, RESIDUAL
from .attention import Fp8Attention
from .basics import DTYPES, INIT_STD, Norm, normal

Attend = Callable[..., jax.Array]  # Takes the output of the Q, K, V projection, and `gains=`.

_EXPERT_SPECS = {"gate_up": P("expert", "fsdp", None, "tensor"), "down": P("expert", "tensor", "fsdp")}


class Balance(NamedTuple):
    """How evenly a block's experts were chosen."""

    loss: jax.Array
    load: jax.Array  # [experts]: each expert's share of the tokens' choices


class Block(nnx.Module):
    """Its attributes' names are the names of the weights in a checkpoint."""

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
            kernel_init=from_residual,
            **shared,
        )
        self.out = Linear(
            model.heads * model.head_width, model.width, use_bias=False, kernel_init=into_residual, **shared
        )
        self.mlp = _make_mlp(config, layer, kernel_init=from_residual, down_init=into_residual, **shared)
        if model.qk_norm:
            self.q_norm, self.k_norm = Norm(model.head_width, config), Norm(model.head_width, config)
        if layer.post_norms:
            self.out_norm, self.mlp_norm = Norm(model.width, config), Norm(model.width, config)
        if config.precision.attention != "bf16":
            self.attention = Fp8Attention(config)

    def __call__(self, x: jax.Array, attend: Attend) -> jax.Array:
        return self.with_balance(x, attend)[0]

    def with_balance(self, x: jax.Array, attend: Attend) -> tuple[jax.Array, Balance | None]:
        gains = (self.q_norm.gain, self.k_norm.gain) if hasattr(self, "q_norm") else None
        y = self.out(attend(self.qkv(x, out_sharding=HEADS), gains=gains), out_sharding=RESIDUAL)
        x += self.out_norm(y) if hasattr(self, "out_norm") else y
        if isinstance(self.mlp, MoE):
            y, routing = self.mlp(x, out_sharding=RESIDUAL, return_routing=True)
            balance = Balance(loss=routing.balance_loss, load=routing.load)
        else:
            y, balance = self.mlp(x, out_sharding=RESIDUAL), None
        return x + (self.mlp_norm(y) if hasattr(self, "mlp_norm") else y), balance

    def projection(self, name: str) -> Any:
        """The submodule with a name such as "mlp/down"."""
        return functools.reduce(getattr, name.split("/"), self)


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
    options |= {"renormalize": experts.renormalize, "router_init": functools.partial(normal, std=INIT_STD, spec=P())}
    mlp = MoE(model.width, layer.mlp_width, experts.count, experts.top_k, **options)
    for name, spec in _EXPERT_SPECS.items():
        getattr(mlp, name).kernel = nnx.Param(jax.reshard(getattr(mlp, name).kernel[...], spec))
    return mlp
