"""The backend on our Mosaic GPU kernels."""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.blocks import PER_ROW, PER_TENSOR
from pallas_kernels.plans import BLOCK_1X128, TILE, TMA_ROWS, CastPlan, CastResults, GemmPlan, Redo, Tiles, cast_grid
from pallas_kernels.prologues import Prologue

from .._quant import formats
from .._quant.launches import sum_rows
from .._quant.qarray import QArray, Quantized
from . import gpus, mosaic_grouped
from .kernels import KernelBackend, copies_of, padded, quantized
from .per_tensor import TensorCast
from .variants import VARIANTS, Gemm, stages_for

_INTERPRETED_SMS = 2
_FEW_TILES = 128  # Up to here, every CTA of a cast reads all the tiles' amaxes: one for each thread.
_NARROW_TILE_COST = 0.6  # of a wide tile's time: half the work, with more traffic for each operation


@dataclasses.dataclass(frozen=True)
class Mosaic(KernelBackend):
    name: ClassVar[str] = "mosaic"

    def why_not_here(self) -> str | None:
        if jax.__version_info__ < (0, 11, 2):
            return f"Mosaic GPU kernels need JAX 0.11.2 or newer, and so Python 3.12; this is JAX {jax.__version__}"
        if not self.interpret and gpus.compute_capability(self.device_kind) != "9.0":
            return f"its kernels need a Hopper GPU (H100, H200), and this is {self.device_kind}"
        return None

    @property
    def _sms(self) -> int:
        return _INTERPRETED_SMS if self.interpret else gpus.sm_count(self.device_kind)

    @property
    def machine(self) -> dict[str, Any]:
        return {"sms": self._sms, "interpret": self.interpret}

    def candidate_tiles(self, m: int, n: int) -> list[Tiles]:
        def waves(tiles: Tiles) -> float:
            rounds = -(-(m // TILE) * (n // tiles.columns) // self._sms)
            return rounds * (_NARROW_TILE_COST if tiles.columns == TILE else 1)

        fitting = [
            Tiles(columns, stages_for(TILE, columns), cluster, group)
            for columns in (2 * TILE, TILE)
            for cluster, group in ((2, 8), (2, 4), (2, 16), (1, 16))
            if n % columns == 0 and m % (TILE * cluster) == 0
        ]
        return sorted(fitting, key=waves)

    def candidates(self, gemm: Gemm) -> list[Tiles]:
        plain = super().candidates(gemm)
        return plain + [tiles for variant in VARIANTS.values() for tiles in variant(gemm, plain)]

    def pad_rows(self, x: Array) -> Array:
        return x if len(x) <= TMA_ROWS else padded(x, 0, multiple=TMA_ROWS)

    def run_cast(self, prologue: Prologue, scales: dict[int, Array], redo: Redo | None, plan: CastPlan) -> CastResults:
        from pallas_kernels.mosaic.quantize import quantize

        return _of_tiles(quantize(prologue, scales, redo, plan=plan, **self.machine), prologue)

    def quantize_tensor(
        self, prologue: Prologue, cast: TensorCast, amax: Array | None, guess: Array | None
    ) -> Quantized:
        """The kernels work the scale out themselves, so that little or nothing is launched between them."""
        from pallas_kernels.mosaic import per_tensor
        from pallas_kernels.mosaic.quantize import quantize

        if math.prod(prologue.shape) >= 2**31:  # The counts are added as int32.
            return super().quantize_tensor(prologue, cast, amax, guess)
        tiled, guess = self.tiled(prologue), None if guess is None else guess.reshape(1)
        plan = CastPlan(PER_TENSOR, cast.scaling.dtype, cast.rowwise, cast.columnwise, cast.count)
        options = {"plan": plan, "scaling": cast.scaling, **self.machine}

        def amaxes(found: CastResults, most: float) -> Array:
            if cast.agree is None and found.statistics.shape[1] <= most:
                return found.statistics
            amax = formats.amax(_of_tiles(found, tiled).statistics[0])
            return (cast.agree(amax) if cast.agree else amax).reshape(1)

        if amax is None and guess is not None:
            first, summary = per_tensor.quantize(tiled, None, guess, **options)
            results, summary = per_tensor.settle(tiled, amaxes(first, math.inf), guess, first, summary, **options)
            counts = None if summary.counts is None else summary.counts.astype(jnp.float32)
        else:
            if amax is None:
                known = amaxes(quantize(tiled, {}, None, plan=CastPlan(PER_TENSOR), **self.machine), _FEW_TILES)
            else:
                known = amax.reshape(1)
            results, summary = per_tensor.quantize(tiled, known, guess, **options)
            counts = sum_rows(_of_tiles(results, tiled).statistics[1:]) if cast.count else None
        scales = dict.fromkeys(plan.orientations, summary.scale.reshape(1, 1))
        return Quantized(*copies_of(results, prologue.shape, scales, plan), summary.amax.reshape(()), counts)

    def run_gemm(self, *arrays: Array, plan: GemmPlan) -> Array:
        from pallas_kernels.mosaic.gemm import gemm

        return gemm(*arrays, plan=plan, **self.machine)

    def tile_amax(self, prologue: Prologue) -> tuple[Array, Array]:
        found = self.run_cast(self.tiled(prologue), {}, None, CastPlan(PER_ROW, columnwise=True)).blocks
        return formats.amax(found[0], 0)[:, None], found[1].T[: prologue.shape[1]]

    def quantize_tiles(
        self, prologue: Prologue, dtype: DTypeLike, scale: Array | None, scale_t: Array | None, *, count: bool
    ) -> Quantized:
        scales = {side: given for side, given in enumerate((scale, scale_t)) if given is not None}
        plan = CastPlan(PER_ROW, jnp.dtype(dtype), 0 in scales, 1 in scales, count)
        laid_out = {side: padded(given.T, 1, value=1) if side else given[:, 0] for side, given in scales.items()}
        made = quantized(self.run_cast(self.tiled(prologue), laid_out, None, plan), prologue.shape, scales, plan)
        return made._replace(columnwise=made.columnwise and dataclasses.replace(made.columnwise, block=BLOCK_1X128))

    def gemm_along_m(self, a: QArray, b: QArray, offsets: Array, *, out_dtype: DTypeLike, promote: bool) -> Array:
        return mosaic_grouped.along_m(a, b, offsets, out_dtype, promote, **self.machine)

    def gemm_along_k(
        self, a: QArray, b: QArray, offsets: Array, *, out_dtype: DTypeLike, promote: bool, per_group: bool
    ) -> Array:
        return mosaic_grouped.along_k(a, b, offsets, out_dtype, promote, per_group, **self.machine)


def _of_tiles(results: CastResults, prologue: Prologue) -> CastResults:
    """Without the padding of its statistics."""
    tiles = math.prod(cast_grid(prologue))
    return results if results.statistics is None else results._replace(statistics=results.statistics[:, :tiles])
