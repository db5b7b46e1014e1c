"""The backend on our Mosaic GPU kernels. They are imported when first used, since older releases of JAX cannot."""

import dataclasses
import math
from typing import ClassVar, Self, TypedDict

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.blocks import GROUP_ROWS, PER_TENSOR
from pallas_kernels.epilogues import Accumulate, FusedEpilogue, SquaredNorm, SwiGLUAmax, SwiGLUCast, SwiGLUGradAmax
from pallas_kernels.formula import round_to
from pallas_kernels.plans import (
    SHARED_ROUNDS,
    TILE,
    TMA_ROWS,
    CastPlan,
    CastResults,
    GemmPlan,
    GemmScales,
    Tiles,
    cast_grid,
)
from pallas_kernels.prologues import Plain, Prologue

from .._gpus.candidates import CUBLASLT, mosaic_candidates, worth_timing
from .._gpus.target import compute_capability, sm_count
from .._quant import formats
from .._quant.descriptors import Cast, Gemm
from .._quant.launches import sum_rows
from .._quant.operand import Operand
from .._quant.qarray import QArray, rows_of
from . import mosaic_attention
from .base import AllReduce, Product
from .kernels import KernelBackend, gemm_scales, operand_of, pad_to_tiles, plan_of
from .xla_attention import Attended, Attention, AttentionGradients, Masks

_INTERPRETED_SMS = 2
_FEW_TILES = 128  # Up to here, every CTA of a cast reads all the tiles' amaxes: one for each thread.
_LARGE = 2**24  # From here on, a pass over a matrix costs more than the further launches of XLA's reduction.
_MOST_COUNTED = 2**31  # `settle` adds up its counts as int32.


