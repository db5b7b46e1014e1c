"""The `custom_vjp` that every op shares."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

Forward = Callable[[Any, Any], tuple[Array, Any]]
Backward = Callable[[Any, Array], Any]


def differentiate_once(forward: Forward, backward: Backward, args: Any, *, quantizes: bool) -> Array:
    """Calls `forward(args, wanted)`, where `wanted` mirrors `args` and says which gradients `backward` must give."""
    guard = _refuse_derivative if quantizes else lambda tree: tree

    @jax.custom_vjp
    def op(args: Any) -> Array:
        return forward(args, jax.tree.map(lambda _: False, args))[0]

    def forward_rule(marked: Any) -> tuple[Array, Any]:
        def field(name: str) -> Any:
            return jax.tree.map(lambda x: getattr(x, name), marked, is_leaf=lambda x: isinstance(x, CustomVJPPrimal))

        return forward(guard(field("value")), field("perturbed"))

    def backward_rule(saved: Any, grad: Any) -> tuple[Any]:
        return (None if isinstance(grad, SymbolicZero) else backward(saved, guard(grad)),)

    op.defvjp(forward_rule, backward_rule, symbolic_zeros=True)
    return op(args)


def _refuse_derivative(tree: Any) -> Any:
    """Autodiff of the rules themselves would pass FP8 tangents through the casts, and flush them to zero."""
    return jax.tree.map(lambda x: _identity(x) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)


@jax.custom_jvp
def _identity(x: Array) -> Array:
    return x


@_identity.defjvp
def _refuse(primals: Any, tangents: Any) -> NoReturn:
    raise NotImplementedError(
        "fp8jax has first-order, reverse-mode gradients only. For a second-order derivative, such as grad of grad or "
        "a Hessian, run these layers with recipe.without_fp8()."
    )
