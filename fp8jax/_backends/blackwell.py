"""Block-scaled GEMMs on Blackwell's tensor cores, which XLA reaches through `lax.scaled_dot`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._gpus.target import compute_capability
from .._quant import formats
from .._quant.blocks import spread
from .._quant.qarray import QArray
from .._quant.recipes import QuantSpec

MX_BLOCK = 32
_TILE = 128


def operand_dtype(specs: Sequence[QuantSpec]) -> jnp.dtype | None:
    """The dtype in which those tensor cores would take such operands, if they can. Six-bit elements go as FP8."""
    if all(spec.element == formats.E2M1 for spec in specs):
        return jnp.dtype(formats.E2M1)
    fits = (spec.pow2 and spec.block[1] % MX_BLOCK == 0 and spec.dtype in formats.HOPPER_DTYPES for spec in specs)
    return jnp.dtype(formats.E4M3) if all(fits) else None


def is_blackwell(device_kind: str) -> bool:
    return (compute_capability(device_kind) or "").startswith("10.")


def why_not_here(device_kind: str) -> str | None:
    if not is_blackwell(device_kind):
        return "XLA multiplies block-scaled operands in 16 bits"
    if jax.__version_info__ < (0, 12):
        return f"Blackwell's block-scaled tensor cores need JAX 0.12 or newer; this is JAX {jax.__version__}"
    return None


def scaled_product(a: QArray, b: QArray, dtype: jnp.dtype) -> Array:
    """`a @ b.T` in float32, without NVFP4's tensor scales."""
    (lhs, lhs_scale), (rhs, rhs_scale) = _operand(a, dtype), _operand(b, dtype)
    dims = ((1,), (1,)), ((), ())
    product = lax.scaled_dot(
        lhs, rhs, lhs_scale=lhs_scale, rhs_scale=rhs_scale, dimension_numbers=dims, preferred_element_type=jnp.float32
    )
    return product[: a.shape[0], : b.shape[0]]


def _operand(x: QArray, dtype: jnp.dtype) -> tuple[Array, Array]:
    """The data padded to whole tiles, and a scale in the hardware's format for each block of each row."""
    length = min(x.block[1], MX_BLOCK)
    data = jnp.pad(x.data, [(0, -size % _TILE) for size in x.shape])
    scale = spread(x.scale, (x.block[0], x.block[1] // length), (x.shape[0], -(-x.shape[1] // length)))
    scale = jnp.broadcast_to(scale, (x.shape[0], -(-x.shape[1] // length)))
    missing = len(data) - len(scale), data.shape[1] // length - scale.shape[1]
    scale = jnp.pad(scale, [(0, size) for size in missing], constant_values=1)
    data = data.astype(dtype) if dtype == formats.E2M1 else data
    if x.tensor_scale is not None:
        return data, scale.astype(formats.E4M3)
    exponents = (formats.bits(scale) >> formats.MANTISSA_BITS).astype(jnp.uint8)
    return data, lax.bitcast_convert_type(exponents, jnp.float8_e8m0fnu)
