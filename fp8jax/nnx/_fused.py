"""The two halves of a Llama block as layers, with their norm and activation fused into the casts."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer
from jax import Array
from jax.typing import DTypeLike

from .._core.operands import dtype_of
from .._core.settings import settings_of
from .._core.weight_op import WeightOp
from .._layers.geometry import Geometry
from .._ops.fused import GatedMlp, NormMatmul, NormMlp, fp8_fused
from .._quant.qarray import checked_array
from .._quant.recipes import Recipe
from .._sharding.layout import spec_of
from .._sharding.meshes import OutSharding, mesh_of, out_spec
from ._projection import Projection

_LECUN_NORMAL = nnx.initializers.lecun_normal()
_ACTIVATIONS: dict[str, Any] = {"silu": jax.nn.silu, "gelu": jax.nn.gelu}


class Kernel(Projection):
    """One of the two weights of `SwiGLU`, with its own recipe and state."""

    _is_in_mlp = True

    def __init__(self, kernel: Array, recipe: Recipe | str | None, backend: str, health: bool) -> None:
        self.kernel, self.kernel_shape = nnx.Param(kernel), kernel.shape
        self._use_fp8(recipe, backend, health)

    def _geometry(self) -> Geometry:
        return Geometry(self.kernel_shape)


class RMSNormLinear(Projection):
    """`nnx.RMSNorm` and then `Linear`. The norm's output goes to memory only as FP8.

    Its parameters are `scale` [in_features], `kernel` [in_features, out_features] and `bias`. For Q, K and V in one
    GEMM, make `out_features` their sum and split the result. With `zero_centered`, as in Gemma, `scale` starts at 0
    and the norm multiplies by `1 + scale`. The other arguments are those of `Linear`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        epsilon: float = 1e-6,
        zero_centered: bool = False,
        use_bias: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = _LECUN_NORMAL,
        recipe: Recipe | str | None = None,
        backend: str = "auto",
        health: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features, self.out_features, self.epsilon, self.dtype = in_features, out_features, epsilon, dtype
        self.zero_centered = zero_centered
        self.scale = nnx.Param(jnp.full(in_features, not zero_centered, param_dtype))
        self.kernel = nnx.Param(kernel_init(rngs.params(), (in_features, out_features), param_dtype))
        self.bias = nnx.Param(jnp.zeros(out_features, param_dtype)) if use_bias else nnx.data(None)
        self._use_fp8(recipe, backend, health)

    def __call__(self, inputs: Array, out_sharding: OutSharding = None) -> Array:
        x = _checked_input(inputs, self, self.dtype)
        if self._reads_input():
            y = _project(_normalized(x, _gain(self), self.epsilon), self, out_sharding)
        else:
            y = _fused(NormMatmul, x, _gain(self), [self], out_sharding, epsilon=self.epsilon)
        return y if self.bias is None else y + self.bias[...].astype(y.dtype).reshape((1,) * (y.ndim - 1) + (-1,))


