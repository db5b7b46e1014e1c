"""A mixture of experts: the router, and the layer around the grouped GEMMs."""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_kernels.formula import round_to

from .._core.linear import saved
from .._core.operands import dtype_of
from .._layers.fitting import gram_of
from .._layers.geometry import Geometry
from .._ops.fused import GatedMlp
from .._ops.moe.adapters import AdaptedMlp
from .._ops.moe.experts import Experts
from .._ops.moe.route import top_k, within_best_groups
from .._ops.prepare import prepare
from .._ops.ragged_dot import ragged_dot_general
from .._quant.operand import Prepared
from .._quant.qarray import QArray, checked_array
from .._quant.recipes import Recipe
from .._sharding.layout import partition_spec, spec_of
from .._sharding.meshes import OutSharding, mesh_of, out_spec, reshard
from ._fused import _ACTIVATIONS, _LECUN_NORMAL, Kernel, SwiGLU, _fused, _gain, _gated, _normalized

_ROWS = lax.RaggedDotDimensionNumbers((((1,), (1,)), ((), ())), (0,), (0,))
_COLUMNS = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), (0,), ())


class Routing(NamedTuple):
    """What the router did in one call."""

    load: Array  # float32 [experts]: each one's share of the tokens' choices
    balance_loss: Array  # 1 when loads are even, and more when they are not; add it to the loss, times about 0.01
    experts: Array  # int32 [..., top_k]: each token's choices, the best first; the number of experts if it is masked


class RouterBias(nnx.Variable[Array]):
    """What is added to each expert's score when tokens choose. It is not a `Param`: `MoE.update_bias` moves it."""


class _ExpertGeometry(Geometry):
    @property
    def is_routed(self) -> bool:
        return True

    def block(self, recipe: Recipe) -> tuple[int, ...]:
        """No two experts share a scale."""
        return 1, *super().block(recipe)[1:]


