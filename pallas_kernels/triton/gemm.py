"""`a @ b.T` in FP8, one program for each tile of the result."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from .. import cost
from ..blocks import SCALE_BLOCK
from ..jax_private import pallas_call, triton_fp8_dot
from ..launch import launcher
from ..plans import TILE, GemmPlan, GemmScales
from ..scaling import Products, smaller_first

_NEVER = 2**30


@launcher
def gemm(a: Array, b: Array, a_scale: Array, b_scale: Array, *, plan: GemmPlan, interpret: bool) -> Array:
    """`plan.tiles` must divide the result, and be `TILE` wide where there are scales along K."""
    (m, k), n, (scales, promote, out_dtype, tiles, *_) = a.shape, b.shape[0], plan
    down, across = m // TILE, n // tiles.columns
    dot, products = triton_fp8_dot().bind, Products(interpret)

    def kernel(a: Any, b: Any, a_scale: Any, b_scale: Any, out: Any) -> None:
        group, within = divmod(pl.program_id(0), tiles.group * across)
        j, i = divmod(within, jnp.minimum(down - group * tiles.group, tiles.group))
        rows, columns = _span(group * tiles.group + i, TILE), _span(j, tiles.columns)
        zeros = jnp.zeros((TILE, tiles.columns), jnp.float32)

        def add_step(step: Array, total: Array) -> Array:
            operands = a[rows, _span(step, SCALE_BLOCK)], b[columns, _span(step, SCALE_BLOCK)]
            if not scales.along_k:
                return dot(*operands, total, promote_every=SCALE_BLOCK if promote else _NEVER)
            right = b_scale[j, step] if scales is GemmScales.BLOCK_1D2D else b_scale[step, columns][None, :]
            product = dot(*operands, zeros, promote_every=_NEVER)
            return products.add_scaled(total, product, a_scale[step, rows][:, None], right)

        total = lax.fori_loop(0, k // SCALE_BLOCK, add_step, zeros)
        if not scales.along_k:
            by_row = scales is GemmScales.ROW
            pair = (a_scale[rows][:, None], b_scale[columns][None, :]) if by_row else (a_scale[0], b_scale[0])
            total = products.times(total, *smaller_first(*pair))
        out[rows, columns] = total.astype(out_dtype)

    run = pallas_call(
        kernel,
        jax.ShapeDtypeStruct((m, n), out_dtype),
        grid=(down * across,),
        compiler_params=pltriton.CompilerParams(num_warps=8, num_stages=tiles.stages),
        interpret=interpret,
        name=f"fp8_gemm_{cost.sums_of(plan)}_triton",
    )
    moved = cost.nbytes((a, b)) + m * n * out_dtype.itemsize
    with cost.declared(cost.Work(kind="triton promoted" if promote else "triton", flops=2 * m * k * n, bytes=moved)):
        return run(a, b, a_scale, b_scale)


def _span(index: Array, length: int) -> Any:
    return pl.ds(pl.multiple_of(index * length, length), length)
