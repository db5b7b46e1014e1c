"""The GPUs that fp8jax knows, and their rates. The kernels read the rates, so the table lives beside them."""

import dataclasses
import json
import re
from pathlib import Path
from typing import NamedTuple


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gpu:
    """One model, with the figures of its datasheet, or a family of which only the architecture matters."""

    names: str  # a regular expression over JAX's `device_kind`
    compute_capability: str | None = None
    has_fp8: bool = True
    sms: int | None = None
    memory_bytes: float | None = None  # the nominal size, which leaves about 6% to CUDA and NCCL
    bf16_flops: float | None = None  # the dense peak
    bandwidth: float | None = None  # of its memory, in bytes a second


COLLECTIVE_SMS = 16
"""What one of NCCL's kernels takes. It shares no SM with another kernel."""

GPUS = {
    "h100": Gpu(
        names="H100(?![ -]NVL)",
        compute_capability="9.0",
        sms=132,
        memory_bytes=80e9,
        bf16_flops=989e12,
        bandwidth=3.35e12,
    ),
    "h100-nvl": Gpu(
        names="H100[ -]NVL", compute_capability="9.0", sms=132, memory_bytes=94e9, bf16_flops=835e12, bandwidth=3.9e12
    ),
    "h200": Gpu(
        names="H200", compute_capability="9.0", sms=132, memory_bytes=141e9, bf16_flops=989e12, bandwidth=4.8e12
    ),
    "b200": Gpu(
        names="B200", compute_capability="10.0", sms=148, memory_bytes=180e9, bf16_flops=2250e12, bandwidth=8e12
    ),
    "other Hopper": Gpu(names="G?H[1-8]00|H20", compute_capability="9.0"),
    "other Blackwell": Gpu(names="G?B[1-3]00", compute_capability="10.0"),
    "Ada": Gpu(names=r"L4|L20|L40S?|RTX 40\d0|Ada", compute_capability="8.9"),
    "other with FP8": Gpu(names=r"Blackwell|RTX 50\d0|MI3\d\d\w?"),
    "without FP8": Gpu(names=r"A\d+G?|[VP]100|T4|RTX [23]0\d0|MI[12]\d\d\w?", has_fp8=False),
}


def gpu_of(device_kind: str) -> Gpu | None:
    return next((gpu for gpu in GPUS.values() if re.search(rf"\b({gpu.names})\b", device_kind)), None)


class Rate(NamedTuple):
    value: float
    unit: str  # "FLOP/s", "B/s", "B/s between GPUs", "s", or "" for a ratio
    measured: bool
    source: str


RATES_FILE = Path(__file__).with_name("rates.json")
H100_RATES = {name: Rate(**fields) for name, fields in json.loads(RATES_FILE.read_bytes()).items()}
"""`python -m benchmarks.rates --write` fits the measured ones to a GPU report."""


def rates_of(gpu: Gpu) -> dict[str, Rate]:
    """Another GPU gets an H100's rates, in the ratio of their datasheets. None of those is measured."""
    h100 = GPUS["h100"]
    if gpu == h100:
        return H100_RATES
    assert gpu.bf16_flops and gpu.bandwidth and h100.bf16_flops and h100.bandwidth  # noqa: PT018
    ratios = {"FLOP/s": gpu.bf16_flops / h100.bf16_flops, "B/s": gpu.bandwidth / h100.bandwidth}
    return {
        name: rate._replace(value=rate.value * ratios.get(rate.unit, 1), measured=False)
        for name, rate in H100_RATES.items()
    }
