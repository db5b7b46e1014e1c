"""The forward pass of attention, with both of its products in FP8. `_backends/xla_attention.py` defines the result.

A CTA of one warpgroup takes 64 queries of one head, rotates and casts them, and goes through the keys 128 at a time.
Two CTAs share an SM, so that one has the tensor cores while the other works out its softmax.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import cost
from ..batch import divide
from ..blocks import PROBABILITY_BITS, SCALE_BLOCK
from ..launch import launcher
from ..scaling import MIN_SCALE, pow2_scale
from .arithmetic import EACH_ROW, MATRIX, Arithmetic, along_rows
from .memory import ROWS, Ref, launch_options, swizzled

PIECE = 64
"""A head is one or two pieces of this width."""

_KEYS = SCALE_BLOCK
_STAGES = 2
_LOWEST = 32  # A block's unit is at most this many powers of two under the row's largest, so that no sum overflows.


class Inputs(NamedTuple):
    q: Any  # bfloat16 [batch, queries, heads × width]
    k: Any  # FP8 [batch, keys, key heads × width], rotated
    v: Any  # FP8 [batch, key heads × width, keys]
    k_scale: Any  # [batch, key heads], times the scale of the scores, which is positive
    v_scale: Any  # [batch, key heads]
    rotation: Any  # bfloat16 [PIECE, PIECE]. Two pieces then become their sum and their difference.


class Results(NamedTuple):
    out: Any  # as `Inputs.q`
    logsumexp: Any  # [batch, heads, queries]
    q: Any  # FP8, rotated
    q_scale: Any  # [batch, heads, queries]


class _Buffers(NamedTuple):
    head: Ref  # the queries, and in the end the result
    rotation: Ref
    q: Ref
    k: Ref
    v: Ref
    p: Ref
    head_full: Ref
    k_full: Ref
    v_full: Ref


class _Sums(NamedTuple):
    """`total` and `out` are in units of `2 ** unit`."""

    largest: Array
    unit: Array
    total: Array
    out: Array


@launcher
def attention(inputs: Inputs, *, causal: bool, interpret: bool) -> Results:
    """Queries and keys are multiples of 128, and if `causal` as many."""
    (batch, queries, features), (_, keys, key_features), dtype = inputs.q.shape, inputs.k.shape, inputs.k.dtype
    key_heads, group, tiles = inputs.k_scale.shape[1], features // key_features, queries // ROWS
    width, arithmetic = key_features // key_heads, Arithmetic(interpret)

    def kernel(refs: Inputs, *rest: Any) -> None:
        results, buffers = Results(*rest[:4]), _Buffers(*rest[4:])
        # CTAs that read the same keys run together, the longest first.
        index, member = divide(lax.axis_index("cta"), group)
        index, from_last = divide(index, tiles)
        b, key_head = divide(index, key_heads)
        first, head = (tiles - 1 - from_last) * ROWS, key_head * group + member
        rows, own, shared = pl.ds(first, ROWS), pl.ds(head * width, width), pl.ds(key_head * width, width)
        blocks = lax.div(first, jnp.int32(_KEYS)) + 1 if causal else jnp.int32(keys // _KEYS)

        def load(block: Array, is_key: bool) -> None:
            span, stage = pl.ds(block * _KEYS, _KEYS), block & 1
            source = refs.k.at[b, span, shared] if is_key else refs.v.at[b, shared, span]
            buffer, full = (buffers.k, buffers.k_full) if is_key else (buffers.v, buffers.v_full)
            pl.when(block < blocks)(lambda: plgpu.copy_gmem_to_smem(source, buffer.at[stage], full.at[stage]))

        plgpu.copy_gmem_to_smem(refs.q.at[b, rows, own], buffers.head, buffers.head_full)
        plgpu.copy_gmem_to_smem(refs.rotation, buffers.rotation, buffers.head_full)
        for block, is_key in ((0, True), (0, False), (1, True)):
            load(jnp.int32(block), is_key)
        q_scale = _cast_queries(buffers, arithmetic)
        plgpu.copy_smem_to_gmem(buffers.q, results.q.at[b, rows, own])
        results.q_scale[b, head, rows] = q_scale
        to_log2 = jnp.maximum(q_scale * (refs.k_scale[b, key_head] * math.log2(math.e)), MIN_SCALE)

        def step(block: Array, sums: _Sums, is_diagonal: bool = False) -> _Sums:
            stage = block & 1
            plgpu.barrier_wait(buffers.k_full.at[stage])
            scores = _product(buffers.q, buffers.k.at[stage].transpose((1, 0)), arithmetic)
            if is_diagonal:
                query, key = (plgpu.broadcasted_iota(jnp.int32, scores.shape, axis, layout=MATRIX) for axis in (0, 1))
                scores = jnp.where(key <= query + (first - block * _KEYS), scores, -jnp.inf)
            # Each block's probabilities fill FP8's range, however far they lie under those of another block.
            top = scores.max(1) * to_log2
            largest = jnp.maximum(sums.largest, top)
            unit = jnp.maximum(top, largest - _LOWEST) - PROBABILITY_BITS
            p = arithmetic.exp2(arithmetic.fma(scores, *(along_rows(x, scores.shape) for x in (to_log2, -unit))))
            buffers.p[...] = arithmetic.saturating_cast(p, jnp.float8_e4m3fn)
            plgpu.commit_smem()  # Past its barrier, every warp is done with these keys and with the last values.
            load(block + 2, True)
            load(block + 1, False)
            change = arithmetic.exp2(sums.unit - unit)
            total = sums.total * change + p.sum(1)
            plgpu.barrier_wait(buffers.v_full.at[stage])
            # Promoted: in the short accumulator, one large probability would swallow thousands of small ones.
            out = _product(buffers.p, buffers.v.at[stage].transpose((1, 0)), arithmetic)
            return _Sums(largest, unit, total, arithmetic.fma(sums.out, along_rows(change, out.shape), out))

        lowest, zero = (plgpu.layout_cast(jnp.full((ROWS,), x, jnp.float32), EACH_ROW) for x in (-jnp.inf, 0))
        sums = _Sums(lowest, lowest, zero, plgpu.layout_cast(jnp.zeros((ROWS, width), jnp.float32), MATRIX))
        sums = lax.fori_loop(0, blocks - int(causal), step, sums)
        sums = step(blocks - 1, sums, is_diagonal=True) if causal else sums

        results.logsumexp[b, head, rows] = (sums.unit + arithmetic.log2(sums.total)) * math.log(2)
        mean = sums.out * along_rows(arithmetic.reciprocal(sums.total), sums.out.shape)
        buffers.head[...] = (mean * refs.v_scale[b, key_head]).astype(jnp.bfloat16)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffers.head, results.out.at[b, rows, own])
        plgpu.wait_smem_to_gmem(0, wait_read_only=not interpret)

    each_query = jax.ShapeDtypeStruct((batch, key_heads * group, queries), jnp.float32)
    out, q = (jax.ShapeDtypeStruct(inputs.q.shape, of) for of in (jnp.bfloat16, dtype))
    buffers = _Buffers(
        swizzled((ROWS, width), jnp.bfloat16),
        swizzled((PIECE, PIECE), jnp.bfloat16),
        swizzled((ROWS, width), dtype, PIECE),
        swizzled((_STAGES, _KEYS, width), dtype, PIECE),
        swizzled((_STAGES, width, _KEYS), dtype),
        swizzled((ROWS, _KEYS), jnp.float8_e4m3fn),
        plgpu.Barrier(num_arrivals=2),
        plgpu.Barrier(num_barriers=_STAGES),
        plgpu.Barrier(num_barriers=_STAGES),
    )
    run = plgpu.kernel(
        kernel,
        out_type=(out, each_query, q, each_query),
        scratch_types=list(buffers),
        grid=(batch * key_heads * tiles * group,),
        grid_names=("cta",),
        **launch_options("fp8_attention", interpret),
    )
    with cost.declared(cost.Work(kind="fp8 attention", flops=4 * batch * queries * keys * features / (1 + causal))):
        return Results(*run(inputs))


def _cast_queries(buffers: _Buffers, arithmetic: Arithmetic) -> Array:
    """Leaves them in `buffers.q`, and returns the scale of each."""
    spans = [pl.ds(start, PIECE) for start in range(0, buffers.q.shape[1], PIECE)]
    plgpu.barrier_wait(buffers.head_full)
    pieces = [_product(buffers.head.at[:, span], buffers.rotation, arithmetic) for span in spans]
    if len(pieces) == 2:
        pieces = [pieces[0] + pieces[1], pieces[0] - pieces[1]]
    amax = functools.reduce(jnp.maximum, [arithmetic.row_amax(piece) for piece in pieces])
    scale, reciprocal = pow2_scale(amax, buffers.q.dtype)
    for span, piece in zip(spans, pieces, strict=True):
        buffers.q[:, span] = arithmetic.saturating_cast(piece * along_rows(reciprocal, piece.shape), buffers.q.dtype)
    plgpu.commit_smem()
    return scale


def _product(a: Ref, b: Ref, arithmetic: Arithmetic) -> Array:
    def multiply(accumulator: Ref) -> Array:
        arithmetic.clear_for_free(accumulator)
        plgpu.wgmma(accumulator, a, b)
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))
