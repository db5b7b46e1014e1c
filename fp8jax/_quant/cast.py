"""From one device's matrix to the FP8 copies that its GEMMs read, with the scales that a `QuantSpec` asks for."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.blocks import PER_ROW, PER_TENSOR
from pallas_kernels.prologues import Prologue
from pallas_kernels.scaling import TensorScaling

from .._backends import Backend
from .._backends.per_tensor import TensorCast
from .._sharding.collectives import agree, splitting
from .._sharding.layout import Matrix
from . import formats, microscaling
from .launches import shared_positions
from .qarray import Quantized
from .recipes import Delay, QuantSpec


class Input(NamedTuple):
    """A matrix on its way into a cast, with what is known of its size."""

    prologue: Prologue
    amax: Array | None = None  # of all shards, from whatever produced it
    guess: Array | None = None  # at the amax, from the history


def guesses_from(history: Array, delay: Delay) -> list[Array]:
    """One for each row. A reduction with several results is one launch, where slices of one result would be several."""
    length = history.shape[1]
    rows = list(jnp.where(shared_positions(length)[None] < (0 if delay.algo == "max" else 1 - length), history, 0))
    return lax.reduce(rows, [np.float32(0)] * len(rows), lambda a, b: list(map(lax.max, a, b)), (0,))


@dataclasses.dataclass(frozen=True)
class Caster:
    spec: QuantSpec
    backend: Backend
    matrix: Matrix
    rowwise: bool
    columnwise: bool
    count: bool
    is_weight: bool = False

    def __call__(self, x: Input, examples: int) -> Quantized:
        """The first `examples` dimensions of the rows come from `vmap`, and each example keeps a scale of its own."""
        spec, backend, (rows, cols) = self.spec, self.backend, self.matrix
        if spec.element is not None:
            of_tensor = functools.partial(self._tensor_amax, examples=0)
            of_examples = functools.partial(self._tensor_amax, examples=examples)
            wanted_amaxes = of_examples if self.rowwise else None, of_tensor if self.columnwise else None
            return microscaling.both_orientations(x.prologue.value(), spec, wanted_amaxes, self.count)
        if spec.block == PER_ROW:
            of_rows, of_cols = backend.axis_amax(x.prologue)
            amaxes = agree(of_rows, cols.spec, self.is_weight), agree(of_cols, rows.spec, self.is_weight)
            return self._cast(x, *(formats.scale_for(amax, spec.dtype, spec.pow2) for amax in amaxes))
        if spec.block != PER_TENSOR:
            wanted = {"rowwise": self.rowwise, "columnwise": self.columnwise, "count": self.count}
            return backend.quantize_blocks(x.prologue, spec.dtype, spec.block, **wanted)
        amax, guess = (None if known is None else known.reshape(()) for known in (x.amax, x.guess))
        if examples:
            return self._by_example(x, guess, examples)
        of_all = functools.partial(agree, spec=self.matrix.spec, is_weight=self.is_weight)
        cast = TensorCast(
            self._scaling, self.rowwise, self.columnwise, self.count, of_all if splitting(self.matrix.spec) else None
        )
        return backend.quantize_tensor(x.prologue, cast, amax, guess)

    def _tensor_amax(self, of_blocks: Array, examples: int) -> Array:
        """One amax, or for each row that of its example."""
        rows, cols = self.matrix
        count = math.prod(rows.shape[:examples])
        amax = agree(formats.amax(of_blocks.reshape(count, -1), 1, keepdims=True), rows.spec[examples:] + cols.spec)
        return jnp.repeat(amax, len(of_blocks) // count, 0) if examples else amax

    @property
    def _scaling(self) -> TensorScaling:
        delay = (self.spec.delay.margin, self.spec.delay.rescale) if self.spec.delay else ()
        return TensorScaling(jnp.dtype(self.spec.dtype), self.spec.pow2, *delay)

    def _cast(self, x: Input, scale: Array, scale_t: Array) -> Quantized:
        scales = scale if self.rowwise else None, scale_t if self.columnwise else None
        return self.backend.quantize(x.prologue, self.spec.dtype, *scales, count=self.count)

    def _by_example(self, x: Input, guess: Array | None, examples: int) -> Quantized:
        """The weight's gradient sums over the examples, so the columnwise copy has one scale for them all."""
        rows, cols = self.matrix
        of_rows = self.backend.axis_amax(x.prologue)[0].reshape(math.prod(rows.shape[:examples]), -1)
        of_examples = agree(formats.amax(of_rows, 1, keepdims=True), rows.spec[examples:] + cols.spec)
        scale = jnp.broadcast_to(self._scaling.scale(of_examples, guess), of_rows.shape).reshape(-1, 1)
        scale_t = self._scaling.scale(agree(formats.amax(of_examples), rows.spec[:examples]), guess)
        made = self._cast(x, scale, jnp.broadcast_to(scale_t, (cols.size, 1)))
        return made._replace(
            columnwise=made.columnwise
            and dataclasses.replace(made.columnwise, scale=scale_t.reshape(1, 1), block=PER_TENSOR)
        )
