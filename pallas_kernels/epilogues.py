"""Work that a GEMM can do on each tile of its result, in place of another pass over all of it.

`after` defines each one, from the GEMM's result `y` and a function that finds the amax of a prologue.
"""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from .layer_chains import Gated
from .prologues import Chain, Prologue
from .scaling import TensorScaling

Amax = Callable[[Prologue], Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SwiGLUAmax:
    """`y` is a SwiGLU's `gate_up`. The GEMM also gives the amax of that SwiGLU."""

    gelu: bool = dataclasses.field(default=False, metadata={"static": True})
    name: ClassVar[str] = "swiglu-amax"

    def after(self, y: Array, amax: Amax) -> tuple[Array, Array]:
        return y, amax(Gated(y).chain(y.dtype, self.gelu))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SwiGLUGradAmax:
    """`y` is the gradient of a SwiGLU's value. The GEMM also gives the amax of the gradient of `gate_up`."""

    gate_up: Array  # [m, 2n], in the dtype of `y`
    gelu: bool = dataclasses.field(default=False, metadata={"static": True})
    name: ClassVar[str] = "swiglu-grad-amax"

    def after(self, y: Array, amax: Amax) -> tuple[Array, Array]:
        return y, amax(Gated(self.gate_up).chain(y.dtype, self.gelu, grad=y))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Accumulate:
    """`y` is added to one matrix of a stack, in place, and the GEMM gives the stack."""

    stack: Array  # float32 [count, m, n], or [count, groups, m, n]
    index: Array  # int32 [1]
    name: ClassVar[str] = "accumulate"

    def after(self, y: Array, amax: Amax) -> Array:
        return added_at(self.stack, self.index[0], y)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SquaredNorm:
    """`y` is a weight's gradient. The GEMM also gives the sum of its squares."""

    name: ClassVar[str] = "squared-norm"

    def after(self, y: Array, amax: Amax) -> tuple[Array, Array]:
        return y, jnp.sum(jnp.square(y.astype(jnp.float32)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SwiGLUCast:
    """`y` is a SwiGLU's `gate_up`. The GEMM also casts that SwiGLU under delayed scaling, as a backend does."""

    guess: Array  # float32, of one element: the amax that the history expects
    scaling: TensorScaling = dataclasses.field(metadata={"static": True})
    gelu: bool = dataclasses.field(default=False, metadata={"static": True})
    name: ClassVar[str] = "swiglu-cast"

    def source(self, y: Array) -> Chain:
        return Gated(y).chain(y.dtype, self.gelu)


def added_at(stack: Array, index: Array, y: Array) -> Array:
    """XLA does this in place, and in one pass."""
    old = jax.lax.dynamic_index_in_dim(stack, index, keepdims=False)
    return jax.lax.dynamic_update_index_in_dim(stack, old + y, index, 0)


FusedEpilogue = SwiGLUAmax | SwiGLUGradAmax | SwiGLUCast | Accumulate | SquaredNorm
