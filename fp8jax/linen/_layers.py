"""Linen's layers that multiply by a kernel, in FP8. Each runs Flax's own code, with other hooks."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from .._backends.select import checked_name
from .._layers.flax_private import einsum_bias_shapes
from .._layers.geometry import Geometry
from .._layers.site import Site, promoted, refuse_obstacle
from .._ops.matmul import dot_general
from .._quant.blocks import scale_shape
from .._quant.qarray import QArray
from .._quant.recipes import Recipe, as_recipe, for_layers
from ._variables import frozen_variable, scale_state

STOCK_LAYERS = (nn.Dense, nn.DenseGeneral, nn.Einsum, nn.Conv)


class InFP8(nn.Module):
    """The fields that our layers add to Flax's."""

    recipe: Recipe | str | None = None
    backend: str = "auto"
    health: bool = False


class Dense(InFP8, nn.Dense):
    """`nn.Dense`, with its fields and parameters, whose three GEMMs run in FP8.

    The kernel is quantized straight from `param_dtype`, and its gradient comes back in `param_dtype`.

    Attributes:
        recipe: A recipe or its name; `CurrentScaling()` by default.
        backend: "auto", "mosaic", "triton" or "xla".
        health: Keep scale state, in the collection "fp8_scales", under any recipe, for `fp8jax.health`.

    >>> sorted(Dense(8, recipe="delayed").init(jax.random.key(0), jnp.ones((4, 8))))
    ['fp8_scales', 'params']
    """

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        return _call_own(self, super().__call__, inputs)


class DenseGeneral(InFP8, nn.DenseGeneral):
    """`nn.DenseGeneral` in FP8. It also has the `recipe`, `backend` and `health` of `Dense`."""

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        return _call_own(self, super().__call__, inputs)


class Einsum(InFP8, nn.Einsum):
    """`nn.Einsum` in FP8. It also has the `recipe`, `backend` and `health` of `Dense`."""

    @nn.compact
    def __call__(self, inputs: jax.Array, einsum_str: str | None = None) -> jax.Array:
        return _call_own(self, super().__call__, inputs, einsum_str)


class Conv(InFP8, nn.Conv):
    """`nn.Conv` in FP8: see `fp8jax.conv_general_dilated`. It also has the last three fields of `Dense`."""

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        return _call_own(self, super().__call__, inputs)


class DotGeneral(InFP8):
    """`fp8jax.dot_general` as a module, for `dot_general_cls=`. It has the three fields that `Dense` adds.

    Flax casts the kernel to the layer's `dtype` before this sees it, so `Dense` and `convert` round once less.

    >>> layer = nn.Dense(8, dot_general_cls=functools.partial(DotGeneral, recipe="block"))
    """

    @nn.compact
    def __call__(self, lhs: Any, rhs: Any, dimension_numbers: Any, *args: Any, **kwargs: Any) -> jax.Array:
        (_, contracting), (_, batch) = dimension_numbers
        recipe = for_layers(as_recipe(self.recipe), Geometry(rhs.shape, tuple(contracting), tuple(batch)).may_be_head)
        state = scale_state(self, recipe, self.health)
        return dot_general(
            lhs, rhs, dimension_numbers, *args, recipe=recipe, state=state, backend=self.backend, **kwargs
        )


