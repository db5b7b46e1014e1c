"""`nnx.Linear` in FP8."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from .._operands import dtype_of
from .._ops import dot_general
from .._recipes import Recipe
from ._projection import Projection


class Linear(nnx.Linear, Projection):
    """`nnx.Linear`, with its arguments and parameters, whose three GEMMs run in FP8.

    The kernel is quantized straight from `param_dtype`, and its gradient comes back in `param_dtype`.

    Args:
        recipe: A recipe or its name; `CurrentScaling()` by default.
        backend: "auto", "mosaic", "triton" or "xla".
        health: Keep scale state under any recipe, so that `fp8jax.health` can read this layer's gradient.

    >>> layer = Linear(128, 256, recipe="block", rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((4, 128))).shape
    (4, 256)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        recipe: Recipe | str | None = None,
        backend: str = "auto",
        health: bool = False,
        **linear_arguments: Any,
    ) -> None:
        if "dot_general" in linear_arguments:
            raise TypeError("An FP8 Linear brings its own dot_general. Leave that argument out, or use nnx.Linear.")
        nnx.Linear.__init__(self, in_features, out_features, **linear_arguments)
        self._use_fp8(recipe, backend, health)

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        kernel, bias = self._weight(), None if self.bias is None else self.bias[...]
        # The kernel has its say in the dtype, but is not cast to it.
        promoted = self.promote_dtype((inputs, jnp.zeros((), dtype_of(kernel)), bias), dtype=self.dtype)
        inputs, _, bias = promoted
        dims = (((inputs.ndim - 1,), (0,)), ((), ()))
        dtype = self.preferred_element_type or inputs.dtype
        y = dot_general(inputs, kernel, dims, self.precision, dtype, out_sharding=out_sharding, **self._fp8_options())
        return y if bias is None else y + bias.reshape((1,) * (y.ndim - 1) + (-1,))
