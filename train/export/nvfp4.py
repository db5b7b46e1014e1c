"""NVFP4 weights, packed two to a byte, as compressed-tensors stores them."""

from collections.abc import Iterator, Sequence

import jax
import ml_dtypes
import numpy as np

import fp8jax
from fp8jax._quant import microscaling
from fp8jax._quant.recipes import RHS, quant_spec

# The layout has a scale for every 16 weights of a row, and leaves activations in 16 bits.
WEIGHTS_ONLY = fp8jax.NVFP4(square_weights=False, high_precision=("forward",))
_SPEC = quant_spec(WEIGHTS_ONLY, RHS)


@jax.jit
def _quantize(weight: jax.Array, amax: jax.Array) -> fp8jax.QArray:
    return microscaling.quantize(weight, _SPEC, _SPEC.block, lambda _: amax.reshape(1, 1))


def packed(names: Sequence[str], weights: Sequence[np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """The tensors for each [out, in] weight. vLLM fuses these modules, so they share one global scale."""
    amax = np.float32(max(float(np.abs(weight).max()) for weight in weights))
    for name, weight in zip(names, weights, strict=True):
        cast = jax.device_get(_quantize(weight, amax))
        codes = cast.data.astype(np.float32).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
        yield f"{name}.weight_packed", codes[:, ::2] | codes[:, 1::2] << 4
        yield f"{name}.weight_scale", cast.scale.astype(ml_dtypes.float8_e4m3fn)
        yield f"{name}.weight_global_scale", 1 / cast.tensor_scale.reshape(1)
