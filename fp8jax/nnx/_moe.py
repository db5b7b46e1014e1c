"""A mixture of experts: the router, and the layer around the grouped GEMMs."""

import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer
from jax import Array, lax
from jax.typing import DTypeLike

from .._core.linear import saved
from .._core.operands import dtype_of
from .._layers.geometry import Geometry
from .._ops.fused import GatedMlp
from .._ops.moe.experts import Experts
from .._ops.moe.route import top_k
from .._quant.qarray import checked_array
from .._quant.recipes import Recipe
from .._sharding.layout import partition_spec, spec_of
from .._sharding.meshes import OutSharding, mesh_of, out_spec, reshard
from ._fused import _ACTIVATIONS, _LECUN_NORMAL, Kernel, SwiGLU, _fused, _gain, _normalized


class Routing(NamedTuple):
    """What the router did in one call."""

    load: Array  # float32 [experts]: each one's share of the tokens' choices
    balance_loss: Array  # 1 when loads are even, and more when they are not; add it to the loss, times about 0.01
    experts: Array  # int32 [..., top_k]: each token's choices, the best first


class RouterBias(nnx.Variable[Array]):
    """What is added to each expert's score when tokens choose. It is not a `Param`: `MoE.update_bias` moves it."""


class _ExpertGeometry(Geometry):
    def block(self, recipe: Recipe) -> tuple[int, ...]:
        """No two experts share a scale."""
        return 1, *super().block(recipe)[1:]


class ExpertKernels(Kernel):
    def _geometry(self) -> Geometry:
        return _ExpertGeometry.of_dense(self.kernel_shape, batch_rank=1, contracting_rank=1)


