"""One call of a layer's product. Its methods stand in for the hooks that Flax's layers call."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from .._core.operands import dtype_of
from .._ops.conv import conv_general_dilated
from .._ops.einsum import einsum
from .._ops.matmul import dot_general
from .._quant.qarray import QArray, quantize
from .._quant.recipes import Recipe, for_layers
from .._quant.state import ScaleState
from .._transforms.selection import why_not_dtypes
from .fitting import gram_of
from .freezing import Probe
from .geometry import Geometry

_STOCK_HOOKS = {
    "dot_general": jax.lax.dot_general,
    "dot_general_cls": None,
    "conv_general_dilated": jax.lax.conv_general_dilated,
    "conv_general_dilated_cls": None,
    "einsum_op": jnp.einsum,
}


@dataclasses.dataclass(frozen=True)
class Site:
    recipe: Recipe
    backend: str
    state: ScaleState | None
    geometry: Geometry
    input_scale: Array | None = None
    probe: Probe | None = None

    @property
    def reads_input(self) -> bool:
        """Whether the input must exist in high precision, so that it cannot be fused with its cast."""
        return self.input_scale is not None or self.probe is not None

    def dot_general(self, x: Array, w: Any, dimension_numbers: Any, *args: Any, **kwargs: Any) -> Array:
        def op(x: Array, w: Any, **options: Any) -> Array:
            return dot_general(x, w, dimension_numbers, *args, **options)

        (of_x, of_w), (batch, _) = dimension_numbers
        is_dense = not batch and tuple(of_w) == tuple(range(len(of_w)))
        return self.multiply(
            op, x, w, functools.partial(gram_of, contracting=tuple(of_x)) if is_dense else None, **kwargs
        )

    def conv_general_dilated(self, x: Array, w: Any, *args: Any, **kwargs: Any) -> Array:
        return self.multiply(lambda x, w, **options: conv_general_dilated(x, w, *args, **options), x, w, **kwargs)

    def einsum(self, subscripts: str, x: Array, w: Any, **kwargs: Any) -> Array:
        return self.multiply(functools.partial(einsum, subscripts), x, w, **kwargs)

    def multiply(
        self,
        op: Callable[..., Array],
        x: Array,
        w: Any,
        gram: Callable[[Array], Array] | None = None,
        preferred_element_type: Any = None,
        **kwargs: Any,
    ) -> Array:
        dtype = x.dtype if preferred_element_type is None else preferred_element_type
        op = functools.partial(op, preferred_element_type=dtype, state=self.state, backend=self.backend, **kwargs)
        lhs: Any = x
        recipe = for_layers(self.recipe, self.geometry.may_be_head)
        if self.input_scale is not None and self.recipe.uses_fp8:
            lhs = quantize(_for_inference(x), self.recipe.forward_dtype, scale=self.input_scale)
        if self.probe is None:
            return op(lhs, w, recipe=recipe)
        exact = op(x, w, recipe=self.recipe.without_fp8())
        frozen = QArray(self.probe.data, self.probe.scale, self.geometry.block(self.recipe), w.dtype)
        return self.probe.record(x, gram, op(lhs, frozen, recipe=recipe), exact)


def refuse_obstacle(layer: Any) -> None:
    if obstacle := why_not_convertible(layer):
        raise TypeError(f"This {type(layer).__name__} cannot run in FP8: it {obstacle}. Use Flax's own layer for it.")


def promoted(promote: Callable[..., Any], x: Any, kernel: Any, bias: Any) -> tuple[Array, Any, Array | None]:
    """A layer's `promote(x, kernel, bias)`. The kernel's dtype counts, but the kernel itself is not cast."""
    x, stand_in, bias = promote(x, jnp.zeros((), dtype_of(kernel)), bias)
    return x.astype(jnp.promote_types(x.dtype, stand_in.dtype)), kernel, bias


def why_not_convertible(layer: Any) -> str | None:
    """Why a stock layer cannot be converted, if it cannot."""
    for name, stock in _STOCK_HOOKS.items():
        if getattr(layer, name, None) not in (None, stock):
            return f"has its own {name}"
    return why_not_dtypes(layer.dtype, layer.param_dtype)


@jax.custom_jvp
def _for_inference(x: Array) -> Array:
    return x


@_for_inference.defjvp
def _refuse(primals: Any, tangents: Any) -> NoReturn:
    raise NotImplementedError("A layer with a static input scale has no gradient. To fine-tune, freeze without static.")
