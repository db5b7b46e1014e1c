"""The casts and the three GEMMs of one device's aligned rows, where each group of rows has a weight of its own."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.blocks import GROUP_ROWS, PER_ROW, PER_TENSOR, WHOLE, Block
from pallas_kernels.prologues import Prologue

from ..._backends import xla_grouped
from ..._backends.select import Request
from ..._quant import formats, microscaling
from ..._quant.qarray import QArray, Quantized
from ..._quant.recipes import GRADIENT, LHS, RHS, QuantSpec, Recipe, gemm_spec
from ..._sharding.collectives import gather, reduce
from ..._sharding.layout import Dim, Matrix, side
from ..._sharding.local import Stored
from ..cast import Cast, as_bytes, cast_p, from_bytes
from ..gemm import gemm_p, promotes, summed_in
from ..linear import Linear, Tensor, as_residuals
from ..primitive import call


def matrix_of(*shape: int) -> Matrix:
    """On one device. All but the last dimension are its rows."""
    dims = tuple(map(Dim, shape))
    return Matrix(side({}, dims[:-1]), side({}, dims[-1:]))


@dataclasses.dataclass(frozen=True)
class GroupCast(Cast):
    """No scale is shared by two groups: what a dense cast finds for a tensor or a column, this finds for each group."""

    is_whole = True

    def _tensor_blocks(self) -> tuple[Block, Block]:
        return PER_ROW, (WHOLE, GROUP_ROWS)

    def _copy_blocks(self) -> tuple[Block, Block]:
        return (PER_ROW, (1, GROUP_ROWS)) if self.spec.block[1] == WHOLE else (self.spec.block, self.spec.block)

    def run(self, backend: Any, x: tuple[Prologue, Array]) -> Any:  # type: ignore[override]
        (prologue, (offsets,)), (dtype, block, *_) = x, self.spec
        if self.spec.element is not None:
            made = microscaling.both_orientations(prologue.value(), self.spec, self._amaxes(offsets), self.count)
        elif block[1] == WHOLE:
            made = backend.quantize_tiles(prologue, dtype, *self._scales(backend, prologue, offsets), count=self.count)
        else:
            wanted = {"rowwise": self.rowwise, "columnwise": self.columnwise, "count": self.count}
            made = backend.quantize_blocks(prologue, dtype, block, **wanted)
        return [copy and as_bytes(copy) for copy in made[:2]], made[2:] if self.count else ()

    def _amaxes(self, offsets: Array) -> list[microscaling.TensorAmax | None]:
        tiles = self.matrices[0].rows.size // GROUP_ROWS

        def of_tiles(of_blocks: Array) -> Array:
            return _of_its_group(formats.amax(of_blocks.reshape(tiles, -1), 1), offsets)

        return [
            (lambda of_blocks: jnp.repeat(of_tiles(of_blocks), GROUP_ROWS)[:, None]) if self.rowwise else None,
            (lambda of_blocks: of_tiles(of_blocks.T)[None]) if self.columnwise else None,
        ]

    def _scales(self, backend: Any, prologue: Prologue, offsets: Array) -> list[Array | None]:
        of_rows, of_columns = backend.tile_amax(prologue)
        if self.spec.block == PER_TENSOR:
            amax = _of_its_group(formats.amax(of_rows.reshape(-1, GROUP_ROWS), 1), offsets)
            amaxes = jnp.repeat(amax, GROUP_ROWS)[:, None], jnp.broadcast_to(amax, of_columns.shape)
        else:
            amaxes = of_rows, _of_its_group(of_columns.T, offsets).T
        pairs = zip(amaxes, (self.rowwise, self.columnwise), strict=True)
        return [formats.scale_for(amax, self.spec.dtype, self.spec.pow2) if wanted else None for amax, wanted in pairs]


def _of_its_group(of_tiles: Array, offsets: Array) -> Array:
    """For each tile, the largest amax among the tiles of its group."""
    groups = xla_grouped.tile_groups(offsets, len(of_tiles) * GROUP_ROWS)
    bits = jax.ops.segment_max(formats.bits(of_tiles), groups, len(offsets), indices_are_sorted=True)
    return formats.from_bits(bits[groups])


@dataclasses.dataclass(frozen=True)
class GroupedGemm:
    """`a @ b.T`, grouped along k for wgrad, and along m for the others. Its operands are a, b and the offsets."""

    matrices: tuple[Matrix, ...]
    results: Stored
    name: str
    recipe: Recipe
    request: Request | None
    precision: lax.Precision | None
    mkn: tuple[int, ...]  # without the padding

    is_whole = True

    @property
    def dtype(self) -> jnp.dtype:
        return self.results.dtype

    def sizes(self, a: Any, result: Any, lead: int) -> tuple[int, ...]:
        return math.prod(result.shape[:lead]), *self.mkn

    def run(self, backend: Any, a: Any, b: Any, offsets: Array) -> Array:
        spec, offsets, along_k = gemm_spec(self.recipe, self.name), offsets[0], self.name == "wgrad"
        if not along_k:
            b = jax.tree.map(lambda x: x.reshape(len(offsets) - 1, -1, x.shape[-1]), b)
        if spec.a is None:
            dims = ((1,), (1,)), ((), ())
            product = functools.partial(lax.dot_general, dimension_numbers=dims, precision=self.precision)
            in_float32 = functools.partial(product, preferred_element_type=jnp.float32)
            return (xla_grouped.along_k if along_k else xla_grouped.along_m)(in_float32, a, b, offsets, self.dtype)
        options = {"out_dtype": self.dtype, "promote": promotes(self.recipe, self.name, self.precision)}
        if along_k:
            per_group = spec.a.block[1] == WHOLE
            return backend.gemm_along_k(from_bytes(a), from_bytes(b), offsets, per_group=per_group, **options)
        return backend.gemm_along_m(from_bytes(a), from_bytes(b), offsets, **options)


@dataclasses.dataclass(frozen=True)
class GroupedLinear(Linear):
    """Activations are aligned matrices. The weight is [groups, k, n], and comes with its copies."""

    offsets: Any = None

    def cast(
        self,
        tensor: int,
        x: Tensor,
        state: Array | None,
        rowwise: QuantSpec | None,
        columnwise: QuantSpec | None,
        count: bool = False,
    ) -> Quantized:
        if x.copies is not None or not (spec := rowwise or columnwise):
            return x.copies or Quantized(None, None, None, None)  # type: ignore[arg-type]
        cast = GroupCast((matrix_of(*x.prologue.shape),), self.request, spec, bool(rowwise), bool(columnwise), count)
        return as_residuals(call(cast_p, cast, 0, (x.prologue, self.offsets[None])), tensor)

    def _unquantized(self, tensor: int, x: Tensor) -> Array:
        return x.prologue.value().astype(self.dtypes[LHS])

    def _gemm(self, name: str, a: Any, b: Any, *labels: str, epilogue: Any = None) -> Array:
        w, recipe, quantized, (_, m, k, n) = self.layout.w, self.settings.recipe, isinstance(a, QArray), self.sizes
        if name == "dgrad" and w.gathered_axes:  # Or XLA would keep the forward pass's gather till now.
            a, b = lax.optimization_barrier((a, b))
        if name != "wgrad":
            b = jax.vmap(lambda b: gather(b, w.T if quantized and name == "forward" else w))(b)
        a, b = (x.mT if label[0] in "jk" else x for x, label in zip((a, b), labels, strict=True))
        mkn, result = {"forward": ((m, k, n), GRADIENT), "dgrad": ((m, n, k), LHS), "wgrad": ((k, m, n), RHS)}[name]
        shape = (len(self.offsets) - 1, k, n) if name == "wgrad" else (a.shape[0], mkn[2])
        dtype = summed_in(recipe, name, self.dtypes[result]) if w.gathered_axes else self.dtypes[result]
        operands = a, b, self.offsets[None]
        matrices, request = tuple(matrix_of(*x.shape) for x in operands), self.request if quantized else None
        op = GroupedGemm(
            matrices, Stored(matrix_of(*shape), dtype), name, recipe, request, self.settings.precision, mkn
        )
        y = call(gemm_p, op, 0, *operands)
        return jax.vmap(lambda dw: reduce(dw, w, ()))(y).astype(self.dtypes[RHS]) if name == "wgrad" else y
