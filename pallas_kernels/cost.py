"""How long a kernel takes on an H100."""

import math
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from .gpus import H100_RATES as RATES
from .plans import GemmScales

_BLOCK_FLOPS = {GemmScales.BLOCK_1D2D: RATES.block_1d2d_flops, GemmScales.BLOCK_1D1D: RATES.block_1d1d_flops}


def nbytes(arrays: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def cast_seconds(moved_bytes: float) -> float:
    return RATES.launch_seconds + moved_bytes / RATES.bytes_per_second


def gemm_seconds(flops: float, moved_bytes: float, scales: GemmScales, promote: bool) -> float:
    rate = _BLOCK_FLOPS.get(scales, RATES.promoted_flops if promote else RATES.fast_flops)
    return max(RATES.launch_seconds + flops / rate, cast_seconds(moved_bytes))


def attention_seconds(flops: float) -> float:
    return RATES.launch_seconds + flops / RATES.attention_flops


def declared(seconds: float) -> AbstractContextManager[Any]:
    """Tells XLA's latency-hiding scheduler how long the kernel launched inside it takes, in nanoseconds.

    A `pl.CostEstimate` does not reach that scheduler.
    """
    return set_xla_metadata(latency_metadata=round(seconds * 1e9))
