"""Compiles each variant and fused epilogue of the Mosaic GEMM for an H100 at five shapes, and reads its SASS.

    python -m benchmarks.gemm_variants [VARIANT ...]

It needs no GPU. The exit status is 1 if one spills or has serialized `wgmma`.
"""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.record import record
from fp8jax import E4M3, QArray
from fp8jax._backends import fused_gemm
from fp8jax._backends.epilogue_search import example
from fp8jax._backends.mosaic import Mosaic
from fp8jax._backends.variants import Gemm, first_of_each, variant_of
from fp8jax._backends.vetting import CHECKED, SCALES
from fp8jax._quant.blocks import scale_shape
from pallas_kernels import h100
from pallas_kernels.epilogues import Accumulate, SwiGLUAmax

BACKEND = Mosaic(False, h100.KIND)
# M, K, N and the result: 8B's dgrad and wgrad, 1B's wgrad, then no cluster with odd steps, and a short K.
SHAPES = [
    (16384, 28672, 4096, jnp.bfloat16),
    (4096, 16384, 14336, jnp.float32),
    (2048, 32768, 3072, jnp.float32),
    (2944, 1408, 2816, jnp.bfloat16),
    (8448, 384, 14592, jnp.float16),
]
FEW_ROWS = [
    (1, 4096, 6144, jnp.bfloat16),
    (16, 4096, 28672, jnp.bfloat16),
    (16, 14336, 4096, jnp.bfloat16),
    (64, 2048, 8192, jnp.float32),
    (7, 384, 640, jnp.float16),
]


def _problems(shapes: list[Any]) -> Iterator[tuple[str, QArray, QArray, Any]]:
    for m, k, n, out_dtype in shapes:
        for name, blocks in SCALES.items():
            a, b = (
                QArray(jax.ShapeDtypeStruct(shape, E4M3), jax.ShapeDtypeStruct(scale_shape(shape, block), "f4"), block)  # type: ignore[arg-type]
                for shape, block in zip(((m, k), (n, k)), blocks, strict=True)
            )
            yield f"{name} {m}x{k}x{n}", a, b, out_dtype


def of_variant(variant: str) -> Iterator[tuple[str, h100.Binary]]:
    promote = variant != "few-rows"
    for name, a, b, out_dtype in _problems(SHAPES if promote else FEW_ROWS):
        for tiles in BACKEND.candidates(Gemm.of(a, b, out_dtype, promote)):
            if variant_of(tiles) == variant:
                gemm = functools.partial(BACKEND.gemm, out_dtype=out_dtype, promote=promote, tiles=tiles)
                (binary,) = h100.binaries(h100.lower(gemm, a, b))
                yield f"{name}, {tiles.columns} columns", binary


def of_epilogue(epilogue: str) -> Iterator[tuple[str, h100.Binary]]:
    """With each mainloop that `fp8jax tune` tries for the GEMM that it belongs to."""
    for name, a, b, out_dtype in _problems(SHAPES):
        problem = Gemm.of(a, b, jnp.float32 if epilogue == Accumulate.name else out_dtype, epilogue != SwiGLUAmax.name)
        fused = jax.eval_shape(functools.partial(example, epilogue, problem))
        for tiles in first_of_each(fused_gemm.candidates(BACKEND, problem, epilogue)):
            options: dict[str, Any] = {"out_dtype": problem.out_dtype, "promote": problem.promote, "tiles": tiles}
            (binary,) = h100.binaries(h100.lower(functools.partial(fused_gemm.gemm, BACKEND, **options), a, b, fused))
            yield f"{name}, {variant_of(tiles)}", binary


def main(variants: list[str]) -> int:
    results = {}
    for variant in variants or [name for name in CHECKED if name != "cublaslt"]:
        found = dict((of_epilogue if variant in fused_gemm.EPILOGUES else of_variant)(variant))
        results[variant] = {
            "kernels": len(found),
            "spilled_bytes": {name: binary.spilled_bytes for name, binary in found.items() if binary.spilled_bytes},
            "serialized": [name for name, binary in found.items() if binary.serializes_wgmma],
        }
        print(variant, results[variant], flush=True)
    if not variants:
        record("gemm_variants", "read from the compiler, for an H100", results)
    return int(any(result["spilled_bytes"] or result["serialized"] for result in results.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
