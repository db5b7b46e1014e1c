"""What the two Pallas backends share: padding to whole tiles, and the layouts of scales and statistics."""

import abc
import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from pallas_kernels.blocks import PER_ROW, PER_TENSOR, SCALE_BLOCK, Block
from pallas_kernels.formula import Read
from pallas_kernels.plans import BLOCK_1X128, BLOCK_128X128, TILE, CastPlan, CastResults, GemmPlan, GemmScales, Tiles
from pallas_kernels.prologues import Aligned, Chain, Plain, Prologue, parts_of

from .._gpus import tuning
from .._gpus.candidates import CUBLASLT
from .._quant import formats
from .._quant.blocks import spread
from .._quant.descriptors import Cast, Gemm
from .._quant.operand import Operand
from .._quant.qarray import QArray
from . import cublaslt
from .base import Backend, Request

_BLOCKS = (PER_TENSOR, PER_ROW, BLOCK_1X128, BLOCK_128X128)
_HIGH_PRECISION = tuple(map(jnp.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class KernelBackend(Backend):
    """It takes matrices of any shape that is not empty."""

    device_kind: str

    @abc.abstractmethod
    def why_not_here(self) -> str | None:
        """Why this device or this JAX cannot run the kernels."""

    @abc.abstractmethod
    def candidates(self, gemm: Gemm) -> list[Tiles]:
        """The ways to run this GEMM. The first is the default."""

    @abc.abstractmethod
    def launch_cast(self, source: Prologue, scales: dict[int, Array], plan: CastPlan) -> CastResults: ...

    @abc.abstractmethod
    def launch_gemm(self, *arrays: Array, plan: GemmPlan) -> Array: ...

    def why_not(self, request: Request) -> str | None:
        if reason := self.why_not_here():
            return reason
        for spec in request.specs:
            if spec.dtype not in formats.HOPPER_DTYPES:
                return f"NVIDIA's tensor cores have no {spec.dtype.name}"
            if spec.block not in _BLOCKS:
                return f"its kernels scale by tensor, row, 1×128 or 128×128, not by {spec.block[0]}×{spec.block[1]}"
        for dtype in request.dtypes:
            if dtype not in _HIGH_PRECISION:
                return f"its kernels read and write float32, bfloat16 and float16, not {dtype.name}"
        return None

    def amax(self, source: Prologue, *blocks: Block) -> list[Array]:
        if blocks == (PER_TENSOR,):
            statistics = self.launch_cast(self._padded(source), {}, CastPlan(block=PER_TENSOR)).statistics
            return [formats.amax(statistics[0]).reshape(1, 1)]
        of_tiles = self.launch_cast(self._padded(source), {}, CastPlan(block=PER_ROW, columnwise=True)).blocks
        amaxes = []
        for side, block in enumerate(blocks):
            of_rows = formats.amax(of_tiles[side], 0)[:, None] if block == PER_ROW else of_tiles[side].T
            amaxes.append(of_rows[: source.shape[side]])
        return amaxes

    def worth_timing(self, gemm: Gemm) -> list[Tiles]:
        """The candidates that the tuner tries."""
        return self.candidates(gemm)

    def tuned_tiles(self, gemm: Gemm) -> Tiles | None:
        return tuning.tuned_tiles(self, gemm)

    def _cast_with(self, cast: Cast, source: Prologue, scales: Sequence[Array]) -> Operand:
        plan = plan_of(cast, PER_TENSOR if cast.blocks[0] == PER_TENSOR else PER_ROW)

        def laid_out(side: int) -> Array:
            if plan.block == PER_TENSOR:
                return scales[side].reshape(1)
            if cast.blocks[side] == BLOCK_1X128:
                return pad_to_tiles(scales[side].T, 1, value=1)
            return pad_to_tiles(jnp.broadcast_to(scales[side][:, 0], source.shape[side]), 0, value=1)

        results = self.launch_cast(self._padded(source), {side: laid_out(side) for side in plan.orientations}, plan)
        return operand_of(results, cast, source, scales)

    def _cast_blocks(self, cast: Cast, source: Prologue) -> Operand:
        results = self.launch_cast(self._padded(source), {}, plan_of(cast, cast.spec.block))
        # Scales stay in the kernel's layout until the GEMM: XLA cancels this transpose against that in `gemm_scales`.
        scales = {side: x.T[: source.shape[side] : cast.spec.block[0]] for side, x in results.blocks.items()}
        return operand_of(results, cast, source, scales)

    def _product(self, gemm: Gemm, a: QArray, b: QArray, offsets: Array | None, tiles: Tiles | None) -> Array:
        if (plan := self._gemm_plan(gemm, tiles)).tiles == CUBLASLT:
            default = functools.partial(self._product, gemm, offsets=None, tiles=self.candidates(gemm)[0])
            return cublaslt.product(gemm, a, b, default)
        data = self._pad_rows(pad_to_tiles(a.data, 1)), pad_to_tiles(b.data, 0, 1)
        y = self.launch_gemm(*data, *gemm_scales(gemm.scales, a, b), plan=plan)
        return y[: gemm.m, : gemm.n]

    def _gemm_plan(self, gemm: Gemm, tiles: Tiles | None) -> GemmPlan:
        tiles = tiles or self.tuned_tiles(gemm) or self.candidates(gemm)[0]
        return gemm.plan(tiles)

    def _pad_rows(self, x: Array) -> Array:
        """Pads to a number of rows that the kernels can read."""
        return pad_to_tiles(x, 0)

    def _padded(self, source: Prologue) -> Prologue:
        """`source` with zeros below it and to its right."""
        if isinstance(source, Aligned):
            return dataclasses.replace(source, x=pad_to_tiles(source.x, 1))
        if isinstance(source, Chain):
            is_windowed = parts_of(source) > 1 or any(read.windows > 1 for read in source.formula.reads())
            gathers_fp8 = source.indices is None or source.arrays[0].dtype.itemsize == 1
            if gathers_fp8 and not (is_windowed and source.width % TILE):  # A window must start with a tile.
                return self._padded_chain(source)
        return Plain(self._pad_rows(pad_to_tiles(source.value(), 1)))

    def _padded_chain(self, chain: Chain) -> Chain:
        """A formula of zeros need not be zero, so a vector masks the padding on each side."""
        arrays, formula, (rows, _) = list(chain.arrays), chain.formula, chain.shape
        for index, kind in {read.array: read.kind for read in formula.reads()}.items():
            x = pad_to_tiles(arrays[index], 1 if kind in ("matrix", "column") else 0)
            arrays[index] = self._pad_rows(x) if kind == "matrix" and chain.indices is None else x
        if rows % TILE:
            formula = formula.masked(Read(len(arrays), "row"))
            arrays.append(pad_to_tiles(jnp.ones((rows, 1), jnp.float32), 0))
        if chain.width % TILE:
            formula = formula.masked(Read(len(arrays), "column"))
            arrays.append(pad_to_tiles(jnp.ones((1, chain.width), jnp.float32), 1))
        return dataclasses.replace(chain, arrays=tuple(arrays), formula=formula)


def pad_to_tiles(x: Array, *axes: int, value: int = 0, tile: int = TILE) -> Array:
    padding = [(0, -length % tile if axis in axes else 0) for axis, length in enumerate(x.shape)]
    return jnp.pad(x, padding, constant_values=jnp.asarray(value, x.dtype)) if any(map(max, padding)) else x


def plan_of(cast: Cast, block: Block) -> CastPlan:
    copied = {name: getattr(cast, name) for name in ("rowwise", "columnwise", "count", "sums", "row_sums")}
    return CastPlan(block=block, dtype=jnp.dtype(cast.spec.dtype), **copied)


def operand_of(
    results: CastResults, cast: Cast, source: Prologue, scales: Sequence[Array] | dict[int, Array]
) -> Operand:
    """What a cast kernel wrote, without its padding, and with the statistics of its tiles added up."""
    shape, statistics = source.shape, results.statistics
    copies = {
        side: QArray(data[: shape[side], : shape[1 - side]], scales[side], cast.blocks[side])
        for side, data in results.data.items()
    }
    return Operand(
        rowwise=copies.get(0),
        columnwise=copies.get(1),
        amax=None if statistics is None else formats.amax(statistics[0]),
        counts=statistics[1:].sum(1) if cast.count and statistics is not None else None,
        sums=results.sums.sum(0, keepdims=True)[:, : shape[1]] if cast.sums else None,
        row_sums=None if results.row_sums is None else results.row_sums.sum(0)[: shape[0], None],
    )


def gemm_scales(layout: GemmScales, a: QArray, b: QArray) -> tuple[Array, Array]:
    """The scales of both operands, as the GEMM kernels read them."""
    if layout is GemmScales.TENSOR:
        return a.scale.reshape(1), b.scale.reshape(1)
    steps = -(-a.data.shape[1] // SCALE_BLOCK) if layout.along_k else 1

    def by_step(x: QArray) -> Array:
        shape = x.data.shape[0], steps
        return pad_to_tiles(jnp.broadcast_to(spread(x.scale, (x.block[0], 1), shape), shape).T, 1)

    if layout is GemmScales.ROW:
        return by_step(a)[0], by_step(b)[0]
    if layout is GemmScales.BLOCK_1D1D:
        return by_step(a), by_step(b)
    return by_step(a), jnp.broadcast_to(b.scale, (-(-b.data.shape[0] // SCALE_BLOCK), steps))
