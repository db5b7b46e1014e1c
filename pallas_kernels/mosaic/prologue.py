"""Brings one tile of a `Prologue` into shared memory, in high precision, computing it on the way if it is fused."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ..plans import TILE, cast_grid
from ..prologues import Aligned, Plain, Prologue, RMSNorm, SwiGLU, SwiGLUGrad, gated_gradients, gelu_logit
from .arithmetic import EACH_COLUMN, EACH_ROW, MATRIX, Arithmetic, along_columns, along_rows
from .memory import ROWS, Ref, load_vector, swizzled

_HALF = (ROWS, TILE)
_STRIP_BYTES = 128


class Window(NamedTuple):
    """A tile of `array` that lies `offset` tiles to the right of the one being computed."""

    array: str
    offset: int = 0


class PrologueLoader:
    """The loads and the formula of one prologue. A SwiGLU's gradient has two parts: two tiles from one read."""

    def __init__(self, prologue: Prologue, arithmetic: Arithmetic) -> None:
        self.prologue, self.arithmetic = prologue, arithmetic
        self.parts = 2 if isinstance(prologue, SwiGLUGrad) else 1
        self.grid = cast_grid(prologue)
        self.arrays, self.windows = self._inputs()
        dtypes = [self.arrays[window.array].dtype for window in self.windows]
        # A result overwrites an input of its own dtype where there is one, so that more CTAs fit on an SM.
        dtypes += [prologue.dtype] * max(0, self.parts - dtypes.count(prologue.dtype))
        self.results = [index for index, dtype in enumerate(dtypes) if dtype == prologue.dtype][: self.parts]
        self.buffers = [swizzled((TILE, TILE), dtype) for dtype in dtypes]
        self.barrier = plgpu.Barrier(num_arrivals=len(self.windows))

    def _inputs(self) -> tuple[dict[str, Array], list[Window]]:
        prologue = self.prologue
        if isinstance(prologue, Plain):
            return {"x": prologue.x}, [Window("x")]
        if isinstance(prologue, RMSNorm):
            return {"x": prologue.x, "by_column": prologue.gain[..., 0, :], "by_row": prologue.inv_rms[..., 0]}, [
                Window("x")
            ]
        assert not isinstance(prologue, Aligned)
        forward = prologue if isinstance(prologue, SwiGLU) else prologue.forward
        arrays, windows = {"gate_up": forward.gate_up}, [Window("gate_up"), Window("gate_up", self.grid[1])]
        if forward.gate_up_scale is not None:
            arrays["by_block"] = forward.gate_up_scale.mT
        if forward.channel_scale is not None:
            arrays["by_column"] = forward.channel_scale[..., 0, :]
        if isinstance(prologue, SwiGLUGrad):
            arrays["grad"] = prologue.grad
            windows.append(Window("grad"))
        return arrays, windows

    def start(self, arrays: dict[str, Ref], buffers: list[Ref], barrier: Ref, i: Array, j: Array) -> None:
        for window, buffer in zip(self.windows, buffers, strict=False):
            tile = arrays[window.array].at[pl.ds(i * TILE, TILE), pl.ds((j + window.offset) * TILE, TILE)]
            plgpu.copy_gmem_to_smem(tile, buffer, barrier)

    def finish(self, arrays: dict[str, Ref], buffers: list[Ref], barrier: Ref, i: Array, j: Array) -> list[Ref]:
        """Waits for the loads, and returns the buffer of each part."""
        # Vectors come straight from global memory while the tiles are in flight.
        by_column, by_row = None, []
        if "by_column" in arrays:
            by_column = load_vector(arrays["by_column"].at[pl.ds(j * TILE, TILE)], EACH_COLUMN)
        if "by_row" in arrays:
            by_row = [load_halves(arrays["by_row"], i)]
        if "by_block" in arrays:
            by_row = [load_halves(arrays["by_block"].at[j + window.offset], i) for window in self.windows[:2]]
        plgpu.barrier_wait(barrier)
        results = [buffers[index] for index in self.results]
        if isinstance(self.prologue, Plain):
            return results

        @pl.loop(0, TILE // ROWS)
        def _(half: Array) -> None:
            rows = half_of_tile(half)
            inputs = [plgpu.load(x.at[rows], layout=MATRIX).astype(jnp.float32) for x in buffers[: len(self.windows)]]
            column_factor = None if by_column is None else along_columns(by_column, _HALF)
            values = self._formula(inputs, [along_rows(vector(half), _HALF) for vector in by_row], column_factor)
            for result, value in zip(results, values, strict=True):
                result[rows] = value.astype(result.dtype)

        return results

    def _formula(self, inputs: list[Array], by_row: list[Array], by_column: Array | None) -> list[Array]:
        """`Prologue.value`, operation for operation."""
        if isinstance(self.prologue, RMSNorm):
            assert by_column is not None
            return [self.arithmetic.times(inputs[0], by_column, by_row[0])]
        gate, up = (inputs[0] * by_row[0], inputs[1] * by_row[1]) if by_row else inputs[:2]
        forward: Any = self.prologue.forward if isinstance(self.prologue, SwiGLUGrad) else self.prologue
        if isinstance(self.prologue, SwiGLU):
            hidden = swiglu(self.arithmetic, forward.gelu, gate, up)
            return [hidden if by_column is None else hidden * by_column]
        grad = inputs[2] if by_column is None else inputs[2] * by_column
        return swiglu_gradients(self.arithmetic, forward.gelu, gate, up, grad)


class AlignedLoader(PrologueLoader):
    """A group starts at any row. So a tile lands in strips that TMA can fill from one, and is copied from there."""

    def __init__(self, prologue: Aligned, arithmetic: Arithmetic) -> None:
        super().__init__(prologue, arithmetic)
        self.width = _STRIP_BYTES // prologue.dtype.itemsize
        self.buffers += [swizzled((TILE, self.width), prologue.dtype, rows=1)] * (TILE // self.width)
        self.barrier = plgpu.Barrier(num_arrivals=TILE // self.width)

    def _inputs(self) -> tuple[dict[str, Array], list[Window]]:
        return dict(vars(self.prologue)), [Window("x")]

    def start(self, arrays: dict[str, Ref], buffers: list[Ref], barrier: Ref, i: Array, j: Array) -> None:
        # Rows past the end cost no traffic.
        rows = pl.ds(jnp.where(arrays["counts"][i, 0] > 0, arrays["starts"][i, 0], arrays["x"].shape[0]), TILE)
        for index, strip in enumerate(buffers[1:]):
            columns = pl.ds(j * TILE + index * self.width, self.width)
            plgpu.copy_gmem_to_smem(arrays["x"].at[rows, columns], strip, barrier)

    def finish(self, arrays: dict[str, Ref], buffers: list[Ref], barrier: Ref, i: Array, j: Array) -> list[Ref]:
        count, (result, *strips) = arrays["counts"][i, 0], buffers
        plgpu.barrier_wait(barrier)
        in_group = plgpu.broadcasted_iota(jnp.int32, (TILE, self.width), 0, layout=MATRIX) < count
        for index, strip in enumerate(strips):
            values = plgpu.load(strip, layout=MATRIX, optimized=False)
            result[:, pl.ds(index * self.width, self.width)] = jnp.where(in_group, values, 0)
        return [result]


def loader_of(prologue: Prologue, arithmetic: Arithmetic) -> PrologueLoader:
    return (
        AlignedLoader(prologue, arithmetic) if isinstance(prologue, Aligned) else PrologueLoader(prologue, arithmetic)
    )


def swiglu(arithmetic: Arithmetic, gelu: bool, gate: Array, up: Array) -> Array:
    return gate * arithmetic.sigmoid(gelu_logit(gate)[0] if gelu else gate) * up


def swiglu_gradients(arithmetic: Arithmetic, gelu: bool, gate: Array, up: Array, grad: Array) -> list[Array]:
    logit, slope = gelu_logit(gate) if gelu else (gate, None)
    sigmoid = arithmetic.sigmoid(logit)
    return gated_gradients(grad, up, gate * sigmoid, sigmoid, slope)


def half_of_tile(half: Array) -> Any:
    return pl.ds(pl.multiple_of(half * ROWS, ROWS), ROWS)


def load_halves(vector: Ref, tile: Array) -> Callable[[Array], Array]:
    """Loads one tile's entries of a vector now. The result picks those of either half of the tile."""
    top, bottom = (load_vector(vector.at[pl.ds(tile * TILE + start, ROWS)], EACH_ROW) for start in (0, ROWS))
    return lambda half: lax.cond(half == 0, lambda: top, lambda: bottom)
