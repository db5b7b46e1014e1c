"""The GPUs that fp8jax knows, and the rates of an H100. The kernels read the rates, so the table lives beside them."""

import dataclasses
import re


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gpu:
    """One model, with the figures of its datasheet, or a family of which only the architecture matters."""

    names: str  # a regular expression over JAX's `device_kind`
    compute_capability: str | None = None
    has_fp8: bool = True
    sms: int | None = None
    memory_bytes: float | None = None  # the nominal size, which leaves about 6% to CUDA and NCCL
    bf16_flops: float | None = None  # the dense peak


GPUS = {
    "h100": Gpu(names="H100(?![ -]NVL)", compute_capability="9.0", sms=132, memory_bytes=80e9, bf16_flops=989e12),
    "h100-nvl": Gpu(names="H100[ -]NVL", compute_capability="9.0", sms=132, memory_bytes=94e9, bf16_flops=835e12),
    "h200": Gpu(names="H200", compute_capability="9.0", sms=132, memory_bytes=141e9, bf16_flops=989e12),
    "b200": Gpu(names="B200", compute_capability="10.0", sms=148, memory_bytes=180e9, bf16_flops=2250e12),
    "other Hopper": Gpu(names="G?H[1-8]00|H20", compute_capability="9.0"),
    "other Blackwell": Gpu(names="G?B[1-3]00", compute_capability="10.0"),
    "Ada": Gpu(names=r"L4|L20|L40S?|RTX 40\d0|Ada", compute_capability="8.9"),
    "other with FP8": Gpu(names=r"Blackwell|RTX 50\d0|MI3\d\d\w?"),
    "without FP8": Gpu(names=r"A\d+G?|[VP]100|T4|RTX [23]0\d0|MI[12]\d\d\w?", has_fp8=False),
}


def gpu_of(device_kind: str) -> Gpu | None:
    return next((gpu for gpu in GPUS.values() if re.search(rf"\b({gpu.names})\b", device_kind)), None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rates:
    """What an H100 reaches, from `benchmarks/results/gpu.json` unless a comment says otherwise."""

    bytes_per_second: float = 2.67e12
    bf16_flops: float = 698e12
    fast_flops: float = 1290e12
    promoted_flops: float = 1090e12
    block_1d2d_flops: float = 1000e12
    block_1d1d_flops: float = 740e12
    attention_flops: float = 800e12  # a guess: FP8 attention was not timed
    launch_seconds: float = 3e-6  # a guess: no kernel that short was timed
    bf16_layer_seconds: float = 15e-6  # the fixed cost of a layer's two passes, fitted to four timed layers
    fp8_layer_seconds: float = 55e-6


H100_RATES = Rates()
