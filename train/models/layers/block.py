"""What the blocks of every family share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from ...config import Config

DTYPES = {"bf16": jnp.bfloat16, "fp32": jnp.float32}
INIT_STD = 0.02

Gains = tuple[jax.Array, jax.Array] | None  # of the norms of queries and keys
Attend = Callable[..., jax.Array]  # of the Q, K, V projection's output, and `gains=`


class Balance(NamedTuple):
    """How evenly a block's experts were chosen."""

    loss: jax.Array
    load: jax.Array  # [experts]: each one's share of the choices


def normal(key: jax.Array, shape: tuple[int, ...], dtype: Any, std: float, spec: jax.P) -> jax.Array:
    return (std * jax.random.normal(key, shape, out_sharding=spec)).astype(dtype)


def rms_norm(x: jax.Array, gain: jax.Array, epsilon: float) -> jax.Array:
    """In float32."""
    y = x.astype(jnp.float32)
    y *= jax.lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + epsilon)
    return y * jnp.expand_dims(gain, range(x.ndim - 1))


class Norm(nnx.Module):
    """An RMSNorm that no cast follows. The backward pass keeps its input, and no float32 copy."""

    def __init__(self, width: int, config: Config, zero_centered: bool) -> None:
        self.zero_centered, self.epsilon = zero_centered, config.model.norm_epsilon
        self.scale = nnx.Param(jnp.full(width, not zero_centered, DTYPES[config.param_dtype]))

    @property
    def gain(self) -> jax.Array:
        return self.scale[...].astype(jnp.float32) + float(self.zero_centered)

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.checkpoint(lambda x, gain: rms_norm(x, gain, self.epsilon).astype(x.dtype))(x, self.gain)


class Block(nnx.Module):
    __call__: Callable[..., jax.Array]  # of the residual stream and an `Attend`

    def with_balance(self, x: jax.Array, attend: Attend) -> tuple[jax.Array, Balance | None]:
        return self(x, attend), None

    def projection(self, name: str) -> Any:
        return functools.reduce(getattr, name.split("/"), self)