class ExpertKernels(Kernel):
    """Its `adapter` needs a method `matrices`, which gives A [experts, in, rank] and B [experts, rank, *out]."""

    def _prepared(self) -> Prepared:
        kernel = self.kernel[...]
        each = jax.vmap(lambda w: prepare(w, self.recipe, backend=self.backend))(kernel)
        return dataclasses.replace(each, spec=spec_of(kernel), batch_rank=1)

    def _can_prepare(self) -> bool:
        return hasattr(self, "kernel")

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
        groups: The experts are in this many groups, and a token chooses only within its `top_groups` best.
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
        groups: int = 1,
        top_groups: int = 1,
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
        counts = {"experts": experts, "top_k": top_k, "groups": groups, "top_groups": top_groups}
        for name, value, least in (*((*count, 1) for count in counts.items()), ("shared_experts", shared_experts, 0)):
            if not isinstance(value, numbers.Integral) or value < least:
                raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
        if top_k > experts:
            raise ValueError(f"top_k is {top_k}, but there are only {experts} experts to choose from.")
        if experts % groups:
            raise ValueError(f"groups is {groups}, which does not divide the {experts} experts.")
        if top_groups > groups:
            raise ValueError(f"top_groups is {top_groups}, but there are only {groups} groups to choose from.")
        if top_k > (held := top_groups * experts // groups):
            raise ValueError(f"top_k is {top_k}, but top_groups={top_groups} groups hold only {held} experts.")
        for name, choice, known in (("score", score, ("softmax", "sigmoid")), ("activation", activation, _ACTIVATIONS)):
            if choice not in known:
                raise ValueError(f"{name} must be {' or '.join(map(repr, known))}, not {choice!r}.")
        self.features, self.hidden, self.experts, self.top_k = features, hidden, experts, top_k
        self.renormalize, self.score, self.routed_scale = renormalize, score, routed_scale
        self.groups, self.top_groups = groups, top_groups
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

    def __call__(
        self,
        inputs: Array,
        out_sharding: OutSharding = None,
        *,
        mask: Array | None = None,
        return_routing: bool = False,
    ) -> Any:
        """The result, which is shaped as `inputs`; with `return_routing`, that and the `Routing`.

        A token whose `mask` is false, such as padding, goes to no routed expert and counts in no load.
        """
        x = checked_array(inputs, "inputs")
        if x.shape[-1:] != (self.features,):
            raise ValueError(f"The layer takes inputs of shape [..., {self.features}], not {list(x.shape)}.")
        if mask is not None and jnp.shape(mask) != x.shape[:-1]:
            raise ValueError(f"mask has the shape {list(jnp.shape(mask))}, but the tokens have {list(x.shape[:-1])}.")
        x = x.astype(self.dtype or jnp.promote_types(x.dtype, dtype_of(self.gate_up._weight())))
        normalized, mesh = _normalized(x, _gain(self), self.epsilon), mesh_of(x, self.router[...])
        gates, routing = self._route(normalized, None if mask is None else jnp.asarray(mask, jnp.bool_))
        y = normalized.astype(jnp.float32) if x.dtype == jnp.float64 else normalized
        if x.size:
            is_probed = hasattr(self.gate_up, "probe") or hasattr(self.down, "probe")
            y = (self._probed if is_probed else self._experts)(y, routing.experts, gates)
        y = reshard(y.astype(x.dtype), mesh, spec_of(x))
        y = y if self.shared is None else y + self.shared(normalized)
        if (out := out_spec(out_sharding, mesh, x.ndim)) is not None:
            y = reshard(y, mesh, out)
        return (y, routing) if return_routing else y

    def update_bias(self, load: Array, rate: float | Array = 1e-3) -> None:
        """Lowers the bias of busy experts and raises that of idle ones. Call it once a step, with the step's load."""
        if self.router_bias is None:
            raise ValueError("This layer has no bias to update. Make it with balance_bias=True.")
        self.router_bias[...] += rate * jnp.sign(jnp.nan_to_num(load.mean(-1, keepdims=True) - load))

    def _experts(self, x: Array, chosen: Array, gates: Array) -> Array:
        layers, gelu = (self.gate_up, self.down), self.activation == "gelu"
        adapters = [layer.adapter.matrices() for layer in layers if hasattr(layer, "adapter")]
        if len(adapters) == 1:
            raise ValueError("Give an adapter to both of the experts' kernels, gate_up and down, or to neither.")
        mlp = AdaptedMlp(gelu=gelu) if adapters else GatedMlp(gelu=gelu, fp8_residuals=self.fp8_residuals)
        matrices = [matrix for pair in zip(*adapters, strict=True) for matrix in pair]
        return _fused(Experts, x, None, layers, None, (chosen, gates), matrices, mlp=mlp)

    def _probed(self, x: Array, chosen: Array, gates: Array) -> Array:
        """The experts as plain `ragged_dot`s, whose inputs calibration can read."""
        mesh, shape = mesh_of(x, self.router[...]), x.shape
        x, chosen, gates = (reshard(array, mesh, ()) for array in (x, chosen, gates))
        order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=self.experts)

        def project(rows: Array, layer: ExpertKernels, gram: Callable[[Array], Array]) -> Array:
            def op(rows: Array, w: Any, **options: Any) -> Array:
                shape, w = w.shape[2:], jax.tree.map(lambda x: reshard(x, mesh, ()), w)
                if isinstance(w, QArray) and w.block == (1, -1, 1, 1):  # With more axes, it would be quantized again.
                    w = jax.tree.map(lambda x: x.reshape(*x.shape[:2], -1), dataclasses.replace(w, block=(1, -1, 1)))
                return ragged_dot_general(rows, w, sizes, _ROWS, **options).reshape(-1, *shape)

            return dataclasses.replace(layer._site(), input_scale=None).multiply(op, rows, layer._weight(), gram)

        def gram_of_each(rows: Array) -> Array:
            rows = rows.astype(jnp.float32)
            return ragged_dot_general(rows, rows, sizes, _COLUMNS, recipe="bf16")

        # All experts read the same features, so they share what calibration saw of those.
        rows = x.reshape(-1, shape[-1])[order // self.top_k]
        hidden = _gated(project(rows, self.gate_up, functools.partial(gram_of, contracting=(1,))), self.activation)
        rows = project(hidden, self.down, gram_of_each) * gates.reshape(-1, 1)[order]
        return rows[jnp.argsort(order)].reshape(*chosen.shape, -1).sum(-2)

    def _route(self, x: Array, mask: Array | None = None) -> tuple[Array, Routing]:
        token_axes, logits = tuple(range(x.ndim - 1)), _logits(x, self.router[...].astype(jnp.float32))
        scores = jax.nn.softmax(logits) if self.score == "softmax" else jax.nn.sigmoid(logits)
        if self.router_bias is not None:
            ranked = scores + jnp.expand_dims(self.router_bias[...], token_axes)
        else:  # Logits have the same order as scores, and do not round to ties. A group's sum needs the scores.
            ranked = logits if self.top_groups == self.groups else scores
        ranked = lax.stop_gradient(ranked)
        if self.top_groups < self.groups:
            ranked = within_best_groups(ranked, self.groups, self.top_groups)
        chosen, shares = top_k(ranked, self.top_k), _shares(scores)
        tokens: Any = max(chosen.size // self.top_k, 1)
        if mask is not None:
            mask = reshard(mask, mesh_of(x), spec_of(x)[:-1])[..., None]
            chosen, shares = jnp.where(mask, chosen, self.experts), jnp.where(mask, shares, 0)
            tokens = jnp.maximum(mask.sum(dtype=jnp.float32), 1)
        is_chosen = jax.nn.one_hot(chosen := saved(chosen), self.experts, dtype=jnp.bool_)
        gates = jnp.where(is_chosen, scores[..., None, :], 0).sum(-1)
        if self.renormalize:
            gates = _shares(gates)
        load = is_chosen.sum(range(x.ndim), jnp.float32) / (tokens * float(self.top_k))
        balance_loss = self.experts * (load * shares.sum(token_axes)).sum() / tokens
        return gates * self.routed_scale, Routing(load, balance_loss, chosen)


def _logits(x: Array, router: Array) -> Array:
    """In float32's precision."""
    if x.dtype == jnp.bfloat16:
        return _of_bfloat16(x, router)
    return _dot(x.astype(jnp.float32), router, precision=lax.Precision.HIGHEST)


@jax.custom_jvp
def _of_bfloat16(x: Array, router: Array) -> Array:
    """A float32 is the sum of three bfloat16, so tensor cores give the same products. Gradients take 16 bits."""
    parts = []
    for _ in range(3):
        parts.append(round_to(router, jnp.bfloat16))
        router = router - parts[-1].astype(jnp.float32)
    logits = _dot(x, jnp.concatenate(parts, 1), preferred_element_type=jnp.float32)
    return logits.reshape(*x.shape[:-1], 3, router.shape[1]).sum(-2)


@_of_bfloat16.defjvp
def _tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (x, router), (dx, d_router) = primals, tangents
    moved = _dot(dx, router.astype(x.dtype)) + _dot(x, d_router.astype(x.dtype))
    return _of_bfloat16(x, router), moved.astype(jnp.float32)


def _dot(x: Array, w: Array, **options: Any) -> Array:
    mesh = mesh_of(x, w)
    rows = jax.NamedSharding(mesh, partition_spec(spec_of(x)[:-1])) if mesh.explicit_axes else None
    return jnp.dot(x, w, out_sharding=rows, **options)


def _shares(x: Array) -> Array:
    return x / jnp.maximum(x.sum(-1, keepdims=True), 1e-18)
