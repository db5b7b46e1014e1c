"""The kernels of a compiled module that has no loops, with the bytes that each reads and writes."""

from collections.abc import Iterator
from typing import NamedTuple

from fp8jax._perf import hlo


class Kernel(NamedTuple):
    name: str
    kind: str  # "gemm", "attention", "idle" or "other"
    read: int
    written: int


def kernels(text: str) -> Iterator[Kernel]:
    bodies = hlo.computations(text)
    for instruction in bodies[""].values():
        if instruction.opcode not in hlo.FREE:
            yield Kernel(instruction.label, _kind(instruction.label), *hlo.traffic(instruction, bodies[""], bodies))


def _kind(label: str) -> str:
    if label.startswith(("fp8_gemm", "__cublas")) or "gemm_fusion" in label:
        return "gemm"
    if "cudnn" in label or label.startswith("fp8_attention"):
        return "attention"
    # It returns at once, on a flag, unless the history was wrong.
    return "idle" if label.startswith("fp8_requantize") else "other"
