"""Matrices that a quantize kernel computes tile by tile, so that their high-precision form never goes to memory.

`value()` defines each one.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from .blocks import GROUP_ROWS, SCALE_BLOCK
from .formula import Formula, Read, round_to


@dataclasses.dataclass(frozen=True)
class _Elementwise:
    x: Array  # [m, n]: float32, bfloat16 or float16

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape

    @property
    def dtype(self) -> jnp.dtype:
        return self.x.dtype


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plain(_Elementwise):
    """A matrix that is already in memory."""

    def value(self) -> Array:
        return self.x


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class InUse:
    """How much of a buffer holds groups of rows. A kernel neither reads nor writes the rest."""

    rows: Array  # int32 [1, 1], a multiple of `GROUP_ROWS`
    expected: int = dataclasses.field(metadata={"static": True})  # for estimates


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Chain:
    """An elementwise formula of matrices and vectors, computed in float32 and rounded once to `dtype`."""

    arrays: tuple[Array, ...]  # The first is a matrix, and the vectors are float32.
    formula: Formula = dataclasses.field(metadata={"static": True})
    dtype: jnp.dtype = dataclasses.field(metadata={"static": True})
    in_use: InUse | None = None
    # int32 [m, 1]: the row of the matrices that each row reads. Past their end it reads zeros.
    indices: Array | None = None

    @property
    def width(self) -> int:
        """Of each part of the result."""
        return self.arrays[0].shape[-1] // next(read.windows for read in self.formula.reads() if read.array == 0)

    @property
    def shape(self) -> tuple[int, ...]:
        rows = self.arrays[0] if self.indices is None else self.indices
        return *rows.shape[:-1], self.width * len(self.formula.results)

    def value(self) -> Array:
        parts = self._evaluated()[: len(self.formula.results)]
        return jnp.concatenate([round_to(part, self.dtype) for part in parts], axis=1)

    def row_sums(self) -> Array:
        """Of the formula's `summed` step, as float32 [m, 1]."""
        return self._evaluated()[-1].sum(1, keepdims=True)

    def _evaluated(self) -> list[Array]:
        def values_of(read: Read) -> Array:
            x = self.arrays[read.array]
            if read.kind == "matrix" and self.indices is not None:
                x = x.at[self.indices[:, 0]].get(mode="fill", fill_value=0)
            x = x.astype(jnp.float32)
            x = jnp.repeat(x, SCALE_BLOCK, axis=1) if read.kind == "block" else x
            return x if read.kind == "row" else x[:, read.window * self.width : (read.window + 1) * self.width]

        parts = self.formula.evaluate({read: values_of(read) for read in self.formula.reads()})
        if self.in_use is None:
            return parts
        return [jnp.where(jnp.arange(len(part))[:, None] < self.in_use.rows, part, 0) for part in parts]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Aligned(_Elementwise):
    """The rows of `x` with their groups aligned: each tile takes `counts` rows from `starts` on, and then zeros."""

    starts: Array  # int32 [tiles, 1]
    counts: Array  # int32 [tiles, 1]

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.starts.shape[:-2], self.starts.shape[-2] * GROUP_ROWS, self.x.shape[-1]

    def value(self) -> Array:
        within = jnp.arange(GROUP_ROWS)[None]
        rows = jnp.where(within < self.counts, self.starts + within, len(self.x))
        return self.x.at[rows.ravel()].get(mode="fill", fill_value=0)


Prologue = Plain | Chain | Aligned


def parts_of(prologue: Prologue) -> int:
    """One read of a tile gives so many tiles of the result, such as the gradients of both a gate and an up."""
    return len(prologue.formula.results) if isinstance(prologue, Chain) else 1
