"""The Mosaic GEMM with a fused epilogue. Like a variant, it runs only where a measured tuning table says so."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.epilogues import Accumulate, FusedEpilogue, SwiGLUAmax, SwiGLUGradAmax
from pallas_kernels.plans import TILE, GemmPlan, GemmScales, Tiles
from pallas_kernels.prologues import round_to

from .._quant import formats
from .._quant.qarray import QArray
from . import Backend, tuning
from .kernels import gemm_scales, padded
from .mosaic import Mosaic
from .variants import Gemm, variant_of

EPILOGUES = tuple(kind.name for kind in (SwiGLUAmax, SwiGLUGradAmax, Accumulate))
_MAINLOOPS = ("plain", "split-2", "pingpong")


def candidates(backend: Mosaic, gemm: Gemm, epilogue: str) -> list[Tiles]:
    """None, if the epilogue does not suit this GEMM. Padding would cost the pass that it saves."""
    if epilogue == Accumulate.name:
        fits = gemm.out_dtype == jnp.float32 and gemm.m % TILE == gemm.n % TILE == 0
    else:
        fits = gemm.scales is GemmScales.TENSOR and gemm.n % (TILE * (2 if epilogue == SwiGLUAmax.name else 1)) == 0
    return [tiles for tiles in backend.candidates(gemm) if variant_of(tiles) in _MAINLOOPS] if fits else []


def tuned_tiles(backend: Mosaic, gemm: Gemm, epilogue: str) -> Tiles | None:
    """None unless the table found the fused kernel faster than two passes."""
    table, key = tuning.table_for(backend.device_kind), tuning.epilogue_key(gemm, epilogue)
    if table is None or key not in table.tiles or not (offered := candidates(backend, gemm, epilogue)):
        return None
    if table.tiles[key] not in offered:
        return tuning.warn_of_tiles(key, table.tiles[key])
    return table.tiles[key]


def gemm(
    backend: Backend,
    a: QArray,
    b: QArray,
    epilogue: FusedEpilogue,
    *,
    out_dtype: DTypeLike,
    promote: bool,
    tiles: Tiles | None = None,
) -> Any:
    """`epilogue.after` the GEMM: in one kernel with `tiles` or those of the table, and else in two passes."""
    problem = Gemm.of(a, b, out_dtype, promote)
    if not isinstance(backend, Mosaic) or not (tiles := tiles or tuned_tiles(backend, problem, epilogue.name)):
        return epilogue.after(backend.gemm(a, b, out_dtype=out_dtype, promote=promote), backend.amax)
    from pallas_kernels.mosaic.gemm import fused_gemm

    if isinstance(epilogue, SwiGLUGradAmax):
        epilogue = dataclasses.replace(epilogue, gate_up=backend.pad_rows(epilogue.gate_up))
    operands = backend.pad_rows(padded(a.data, 1)), padded(b.data, 1), *gemm_scales(problem.scales, a, b)
    plan = GemmPlan(problem.scales, problem.promote, problem.out_dtype, tiles)
    results = fused_gemm(epilogue, *operands, plan=plan, **backend.machine)
    if isinstance(epilogue, Accumulate):
        return results
    # Rounding keeps order, so only the largest value is rounded.
    return results[0][: problem.m], round_to(formats.amax(results[1]), out_dtype).astype(jnp.float32)
