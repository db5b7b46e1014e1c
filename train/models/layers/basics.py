"""What every kind of layer uses: dtypes by name, the initializer and RMSNorm."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from ...config import Config

DTYPES = {"bf16": jnp.bfloat16, "fp32": jnp.float32}
INIT_STD = 0.02

Gains = tuple[jax.Array, jax.Array] | None  # The gains of the query norm and of the key norm.


def normal(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike, std: float, spec: jax.P) -> jax.Array:
    return (std * jax.random.normal(key, shape, out_sharding=spec)).astype(dtype)


def rms_norm(x: jax.Array, gain: jax.Array, epsilon: float) -> jax.Array:
    """Computes in float32, and returns float32."""
    y = x.astype(jnp.float32)
    y *= jax.lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + epsilon)
    return y * jnp.expand_dims(gain, range(x.ndim - 1))


class Norm(nnx.Module):
    """An RMSNorm that is not fused into a cast. The backward pass keeps its input, and no float32 copy."""

    def __init__(self, width: int, config: Config) -> None:
        self.zero_centered, self.epsilon = config.model.zero_centered, config.model.norm_epsilon
        self.scale = nnx.Param(jnp.full(width, not self.zero_centered, DTYPES[config.param_dtype]))

    @property
    def gain(self) -> jax.Array:
        return self.scale[...].astype(jnp.float32) + float(self.zero_centered)

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.checkpoint(lambda x, gain: rms_norm(x, gain, self.epsilon).astype(x.dtype))(x, self.gain)
