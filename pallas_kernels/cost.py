"""The cost model: how long a kernel takes, and how long a sequence of kernels does.

`estimate`, `explain`, `plan`, the choice of tiles and the hints to XLA's scheduler all read it.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from .gpus import H100_RATES, Rate
from .plans import TILE, CastPlan, GemmPlan, GemmScales
from .prologues import Chain, Prologue

Rates = Mapping[str, Rate]
CONSTANTS = ("launch", "pause")
ATTRIBUTE = "fp8jax_work"
"""The attribute by which one of our kernels states its `Work` in a compiled program."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Work:
    """What one launch of a kernel does. With FLOPs, `kind` names a rate of FLOPs, and without, a rate of bytes."""

    kind: str
    flops: float = 0
    bytes: float = 0
    efficiency: float = 1  # the share of its rate that a GEMM's tiles let it reach

    def seconds(self, rates: Rates = H100_RATES) -> float:
        if not self.flops:
            return rates["launch"].value + self.bytes / rates[self.kind].value
        multiplying = self.flops / self.efficiency / rates[self.kind].value
        return rates["launch"].value + max(multiplying, self.bytes / rates["amax"].value)

    def __str__(self) -> str:
        return f"{self.kind}:{self.flops:.6g}:{self.bytes:.6g}:{self.efficiency:.4g}"

    @classmethod
    def parse(cls, text: str) -> Self:
        kind, flops, moved, efficiency = text.split(":")
        return cls(kind=kind, flops=float(flops), bytes=float(moved), efficiency=float(efficiency))


def seconds_by_work(program: Mapping[Work, float], rates: Rates = H100_RATES) -> dict[Work, float]:
    """The time that each kernel takes in all, if the program launches it so many times.

    Tensor cores run at the GPU's power limit. Memory-bound kernels stay below it, and the GEMMs after them run faster.
    """
    alone = {work: count * work.seconds(rates) for work, count in program.items()}
    multiplying = sum(seconds for work, seconds in alone.items() if work.flops)
    moving = sum(alone.values()) - multiplying
    speed = 1 + rates["pause"].value * moving / (moving + multiplying or 1)
    return {work: seconds / speed if work.flops else seconds for work, seconds in alone.items()}


def total_seconds(program: Mapping[Work, float] | Iterable[Work], rates: Rates = H100_RATES) -> float:
    return sum(seconds_by_work(collections.Counter(program), rates).values())


def nbytes(arrays: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def sums_of(plan: GemmPlan) -> str:
    """How a GEMM sums, as its kernel's name says."""
    return "fast" if not plan.promote else "split" if plan.tiles.mainloop == "split" else "promoted"


def gemm_work(plan: GemmPlan, m: int, k: int, n: int, sms: int, count: int = 1) -> Work:
    """Of one launch of our Mosaic kernel for `count` products. It takes whole waves of one tile for each SM."""
    tiles, blocks = plan.tiles, {GemmScales.BLOCK_1D2D: "block", GemmScales.BLOCK_1D1D: "block wgrad"}
    waves = -(-count * -(-m // tiles.rows) * -(-n // tiles.columns) // sms)
    # Narrow tiles load more for each operation, which costs time once they fill the GPU.
    slowdown = 2 * H100_RATES["narrow tile"].value if tiles.columns <= TILE and waves > 1 else 1
    kind, flops = blocks.get(plan.scales) or sums_of(plan), 2 * count * m * k * n
    # Each further round of CTAs is assumed to cost as much as a launch.
    slowdown *= 1 + (min(plan.rounds, waves) - 1) * H100_RATES["launch"].value * H100_RATES[kind].value / flops
    return Work(
        kind=kind,
        flops=flops,
        bytes=count * ((m + n) * k + m * n * plan.out_dtype.itemsize),
        efficiency=count * m * n / (waves * sms * tiles.rows * tiles.columns * slowdown),
    )


def cast_work(plan: CastPlan, prologue: Prologue, moved_bytes: float) -> Work:
    # Three tiles in shared memory, or a long formula, take the rate of SwiGLU's gradient.
    formula = prologue.formula if isinstance(prologue, Chain) else None
    is_heavy = formula is not None and (len(formula.reads("matrix")) > 2 or len(formula.steps) > 20)
    kind = "gradient cast" if is_heavy else "counting cast" if plan.count else "cast"
    if isinstance(prologue, Chain) and prologue.indices is not None:  # Each row is read from memory again.
        kind, moved_bytes = "gathering cast", moved_bytes - nbytes(prologue.arrays[0]) + math.prod(prologue.shape)
    if isinstance(prologue, Chain) and prologue.in_use is not None:
        moved_bytes *= min(prologue.in_use.expected / prologue.shape[-2], 1)
    return Work(kind="amax" if plan.dtype is None else kind, bytes=moved_bytes)


def declared(work: Work) -> AbstractContextManager[Any]:
    """States the work of the kernel that is launched inside it, for `estimate` and XLA's latency-hiding scheduler.

    A `pl.CostEstimate` reaches neither.
    """
    return set_xla_metadata(latency_metadata=round(work.seconds() * 1e9), **{ATTRIBUTE: str(work)})
