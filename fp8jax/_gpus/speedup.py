"""Whether a layer is large enough to gain from FP8."""

from pallas_kernels.gpus import H100_RATES as RATES


def speedup_over_bf16(m: int, k: int, n: int) -> float:
    """The estimated gain of `[m, k] @ [k, n]` under `current` on an H100, forward and backward."""
    flops, activations, weights = 6 * m * n * k, m * (k + n), k * n
    # BF16 narrows the float32 weight. FP8 reads each tensor twice, and writes both of its orientations.
    bf16 = RATES.bf16_layer_seconds + flops / RATES.bf16_flops + 6 * weights / RATES.bytes_per_second
    fp8 = RATES.fp8_layer_seconds + flops / RATES.fast_flops + (6 * activations + 10 * weights) / RATES.bytes_per_second
    return bf16 / fp8


def gains_from_fp8(m: int, k: int, n: int) -> bool:
    """Whether the estimated gain is larger than the estimate's error."""
    return speedup_over_bf16(m, k, n) >= 1.1
