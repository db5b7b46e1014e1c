"""The ways in which the Mosaic backend can run one GEMM. Only a measured tuning table picks any but the first."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp

from pallas_kernels import cost
from pallas_kernels.blocks import SCALE_BLOCK
from pallas_kernels.epilogues import Accumulate, SquaredNorm, SwiGLUAmax, SwiGLUCast, SwiGLUGradAmax
from pallas_kernels.plans import FEW_ROWS, TILE, GemmScales, Tiles, whole_tiles_of

from .._quant import formats
from .._quant.descriptors import Gemm
from .._quant.recipes import LONGEST_RUN

CUBLASLT = Tiles(mainloop="cublaslt")
EPILOGUES = (SwiGLUAmax.name, SwiGLUGradAmax.name, SwiGLUCast.name, Accumulate.name, SquaredNorm.name)
SPLIT_STEPS = LONGEST_RUN // SCALE_BLOCK
_TAKE_EPILOGUES = ("plain", "split", "pingpong")
_PIPELINE_BYTES = 192 * 1024
_OVERLAPPED_STEPS = 2  # more would spill
_SLOWEST_WORTH_TIMING = 1.25  # times the estimate of the default


def mosaic_candidates(gemm: Gemm, sms: int) -> list[Tiles]:
    """The default comes first. The list is empty if the GEMM's epilogue cannot be fused."""
    if gemm.groups:
        return _grouped(gemm)
    plain = _plain(gemm, sms)
    candidates = plain + [tiles for variant in VARIANTS.values() for tiles in variant(gemm, plain)]
    if gemm.epilogue is None:
        return candidates
    return (
        [tiles for tiles in candidates if tiles.mainloop in _TAKE_EPILOGUES and tiles.rows == TILE]
        if _takes_epilogue(gemm)
        else []
    )


def variant_of(tiles: Tiles) -> str:
    """The name in `VARIANTS`, or "plain"."""
    if tiles.rows == FEW_ROWS:
        return "few-rows"
    return f"split-{tiles.interval}" if tiles.mainloop == "split" else tiles.mainloop


def work_of(gemm: Gemm, tiles: Tiles, sms: int) -> cost.Work:
    work = cost.gemm_work(gemm.plan(tiles), gemm.m, gemm.k, gemm.n, sms)
    if gemm.groups:
        padded = gemm.plan(tiles).grouped_rows / (gemm.k if gemm.groups_along_k else gemm.m)
        return dataclasses.replace(work, kind="grouped", flops=work.flops * padded, efficiency=1)
    if tiles == CUBLASLT:
        return dataclasses.replace(work, kind=f"cublaslt {'promoted' if gemm.promote else 'fast'}", efficiency=1)
    return work


def worth_timing(gemm: Gemm, candidates: list[Tiles], sms: int) -> list[Tiles]:
    """The first of each mainloop and width, unless its estimate is far above the default's."""
    firsts: dict[tuple[str, int], Tiles] = {}
    for tiles in candidates:
        firsts.setdefault((variant_of(tiles), tiles.columns), tiles)
    # Where the sums may be split, the mainloops that only hide a promotion at every step cannot win.
    has_split = any(tiles.mainloop == "split" for tiles in candidates)
    limit = work_of(gemm, candidates[0], sms).seconds() * _SLOWEST_WORTH_TIMING if candidates else 0
    return [
        tiles
        for tiles in firsts.values()
        if work_of(gemm, tiles, sms).seconds() <= limit
        and not (has_split and tiles.mainloop in ("pingpong", "overlapped"))
    ]


def _stages(rows: int, columns: int) -> int:
    return _PIPELINE_BYTES // ((rows + columns) * SCALE_BLOCK)


def _fitting(gemm: Gemm, orders: tuple[tuple[int, int], ...]) -> list[Tiles]:
    """Wide and then narrow tiles, in each `(cluster, group)` of `orders` that divides the padded result."""
    return [
        Tiles(columns=columns, stages=_stages(TILE, columns), cluster=cluster, group=group)
        for columns in (2 * TILE, TILE)
        for cluster, group in orders
        if whole_tiles_of(gemm.n) % columns == 0 and whole_tiles_of(gemm.m) % (TILE * cluster) == 0
    ]


def _plain(gemm: Gemm, sms: int) -> list[Tiles]:
    return sorted(_fitting(gemm, ((2, 8), (2, 4), (2, 16), (1, 16))), key=lambda x: -work_of(gemm, x, sms).efficiency)


def _grouped(gemm: Gemm) -> list[Tiles]:
    """A cluster shares its loads of `b`. Along m, two tiles of rows may belong to groups with different `b`."""
    return _fitting(gemm, ((2, 8), (1, 8), (1, 16)) if gemm.groups_along_k else ((1, 8), (1, 4), (1, 16)))


def _takes_epilogue(gemm: Gemm) -> bool:
    """Padding would cost the pass that the epilogue saves."""
    if gemm.epilogue in (Accumulate.name, SquaredNorm.name):
        has_room = gemm.epilogue == Accumulate.name or not gemm.scales.along_k  # A reduction takes shared memory.
        return has_room and gemm.out_dtype == jnp.float32 and gemm.m % TILE == gemm.n % TILE == 0
    if gemm.epilogue == SwiGLUCast.name:  # Its stores have no bounds, its counts 32 bits, and it needs spare registers.
        is_whole = gemm.m % TILE == gemm.n % (2 * TILE) == 0 and gemm.m * gemm.n < 2**32
        return gemm.scales is GemmScales.TENSOR and is_whole and not gemm.promote
    return gemm.scales is GemmScales.TENSOR and gemm.n % (TILE * (2 if gemm.epilogue == SwiGLUAmax.name else 1)) == 0


def _split(gemm: Gemm, plain: list[Tiles]) -> list[Tiles]:
    fits = gemm.promote and gemm.may_split and not gemm.scales.along_k
    return [dataclasses.replace(plain[0], mainloop="split", interval=SPLIT_STEPS)] if fits else []


def _pingpong(gemm: Gemm, plain: list[Tiles]) -> list[Tiles]:
    return [dataclasses.replace(plain[0], mainloop="pingpong")] if gemm.promote else []


def _overlapped(gemm: Gemm, plain: list[Tiles]) -> list[Tiles]:
    narrow = next(tiles for tiles in plain if tiles.columns == TILE)
    return [dataclasses.replace(narrow, mainloop="overlapped", interval=_OVERLAPPED_STEPS)] if gemm.promote else []


def _few_rows(gemm: Gemm, plain: list[Tiles]) -> list[Tiles]:
    """Decoding is bound by reading `b`, and narrow tiles let every SM read its share."""
    widths = (32, 64, 128) if gemm.m <= FEW_ROWS else ()
    return [Tiles(rows=FEW_ROWS, columns=n, stages=_stages(FEW_ROWS, n), cluster=1, group=1) for n in widths]


def _cublaslt(gemm: Gemm, plain: list[Tiles]) -> list[Tiles]:
    return [CUBLASLT] if gemm.scales is GemmScales.TENSOR and formats.E4M3 in gemm.dtypes else []


VARIANTS: dict[str, Callable[[Gemm, list[Tiles]], list[Tiles]]] = {
    f"split-{SPLIT_STEPS}": _split,
    "pingpong": _pingpong,
    "overlapped": _overlapped,
    "few-rows": _few_rows,
    "cublaslt": _cublaslt,
}
"""Each function gives a variant's candidates for a dense GEMM, from the candidates of the plain mainloop."""
