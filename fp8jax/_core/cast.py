"""The cast as an equation: a whole array goes in, and its FP8 copies come out as bytes.

It decides which elements share a scale where that takes more than one device's matrix: across shards, within each
example of a `vmap`, and within each group of rows.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.interpreters import partial_eval

from pallas_kernels.blocks import GROUP_ROWS, PER_ROW, PER_TENSOR, SCALE_BLOCK, WHOLE, Block
from pallas_kernels.prologues import Chain, Plain, Prologue, parts_of

from .._backends.base import AllReduce, Backend
from .._backends.xla import Xla
from .._backends.xla_grouped import tile_groups
from .._quant import formats, microscaling
from .._quant.blocks import block_amax
from .._quant.descriptors import Cast
from .._quant.operand import Operand
from .._quant.qarray import QArray, as_bytes
from .._sharding.collectives import all_reduce_max, split_axes
from .._sharding.layout import Dim, Matrix, Sizes, Spec, claim, most_shards, side, unsharded
from .._sharding.local import Operands, ResultType
from .primitive import Equation, local_primitive

cast_p = local_primitive("fp8jax_cast")


class CastInputs(NamedTuple):
    source: Prologue
    amax: Array | None = None
    guess: Array | None = None
    offsets: Array | None = None
    row_amax: Array | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class CastEquation(Equation):
    """With no `cast`, it computes a prologue's value in high precision."""

    labels: tuple[str, ...] = ("rc",)
    cast: Cast | None
    dtype: jnp.dtype | None = None  # of that value
    is_weight: bool = False

    def __call__(
        self, x: Operand, batch_rank: int = 0, guess: Array | None = None, offsets: Array | None = None
    ) -> Operand:
        """The copies of `x` that `cast` asks for, and if it counts, the amax and the counts."""
        assert self.cast is not None
        assert x.source is not None
        ones = (1,) * (batch_rank + len(self.matrices[0].rows.shape))
        amax = x.amax if self.cast.spec.block == PER_TENSOR else None
        amax, guess = (None if scalar is None else scalar.reshape(ones) for scalar in (amax, guess))
        offsets = offsets[None] if self.cast.grouped and offsets is not None else None
        inputs = CastInputs(x.source, amax, guess, offsets, x.row_amax)
        return jax.tree.unflatten(jax.tree.structure(self.results), self.bind(cast_p, batch_rank, inputs))

    @property
    def results(self) -> object:
        (matrix,), cast = self.matrices, self.cast
        if cast is None:
            return ResultType(matrix, jnp.dtype(self.dtype))

        def copy(matrix: Matrix, index: int) -> dict[str, object]:
            has_two_levels = cast.spec.element is not None and not cast.spec.pow2
            return {
                "data": ResultType(matrix, jnp.uint8),
                "scale": ResultType(matrix, jnp.float32, cast.blocks[index]),
                "tensor_scale": ResultType(matrix, jnp.float32, cast.tensor_blocks[index]) if has_two_levels else None,
                "block": cast.blocks[index],
                "bytes_of": cast.spec.dtype,
            }

        return Operand(
            rowwise=QArray(**copy(matrix, 0)) if cast.rowwise else None,  # type: ignore[arg-type]
            columnwise=QArray(**copy(matrix.T, 1)) if cast.columnwise else None,  # type: ignore[arg-type]
            amax=ResultType(Matrix(), jnp.float32) if cast.count else None,  # type: ignore[arg-type]
            counts=ResultType(unsharded((3,), ()), jnp.float32) if cast.count else None,  # type: ignore[arg-type]
            sums=ResultType(matrix, jnp.float32, (WHOLE, 1)) if cast.sums else None,  # type: ignore[arg-type]
            row_sums=ResultType(matrix, jnp.float32, PER_ROW) if cast.row_sums else None,  # type: ignore[arg-type]
        )

    def partitioned(self, sizes: Sizes, operands: Operands, specs: Sequence[Spec]) -> Self:
        (matrix,), source, (of_rows, of_cols) = self.matrices, _inputs_of(operands).source, self._whole_blocks()
        if isinstance(source, Chain) and source.formula.reads("block"):
            of_cols = math.lcm(of_cols, SCALE_BLOCK)
        limits = [*most_shards(matrix.rows.shape, of_rows), *most_shards(matrix.cols.shape, of_cols)]
        rank, taken = len(matrix.rows.shape), set[str]()
        if parts_of(source) > 1:  # A device holds both the gate and the up of its channels.
            limits[rank] = 1
        wanted = specs[0][:rank] + specs[0][len(specs[0]) - len(matrix.cols.shape) :]
        axes = [claim(sizes, taken, Dim(limit), wish).axes for limit, wish in zip(limits, wanted, strict=True)]
        dims = tuple(map(Dim, matrix.rows.shape + matrix.cols.shape, axes))
        return dataclasses.replace(self, matrices=(Matrix(side(sizes, dims[:rank]), side(sizes, dims[rank:])),))

    def run(self, backend: Backend | None, operands: Operands) -> Array | Operand:
        inputs, cast = _inputs_of(operands), self.cast
        if cast is None or backend is None:
            return inputs.source.value()
        amax, guess = (None if x is None else x.reshape(()) for x in (inputs.amax, inputs.guess))
        if cast.spec.element is not None:
            tensor_amaxes = [functools.partial(self._tensor_amax, cast, inputs.offsets, index) for index in (0, 1)]
            x = microscaling.cast_matrix(cast, inputs.source.value(), tensor_amaxes)
        elif cast.split_side is not None:  # Such shards are small.
            scale = self._scales_of_split_blocks(cast, cast.split_side, inputs.source.value())
            x = Xla(tensor_cores=True).cast(cast, inputs.source, scales=(scale, scale.T))
        elif cast.blocks[0] == PER_TENSOR:
            x = backend.cast(cast, inputs.source, amax=amax, guess=guess, all_reduce=self.all_reduce)
        elif cast.spec.block[1] == WHOLE:
            scales = [cast.scaling.scale(amax, guess) for amax in self._amaxes(cast, backend, inputs)]
            x = backend.cast(cast, inputs.source, scales=scales)
        else:
            x = backend.cast(cast, inputs.source)
        if cast.row_sums and x.row_sums is None:  # No kernel computed the chain.
            assert isinstance(inputs.source, Chain)
            x = dataclasses.replace(x, row_sums=inputs.source.row_sums())
        return self.over_all_shards(x)

    @property
    def all_reduce(self) -> AllReduce | None:
        spec = self.matrices[0].spec
        return functools.partial(all_reduce_max, spec=spec, is_weight=self.is_weight) if split_axes(spec) else None

    def over_all_shards(self, x: Operand) -> Operand:
        """What a backend made of one shard, as this equation's results."""
        cast, spec = self.cast, self.matrices[0].spec
        assert cast is not None
        copies = Operand(rowwise=x.rowwise and as_bytes(x.rowwise), columnwise=x.columnwise and as_bytes(x.columnwise))
        copies = dataclasses.replace(copies, row_sums=x.row_sums)
        if cast.sums:
            copies = dataclasses.replace(copies, sums=lax.psum(x.sums, split_axes(self.matrices[0].rows.spec)))
        if not cast.count or x.amax is None:
            return copies
        amax = x.amax if cast.blocks[0] == PER_TENSOR else all_reduce_max(x.amax, spec)
        return dataclasses.replace(copies, amax=amax, counts=lax.psum(x.counts, split_axes(spec)))

    def _amaxes(self, cast: Cast, backend: Backend, inputs: CastInputs) -> list[Array]:
        """For each copy, the amax of each of `cast.blocks`, from all the elements that share its scale."""
        rows, cols = self.matrices[0]
        if (known := inputs.row_amax) is not None:
            of_groups = self._tensor_amax(cast, inputs.offsets, 1, known.T)
            return [known, jnp.broadcast_to(of_groups, (cols.size, of_groups.shape[1]))]
        of_rows, of_columns = backend.amax(inputs.source, PER_ROW, cast.blocks[1] if cast.grouped else PER_ROW)
        if cast.spec.block == PER_TENSOR:
            # The weight's gradient sums over all examples, so they share the columnwise copy's scale.
            of_rows, whole = (
                self._tensor_amax(cast, inputs.offsets, index, x) for index, x in enumerate((of_rows, of_rows.T))
            )
            return [of_rows, jnp.broadcast_to(whole, of_columns.shape) if cast.grouped else whole]
        if inputs.offsets is not None:
            return [of_rows, _group_max(of_columns.T, inputs.offsets[0]).T]
        return [
            all_reduce_max(of_rows, cols.spec, self.is_weight),
            all_reduce_max(of_columns, rows.spec, self.is_weight),
        ]

    def _scales_of_split_blocks(self, cast: Cast, side: int, x: Array) -> Array:
        """Each row's, or each column's, copy of the scale of its whole block."""
        axes, block = self.matrices[0][side].extra[0], (cast.spec.block[0], 1)
        amaxes = block_amax(x.T if side else x, block[::-1], formats.amax)
        whole = lax.all_gather(amaxes, axes, tiled=True)
        scales = formats.scale_for(block_amax(whole, block, formats.amax), cast.spec.dtype, pow2=True)
        own = scales[(lax.axis_index(axes) * len(amaxes) + jnp.arange(len(amaxes))) // block[0]]
        return own.T if side else own

    def _tensor_amax(self, cast: Cast, offsets: Array | None, index: int, of_blocks: Array) -> Array:
        """The amax of each tensor, example or group, laid out as `cast.tensor_blocks[index]`, from finer amaxes."""
        rows, cols = self.matrices[0]
        if offsets is not None:
            by_tile = (of_blocks.T if index else of_blocks).reshape(rows.size // GROUP_ROWS, -1)
            of_tiles = _group_max(formats.amax(by_tile, 1), offsets[0])
            return of_tiles[None] if index else jnp.repeat(of_tiles, GROUP_ROWS)[:, None]
        rank = 0 if index else cast.examples
        examples = math.prod(rows.shape[:rank])
        amax = formats.amax(of_blocks.reshape(examples, -1), 1, keepdims=True)
        amax = all_reduce_max(amax, rows.spec[rank:] + cols.spec)
        return jnp.repeat(amax, len(of_blocks) // examples, 0) if rank else amax

    def _whole_blocks(self) -> Block:
        """The lengths that no shard may split, along the rows and along the columns."""
        if self.cast is None:
            return 1, 1
        across, along = (max(size, 1) for size in self.cast.spec.block)
        copies = [(across, along)] * self.cast.rowwise + [(along, across)] * self.cast.columnwise
        return math.lcm(*(rows for rows, _ in copies)), math.lcm(*(cols for _, cols in copies))


def materialize(source: Prologue, matrix: Matrix, batch_rank: int = 0, is_whole: bool = False) -> Array:
    """A prologue's value, for a GEMM that is not quantized."""
    if isinstance(source, Plain):
        return source.x
    equation = CastEquation(matrices=(matrix,), request=None, cast=None, dtype=source.dtype, is_whole=is_whole)
    return equation.bind(cast_p, batch_rank, CastInputs(source))[0]


def _inputs_of(operands: Operands) -> CastInputs:
    assert isinstance(operands[0], CastInputs)
    return operands[0]


def _group_max(of_tiles: Array, offsets: Array) -> Array:
    """For each tile of rows, the largest amax among the tiles of its group."""
    groups = tile_groups(offsets, len(of_tiles) * GROUP_ROWS)
    bits = jax.ops.segment_max(formats.bits(of_tiles), groups, len(offsets), indices_are_sorted=True)
    return formats.from_bits(bits[groups])


def _without_unused_results(used: list[bool], *rest: object) -> tuple[list[bool], JaxprEqn | None]:
    """XLA cannot take a result out of a kernel, so a copy that no GEMM reads must go before the cast is lowered."""
    eqn = next(item for item in rest if isinstance(item, JaxprEqn))  # JAX 0.12 passes more than the equation.
    op = eqn.params["op"]
    if any(used) and op.cast is not None:
        tree = jax.tree.structure(op.results)
        flags, outputs = jax.tree.unflatten(tree, used), jax.tree.unflatten(tree, eqn.outvars)
        rowwise, columnwise = (any(jax.tree.leaves(copy)) for copy in (flags.rowwise, flags.columnwise))
        count, sums = bool(flags.amax or flags.counts), bool(flags.sums)
        columnwise |= sums
        row_sums = bool(flags.row_sums)
        rowwise |= count and op.cast.rowwise and op.cast.columnwise  # The counts are those of the rowwise copy.
        if rowwise or columnwise:
            parts = (
                (outputs.rowwise, rowwise),
                (outputs.columnwise, columnwise),
                ((outputs.amax, outputs.counts), count),
                (outputs.sums, sums),
                (outputs.row_sums, row_sums),
            )
            cast = dataclasses.replace(
                op.cast, rowwise=rowwise, columnwise=columnwise, count=count, sums=sums, row_sums=row_sums
            )
            kept = jax.tree.leaves([part for part, is_used in parts if is_used])
            eqn = eqn.replace(outvars=kept, params=eqn.params | {"op": dataclasses.replace(op, cast=cast)})
    return [any(used)] * len(eqn.invars), eqn if any(used) else None


partial_eval.dce_rules[cast_p] = _without_unused_results
