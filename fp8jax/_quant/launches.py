"""Making one launch of the small work that every layer does."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def shared_positions(length: int) -> Array:
    """From `-length` to -1. On a GPU, XLA joins kernels of one shape that read one array, as all layers do this.

    Without the barrier each would get a copy of the constant. Counting from zero would launch a kernel to fill it.
    """
    return lax.optimization_barrier(np.arange(-length, 0, dtype=np.int32))


def sum_rows(x: Array) -> Array:
    return jnp.where(shared_positions(x.shape[1])[None] < 0, x, 0).sum(1)
