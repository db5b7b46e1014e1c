"""Casts that work out a tensor's one scale themselves. XLA's arithmetic between two passes would be several launches.

`amaxes` is the statistics that an earlier pass left for each tile, or [1] if the amax is known. `guess` is [1].
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..batch import UNBATCHED, Batch
from ..launch import launcher
from ..plans import CastPlan, CastResults
from ..prologues import Prologue
from ..scaling import TensorScaling
from .arithmetic import Arithmetic
from .memory import Ref
from .quantize import VECTOR, Cta, launch_cast, one_scale

_SCALAR, _COUNTS = jax.ShapeDtypeStruct((1,), jnp.float32), jax.ShapeDtypeStruct((3,), jnp.int32)


class Summary(NamedTuple):
    """Of the whole tensor."""

    counts: Any = None  # int32 [3], which a cast from a guess clears and `settle` adds up
    scale: Any = None
    amax: Any = None


@launcher
def quantize(
    prologue: Prologue,
    amaxes: Array | None,
    guess: Array | None,
    *,
    plan: CastPlan,
    scaling: TensorScaling,
    sms: int,
    interpret: bool,
    batch: Batch = UNBATCHED,
) -> tuple[CastResults, Summary]:
    """With a guess alone, `settle` must follow."""
    plan, scaling = dataclasses.replace(plan, knows_amax=amaxes is not None), _in_a_kernel(scaling, interpret)

    def body(cta: Cta, inputs: tuple[Ref, Ref], summary: Summary) -> None:
        @functools.cache
        def found() -> Summary:
            amax = None if inputs[0] is None else _amax(inputs[0], cta.tiles)
            return Summary(None, scaling.scale(amax, None if inputs[1] is None else inputs[1][0]), amax)

        cta.record(cta.first, cta.run(cta.first, lambda *_: one_scale(found().scale)))

        @pl.when(cta.first == 0)
        def _() -> None:
            if summary.scale is not None:
                summary.scale[0], summary.amax[0] = found()[1:]
            for index in range(0 if summary.counts is None else 3):
                summary.counts[index] = jnp.int32(0)

    summary = Summary(_COUNTS if plan.count else None) if amaxes is None else Summary(None, _SCALAR, _SCALAR)
    return launch_cast(body, prologue, (amaxes, guess), summary, (), plan, sms, interpret, batch)


@launcher
def settle(
    prologue: Prologue,
    amaxes: Array,
    guess: Array,
    first: CastResults,
    cleared: Summary,
    *,
    plan: CastPlan,
    scaling: TensorScaling,
    sms: int,
    interpret: bool,
    batch: Batch = UNBATCHED,
) -> tuple[CastResults, Summary]:
    """Casts again over `first` if the guess was wrong, and sums up the cast that stands. Its statistics are garbage."""
    plan = dataclasses.replace(plan, knows_amax=True, sums=False, row_sums=False)
    scaling = _in_a_kernel(scaling, interpret)

    def body(cta: Cta, inputs: tuple[Ref, Ref, Ref], summary: Summary) -> None:
        amax, guess, statistics = _amax(inputs[0], cta.tiles), inputs[1][0], inputs[2]
        is_wrong, scale = scaling.is_wrong(amax, guess), scaling.scale(amax, guess)

        @pl.when(cta.first == 0)
        def _() -> None:
            summary.scale[0], summary.amax[0] = scale, amax

        def add(counts: list[Array]) -> None:
            for index, count in enumerate(counts):
                cta.arithmetic.add_atomically(summary.counts, index, count.astype(jnp.int32))

        @pl.loop(cta.first, jnp.where(is_wrong, cta.tiles, 0), step=cta.stride)
        def _(tile: Array) -> None:
            add(cta.run(tile, lambda *_: one_scale(scale))[1:])

        if statistics is not None:

            @pl.loop(cta.first, jnp.where(is_wrong, 0, _vectors(statistics)), step=cta.stride)
            def _(index: Array) -> None:
                add([_vector(statistics, row, index, cta.tiles).sum() for row in (1, 2, 3)])

    inputs = amaxes, guess, first.statistics if plan.count else None
    summary, earlier = Summary(_COUNTS if plan.count else None, _SCALAR, _SCALAR), (first.data, cleared.counts)
    # The interpreter has no atomics, and so gets one CTA.
    return launch_cast(body, prologue, inputs, summary, earlier, plan, 0 if interpret else sms, interpret, batch)


def _in_a_kernel(scaling: TensorScaling, interpret: bool) -> TensorScaling:
    return dataclasses.replace(scaling, divide=Arithmetic(interpret).divide_scalar)


def _amax(amaxes: Ref, tiles: int) -> Array:
    if len(amaxes.shape) == 1:
        return amaxes[0]

    def larger(index: Array, so_far: Array) -> Array:
        return jnp.maximum(so_far, _vector(amaxes, 0, index, tiles))

    return lax.fori_loop(1, _vectors(amaxes), larger, _vector(amaxes, 0, jnp.int32(0), tiles)).max()


def _vectors(statistics: Ref) -> int:
    return -(-statistics.shape[1] // VECTOR)


def _vector(statistics: Ref, row: int, index: Array, tiles: int) -> Array:
    """With zeros for the padding, which nothing has written."""
    length = min(statistics.shape[1], VECTOR)
    layout = plgpu.Layout.WG_STRIDED((length,), vec_size=1)
    values = plgpu.load(statistics.at[row, pl.ds(index * length, length)], layout=layout, optimized=False)
    position = plgpu.broadcasted_iota(jnp.int32, (length,), 0, layout=layout)
    return jnp.where(position < tiles - index * length, values, 0.0)
