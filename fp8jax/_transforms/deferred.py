"""A weight whose cast to bfloat16 waits, so that ours can read it as it is stored: that saves a pass and a rounding."""

import contextlib
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from .interpreter import bind
from .walker import MOVES


@dataclasses.dataclass(frozen=True)
class Deferred:
    """`value.transpose(order).astype(dtype)`."""

    value: Array
    dtype: Any
    order: tuple[int, ...]

    @classmethod
    def of(cls, x: Any, dtype: Any = None) -> "Deferred":
        x = x if isinstance(x, Deferred) else cls(x, x.dtype, tuple(range(x.ndim)))
        return x if dtype is None else dataclasses.replace(x, dtype=dtype)

    @property
    def uncast(self) -> Array:
        return self.value.transpose(self.order)


def computed(x: Any) -> Any:
    """The value itself, in place of a `Deferred`."""
    if not isinstance(x, Deferred):
        return x
    mesh = jax.typeof(x.value).sharding.mesh  # Its reader may be the equation that enters `auto_axes`.
    with contextlib.nullcontext() if mesh.empty else jax.sharding.use_abstract_mesh(mesh):
        return x.uncast.astype(x.dtype)


def can_wait(eqn: Any) -> bool:
    """Whether the equation only moves floats, or narrows them to bfloat16."""
    before, after = eqn.invars[0].aval, eqn.outvars[0].aval
    if not all(jnp.issubdtype(aval.dtype, jnp.floating) for aval in (before, after)):
        return False
    if eqn.primitive.name == "convert_element_type":
        return before.dtype.itemsize > 2 and after.dtype == jnp.bfloat16 and before.sharding == after.sharding
    return eqn.primitive.name in MOVES


def deferred(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    """The results of an equation that can wait."""
    first, name = Deferred.of(operands[0]), eqn.primitive.name
    if name == "convert_element_type":
        return [Deferred.of(first, eqn.params["new_dtype"])]
    if name == "transpose":
        return [dataclasses.replace(first, order=tuple(first.order[i] for i in eqn.params["permutation"]))]
    uncast = [x.uncast if isinstance(x, Deferred) else x for x in operands]
    if len({x.dtype for x in uncast if jnp.issubdtype(x.dtype, jnp.floating)}) > 1:
        return bind(eqn, list(map(computed, operands)))
    return [Deferred.of(result, first.dtype) for result in bind(eqn, uncast)]
