"""Compiles each variant and fused epilogue of the Mosaic GEMM for an H100 at five shapes, and reads its SASS.

    python -m benchmarks.gemm_variants [VARIANT ...]

It needs no GPU. The exit status is 1 if one spills or has serialized `wgmma`.
"""

import functools
import sys
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from benchmarks.record import record
from fp8jax._backends.cases import E4M3, F32, SCALES, TUNED_KERNELS, gemm_arguments
from fp8jax._backends.mosaic import Mosaic
from fp8jax._gpus.candidates import EPILOGUES, variant_of
from fp8jax._quant.descriptors import Gemm
from pallas_kernels import h100
from pallas_kernels.epilogues import Accumulate, SquaredNorm, SwiGLUAmax, SwiGLUCast

BACKEND = Mosaic(device_kind=h100.KIND)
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


def binaries(name: str) -> Iterator[tuple[str, h100.Binary]]:
    """Of a variant, or of an epilogue with each mainloop that `fp8jax tune` tries for it."""
    epilogue = name if name in EPILOGUES else None
    for m, k, n, out_dtype in FEW_ROWS if name == "few-rows" else SHAPES:
        for scales, blocks in SCALES.items():
            gemm = Gemm(
                m=m,
                k=k,
                n=n,
                dtypes=(E4M3, E4M3),
                blocks=blocks,
                out_dtype=F32 if name in (Accumulate.name, SquaredNorm.name) else jnp.dtype(out_dtype),
                promote=name not in ("few-rows", SwiGLUAmax.name, SwiGLUCast.name),
                may_split=True,
                epilogue=epilogue,
            )
            offered, arguments = BACKEND.candidates(gemm), jax.eval_shape(functools.partial(gemm_arguments, gemm))
            firsts = {variant_of(tiles): tiles for tiles in reversed(offered)}.values()
            for tiles in firsts if epilogue else [x for x in offered if variant_of(x) == name]:
                (binary,) = h100.binaries(
                    h100.lower(functools.partial(BACKEND.gemm, gemm, tiles=tiles), *arguments), "fp8_gemm"
                )
                yield f"{scales} {m}x{k}x{n}, {tiles}", binary


def main(variants: list[str]) -> int:
    results = {}
    for variant in variants or [name for name in TUNED_KERNELS if name != "cublaslt"]:
        found = dict(binaries(variant))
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
