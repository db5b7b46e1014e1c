"""What the quantize kernels return and the GEMM kernels take."""

import dataclasses
from typing import NamedTuple

import jax
from jax import Array

WHOLE = -1
"""A block size that stands for the whole axis."""

Block = tuple[int, int]
PER_TENSOR: Block = (WHOLE, WHOLE)
PER_ROW: Block = (1, WHOLE)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scaled:
    """A GEMM operand with its contraction last: each block of `data` stands for itself times its entry of `scale`."""

    data: Array  # FP8 [rows, k]
    scale: Array  # float32 [ceil(rows / block[0]), ceil(k / block[1])]
    block: Block = dataclasses.field(metadata={"static": True})


class Quantized(NamedTuple):
    """One pass over a matrix [m, n]. An orientation that was not asked for is None."""

    direct: Scaled | None  # [m, n]
    transposed: Scaled | None  # [n, m], with its own blocks along m
    amax: Array  # float32 scalar; not finite if any element is not
    counts: Array | None  # float32 [3]: elements that saturated, were flushed to zero, were not finite