class _Machine(TypedDict):
    sms: int
    interpret: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mosaic(KernelBackend):
    rounds: int = 1  # of each GEMM's CTAs
    name: ClassVar[str] = "mosaic"

    def beside_collectives(self) -> Self:
        return dataclasses.replace(self, rounds=SHARED_ROUNDS)

    def why_not_here(self) -> str | None:
        if jax.__version_info__ < (0, 11, 2):
            return f"Mosaic GPU kernels need JAX 0.11.2 or newer, and so Python 3.12; this is JAX {jax.__version__}"
        if not self.interpret and compute_capability(self.device_kind) != "9.0":
            return f"its kernels need a Hopper GPU (H100, H200), and this is {self.device_kind}"
        return None

    def candidates(self, gemm: Gemm) -> list[Tiles]:
        return mosaic_candidates(gemm, self._machine["sms"])

    def worth_timing(self, gemm: Gemm) -> list[Tiles]:
        return worth_timing(gemm, self.candidates(gemm), self._machine["sms"])

    def launch_cast(self, source: Prologue, scales: dict[int, Array], plan: CastPlan) -> CastResults:
        from pallas_kernels.mosaic.quantize import quantize

        return _unpadded(quantize(source, scales, plan=plan, **self._machine), source)

    def launch_gemm(self, *arrays: Array, plan: GemmPlan) -> Array:
        from pallas_kernels.mosaic.gemm import gemm

        return gemm(*arrays, plan=plan, **self._machine)

    def gemm(
        self,
        gemm: Gemm,
        a: QArray,
        b: QArray,
        offsets: Array | None = None,
        epilogue: FusedEpilogue | None = None,
        *,
        tiles: Tiles | None = None,
        all_reduce: AllReduce | None = None,
    ) -> Product:
        """An epilogue is fused only where `tiles` or the tuning table says how. Elsewhere it is a second pass.

        A grouped GEMM fuses it wherever the shapes allow.
        """
        if offsets is not None and isinstance(epilogue, SwiGLUAmax | SwiGLUGradAmax):
            plain = dataclasses.replace(gemm, epilogue=None)
            if gemm.scales is GemmScales.ROW and gemm.n % (TILE * (1 + isinstance(epilogue, SwiGLUAmax))) == 0:
                y, amaxes = self._along_m(self._gemm_plan(plain, tiles), a, b, offsets, epilogue)
                return y, round_to(formats.amax(amaxes, 0), gemm.out_dtype).astype(jnp.float32)[:, None]
        if offsets is not None and isinstance(epilogue, Accumulate) and not (a.shape[0] % TILE or b.shape[0] % TILE):
            return self._along_k(
                self._gemm_plan(dataclasses.replace(gemm, epilogue=None), tiles), a, b, offsets, epilogue
            )
        if epilogue is None or gemm.groups or not (tiles := tiles or self.tuned_tiles(gemm)):
            return super().gemm(gemm, a, b, offsets, epilogue, tiles=tiles, all_reduce=all_reduce)
        from pallas_kernels.mosaic.gemm import fused_gemm

        if isinstance(epilogue, SwiGLUGradAmax):
            epilogue = dataclasses.replace(epilogue, gate_up=self._pad_rows(epilogue.gate_up))
        if isinstance(epilogue, SwiGLUCast):
            epilogue = dataclasses.replace(epilogue, guess=epilogue.guess.reshape(1))
        arrays = self._pad_rows(pad_to_tiles(a.data, 1)), pad_to_tiles(b.data, 1), *gemm_scales(gemm.scales, a, b)
        results = fused_gemm(epilogue, *arrays, plan=self._gemm_plan(gemm, tiles), **self._machine)
        if isinstance(epilogue, Accumulate):
            return results
        y, statistics, data = results
        if isinstance(epilogue, SwiGLUCast):
            return y, self._settled(epilogue, y, statistics, data, all_reduce)
        if isinstance(epilogue, SquaredNorm):
            return y, statistics.sum()
        # Rounding keeps the order of values, so only the largest needs it.
        return y[: gemm.m], round_to(formats.amax(statistics), gemm.out_dtype).astype(jnp.float32)

    def unquantized_gemm(
        self, gemm: Gemm, a: Array, b: Array, offsets: Array, precision: jax.lax.Precision | None = None
    ) -> Array:
        from pallas_kernels.mosaic.grouped_gemm import along_k, along_m

        plan = self._gemm_plan(gemm, next(tiles for tiles in self.candidates(gemm) if tiles.cluster == 1))
        if gemm.groups_along_k:
            arrays = pad_to_tiles(a, 0, 1)[None], pad_to_tiles(b, 0, 1)[None], None, None
            return along_k(offsets, None, *arrays, plan=plan, **self._machine)[:, : gemm.m, : gemm.n]
        arrays = pad_to_tiles(a, 1)[None], pad_to_tiles(b, 1, 2), None, None
        return along_m(offsets, None, *arrays, plan=plan, **self._machine)[0][:, : gemm.n]

    def gemm_of_rows(self, gemm: Gemm, a: QArray, b: QArray, rows: range) -> Product:
        """The kernel reads the rows where they are. XLA would copy them first."""
        from pallas_kernels.mosaic.gemm import gemm as launch

        if (plan := self._gemm_plan(gemm, None)).tiles == CUBLASLT or gemm.n % TILE:
            return super().gemm_of_rows(gemm, a, b, rows)
        data = self._pad_rows(pad_to_tiles(a.data, 1)), pad_to_tiles(b.data, 1)
        # The barrier keeps XLA from wrapping the kernel in a fusion with the slice of its scales.
        scales = jax.lax.optimization_barrier(gemm_scales(gemm.scales, a, rows_of(b, rows)))
        return launch(*data, *scales, plan=plan, b_rows=rows, **self._machine)[: gemm.m]

    def attention(self, attention: Attention, q: Array, k: QArray, v: QArray, masks: Masks) -> Attended:
        return mosaic_attention.forward(attention, q, k, v, self.interpret)

    def attention_gradients(
        self, attention: Attention, attended: Attended, k: QArray, v: QArray, masks: Masks, dy: Array
    ) -> AttentionGradients:
        return mosaic_attention.backward(attention, attended, k, v, dy, self.interpret)

    @property
    def _machine(self) -> _Machine:
        return {"sms": _INTERPRETED_SMS if self.interpret else sm_count(self.device_kind), "interpret": self.interpret}

    def _gemm_plan(self, gemm: Gemm, tiles: Tiles | None) -> GemmPlan:
        return super()._gemm_plan(gemm, tiles)._replace(rounds=self.rounds)

    def _pad_rows(self, x: Array) -> Array:
        return x if len(x) <= TMA_ROWS else pad_to_tiles(x, 0, tile=TMA_ROWS)

    def _cast_tensor(
        self, cast: Cast, source: Prologue, amax: Array | None, guess: Array | None, all_reduce: AllReduce | None
    ) -> Operand:
        """The kernels compute the scale themselves, so that XLA launches little or nothing between them."""
        from pallas_kernels.mosaic import per_tensor
        from pallas_kernels.mosaic.quantize import quantize

        padded, guess = self._padded(source), None if guess is None else guess.reshape(1)
        options = {"plan": plan_of(cast, PER_TENSOR), "scaling": cast.scaling, **self._machine}

        def amaxes(earlier: CastResults, most_tiles: float) -> Array:
            """What the next kernel reads: the amax of each tile, or the amax of all shards."""
            if all_reduce is None and earlier.statistics.shape[1] <= most_tiles:
                return earlier.statistics
            amax = formats.amax(_unpadded(earlier, padded).statistics[0])
            return (all_reduce(amax) if all_reduce else amax).reshape(1)

        if amax is None and guess is not None and math.prod(source.shape) < _MOST_COUNTED:
            first, summary = per_tensor.quantize(padded, None, guess, **options)
            results, summary = per_tensor.settle(padded, amaxes(first, math.inf), guess, first, summary, **options)
            results = results._replace(sums=first.sums, row_sums=first.row_sums)
            counts = None if summary.counts is None else summary.counts.astype(jnp.float32)
        else:
            if amax is None and cast.is_gradient and isinstance(source, Plain) and source.x.size >= _LARGE:
                # By columns first, as a norm's gain gets its gradient, so that XLA does both in one kernel. XLA may
                # skip the matrix's rounding there, and rounding keeps the order of values.
                amax = round_to(formats.amax(formats.amax(source.x, 0)), source.dtype).astype(jnp.float32)
                amax = all_reduce(amax) if all_reduce else amax
            elif amax is None:
                amax = amaxes(quantize(padded, {}, plan=CastPlan(block=PER_TENSOR), **self._machine), _FEW_TILES)
            results, summary = per_tensor.quantize(padded, jnp.atleast_1d(amax), guess, **options)
            counts = sum_rows(_unpadded(results, padded).statistics[1:]) if cast.count else None
        copies = operand_of(results._replace(statistics=None), cast, source, [summary.scale.reshape(1, 1)] * 2)
        return dataclasses.replace(copies, amax=summary.amax.reshape(()), counts=counts)

    def _settled(
        self, epilogue: SwiGLUCast, y: Array, statistics: Array, data: Array, all_reduce: AllReduce | None
    ) -> Operand:
        """The GEMM's cast, or a second one if the guess was wrong. The columnwise copy has the same bytes."""
        from pallas_kernels.mosaic import per_tensor
        from pallas_kernels.mosaic.quantize import padded_length

        source, amax = epilogue.source(y), formats.amax(statistics[0])
        cast = dataclasses.replace(Cast.after_gemm(epilogue.scaling), columnwise=False)
        # `settle` adds up the counts of a cast's tiles, so the first tile gets them all.
        others = padded_length(math.prod(cast_grid(source))) - 1
        first = CastResults({0: data}, {}, jnp.pad(statistics.sum(1, keepdims=True), [(0, 0), (0, others)]))
        results, summary = per_tensor.settle(
            source,
            (all_reduce(amax) if all_reduce else amax).reshape(1),
            epilogue.guess,
            first,
            per_tensor.Summary(counts=jnp.zeros(3, jnp.int32)),
            plan=plan_of(cast, PER_TENSOR),
            scaling=epilogue.scaling,
            **self._machine,
        )
        rowwise, columnwise = (
            QArray(x, summary.scale.reshape(1, 1), PER_TENSOR) for x in (results.data[0], results.data[0].T)
        )
        counts = summary.counts.astype(jnp.float32)
        return Operand(rowwise=rowwise, columnwise=columnwise, amax=summary.amax.reshape(()), counts=counts)

    def _product(self, gemm: Gemm, a: QArray, b: QArray, offsets: Array | None, tiles: Tiles | None) -> Array:
        if offsets is None:
            return super()._product(gemm, a, b, None, tiles)
        plan = self._gemm_plan(gemm, tiles)
        return self._along_k(plan, a, b, offsets) if gemm.groups_along_k else self._along_m(plan, a, b, offsets)[0]

    def _along_m(
        self, plan: GemmPlan, a: QArray, b: QArray, offsets: Array, epilogue: SwiGLUAmax | SwiGLUGradAmax | None = None
    ) -> tuple[Array, Array]:
        from pallas_kernels.mosaic.grouped_gemm import along_m

        a_scale, b_scale = jax.vmap(lambda b: gemm_scales(plan.scales, a, b), out_axes=(None, 0))(b)
        arrays = pad_to_tiles(a.data, 1)[None], pad_to_tiles(b.data, 1, 2), a_scale[None], b_scale
        y, amaxes = along_m(offsets, epilogue, *arrays, plan=plan, **self._machine)
        return y[:, : b.shape[1]], amaxes

    def _along_k(
        self, plan: GemmPlan, a: QArray, b: QArray, offsets: Array, epilogue: Accumulate | None = None
    ) -> Array:
        from pallas_kernels.mosaic.grouped_gemm import along_k

        def by_group(x: QArray) -> Array:
            """All tiles of a group have the same scales, so the epilogue applies those of its first tile."""
            scales = x.scale.T if x.block == PER_TENSOR else x.scale.T.at[offsets[:-1] // GROUP_ROWS].get(mode="clip")
            return pad_to_tiles(jnp.broadcast_to(scales, (len(scales), len(x.data))), 1)

        if plan.scales is GemmScales.ROW:
            scales = [by_group(a), by_group(b)]
        else:
            scales = [scale[None] for scale in gemm_scales(plan.scales, a, b)]
        arrays = pad_to_tiles(a.data, 0)[None], pad_to_tiles(b.data, 0)[None], *scales
        return along_k(offsets, epilogue, *arrays, plan=plan, **self._machine)[..., : a.shape[0], : b.shape[0]]


def _unpadded(results: CastResults, source: Prologue) -> CastResults:
    """`results` with one column of statistics for each tile."""
    tiles = math.prod(cast_grid(source))
    return results if results.statistics is None else results._replace(statistics=results.statistics[:, :tiles])
