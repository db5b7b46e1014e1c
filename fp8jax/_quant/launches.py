"""Helpers that make XLA fuse small per-layer kernels into one launch."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def shared_positions(length: int) -> Array:
    """The integers from `-length` to -1, as one array that all layers share.

    On a GPU, XLA fuses kernels of one shape that read the same array. Without the barrier, each layer would get its
    own copy of the constant. If it counted from zero, XLA would make it an iota, and launch a kernel to fill it.
    """
    return lax.optimization_barrier(np.arange(-length, 0, dtype=np.int32))


def sum_rows(x: Array) -> Array:
    return jnp.where(shared_positions(x.shape[1])[None] < 0, x, 0).sum(1)
