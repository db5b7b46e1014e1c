"""Other ways for the Mosaic backend to run one GEMM. None is a default: a measured tuning table switches it on."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.blocks import PER_TENSOR, SCALE_BLOCK, WHOLE
from pallas_kernels.plans import FEW_ROWS, TILE, GemmScales, Tiles

from .._quant import formats
from .._quant.qarray import QArray

CUBLASLT = Tiles(mainloop="cublaslt")
_PIPELINE_BYTES = 192 * 1024
_OVERLAPPED_STEPS = 2  # more would spill


class Gemm(NamedTuple):
    """`[m, k] @ [n, k].T`, with all that decides how it is best run."""

    m: int
    k: int
    n: int
    scales: GemmScales
    promote: bool
    dtypes: tuple[jnp.dtype, jnp.dtype]
    out_dtype: jnp.dtype

    @classmethod
    def of(cls, a: QArray, b: QArray, out_dtype: DTypeLike, promote: bool) -> "Gemm":
        # The coarsest layout that holds the scales of both operands.
        if a.block[1] == b.block[1] == WHOLE:
            scales = GemmScales.TENSOR if a.block == b.block == PER_TENSOR else GemmScales.ROW
        else:
            scales = GemmScales.BLOCK_1D1D if b.block[0] == 1 else GemmScales.BLOCK_1D2D
        (m, k), n, dtypes = a.shape, b.shape[-2], (a.data.dtype, b.data.dtype)
        return cls(m, k, n, scales, promote or scales.along_k, dtypes, jnp.dtype(out_dtype))


def stages_for(rows: int, columns: int) -> int:
    return _PIPELINE_BYTES // ((rows + columns) * SCALE_BLOCK)


def _split(interval: int, gemm: Gemm, plain: list[Tiles]) -> list[Tiles]:
    fits = gemm.promote and not gemm.scales.along_k
    return [dataclasses.replace(plain[0], mainloop="split", interval=interval)] if fits else []


def _pingpong(gemm: Gemm, plain: list[Tiles]) -> list[Tiles]:
    return [dataclasses.replace(plain[0], mainloop="pingpong")] if gemm.promote else []


def _overlapped(gemm: Gemm, plain: list[Tiles]) -> list[Tiles]:
    narrow = next(tiles for tiles in plain if tiles.columns == TILE)
    return [dataclasses.replace(narrow, mainloop="overlapped", interval=_OVERLAPPED_STEPS)] if gemm.promote else []


def _few_rows(gemm: Gemm, plain: list[Tiles]) -> list[Tiles]:
    """Decoding is bound by reading `b`, and narrow tiles let every SM read its share."""
    widths = (32, 64, 128) if gemm.m <= FEW_ROWS else ()
    return [Tiles(columns, stages_for(FEW_ROWS, columns), cluster=1, group=1, rows=FEW_ROWS) for columns in widths]


def _cublaslt(gemm: Gemm, plain: list[Tiles]) -> list[Tiles]:
    return [CUBLASLT] if gemm.scales is GemmScales.TENSOR and formats.E4M3 in gemm.dtypes else []


VARIANTS: dict[str, Callable[[Gemm, list[Tiles]], list[Tiles]]] = {
    **{f"split-{interval}": functools.partial(_split, interval) for interval in (2, 4, 8)},
    "pingpong": _pingpong,
    "overlapped": _overlapped,
    "few-rows": _few_rows,
    "cublaslt": _cublaslt,
}
"""Each gives its candidates for a GEMM, if any, from the plain mainloop's."""


def variant_of(tiles: Tiles) -> str:
    """Its name in `VARIANTS`, or "plain"."""
    if tiles.rows == FEW_ROWS:
        return "few-rows"
    return f"split-{tiles.interval}" if tiles.mainloop == "split" else tiles.mainloop


def first_of_each(candidates: list[Tiles]) -> list[Tiles]:
    """One for each variant."""
    firsts: dict[str, Tiles] = {}
    for tiles in candidates:
        firsts.setdefault(variant_of(tiles), tiles)
    return list(firsts.values())
