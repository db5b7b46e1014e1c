"""`a @ b.T` in FP8: a persistent, warp-specialized kernel, put together from a scheduler, a mainloop and an epilogue.

One warpgroup, the producer, feeds the pipeline. Each consumer multiplies 64 rows. The pipeline runs on from one
output tile to the next, so the next tile's loads overlap this tile's epilogue, and its products the last stores.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import cost
from ..batch import UNBATCHED, Batch
from ..blocks import SCALE_BLOCK
from ..epilogues import Accumulate, FusedEpilogue
from ..jax_private import kernel_in_place, variance_unchecked
from ..launch import launcher
from ..plans import GemmPlan, GemmScales
from .arithmetic import Arithmetic
from .epilogue import Deferred, Epilogue
from .fusion import fusion_of
from .mainloop import Mainloop
from .memory import ROWS, STAGING_SLOTS, Ref, launch_options, swizzled
from .pipeline import Operands, Pipeline
from .scheduler import GroupedAlongK, Scheduler, Tile

_REGISTERS = 504  # for one thread of each of the three warpgroups together
_SPARE_BYTES = 2048  # of shared memory, beside a pipeline of 192 KiB, wide staging buffers and the barriers
_STEPS_DEFERRED = 2


@launcher
def gemm(
    *arrays: Array, plan: GemmPlan, sms: int, interpret: bool, batch: Batch = UNBATCHED, b_rows: range | None = None
) -> Array:
    """Takes the arrays of `Operands`. `plan.tiles` must divide the columns, and the scales of the rows.

    With `b_rows`, it multiplies only those rows of `b`, whose scales are the ones given.
    """
    whole = Operands(*arrays)
    return batch.unflatten(launch_gemm(whole, *_dense(whole, plan, sms, batch, b_rows), plan, interpret, b_rows=b_rows))


@launcher
def fused_gemm(epilogue: FusedEpilogue, *arrays: Array, plan: GemmPlan, sms: int, interpret: bool) -> Any:
    """`Accumulate` gives its stack. Any other epilogue gives the result, its statistics, and its FP8 copy or None.

    The statistics are float32 [count, rows of all CTAs], and are still to be reduced.
    """
    whole = Operands(*arrays)
    return launch_gemm(whole, *_dense(whole, plan, sms, UNBATCHED), plan, interpret, epilogue)


def _dense(
    whole: Operands, plan: GemmPlan, sms: int, batch: Batch, b_rows: range | None = None
) -> tuple[jax.ShapeDtypeStruct, Scheduler]:
    (m, k), n, tiles = whole.a.shape[-2:], len(b_rows or range(whole.b.shape[-2])), plan.tiles
    grid = -(-m // (tiles.rows * tiles.cluster)), n // tiles.columns
    result = batch.stacked(jax.ShapeDtypeStruct((m, n), plan.out_dtype))
    return result, Scheduler(tiles, batch, grid, k // SCALE_BLOCK, sms)


def launch_gemm(
    whole: Operands,
    result: jax.ShapeDtypeStruct,
    scheduler: Scheduler,
    plan: GemmPlan,
    interpret: bool,
    fused: FusedEpilogue | None = None,
    b_rows: range | None = None,
) -> Any:
    """The operands and the result have the axes of the scheduler's batch, which come back flattened.

    With groups, an epilogue's statistic is [tiles of columns, rows].
    """
    (scales, promote, out_dtype, tiles, *_), batch, is_grouped = plan, scheduler.batch, scheduler.table is not None
    scheduler = dataclasses.replace(scheduler, rounds=plan.rounds)
    arithmetic, consumers = Arithmetic(interpret), tiles.rows // ROWS
    planned = fusion_of(fused, plan, result.shape[-1], arithmetic)
    is_crowded = scales is GemmScales.BLOCK_1D1D or tiles.mainloop in ("split", "overlapped")
    registers = 240 if is_crowded or (planned.statistics and not promote) else 232
    # The bytes of a row. Staging buffers are half as wide where scales take their room.
    scale_bytes = 4 * tiles.stages * (tiles.rows * scales.along_k + tiles.columns * (scales is GemmScales.BLOCK_1D1D))
    width = min(128 if scale_bytes <= _SPARE_BYTES else 64, tiles.columns * out_dtype.itemsize // STAGING_SLOTS)
    staging = swizzled((consumers, STAGING_SLOTS, ROWS, width // out_dtype.itemsize), out_dtype, width)

    def kernel(_: Any, inputs: Any, out: Ref, statistics: Ref, copy: Ref, pipeline: Pipeline, staging: Ref) -> None:
        refs, table, fused_refs = inputs
        fusion = dataclasses.replace(planned, epilogue=fused_refs, copy=copy)
        schedule = dataclasses.replace(scheduler, table=table, epilogue_steps=fusion.steps)
        pipeline = pipeline.with_views() if fusion.steps else pipeline

        def operands(tile: Tile) -> Operands:
            own = batch.member(tile.member, whole, refs)
            return own._replace(b=own.b.at[b_rows.start : b_rows.stop]) if b_rows else own

        def tensor_scales(of: Operands) -> list[Array]:
            return [of.a_scale[0], of.b_scale[0]] if scales is GemmScales.TENSOR else []

        def load(tile: Tile, _: None) -> None:
            pipeline.load(operands(tile), plan, tile, fusion.parts, fusion.column)
            fusion.load(pipeline, tile)

        def produce() -> None:
            if consumers > 1:
                plgpu.set_max_registers(_REGISTERS - consumers * registers, action="decrease")
            pipeline.drain(schedule.for_each_tile(load)[0])

        def consume() -> None:
            if consumers > 1:
                plgpu.set_max_registers(registers, action="increase")
            destination = fusion.destination(out)
            epilogue = Epilogue(fusion, lambda member: batch.member(member, result, destination), staging)
            loaded_once = [] if batch.shape else tensor_scales(refs)

            def compute(tile: Tile, carry: tuple[Deferred, Any]) -> tuple[Deferred, Any]:
                def flush_if_due(k: Array) -> None:
                    smaller = min if tile.first_step is None else jnp.minimum
                    is_due = (k == smaller(_STEPS_DEFERRED, tile.steps - 1)) & (tile.steps_before > 0)
                    pl.when(is_due)(lambda: epilogue.flush(carry[0]))

                own, inputs = tile._replace(row=tile.row + epilogue.warpgroup * ROWS), operands(tile)
                factors = loaded_once or tensor_scales(inputs)
                mainloop = Mainloop(scales, tiles, arithmetic, pipeline, inputs, tile, plan.transposed)
                sums = mainloop.promoted() if promote else mainloop.fast(flush_if_due)
                pieces = epilogue.pieces(sums, own, inputs, factors)
                deferred = epilogue.store(pieces, own)
                if not is_grouped:
                    return deferred, fusion.measure(carry[1], pieces, pipeline, tile)
                for vector in fusion.measure(fusion.no_statistics(), pieces, pipeline, tile):
                    statistics[lax.div(tile.column, jnp.int32(tiles.columns)), pl.ds(own.row, ROWS)] = vector
                return deferred, []

            with pipeline.taking_turns():
                start = epilogue.nothing_deferred(bool(batch.shape)), [] if is_grouped else fusion.no_statistics()
                steps, (deferred, measured) = schedule.for_each_tile(compute, start)
                pl.when(steps > 0 if is_grouped else True)(lambda: epilogue.flush(deferred))
            if isinstance(schedule, GroupedAlongK) and not overwritten:
                schedule.for_each_empty_tile(epilogue.store_zeros)
            for index, vector in enumerate(measured):
                cta = lax.axis_index("cluster") * tiles.cluster + lax.axis_index("cta")
                statistics[index, pl.ds(cta * tiles.rows + epilogue.warpgroup * ROWS, ROWS)] = vector
            plgpu.wait_smem_to_gmem(0)

        # Pallas lowers the false branch twice, so that is the short one.
        lax.cond(lax.axis_index("warpgroup") < consumers, consume, produce)

    name, out, overwritten = f"fp8_gemm{'_grouped' * is_grouped}_{cost.sums_of(plan)}", batch.flatten(result), []
    if scales is GemmScales.NONE:
        name += "_16_bit"
    if fused is not None:
        name += "_" + fused.name.replace("-", "_")
    if isinstance(fused, Accumulate):
        out, overwritten = jax.ShapeDtypeStruct(fused.stack.shape, out_dtype), [fused.stack]
        # Whatever the index holds, nothing is written outside the stack.
        fused = Accumulate(None, jnp.clip(fused.index, 0, len(fused.stack) - 1))  # type: ignore[arg-type]
    of_ctas = planned.statistics, scheduler.clusters * tiles.cluster * tiles.rows
    statistics = jax.ShapeDtypeStruct((scheduler.grid[1], result.shape[-2]) if is_grouped else of_ctas, jnp.float32)
    viewed_as = out_dtype if planned.steps else None
    stages = Pipeline.allocate(whole.a, whole.b, plan, planned.parts, viewed_as, interpret)
    run = (functools.partial(kernel_in_place, overwritten=1) if overwritten else plgpu.kernel)(
        kernel,
        out_type=(out, statistics if planned.statistics else None, planned.copy_of(result)),
        scratch_types=[stages, staging],
        grid=(scheduler.clusters,),
        grid_names=("cluster",),
        cluster=(tiles.cluster,),
        cluster_names=("cta",),
        num_threads=consumers + 1,
        thread_name="warpgroup",
        # The pipeline's barriers order every load, and `store_tile` has its own on both sides of its store.
        **launch_options(name, interpret, unsafe_no_auto_barriers=True),
    )
    operands = batch.flatten(whole)
    with cost.declared(_work(whole, result, scheduler, plan, fused)), variance_unchecked():
        results = run(overwritten, (operands, scheduler.table, fused))
    return results if planned.statistics else results[0]


def _work(
    whole: Operands, result: jax.ShapeDtypeStruct, scheduler: Scheduler, plan: GemmPlan, fused: FusedEpilogue | None
) -> cost.Work:
    (*batch, m, n), k = result.shape, whole.a.shape[-2 if plan.transposed[0] else -1]
    moved, read = cost.nbytes((whole, result, fused)), cost.nbytes(result) * isinstance(fused, Accumulate)
    if scheduler.table is None:
        return dataclasses.replace(cost.gemm_work(plan, m, k, n, scheduler.sms, math.prod(batch)), bytes=moved + read)
    # The grouped side of the buffers has room for more rows than are expected.
    is_along_k = isinstance(scheduler, GroupedAlongK)
    rows, of_weights = k if is_along_k else m, cost.nbytes(result if is_along_k else whole.b)
    share, kind = min(plan.grouped_rows / rows, 1) or 1, "grouped bf16" if plan.scales is GemmScales.NONE else "grouped"
    used = of_weights * (plan.groups / scheduler.batch.shape[0] or 1)  # `b` may hold other layers' groups too.
    return cost.Work(kind=kind, flops=2 * m * k * n * share, bytes=read + used + (moved - of_weights) * share)