class SwiGLU(nnx.Module):
    """`(silu(x @ gate) * (x @ up)) @ down`, with one GEMM for gate and up. The product goes to memory only as FP8.

    Its parameters are `gate_up.kernel` [features, 2, hidden], with the gate first, and `down.kernel`
    [hidden, features]. For tensor parallelism, shard `hidden` in both. The other arguments are those of `Linear`.

    Args:
        norm: Apply RMSNorm to the input, with the `scale`, `epsilon` and `zero_centered` of `RMSNormLinear`.
        activation: "silu", or "gelu" for GeGLU with GELU's tanh form.
        fp8_residuals: Keep gate and up in FP8 for the backward pass, and recompute their product. This saves most of
            the layer's memory, and adds a little noise to the gradients.
        smooth: Smooth-SwiGLU (arXiv 2409.12517). Each hidden channel is scaled before its cast, and its row of
            `down` by the inverse, so that a few huge channels do not flush the rest to zero.
        kernel_init: Makes the gate, and then the up, each [features, hidden].
        down_init: Makes `down.kernel`; by default `kernel_init` does.
    """

    def __init__(
        self,
        features: int,
        hidden: int,
        *,
        norm: bool = False,
        epsilon: float = 1e-6,
        zero_centered: bool = False,
        activation: str = "silu",
        fp8_residuals: bool = False,
        smooth: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = _LECUN_NORMAL,
        down_init: Initializer | None = None,
        recipe: Recipe | str | None = None,
        backend: str = "auto",
        health: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        if activation not in _ACTIVATIONS:
            raise ValueError(f'activation must be "silu" or "gelu", not {activation!r}.')
        self.zero_centered, self.activation = zero_centered, activation
        self.features, self.hidden, self.epsilon, self.dtype = features, hidden, epsilon, dtype
        self.fp8_residuals, self.smooth = fp8_residuals, smooth
        self.scale = nnx.Param(jnp.full(features, not zero_centered, param_dtype)) if norm else nnx.data(None)
        gate, up = (kernel_init(rngs.params(), (features, hidden), param_dtype) for _ in range(2))
        self.gate_up = Kernel(jnp.stack([gate, up], axis=1), recipe, backend, health)
        down = (down_init or kernel_init)(rngs.params(), (hidden, features), param_dtype)
        self.down = Kernel(down, recipe, backend, health)

    def __call__(self, inputs: Array, out_sharding: OutSharding = None) -> Array:
        x = _checked_input(inputs, self.gate_up, self.dtype)
        gain = _gain(self)
        if self.gate_up._reads_input() or self.down._reads_input():
            both = _project(_normalized(x, gain, self.epsilon), self.gate_up, None)
            return _project(_gated(both, self.activation), self.down, out_sharding)
        mlp = GatedMlp(gelu=self.activation == "gelu", fp8_residuals=self.fp8_residuals, smooth=self.smooth)
        return _fused(NormMlp, x, gain, [self.gate_up, self.down], out_sharding, epsilon=self.epsilon, mlp=mlp)


def _gain(layer: Any) -> Array | None:
    if layer.scale is None:
        return None
    return 1 + layer.scale[...].astype(jnp.float32) if layer.zero_centered else layer.scale[...]


def _fused(
    kind: type[WeightOp],
    x: Array,
    gain: Array | None,
    layers: Sequence[Projection],
    out_sharding: OutSharding,
    routing: tuple[Array, ...] = (),
    adapters: Sequence[Array] = (),
    **options: Any,
) -> Array:
    weights = [layer._weight() for layer in layers]
    checked = (settings_of(x, w, **layer._fp8_options()) for w, layer in zip(weights, layers, strict=True))
    settings, states = zip(*checked, strict=True)
    settings += (dataclasses.replace(settings[0], recipe=settings[0].recipe.without_fp8()),) * len(adapters)
    weights, states = [*weights, *adapters], states + (None,) * len(adapters)
    out = out_spec(out_sharding, mesh_of(x, weights), x.ndim)
    if out is None and kind is NormMlp:  # The result is added to the input, so by default it is sharded alike.
        out = spec_of(x)
    return fp8_fused(kind(settings=settings, dtype=x.dtype, out=out, **options), x, gain, weights, states, routing)


def _checked_input(inputs: Array, layer: Projection, dtype: DTypeLike | None) -> Array:
    x, weight = checked_array(inputs, "inputs"), layer._weight()
    if x.shape[-1:] != weight.shape[:1]:
        raise ValueError(f"The layer takes inputs of shape [..., {weight.shape[0]}], not {list(x.shape)}.")
    return x.astype(dtype or jnp.promote_types(x.dtype, dtype_of(weight)))


@functools.partial(jax.checkpoint, static_argnums=1)  # The backward pass would otherwise keep several float32 copies.
def _gated(both: Array, activation: str) -> Array:
    gate, up = (both[..., index, :].astype(jnp.float32) for index in range(2))
    return (_ACTIVATIONS[activation](gate) * up).astype(both.dtype)


@functools.partial(jax.checkpoint, static_argnums=2)
def _normalized(x: Array, gain: Array | None, epsilon: float) -> Array:
    """The norm on its own, for a router, or for a projection with an adapter, a static input scale or a probe."""
    if gain is None:
        return x
    full = x.astype(jnp.float32)
    inv_rms = jax.lax.rsqrt(jnp.mean(full * full, -1, keepdims=True) + epsilon)
    return (full * jnp.expand_dims(gain, range(x.ndim - 1)) * inv_rms).astype(x.dtype)


def _project(x: Array, layer: Projection, out_sharding: OutSharding) -> Array:
    y = layer._site().dot_general(x, layer._weight(), (((x.ndim - 1,), (0,)), ((), ())), out_sharding=out_sharding)
    return layer._adapted(x, y)