class MoE(nnx.Module):
    """A router sends each token to `top_k` of `experts` SwiGLUs, and their results are summed. No token is dropped.

    Its parameters are `router` [features, experts], which is multiplied in float32, `gate_up.kernel`
    [experts, features, 2, hidden] and `down.kernel` [experts, hidden, features]. For expert parallelism, shard the
    first axis of both kernels. Arguments that are not named here are those of `SwiGLU`.

    Args:
        renormalize: Make the gates of each token's experts add up to 1.
        score: "softmax" over the experts, or "sigmoid" of each, as in DeepSeek-V3.
        routed_scale: Multiplies the gates.
        shared_experts: This many more experts take every token. They are one `SwiGLU`, `shared`.
        balance_bias: Balance the loads by `router_bias`, as DeepSeek-V3 does. See `update_bias`.
        kernel_init: Makes one expert's gate or up; `down_init` makes one expert's down.
    """

    def __init__(
        self,
        features: int,
        hidden: int,
        experts: int,
        top_k: int,
        *,
        renormalize: bool = True,
        score: str = "softmax",
        routed_scale: float = 1.0,
        shared_experts: int = 0,
        balance_bias: bool = False,
        norm: bool = False,
        epsilon: float = 1e-6,
        zero_centered: bool = False,
        activation: str = "silu",
        fp8_residuals: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = _LECUN_NORMAL,
        down_init: Initializer | None = None,
        router_init: Initializer = _LECUN_NORMAL,
        recipe: Recipe | str | None = None,
        backend: str = "auto",
        health: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        for name, value, least in (("experts", experts, 1), ("top_k", top_k, 1), ("shared_experts", shared_experts, 0)):
            if not isinstance(value, numbers.Integral) or value < least:
                raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
        if top_k > experts:
            raise ValueError(f"top_k is {top_k}, but there are only {experts} experts to choose from.")
        for name, choice, known in (("score", score, ("softmax", "sigmoid")), ("activation", activation, _ACTIVATIONS)):
            if choice not in known:
                raise ValueError(f"{name} must be {' or '.join(map(repr, known))}, not {choice!r}.")
        self.features, self.hidden, self.experts, self.top_k = features, hidden, experts, top_k
        self.renormalize, self.score, self.routed_scale = renormalize, score, routed_scale
        self.epsilon, self.activation, self.dtype = epsilon, activation, dtype
        self.zero_centered, self.fp8_residuals = zero_centered, fp8_residuals

        def each(init: Initializer, *shape: int) -> Array:
            return jax.vmap(lambda key: init(key, shape, param_dtype))(jax.random.split(rngs.params(), experts))

        self.scale = nnx.Param(jnp.full(features, not zero_centered, param_dtype)) if norm else nnx.data(None)
        self.router = nnx.Param(router_init(rngs.params(), (features, experts), jnp.float32))
        self.router_bias = RouterBias(jnp.zeros(experts, jnp.float32)) if balance_bias else nnx.data(None)
        gate_up = jnp.stack([each(kernel_init, features, hidden) for _ in range(2)], axis=2)
        self.gate_up = ExpertKernels(gate_up, recipe, backend, health)
        self.down = ExpertKernels(each(down_init or kernel_init, hidden, features), recipe, backend, health)
        options: dict[str, Any] = {"activation": activation, "param_dtype": param_dtype, "dtype": dtype, "rngs": rngs}
        options |= {"kernel_init": kernel_init, "down_init": down_init, "recipe": recipe, "backend": backend}
        options |= {"fp8_residuals": fp8_residuals, "health": health}
        shared = SwiGLU(features, shared_experts * hidden, **options) if shared_experts else None
        self.shared = nnx.data(shared)

    def __call__(self, inputs: Array, out_sharding: OutSharding = None, *, return_routing: bool = False) -> Any:
        """The result, which is shaped as `inputs`; with `return_routing`, that and the `Routing`."""
        x, layers = checked_array(inputs, "inputs"), (self.gate_up, self.down)
        if x.shape[-1:] != (self.features,):
            raise ValueError(f"The layer takes inputs of shape [..., {self.features}], not {list(x.shape)}.")
        if any(hasattr(layer, "input_scale") for layer in layers):
            raise ValueError("Experts have no static input scales. Freeze them without input_scale.")
        x, gain = x.astype(self.dtype or jnp.promote_types(x.dtype, dtype_of(self.gate_up._weight()))), _gain(self)
        normalized, mesh = _normalized(x, gain, self.epsilon), mesh_of(x, self.router[...])
        gates, routing = self._route(normalized)
        y = x.astype(jnp.float32) if x.dtype == jnp.float64 else x
        if x.size:
            mlp = GatedMlp(gelu=self.activation == "gelu", fp8_residuals=self.fp8_residuals)
            y = _fused(Experts, y, gain, layers, None, (routing.experts, gates), epsilon=self.epsilon, mlp=mlp)
        y = reshard(y.astype(x.dtype), mesh, spec_of(x))
        y = y if self.shared is None else y + self.shared(normalized)
        if (out := out_spec(out_sharding, mesh, x.ndim)) is not None:
            y = reshard(y, mesh, out)
        return (y, routing) if return_routing else y

    def update_bias(self, load: Array, rate: float = 1e-3) -> None:
        """Lowers the bias of busy experts and raises that of idle ones. Call it once a step, with the step's load."""
        if self.router_bias is None:
            raise ValueError("This layer has no bias to update. Make it with balance_bias=True.")
        self.router_bias[...] += rate * jnp.sign(jnp.nan_to_num(load.mean(-1, keepdims=True) - load))

    def _route(self, x: Array) -> tuple[Array, Routing]:
        mesh, token_axes = mesh_of(x, self.router[...]), tuple(range(x.ndim - 1))
        rows = jax.NamedSharding(mesh, partition_spec(spec_of(x)[:-1])) if mesh.explicit_axes else None
        full = x.astype(jnp.float32), self.router[...].astype(jnp.float32)
        logits = jnp.dot(*full, precision=lax.Precision.HIGHEST, out_sharding=rows)
        scores = jax.nn.softmax(logits) if self.score == "softmax" else jax.nn.sigmoid(logits)
        bias = None if self.router_bias is None else jnp.expand_dims(self.router_bias[...], token_axes)
        # Logits have the same order as scores, and do not round to ties.
        chosen = saved(top_k(lax.stop_gradient(logits if bias is None else scores + bias), self.top_k))
        is_chosen = jax.nn.one_hot(chosen, self.experts, dtype=jnp.bool_)
        gates = jnp.where(is_chosen, scores[..., None, :], 0).sum(-1)
        if self.renormalize:
            gates = _shares(gates)
        tokens = max(chosen.size // self.top_k, 1)
        load = is_chosen.sum(range(x.ndim), jnp.float32) / float(tokens * self.top_k)
        balance_loss = self.experts * (load * _shares(scores).sum(token_axes)).sum() / tokens
        return gates * self.routed_scale, Routing(load, balance_loss, chosen)


def _shares(x: Array) -> Array:
    return x / jnp.maximum(x.sum(-1, keepdims=True), 1e-18)
