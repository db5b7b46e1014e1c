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
        # XLA finds this pattern only if no reshape gets between the scale's two conversions, and if no other GEMM
        # shares a product. Without the barrier, it could multiply in 16 bits.
        pairs = lax.optimization_barrier([(x.data, x.scale.reshape(())) for x in operands])
        lhs, rhs = (data.astype(dtype) * scale.astype(dtype) for data, scale in pairs)
        return lax.dot_general(lhs, rhs, (((1,), (1,)), ((), ())), precision).astype(gemm.out_dtype)

    @call.def_vmap
    def _(size: int, mapped: list[QArray], *operands: QArray) -> tuple[Array, bool]:
        axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
        return jax.vmap(kernel, axes)(*operands), True

    return call(a, b)