def call_in_fp8(
    layer: Any, recipe: Recipe, backend: str, health: bool, stock_call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> jax.Array:
    """`stock_call`, which is the `__call__` of a stock layer, bound to `layer`."""
    stock_param, stock_promote = layer.param, layer.promote_dtype

    def geometry(kernel: Any) -> Geometry:
        return geometry_of(layer, kernel.shape, *args, **kwargs)

    def param(name: str, *init_args: Any, **init_kwargs: Any) -> Any:
        if name != "kernel" or (data := frozen_variable(layer, "kernel_data")) is None:
            return stock_param(name, *init_args, **init_kwargs)
        kernel = _frozen_kernel(layer, data, geometry(data).block(recipe), recipe)
        return kernel if getattr(layer, "mask", None) is None else kernel.dequantize(layer.param_dtype)

    def promote_dtype(x: Any, kernel: Any, bias: Any, **options: Any) -> Any:
        return promoted(functools.partial(stock_promote, **options), x, kernel, bias)

    def site(kernel: Any) -> Site:
        held = (frozen_variable(layer, name) for name in ("input_scale", "probe"))
        return Site(recipe, backend, scale_state(layer, recipe, health), geometry(kernel), *held)

    def hook(method: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        return lambda x, kernel, *args, **kwargs: method(site(kernel), x, kernel, *args, **kwargs)

    hooks = {"dot_general": hook(Site.dot_general), "conv_general_dilated": hook(Site.conv_general_dilated)}
    with overridden(layer, param=param, promote_dtype=promote_dtype, **hooks):
        return _einsum(layer, site, *args, **kwargs) if isinstance(layer, nn.Einsum) else stock_call(*args, **kwargs)


def geometry_of(layer: Any, shape: tuple[int, ...], inputs: Any = None, einsum_str: str | None = None) -> Geometry:
    """For a layer whose kernel has `shape`, and that is called with the other arguments."""
    if isinstance(layer, nn.Einsum):
        return Geometry.of_einsum(shape, einsum_str or layer.einsum_str or "")
    if isinstance(layer, nn.Conv):
        return Geometry.of_conv(shape, layer.feature_group_count)
    if isinstance(layer, nn.DenseGeneral):
        return Geometry.of_dense(shape, np.size(layer.batch_dims), np.size(layer.axis))
    return Geometry(shape)


@contextlib.contextmanager
def overridden(layer: nn.Module, **attributes: Any) -> Iterator[None]:
    """Only for a bound layer, which is a clone that belongs to one `init` or `apply`."""
    own = vars(layer)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def _call_own(layer: InFP8, stock_call: Callable[..., Any], *args: Any) -> jax.Array:
    refuse_obstacle(layer)
    return call_in_fp8(layer, as_recipe(layer.recipe), checked_name(layer.backend), layer.health, stock_call, *args)


def _einsum(layer: Any, site: Callable[[Any], Site], inputs: jax.Array, einsum_str: str | None = None) -> jax.Array:
    """`nn.Einsum` alone has no hook for its product."""
    subscripts = nn.merge_param("einsum_str", layer.einsum_str, einsum_str).replace(" ", "")
    if "->" not in subscripts or subscripts.count(",") != 1:
        raise ValueError(f"einsum_str must name two operands and a result, as 'bd,df->bf' does; got {subscripts!r}.")
    kernel, bias = layer.param("kernel", layer.kernel_init, layer.shape, layer.param_dtype), None
    if layer.use_bias:
        stored, aligned = einsum_bias_shapes(layer, subscripts, inputs, kernel)
        bias = layer.param("bias", layer.bias_init, stored, layer.param_dtype).reshape(aligned)
    x, kernel, bias = layer.promote_dtype(inputs, kernel, bias, dtype=layer.dtype)
    options = {"precision": layer.precision, "preferred_element_type": layer.preferred_element_type}
    y = site(kernel).einsum(subscripts, x, kernel, **options)
    return y if bias is None else y + bias


def _frozen_kernel(layer: Any, data: jax.Array, block: tuple[int, ...], recipe: Recipe) -> QArray:
    scale = frozen_variable(layer, "kernel_scale")
    if scale.shape != scale_shape(data.shape, block):
        raise ValueError(
            f"The kernel at /{'/'.join(layer.path)} has scales of shape {scale.shape}, which are not those of the "
            f"recipe {recipe.name}. Convert the model with the recipe that it was frozen with."
        )
    return QArray(data, scale, block, jnp.dtype(layer.param_dtype))
