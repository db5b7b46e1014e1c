"""`a @ b.T` in FP8: a persistent, warp-specialized kernel.

One warpgroup feeds a ring of shared-memory stages by TMA, and two multiply, 64 rows each. The ring runs on from one
output tile to the next, so the next tile's loads overlap this tile's epilogue, and its products the last stores.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..launch import launcher
from ..plans import TILE, GemmScales, Tiles
from ..scaling import smaller_first
from .arithmetic import EACH_COLUMN, EACH_ROW, MATRIX, Arithmetic, along_columns, along_rows
from .memory import OUTBOX_SLOTS, ROWS, Ref, launch_options, load_vector, send, swizzled

_CONSUMERS = TILE // ROWS
_REGISTERS = 504  # for one thread of each of the three warpgroups together

_SPARE_BYTES = 2048  # of shared memory, beside a ring of 192 KiB, a wide outbox and the barriers
_PIECES_HELD, _STEPS_HELD = 2, 2


class _Held(NamedTuple):
    """The last pieces of a result, which wait in registers for the outbox to empty while the next tile starts."""

    pieces: list[Array]
    row: Array
    column: Array


class _Ring(NamedTuple):
    """The first axis of each is the stage."""

    a: Ref
    b: Ref
    a_scale: Ref | None
    b_scale: Ref | None
    filled: Ref  # completes when all of a stage's loads have landed
    released: Ref  # completes when every consumer in the cluster is done with a stage


@launcher
def gemm(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    *,
    scales: GemmScales,
    promote: bool,
    out_dtype: jnp.dtype,
    tiles: Tiles,
    cores: int,
    interpret: bool,
) -> Array:
    """`tiles` must divide the result. Scales along K always promote."""
    (m, k), n = a.shape, b.shape[0]
    grid = m // (TILE * tiles.cluster), n // tiles.columns
    clusters = min(cores // tiles.cluster, grid[0] * grid[1])
    stages = tiles.stages
    by_run = scales is GemmScales.RUN_BY_RUN
    ring = _Ring(
        a=swizzled((stages, TILE, TILE), a.dtype),
        b=swizzled((stages, tiles.columns, TILE), b.dtype),
        a_scale=plgpu.SMEM((stages, TILE), jnp.float32) if scales.along_k else None,
        b_scale=plgpu.SMEM((stages, tiles.columns), jnp.float32) if by_run else None,
        filled=plgpu.Barrier(num_arrivals=2 + scales.along_k + by_run, num_barriers=stages),
        released=plgpu.ClusterBarrier(collective_axes=("block",), num_arrivals=_CONSUMERS, num_barriers=stages)
        if tiles.cluster > 1
        else plgpu.Barrier(num_arrivals=_CONSUMERS, num_barriers=stages),
    )
    # The bytes of a row. The outbox is half as wide where scales take its room.
    scale_bytes = 4 * stages * (TILE * scales.along_k + tiles.columns * by_run)
    outbox_bytes = 128 if scale_bytes <= _SPARE_BYTES else 64
    outbox = swizzled((_CONSUMERS, OUTBOX_SLOTS, ROWS, outbox_bytes // out_dtype.itemsize), out_dtype, outbox_bytes)

    def kernel(*refs: Ref) -> None:
        block = _Block(scales, promote, tiles, grid, clusters, k // TILE, Arithmetic(interpret), *refs)
        # Pallas lowers the false branch twice, so that is the short one.
        lax.cond(lax.axis_index("warpgroup") < _CONSUMERS, block.consume, block.produce)

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((m, n), out_dtype),
        scratch_types=[ring, outbox],
        grid=(clusters,),
        grid_names=("cluster",),
        cluster=(tiles.cluster,),
        cluster_names=("block",),
        num_threads=_CONSUMERS + 1,
        thread_name="warpgroup",
        # The ring's barriers order every load, and `send` has its own on both sides of its store.
        **launch_options("fp8_gemm", interpret, unsafe_no_auto_barriers=True),
    )(a, b, a_scale, b_scale)


@dataclasses.dataclass(frozen=True)
class _Block:
    """The program of one block of threads. A step is one `TILE` of K; steps are numbered on through all its tiles."""

    scales: GemmScales
    promote: bool
    tiles: Tiles
    grid: tuple[int, int]
    clusters: int
    steps_per_tile: int
    arithmetic: Arithmetic
    a: Ref
    b: Ref
    a_scale: Ref
    b_scale: Ref
    out: Ref
    ring: _Ring
    outbox: Ref

    def for_each_tile(self, body: Callable[[Array, Array, Array, Any], Any], carry: Any = None) -> tuple[Array, Any]:
        """Runs `carry = body(first row, first column, first step, carry)`. Returns the number of steps, and it."""
        first = lax.axis_index("cluster")
        count = lax.div(self.grid[0] * self.grid[1] + self.clusters - 1 - first, jnp.int32(self.clusters))

        def tile(wave: Array, carry: Any) -> Any:
            i, j = _snake(first + wave * self.clusters, self.grid, min(self.tiles.group, self.grid[0]))
            row = (i * self.tiles.cluster + lax.axis_index("block")) * TILE
            return body(row, j * self.tiles.columns, wave * self.steps_per_tile, carry)

        return count * self.steps_per_tile, lax.fori_loop(0, count, tile, carry)

    @property
    def consumer_registers(self) -> int:
        return 240 if self.scales is GemmScales.RUN_BY_RUN else 232

    def stage(self, step: Array) -> Array:
        return lax.rem(step.astype(jnp.uint32), jnp.uint32(self.tiles.stages)).astype(jnp.int32)

    def produce(self) -> None:
        plgpu.set_max_registers(_REGISTERS - _CONSUMERS * self.consumer_registers, action="decrease")
        ring = self.ring
        multicast = "block" if self.tiles.cluster > 1 else None

        def load_tile(row: Array, column: Array, first_step: Array, _: None) -> None:
            rows, columns = pl.ds(row, TILE), pl.ds(column, self.tiles.columns)

            @pl.loop(0, lax.optimization_barrier(jnp.int32(self.steps_per_tile)))  # Unrolled, it would spill.
            def load_step(k: Array) -> None:
                stage, depth = self.stage(first_step + k), pl.ds(k * TILE, TILE)
                pl.when(first_step + k >= self.tiles.stages)(lambda: plgpu.barrier_wait(ring.released.at[stage]))
                filled = ring.filled.at[stage]
                plgpu.copy_gmem_to_smem(self.a.at[rows, depth], ring.a.at[stage], filled)
                plgpu.copy_gmem_to_smem(self.b.at[columns, depth], ring.b.at[stage], filled, collective_axes=multicast)
                if ring.a_scale is not None:
                    plgpu.copy_gmem_to_smem(self.a_scale.at[k, rows], ring.a_scale.at[stage], filled)
                if ring.b_scale is not None:
                    plgpu.copy_gmem_to_smem(self.b_scale.at[k, columns], ring.b_scale.at[stage], filled)

        steps, _ = self.for_each_tile(load_tile)

        # The block must outlive its neighbour's last arrivals on its barriers.
        @pl.loop(0, jnp.minimum(steps, self.tiles.stages))
        def await_release(stage: Array) -> None:
            plgpu.barrier_wait(ring.released.at[stage])

    def consume(self) -> None:
        plgpu.set_max_registers(self.consumer_registers, action="increase")
        warpgroup = lax.axis_index("warpgroup")
        width = self.outbox.shape[-1]
        tensor_scales = [self.a_scale[0], self.b_scale[0]] if self.scales is GemmScales.TENSOR else []

        count = self.tiles.columns // width
        promote = self.promote or self.scales.along_k
        # Promoted sums leave no registers to hold pieces in.
        held_from = count if promote else max(OUTBOX_SLOTS, count - _PIECES_HELD)

        def store(first_index: int, pieces: list[Array], row: Array, column: Array) -> None:
            for index, piece in enumerate(pieces, first_index):
                destination = self.out.at[pl.ds(row, ROWS), pl.ds(column + index * width, width)]
                send(piece, self.outbox.at[warpgroup, index % OUTBOX_SLOTS], destination)

        def compute_tile(row: Array, column: Array, first_step: Array, held: _Held) -> _Held:
            def each_step(k: Array) -> None:
                is_due = (k == min(_STEPS_HELD, self.steps_per_tile - 1)) & (first_step > 0)
                pl.when(is_due)(lambda: store(held_from, *held))

            row += warpgroup * ROWS
            sums = self.promoted_sums(column, first_step) if promote else self.fast_sums(first_step, each_step)
            pieces = [part[:, start : start + width] for part in sums for start in range(0, part.shape[1], width)]
            pieces = [piece.astype(self.out.dtype) for piece in self.scaled(pieces, row, column, tensor_scales)]
            store(0, pieces[:held_from], row, column)
            return _Held(pieces[held_from:], row, column)

        blank = plgpu.layout_cast(jnp.zeros((ROWS, width), self.out.dtype), MATRIX)
        _, held = self.for_each_tile(compute_tile, _Held([blank] * (count - held_from), jnp.int32(0), jnp.int32(0)))
        store(held_from, *held)
        plgpu.wait_smem_to_gmem(0)

    def own_rows(self) -> Any:
        return pl.ds(lax.axis_index("warpgroup") * ROWS, ROWS)

    def fast_sums(self, first_step: Array, each_step: Callable[[Array], None]) -> list[Array]:
        """The whole sum stays in the tensor cores' accumulator."""
        ring = self.ring

        def accumulate(accumulator: Ref) -> Array:
            @pl.loop(0, self.steps_per_tile)
            def _(k: Array) -> None:
                stage = self.stage(first_step + k)
                plgpu.barrier_wait(ring.filled.at[stage])
                plgpu.wgmma(accumulator, ring.a.at[stage, self.own_rows()], ring.b.at[stage].transpose((1, 0)))
                plgpu.wgmma_wait(1)  # Only the step before this one is done, so only its stage may go.
                pl.when(k > 0)(lambda: plgpu.barrier_arrive(ring.released.at[self.stage(first_step + k - 1)]))
                each_step(k)

            total = accumulator[...]  # waits for the last step
            plgpu.barrier_arrive(ring.released.at[self.stage(first_step + self.steps_per_tile - 1)])
            return total

        return [pl.run_scoped(accumulate, plgpu.ACC((ROWS, self.tiles.columns), jnp.float32))]

    def promoted_sums(self, column: Array, first_step: Array) -> list[Array]:
        """Each step's product is added in float32, `TILE` columns at a time so that both sums fit in registers.

        While one warpgroup adds, the other has the tensor cores.
        """
        ring, shape = self.ring, (ROWS, TILE)
        parts = range(self.tiles.columns // TILE)

        def tile_scales(k: Array | int) -> list[Array]:
            """Those of `b` come straight from global memory, a step ahead of their use."""
            if self.scales is not GemmScales.RUN_BY_TILE:
                return []
            k = jnp.minimum(k, self.steps_per_tile - 1)
            return [self.b_scale[lax.div(column, jnp.int32(TILE)) + part, k] for part in parts]

        def step(k: Array, carry: tuple[list[Array], list[Array]]) -> tuple[list[Array], list[Array]]:
            totals, b_tile_scales = carry
            stage = self.stage(first_step + k)
            plgpu.barrier_wait(ring.filled.at[stage])
            a_scale = None if ring.a_scale is None else load_vector(ring.a_scale.at[stage, self.own_rows()], EACH_ROW)

            def add_part(part: int, accumulator: Ref) -> Array:
                columns, last = pl.ds(part * TILE, TILE), part == parts[-1]
                b = ring.b.at[stage, columns].transpose((1, 0))
                self.arithmetic.clear_for_free(accumulator)
                plgpu.wgmma(accumulator, ring.a.at[stage, self.own_rows()], b)
                if ring.b_scale is not None:
                    b_scale = along_columns(load_vector(ring.b_scale.at[stage, columns], EACH_COLUMN), shape)
                elif b_tile_scales:
                    b_scale = b_tile_scales[part]
                if a_scale is not None and last:
                    plgpu.commit_smem()  # Every warp has read its scales before TMA may overwrite them.
                product = accumulator[...]  # waits for the wgmma
                if last:
                    plgpu.barrier_arrive(ring.released.at[stage])

                def add() -> Array:
                    if a_scale is None:
                        return totals[part] + product
                    return self.arithmetic.add_scaled(totals[part], product, along_rows(a_scale, shape), b_scale)

                if last:
                    return add()
                # Always true, but ptxas cannot tell. Without a branch it starts the next part early, and spills.
                return lax.cond(lax.optimization_barrier(first_step + k) >= 0, add, lambda: totals[part])

            next_scales = tile_scales(k + 1)
            accumulator = plgpu.ACC(shape, jnp.float32)
            return [pl.run_scoped(functools.partial(add_part, part), accumulator) for part in parts], next_scales

        zeros = plgpu.layout_cast(jnp.zeros(shape, jnp.float32), MATRIX)
        return lax.fori_loop(0, self.steps_per_tile, step, ([zeros for _ in parts], tile_scales(0)))[0]

    def scaled(self, pieces: list[Array], row: Array, column: Array, tensor_scales: list[Array]) -> list[Array]:
        """Applies tensor or row scales, in an order that leaves float32's range only if the result does."""
        times, shape = self.arithmetic.times, pieces[0].shape
        if self.scales is GemmScales.TENSOR:
            smaller, larger = smaller_first(*tensor_scales)
            if self.promote:  # The branch below saves a multiplication, but here it would spill.
                return [times(piece, smaller, larger) for piece in pieces]
            both = smaller * larger
            in_range = (both >= float(jnp.finfo(jnp.float32).tiny)) & (both < jnp.inf)
            pieces = lax.cond(in_range, lambda: pieces, lambda: [times(piece, smaller) for piece in pieces])
            return [times(piece, jnp.where(in_range, both, larger)) for piece in pieces]
        if self.scales is GemmScales.ROW:
            a_scale = load_vector(self.a_scale.at[pl.ds(row, ROWS)], EACH_ROW)
            shrink, grow = (along_rows(bound(a_scale, 1.0), shape) for bound in (jnp.minimum, jnp.maximum))
            b_scales = (self.b_scale.at[pl.ds(column + index * shape[1], shape[1])] for index in range(len(pieces)))
            return [
                times(piece, shrink, along_columns(load_vector(b_scale, EACH_COLUMN), shape), grow)
                for piece, b_scale in zip(pieces, b_scales, strict=True)
            ]
        return pieces


def _snake(index: Array, grid: tuple[int, int], group: int) -> tuple[Array, Array]:
    """Crosses the grid `group` rows at a time, turning at each end.

    It divides only by constants. `plgpu.planar_snake` can compile to a subroutine, whose call spills the sums.
    """

    def divide(x: Array, divisor: int) -> tuple[Array, Array]:
        quotient = lax.div(x, jnp.int32(divisor))
        return quotient, x - quotient * divisor

    band, within = divide(index, group * grid[1])
    j, i = divide(within, group)
    if short := grid[0] % group:
        j, i = (jnp.where(band == grid[0] // group, *pair) for pair in zip(divide(within, short), (j, i), strict=True))
    return band * group + i, jnp.where(band & 1 == 0, j, grid[1] - 1 - j)
