"""A GEMM with tensor scales, in the form that XLA's GPU compiler turns into one FP8 call of cuBLASLt."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._quant.descriptors import Gemm
from .._quant.qarray import QArray

CALL = "__cublas$lt$matmul$f8"


def product(gemm: Gemm, a: QArray, b: QArray, kernel: Callable[[QArray, QArray], Array]) -> Array:
    """Under vmap, `kernel` runs instead, because cuBLASLt has no scale for each member of a batch."""
    # XLA hands cuBLASLt the FP8 data and the float32 scales, and takes the result's dtype from this one.
    dtype = gemm.out_dtype if gemm.out_dtype == jnp.bfloat16 else jnp.float32
    precision = lax.Precision.HIGHEST if gemm.promote else lax.Precision.DEFAULT

    @jax.custom_batching.custom_vmap
    def call(*operands: QArray) -> Array:
        # XLA cancels the scale's trip through `dtype` only if no reshape gets between the two conversions.
        lhs, rhs = (
            x.data.astype(dtype) * lax.optimization_barrier(x.scale.reshape(())).astype(dtype) for x in operands
        )
        return lax.dot_general(lhs, rhs, (((1,), (1,)), ((), ())), precision).astype(gemm.out_dtype)

    @call.def_vmap
    def _(size: int, mapped: list[QArray], *operands: QArray) -> tuple[Array, bool]:
        axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
        return jax.vmap(kernel, axes)(*operands), True

    return call(a, b)
