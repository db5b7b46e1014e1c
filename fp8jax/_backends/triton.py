"""The backend on our Pallas Triton kernels."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from pallas_kernels.blocks import PER_TENSOR
from pallas_kernels.plans import TILE, CastPlan, CastResults, GemmPlan, Redo, Tiles
from pallas_kernels.prologues import Prologue

from .._gpus.candidates import VARIANTS
from .._gpus.target import compute_capability
from .._quant import formats
from .._quant.descriptors import Cast, Gemm
from .._quant.operand import Operand
from .base import AllReduce, Request
from .kernels import KernelBackend, operand_of, plan_of


@dataclasses.dataclass(frozen=True, kw_only=True)
class Triton(KernelBackend):
    name: ClassVar[str] = "triton"

    def why_not_here(self) -> str | None:
        if not self.interpret and compute_capability(self.device_kind) not in ("8.9", "9.0"):
            return f"its kernels need a Hopper or an Ada GPU, and this is {self.device_kind}"
        return None

    def why_not(self, request: Request) -> str | None:
        missing = "attention" if request.is_attention else "grouped GEMM" if request.groups else None
        return super().why_not(request) or (missing and f"it has no {missing}")

    def candidates(self, gemm: Gemm) -> list[Tiles]:
        hopper = self.interpret or compute_capability(self.device_kind) == "9.0"
        stages = (4, 3, 5) if hopper else (3, 2)  # A stage is 32 KiB, and Ada has 99 KiB of shared memory.
        candidates = [
            Tiles(columns=TILE, stages=count, cluster=1, group=group) for count in stages for group in (8, 16)
        ]
        return [] if gemm.epilogue else candidates + VARIANTS["cublaslt"](gemm, candidates)

    def launch_cast(
        self, source: Prologue, scales: dict[int, Array], plan: CastPlan, redo: Redo | None = None
    ) -> CastResults:
        from pallas_kernels.triton.quantize import quantize

        return quantize(source.value(), scales, redo, plan=plan, interpret=self.interpret)

    def launch_gemm(self, *arrays: Array, plan: GemmPlan) -> Array:
        from pallas_kernels.triton.gemm import gemm

        return gemm(*arrays, plan=plan, interpret=self.interpret)

    def _cast_tensor(
        self, cast: Cast, source: Prologue, amax: Array | None, guess: Array | None, all_reduce: AllReduce | None
    ) -> Operand:
        """With only a guess, it casts at once. A second launch overwrites that cast if the guess was wrong."""
        if amax is not None or guess is None:
            return super()._cast_tensor(cast, source, amax, guess, all_reduce)
        plan, padded, scaling = plan_of(cast, PER_TENSOR), self._padded(source), cast.scaling
        first = self.launch_cast(padded, dict.fromkeys(plan.orientations, scaling.scale(None, guess).reshape(1)), plan)
        amax = formats.amax(first.statistics[0])
        amax = all_reduce(amax) if all_reduce else amax
        is_wrong, scale = scaling.is_wrong(amax, guess), scaling.scale(amax, guess)
        redo = is_wrong.astype(jnp.int32).reshape(1), first.data
        second = self.launch_cast(padded, dict.fromkeys(plan.orientations, scale.reshape(1)), plan, redo)
        results = first._replace(data=second.data, statistics=jnp.where(is_wrong, second.statistics, first.statistics))
        return dataclasses.replace(operand_of(results, cast, source, [scale.reshape(1, 1)] * 2), amax=amax)
