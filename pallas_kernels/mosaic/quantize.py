"""One read of a matrix that gives its amax, and its FP8 copies in either or both orientations.

A CTA of 128 threads takes one tile. Several CTAs share an SM, so that some load while others cast.
The columnwise copy is cast from a transposed read of the tile: Hopper can transpose 16 bits, but not 8.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .. import cost
from ..batch import UNBATCHED, Batch, divide
from ..blocks import PER_ROW
from ..jax_private import kernel_in_place
from ..launch import launcher
from ..plans import BLOCK_128X128, TILE, CastPlan, CastResults
from ..prologues import Chain, Prologue
from ..scaling import pow2_scale, row_counts
from .arithmetic import EACH_ROW, MATRIX, Arithmetic, along_rows
from .memory import ROWS, STAGING_SLOTS, Ref, launch_options, store_tile, swizzled
from .prologue import PrologueLoader, half_of_tile, load_halves, loader_of

Scale = Callable[[Array], Array]
"""From the half of a tile to the scale of each of its rows."""

THREADS = 128
VECTOR = 32 * THREADS  # the statistics that a CTA loads at once

_REDO_CTAS_PER_SM = 2
_REDO_MEMBERS_AT_ONCE = 8  # If only one of a batch is cast again, it still gets this share of the GPU.


@launcher
def quantize(
    prologue: Prologue, scales: dict[int, Array], *, plan: CastPlan, sms: int, interpret: bool, batch: Batch = UNBATCHED
) -> CastResults:
    """`scales` has the given scales of each orientation: [1], one for each of its rows, or as `CastResults.blocks`.

    The statistics come back padded, as `padded_length` says.
    """

    def body(cta: Cta, scales: dict[int, Ref], _: None) -> None:
        def given(side: int, place: tuple[Array, Array]) -> Scale:
            if plan.block != PER_ROW:
                return one_scale(scales[side][0])
            return load_halves(scales[side].at[place[1]] if len(scales[side].shape) == 2 else scales[side], place[0])

        cta.record(cta.first, cta.run(cta.first, given if scales else None))

    return launch_cast(body, prologue, scales, None, (), plan, sms, interpret, batch)[0]


def launch_cast(
    body: Callable[["Cta", Any, Any], None],
    prologue: Prologue,
    inputs: Any,
    summary: Any,
    earlier: Any,
    plan: CastPlan,
    sms: int,
    interpret: bool,
    batch: Batch,
) -> tuple[CastResults, Any]:
    """Runs `body(cta, inputs, summary)` on references. `summary` has the shapes of results beside those of `plan`.

    The arrays of `earlier` are overwritten: first the data, and then any others by the first of `summary`.
    """
    arithmetic, earlier = Arithmetic(interpret), jax.tree.leaves(earlier)
    loader = loader_of(prologue, arithmetic)
    tiles = math.prod(loader.grid)
    plan = dataclasses.replace(plan, row_sums=plan.row_sums and isinstance(prologue, Chain))
    own = plan.results(prologue.shape[-2:], padded_length(tiles), loader.parts)
    results = batch.stacked((own.data, summary, own.blocks, own.statistics, (own.sums, own.row_sums)))
    earlier = [jnp.broadcast_to(old, new.shape) for old, new in zip(earlier, jax.tree.leaves(results), strict=False)]
    # A few CTAs that loop: starting one for each tile only to find nothing to do would take tens of microseconds.
    few = max(1, _REDO_CTAS_PER_SM * sms // min(batch.size, _REDO_MEMBERS_AT_ONCE))
    ctas = min(tiles, few) if earlier else tiles

    def kernel(
        _: list, input_refs: Any, data: dict, summary: Any, blocks: dict, statistics: Ref, sums: tuple, *scratch: Ref
    ) -> None:
        member, first = divide(lax.axis_index("cta"), ctas) if batch.shape else (None, lax.axis_index("cta"))
        refs = input_refs, (data, summary, blocks, statistics, sums)
        (arrays, own_inputs), (data, summary, *rest, sums) = batch.member(
            member, ((loader.arrays, inputs), results), refs
        )
        body(Cta(plan, loader, arrays, CastResults(data, *rest, *sums), first, ctas, *scratch), own_inputs, summary)
        if plan.dtype is not None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=not interpret)

    staging = None if plan.dtype is None else swizzled((STAGING_SLOTS, ROWS, TILE), plan.dtype)
    launch = functools.partial(kernel_in_place, overwritten=len(earlier)) if earlier else plgpu.kernel
    run = launch(
        kernel,
        out_type=batch.flatten(results),
        scratch_types=[loader.buffers, loader.barrier, staging],
        grid=(batch.size * ctas,),
        grid_names=("cta",),
        **launch_options(f"{plan.name(bool(earlier))}_{loader.name}", interpret),
    )
    operands = batch.flatten((earlier, (loader.arrays, inputs)))
    moved = 0 if earlier else cost.nbytes((operands, results))  # The second cast is rare.
    with cost.declared(cost.cast_work(plan, prologue, moved)):
        flat = run(*operands)
    data, summary, *rest, sums = batch.unflatten(flat)
    return CastResults(data, *rest, *sums), summary


def padded_length(tiles: int) -> int:
    """Of a row of statistics, so that a later kernel can read it in whole vectors."""
    multiple = VECTOR if tiles > VECTOR else THREADS
    return -(-tiles // multiple) * multiple


def one_scale(scale: Array) -> Scale:
    each_row = _each_row(scale)
    return lambda _: each_row


@dataclasses.dataclass(frozen=True)
class Cta:
    plan: CastPlan
    loader: PrologueLoader
    arrays: list[Ref]
    out: CastResults
    first: Array  # Its tiles are this one, and every `stride`-th after it.
    stride: int
    buffers: list[Ref]
    barrier: Ref
    staging: Ref

    @property
    def tiles(self) -> int:
        return math.prod(self.loader.grid)

    @property
    def arithmetic(self) -> Arithmetic:
        return self.loader.arithmetic

    def run(self, tile: Array, given: Callable[[int, tuple[Array, Array]], Scale] | None) -> list[Array]:
        """Casts a tile, and returns its statistics. `given(side, place)` is called while the tile loads."""
        loader, across = self.loader, jnp.int32(self.loader.grid[1])
        i, j = lax.div(tile, across), lax.rem(tile, across)
        if (in_use := loader.rows_in_use(self.arrays)) is None:
            loader.start(self.arrays, self.buffers, self.barrier, i, j)
        # The place of each part's tile in each orientation.
        places = [((i, j + part * across), (j + part * across, i)) for part in range(loader.parts)]
        sides = self.plan.orientations
        scales = [{side: given(side, place[side]) for side in sides} if given else {} for place in places]
        if in_use is None:
            return self._cast(i, j, places, scales)

        def if_in_use() -> list[Array]:
            loader.start(self.arrays, self.buffers, self.barrier, i, j)
            return self._cast(i, j, places, scales)

        return lax.cond(i * TILE < in_use, if_in_use, lambda: [jnp.float32(0)] * self.plan.statistics)

    def _cast(self, i: Array, j: Array, places: list, scales: list[dict[int, Scale]]) -> list[Array]:
        parts = self.loader.finish(self.arrays, self.buffers, self.barrier, i, j, self.out.row_sums)
        statistics = [_each_row(0.0)] * self.plan.statistics
        for buffer, place, scale in zip(parts, places, scales, strict=True):
            tile_amax = None
            if self.plan.block == BLOCK_128X128:
                halves = (self.arithmetic.row_amax(_load(buffer, 0, jnp.int32(h))) for h in (0, 1))
                tile_amax = _each_row(jnp.maximum(*halves).max())
            for side in self.plan.orientations:
                half = functools.partial(self.half, buffer, side, place[side], scale.get(side), tile_amax)
                statistics = lax.fori_loop(0, TILE // ROWS, half, statistics)
        # These need barriers between the warps, which pass while the last store is under way.
        return [amax.max() for amax in statistics[:1]] + [count.sum() for count in statistics[1:]]

    def record(self, tile: Array, statistics: list[Array]) -> None:
        for index, statistic in enumerate(statistics):
            self.out.statistics[index, tile] = statistic

    def half(
        self,
        buffer: Ref,
        side: int,
        place: tuple[Array, Array],
        given_scale: Scale | None,
        tile_amax: Array | None,
        half: Array,
        statistics: list[Array],
    ) -> list[Array]:
        """Handles `ROWS` rows of the tile in one orientation."""
        plan, amaxes, counts = self.plan, statistics[:1], statistics[1:]
        rows = pl.ds(place[0] * TILE + half * ROWS, ROWS)
        x = _load(buffer, side, half)
        row_amax = self.arithmetic.row_amax(x) if tile_amax is None else tile_amax
        measured = side == plan.orientations[0]
        if measured:
            amaxes = [jnp.maximum(amax, row_amax) for amax in amaxes]
        if plan.dtype is None:
            if self.out.blocks:
                self.out.blocks[side][place[1], rows] = row_amax
            return amaxes

        x = x.astype(jnp.float32)
        if plan.sums and side == 1:
            self.out.sums[place[1], rows] = x.sum(1)
        if given_scale is None:
            self.out.blocks[side][place[1], rows], reciprocal = pow2_scale(row_amax, plan.dtype)
            scaled = x * along_rows(reciprocal, x.shape)
        else:
            scaled = self.arithmetic.divide_rows(x, given_scale(half))
        if measured and plan.count:
            counts = [old + new for old, new in zip(counts, row_counts(x, scaled, plan.dtype), strict=True)]
        destination = self.out.data[side].at[rows, pl.ds(place[1] * TILE, TILE)]
        store_tile(self.arithmetic.saturating_cast(scaled, plan.dtype), self.staging.at[half], destination)
        return amaxes + counts


def _load(buffer: Ref, side: int, half: Array) -> Array:
    if side == 0:
        return plgpu.load(buffer.at[half_of_tile(half)], layout=MATRIX)
    transposed = buffer.at[:, half_of_tile(half)].transpose((1, 0))
    if buffer.dtype.itemsize == 2:
        return plgpu.load(transposed, layout=MATRIX)
    # ldmatrix cannot transpose 32 bits, so neighbouring threads swap elements instead.
    return plgpu.layout_cast(plgpu.load(transposed, layout=plgpu.Layout.WGMMA_TRANSPOSED), MATRIX)


def _each_row(value: Array | float) -> Array:
    return plgpu.layout_cast(jnp.full((ROWS,), value, jnp.float32), EACH_ROW)
