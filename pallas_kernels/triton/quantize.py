"""One read of a matrix that gives its amax, and its FP8 copies in either or both orientations."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from .. import cost
from ..blocks import PER_ROW
from ..jax_private import pallas_call
from ..launch import launcher
from ..plans import BLOCK_128X128, TILE, CastPlan, CastResults, Redo
from ..scaling import BEYOND_FP8, QUOTIENT, RECIPROCAL, clipped, magnitude_bits, pow2_scale, row_counts


@launcher
def quantize(x: Array, scales: dict[int, Array], redo: Redo | None, *, plan: CastPlan, interpret: bool) -> CastResults:
    """`scales` is as for the Mosaic GPU kernel. With `redo`, it overwrites an earlier cast, or returns at once."""
    down, across = x.shape[0] // TILE, x.shape[1] // TILE
    flag, earlier = redo or (None, {})

    def cast_tile(x: Any, scales: dict[int, Any], out: CastResults, tile: Array) -> None:
        place = divmod(tile, across)
        spans = [pl.ds(pl.multiple_of(index * TILE, TILE), TILE) for index in place]
        values = x[spans[0], spans[1]].astype(jnp.float32)
        magnitudes = magnitude_bits(values)
        amax = lax.bitcast_convert_type(magnitudes.max(1).max(0), jnp.float32)
        if plan.statistics:
            out.statistics[0, tile] = amax
        if plan.sums:
            out.sums[place[0], spans[1]] = values.sum(0)
        for side in plan.orientations:
            along = 1 - side
            block_amax = lax.bitcast_convert_type(magnitudes.max(along), jnp.float32)
            if plan.dtype is None:
                if out.blocks:
                    out.blocks[side][place[along], spans[side]] = block_amax
                continue
            if plan.finds_scales:
                scale, reciprocal = pow2_scale(
                    jnp.full(TILE, amax) if plan.block == BLOCK_128X128 else block_amax, plan.dtype
                )
                out.blocks[side][place[along], spans[side]] = scale
                scaled = values * jnp.expand_dims(reciprocal, along)
            else:
                scale = jnp.expand_dims(scales[side][spans[side]], along) if plan.block == PER_ROW else scales[side][0]
                scaled = _divide(values, jnp.broadcast_to(scale, values.shape), interpret)
            if plan.count and side == plan.orientations[0]:
                for index, counts in enumerate(row_counts(values, scaled, plan.dtype), 1):
                    out.statistics[index, tile] = counts.sum()
            narrow = (clipped(scaled, plan.dtype) if interpret else scaled).astype(plan.dtype)  # cvt.rn.satfinite
            out.data[side][spans[side], spans[along]] = narrow.T if side else narrow

    def kernel(_: dict, x: Any, scales: dict[int, Any], flag: Any, *out: Any) -> None:
        tile = pl.program_id(0)
        pl.when(flag is None or flag[0] != 0)(lambda: cast_tile(x, scales, CastResults(*out), tile))

    results = plan.results(x.shape, tiles=down * across)
    run = pallas_call(
        kernel,
        tuple(results),
        grid=(down * across,),
        input_output_aliases={index: index for index in range(len(earlier))},
        compiler_params=pltriton.CompilerParams(num_warps=8),
        interpret=interpret,
        name=f"{plan.name(redo is not None)}_triton",
    )
    with cost.declared(cost.Work(kind="triton cast", bytes=0 if redo else cost.nbytes((x, results)))):
        return CastResults(*run(earlier, x, scales, flag))


def _divide(x: Array, scale: Array, interpret: bool) -> Array:
    """Triton's own division is up to two units off in the last place, which moves a tie."""
    if interpret:
        return x / lax.optimization_barrier(scale)  # or XLA would multiply by a rounded reciprocal

    def ptx(code: str, *operands: Array) -> Array:
        constraints = "=f" + ",f" * len(operands)
        result = [jax.ShapeDtypeStruct(x.shape, x.dtype)]
        return pltriton.elementwise_inline_asm(
            code, args=operands, constraints=constraints, pack=1, result_shape_dtypes=result
        )[0]

    return ptx(QUOTIENT, x, scale, ptx(RECIPROCAL, scale), scale * BEYOND_FP8)
