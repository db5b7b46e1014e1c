"""Shared memory, and the ways in and out of it that both kernels use."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

Ref = Any

ROWS = 64
"""The rows of a matrix that the registers of one warpgroup hold."""

STAGING_SLOTS = 2


def swizzled(shape: tuple[int, ...], dtype: DTypeLike, swizzle: int = 128, rows: int = 8) -> Any:
    """Shared memory that TMA, wgmma and ldmatrix use with no bank conflicts. TMA starts at a multiple of `rows`."""
    return plgpu.SMEM(shape, dtype, transforms=swizzle_of(dtype, swizzle, rows))


def swizzle_of(dtype: DTypeLike, swizzle: int = 128, rows: int = 8) -> Any:
    tiling = plgpu.TilingTransform((rows, swizzle // jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
    return tiling, plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]


def own_rows() -> Any:
    """This warpgroup's share of a tile."""
    return pl.ds(lax.axis_index("warpgroup") * ROWS, ROWS)


def load_vector(ref: Ref, layout: Any) -> Array:
    return plgpu.load(ref, layout=layout, optimized=False)


def store_tile(value: Array, slot: Ref, destination: Ref, reduction: Any = None) -> None:
    """Starts `value` on its way to global memory. Callers take the slots of their staging buffer strictly in turn."""
    plgpu.wait_smem_to_gmem(STAGING_SLOTS - 1, wait_read_only=True)
    slot[...] = value
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(slot, destination, reduction_op=reduction)


def launch_options(name: str, interpret: bool, **compiler_options: Any) -> dict[str, Any]:
    """Keywords for `plgpu.kernel`. With lane semantics, layouts and barriers are the ones written in the kernel."""
    return {
        "kernel_name": name,
        "interpret": plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
        "compiler_params": plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, **compiler_options),
    }
