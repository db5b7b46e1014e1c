"""The GEMM's pipeline: stages of shared memory that the producer fills by TMA and the consumers empty."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..blocks import SCALE_BLOCK
from ..plans import GemmPlan, GemmScales, depth_of
from .memory import ROWS, Ref, swizzled
from .scheduler import Tile


class Operands(NamedTuple):
    a: Ref
    b: Ref
    a_scale: Ref
    b_scale: Ref


class Pipeline(NamedTuple):
    """The first axis of each is the stage. Scales that do not pass through it are None."""

    a: Ref
    b: Ref
    a_scale: Ref
    b_scale: Ref
    full: Ref  # completes when all of a stage's loads have landed
    empty: Ref  # completes when every consumer in the cluster is done with a stage
    turn: Ref  # one for each consumer, with the ping-pong mainloop: completes when it may use the tensor cores
    views: tuple[Ref, ...] = ()  # the memory of `a` and of `b` in another dtype, for an epilogue's own steps

    @classmethod
    def allocate(cls, a: Array, b: Array, plan: GemmPlan, b_parts: int, viewed_as: Any, interpret: bool) -> "Pipeline":
        scales, tiles = plan.scales, plan.tiles
        stages, consumers, both = tiles.stages, tiles.rows // ROWS, scales is GemmScales.BLOCK_1D1D

        def buffer(rows: int, dtype: jnp.dtype, transposed: bool) -> Any:
            own = swizzled((stages, *_stored(rows, depth_of(dtype), transposed)), dtype)
            if viewed_as is None:
                return own
            view = swizzled((stages, rows, SCALE_BLOCK // viewed_as.itemsize), viewed_as)
            # The interpreter would take any two stages that are in use in different views for a race.
            return (own, view) if interpret else plgpu.RefUnion(own, view)

        return cls(
            a=buffer(tiles.rows, a.dtype, plan.transposed[0]),
            b=buffer(tiles.columns, b.dtype, plan.transposed[1]),
            a_scale=plgpu.SMEM((stages, tiles.rows), jnp.float32) if scales.along_k else None,
            b_scale=plgpu.SMEM((stages, tiles.columns), jnp.float32) if both else None,
            full=plgpu.Barrier(num_arrivals=1 + b_parts + scales.along_k + both, num_barriers=stages),
            empty=plgpu.ClusterBarrier(collective_axes=("cta",), num_arrivals=consumers, num_barriers=stages)
            if tiles.cluster > 1
            else plgpu.Barrier(num_arrivals=consumers, num_barriers=stages),
            turn=plgpu.Barrier(num_barriers=consumers) if tiles.mainloop == "pingpong" else None,
        )

    def with_views(self) -> "Pipeline":
        (a, a_view), (b, b_view) = self.a, self.b
        return self._replace(a=a, b=b, views=(a_view, b_view))

    def stage(self, step: Array) -> Array:
        return lax.rem(step.astype(jnp.uint32), jnp.uint32(self.a.shape[0])).astype(jnp.int32)

    def load(self, operands: Operands, plan: GemmPlan, tile: Tile, parts: int, column: Callable[..., Array]) -> None:
        """`b` comes in `parts`, each of which starts at `column(tile.column, offset)`."""
        tiles, (of_a, of_b), size = plan.tiles, plan.transposed, depth_of(operands.a.dtype)
        rows, columns = pl.ds(tile.row, tiles.rows), pl.ds(tile.column, tiles.columns)
        multicast, width = "cta" if tiles.cluster > 1 else None, tiles.columns // parts

        @pl.loop(0, lax.optimization_barrier(jnp.int32(tile.steps)))  # Unrolled, it would spill.
        def _(k: Array) -> None:
            step = k if tile.first_step is None else tile.first_step + k
            depth, stage = pl.ds(step * size, size), self.reserve(tile.steps_before + k)
            full = self.full.at[stage]
            plgpu.copy_gmem_to_smem(operands.a.at[_stored(rows, depth, of_a)], self.a.at[stage], full)
            for start in range(0, tiles.columns, width):
                part = operands.b.at[_stored(pl.ds(column(tile.column, start), width), depth, of_b)]
                into = self.b.at[stage] if of_b else self.b.at[stage, pl.ds(start, width)]
                plgpu.copy_gmem_to_smem(part, into, full, collective_axes=multicast)
            if self.a_scale is not None:
                plgpu.copy_gmem_to_smem(operands.a_scale.at[step, rows], self.a_scale.at[stage], full)
            if self.b_scale is not None:
                plgpu.copy_gmem_to_smem(operands.b_scale.at[step, columns], self.b_scale.at[stage], full)

    def reserve(self, step: Array) -> Array:
        """The producer waits until the stage is empty."""
        stage = self.stage(step)
        pl.when(step >= self.a.shape[0])(lambda: plgpu.barrier_wait(self.empty.at[stage]))
        return stage

    def drain(self, steps: Array) -> None:
        """A CTA must outlive its neighbour's last arrivals on its barriers."""
        pl.loop(0, jnp.minimum(steps, self.a.shape[0]))(lambda stage: plgpu.barrier_wait(self.empty.at[stage]))

    def acquire(self, step: Array) -> Array:
        stage = self.stage(step)
        plgpu.barrier_wait(self.full.at[stage])
        return stage

    def release(self, stage: Array) -> None:
        plgpu.barrier_arrive(self.empty.at[stage])

    @contextlib.contextmanager
    def my_turn(self) -> Iterator[None]:
        if self.turn is not None:
            plgpu.barrier_wait(self.turn.at[lax.axis_index("warpgroup")])
        yield
        if self.turn is not None:
            plgpu.barrier_arrive(self.turn.at[1 - lax.axis_index("warpgroup")])

    @contextlib.contextmanager
    def taking_turns(self) -> Iterator[None]:
        """The second consumer gives the first its first turn, and the first takes one that is left over."""
        if self.turn is not None:
            pl.when(lax.axis_index("warpgroup") == 1)(lambda: plgpu.barrier_arrive(self.turn.at[0]))
        yield
        if self.turn is not None:
            pl.when(lax.axis_index("warpgroup") == 0)(lambda: plgpu.barrier_wait(self.turn.at[0]))


def _stored(free: Any, depth: Any, transposed: bool) -> tuple[Any, Any]:
    return (depth, free) if transposed else (free, depth)
