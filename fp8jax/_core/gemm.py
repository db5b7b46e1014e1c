"""The GEMM as an equation: `a @ b.T`, with the gathers before it and the sums after it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import Recompute
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import partial_eval

from pallas_kernels.blocks import PER_ROW, PER_TENSOR, SCALE_BLOCK, WHOLE
from pallas_kernels.epilogues import Accumulate, SquaredNorm, SwiGLUAmax, SwiGLUCast, SwiGLUGradAmax

from .._backends.base import Backend, Product
from .._backends.mosaic import Mosaic
from .._backends.select import kernel_backends
from .._backends.xla import Xla
from .._quant.descriptors import Gemm
from .._quant.operand import Operand
from .._quant.qarray import QArray, from_bytes, rows_of
from .._quant.recipes import LHS, Recipe, promote_every, quant_spec
from .._sharding.collectives import all_reduce_max, gather, reduce, split_axes
from .._sharding.layout import (
    Axes,
    Dim,
    Dims,
    Matrix,
    Problem,
    Side,
    Sizes,
    Spec,
    flat,
    lay_out,
    most_shards,
    partition,
)
from .._sharding.local import Operands, ResultType
from .._sharding.meshes import explicit_sizes, has_auto_axes, mesh_of
from . import overlap
from .cast import CastEquation
from .primitive import Equation, local_primitive

gemm_p = local_primitive("fp8jax_gemm")
GemmOperand = QArray | Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class GemmEquation(Equation):
    """Its matrices are `a`, `b` and the result. A third operand holds the groups' offsets, an epilogue, or both.

    FP8 operands are [m, k] and [n, k]. High-precision ones are not transposed, and their labels tell which side is k:
    "k" in `a` and "j" in `b`. The two letters differ because FSDP shards k in the weight alone.
    """

    name: str  # "forward", "dgrad" or "wgrad"
    shape: tuple[int, ...]  # m, k and n over all devices; with groups, as expected on one device
    recipe: Recipe
    precision: lax.Precision | None
    dtype: jnp.dtype
    groups: int = 0
    epilogue: str | None = None
    cast: CastEquation | None = None  # the one that the epilogue stands in for
    part: int | None = None  # It computes only this entry of the first dimension of the result's columns.
    has_split_blocks: bool = False  # `b` comes from a cast with a `split_side`.
    is_residual: bool = False  # The backward pass keeps its result.
    is_crowded: bool = False  # Collectives of other ops run beside it.

    def __call__(self, a: GemmOperand, b: GemmOperand, batch_rank: int = 0, offsets: Array | None = None) -> Array:
        more = () if offsets is None else (jnp.expand_dims(offsets, range(len(self.matrices[2].rows.shape))),)
        return self.bind(gemm_p, batch_rank, a, b, *more)[0]

    def with_epilogue(
        self, a: QArray, b: QArray, epilogue: SwiGLUAmax | SwiGLUGradAmax | SquaredNorm, offsets: Array | None = None
    ) -> list[Array]:
        """The result, and the epilogue's number over all shards, or with groups its number for each row."""
        third = epilogue if offsets is None else (offsets[None], epilogue)
        return dataclasses.replace(self, epilogue=epilogue.name, is_whole=True).bind(gemm_p, 0, a, b, third)

    def with_cast(self, a: QArray, b: QArray, epilogue: SwiGLUCast, cast: CastEquation) -> tuple[Array, Operand]:
        """The result, and what `cast` would make of its SwiGLU."""
        casting = dataclasses.replace(self, epilogue=epilogue.name, is_whole=True, cast=cast)
        guess = epilogue.guess.reshape((1,) * len(self.matrices[2].rows.shape))
        results = casting.bind(gemm_p, 0, a, b, dataclasses.replace(epilogue, guess=guess))
        return jax.tree.unflatten(jax.tree.structure(casting.results), results)

    def added_to(self, a: QArray, b: QArray, stack: Array, index: Array, offsets: Array | None = None) -> Array:
        """`stack`, with the result added at `index`. `offsets` are as this equation takes them."""
        matrices = (*self.matrices[:2], self.matrices[2].stacked(len(stack)))
        adding = dataclasses.replace(self, matrices=matrices, epilogue=Accumulate.name, is_whole=True)
        index = index.reshape((1,) * (len(matrices[2].rows.shape) + 1))
        epilogue = Accumulate(stack=stack, index=index)
        return adding.bind(gemm_p, 0, a, b, epilogue if offsets is None else (offsets[None], epilogue))[0]

    def fuses(self, a: QArray, b: QArray, epilogue: str) -> bool:
        """Whether the tuning table has a kernel with this epilogue. That is asked while tracing, not at lowering.

        Each device must hold whole sums, in shapes that XLA will not partition further. Groups need no table.
        """
        mesh, ((m, k), (n, _)) = mesh_of(a, b), self._along_k
        if self.groups:
            is_whole = not (self.matrices[2].gathered_axes or split_axes(k.spec))
            return epilogue == Accumulate.name and self.name == "wgrad" and isinstance(a, QArray) and is_whole
        if self.request is None or self.request.backend not in ("auto", Mosaic.name):
            return False
        if self.part is not None or has_auto_axes(mesh) or (mesh.empty and jax.device_count() > 1):
            return False
        if any(explicit_sizes(mesh)[axis] > 1 for axis in flat(k.spec) if axis not in flat(k.extra)):
            return False
        if epilogue == SquaredNorm.name and self.matrices[2].gathered_axes:
            return False
        gemm = self._describe(a, b, m.gathered_size, k.gathered_size, n.gathered_size, self.dtype)
        backend = kernel_backends(self.request.target)[Mosaic.name]
        return backend.tuned_tiles(dataclasses.replace(gemm, epilogue=epilogue)) is not None

    @property
    def results(self) -> object:
        y = ResultType(self._out, self.dtype)
        if self.cast is not None:
            return y, self.cast.results
        if self.epilogue in (None, Accumulate.name):
            return y
        return y, ResultType(self._out, jnp.float32, PER_ROW) if self.groups else ResultType(Matrix(), jnp.float32)

    def with_hints(self, batch_rank: int, operands: Operands) -> tuple[Self, Operands]:
        """Where the tokens and a weight's columns share an axis, XLA lets the larger array keep it.

        So only one row of the weight is related to the result. The tokens then keep the axis, as FSDP intends.
        """
        if self.name == "wgrad":
            return self, operands
        weight, m, (n, k) = jax.tree.leaves(operands[1])[0], self._along_k[0].rows, self._along_k[1]
        row = weight[(slice(None),) * (batch_rank + len(n.shape) * self._contracting[1]) + (0,) * len(k.shape)]
        labels = self.labels[0], self.labels[1].replace("n", "w"), self.labels[2]
        hint = jnp.expand_dims(row, range(batch_rank, batch_rank + len(m.shape)))
        return dataclasses.replace(self, labels=labels), (*operands, hint)

    def partitioned(self, sizes: Sizes, operands: Operands, specs: Sequence[Spec]) -> Self:
        blocks = [[max(size, 1) for size in x.block] if isinstance(x, QArray) else [1, 1] for x in operands]
        (m, k), (n, _) = self._along_k
        sides = [m, k, n]
        lengths = [blocks[0][0], math.lcm(blocks[0][1], blocks[1][1]), blocks[1][0]]
        limits = [most_shards(side.shape, length) for side, length in zip(sides, lengths, strict=True)]
        if self.part is not None:
            limits[2] = (1, *limits[2][1:])

        def free_and_contracting(index: int) -> tuple[Spec, Spec]:
            rank = len(self.matrices[index].rows.shape)
            rows, cols = specs[index][:rank], specs[index][rank:]
            return (rows, cols) if self._contracting[index] else (cols, rows)

        def with_lengths(side: Side, dims: Dims) -> Dims:
            return tuple(Dim(length, dim.axes) for length, dim in zip(side.shape, dims, strict=True))

        # Each dimension is given its limit as its length, so that no axis is chosen that would split a block.
        a, b = sum(free_and_contracting(0), ()), sum(free_and_contracting(1)[::-1], ())
        x, w = tuple(map(Dim, limits[0] + limits[1], a)), tuple(map(Dim, limits[1] + limits[2], b))
        problem = partition(sizes, x, w, 0, len(k.shape), (specs[-1], None))
        layout = lay_out(
            sizes, Problem((), *map(with_lengths, sides, problem[1:])), a, b, specs[-1], math.lcm(*lengths)
        )
        pairs = zip((layout.x, layout.w.T), self._contracting, strict=True)
        return dataclasses.replace(self, matrices=(*(matrix if last else matrix.T for matrix, last in pairs), layout.y))

    def run(self, backend: Backend | None, operands: Operands) -> Product:
        out, k = self._out, self._along_k[0].cols
        over = tuple(axis for axis in split_axes(k.spec) if axis not in flat(k.extra))
        if backend is not None and (self.is_crowded or over or any(matrix.gathered_axes for matrix in self.matrices)):
            backend = backend.beside_collectives()
        if backend is not None and (pieces := self._in_pieces(backend, operands, over)) is not None:
            return pieces
        a, b, *more = self._gathered(self._tied(operands))
        dtype = self.dtype
        if self.name == "wgrad" and (over or out.gathered_axes) and dtype.itemsize > 2:
            dtype = jnp.dtype(self.recipe.reduction_dtype or dtype)
        # A reduce-scatter splits rows. Making dwᵀ leaves only a shard to transpose, not the whole gradient.
        is_dense_wgrad = self.name == "wgrad" and backend is not None and not self.groups
        flipped = is_dense_wgrad and any(out.cols.extra) and not any(out.rows.extra)
        rows = None
        if self.part is not None:
            rows = range(self.part * out.cols.gathered_size, (self.part + 1) * out.cols.gathered_size)
            b, rows = (rows_of(b, rows), None) if flipped else (b, rows)
        with jax.named_scope(self.name):
            a, b = (b, a) if flipped else (a, b)
            y = self._product(backend, a, b, dtype, rows, *more)
        # If a scan both stacks and uses a custom call's result, XLA runs the call a second time to fill the stack.
        if self.is_residual or (self.name == "forward" and backend is not None and backend.name != "xla"):
            y = lax.optimization_barrier(y)
        if isinstance(y, tuple):
            y, extra = y
            if isinstance(extra, Operand):
                assert self.cast is not None
                return y, self.cast.over_all_shards(extra)
            if self.groups:
                return y, extra
            is_sum = self.epilogue == SquaredNorm.name
            return y, lax.psum(extra, split_axes(out.spec)) if is_sum else all_reduce_max(extra, out.spec)
        return (reduce(y, out.T, over).T if flipped else reduce(y, out, over)).astype(self.dtype)

    @property
    def _out(self) -> Matrix:
        rows, cols = self.matrices[2]
        if self.part is not None:
            cols = dataclasses.replace(cols, shape=(1, *cols.shape[1:]), gathered_shape=(1, *cols.gathered_shape[1:]))
        return Matrix(rows, cols)

    @property
    def _contracting(self) -> tuple[int, ...]:
        """The side of each operand that is k."""
        return tuple(int(label[1] in "jk") for label in self.labels[:2])

    @property
    def _along_k(self) -> list[Matrix]:
        """The operands' matrices, with the contraction last."""
        return [matrix if last else matrix.T for matrix, last in zip(self.matrices, self._contracting, strict=False)]

    def _tied(self, operands: Operands) -> list:
        """Without this tie to the gradient, XLA reuses the forward pass's gather, and keeps all of it until now."""
        residual = {"dgrad": 1, "wgrad": 0}.get(self.name)
        is_gathered = residual is not None and self.matrices[residual].gathered_axes
        return [*(lax.optimization_barrier(operands[:2]) if is_gathered else operands[:2]), *operands[2:]]

    def _gathered(self, operands: list) -> list:
        a, b = map(gather, operands[:2], self.matrices)
        if self.has_split_blocks:
            scale = b.scale[:: SCALE_BLOCK // b.block[0], :: SCALE_BLOCK // b.block[1]]
            b = dataclasses.replace(b, scale=scale, block=(SCALE_BLOCK, SCALE_BLOCK))
        return [a, b, *operands[2:]]

    def _in_pieces(self, backend: Backend, operands: Operands, over: Axes) -> Array | None:
        """Under tensor parallelism, the same product in pieces that hide each other's collectives, if that pays."""
        if self.name == "wgrad" or self.groups or self.epilogue or self.part is not None:
            return None
        (tokens, weight, out), (a, b) = self.matrices, self._tied(operands)[:2]
        # Pieces gain nothing beside a pipeline's other microbatch, and in dgrad they would crowd out FSDP's scatter.
        has_company = self.name == "dgrad" and (self.is_crowded or weight.gathered_axes)
        has_company = has_company or jax.sharding.get_abstract_mesh().shape.get("pipeline", 1) > 1
        if has_company or a.tensor_scale is not None or a.block[0] > 1:
            return None
        with jax.named_scope(self.name):
            if not out.gathered_axes and not over and (count := overlap.gathered_pieces(tokens, out, self.dtype)) > 1:
                b = self._gathered([a, b])[1]
                return overlap.gathering(lambda a: self._product(backend, a, b, self.dtype, None), a, tokens, count)
            if over and (count := overlap.scattered_pieces(out)) > 1:
                a, b = self._gathered([a, b])
                return overlap.scattering(functools.partial(self._product, backend, a, b, self.dtype), out, over, count)
        return None

    def _describe(self, a: QArray, b: QArray, m: int, k: int, n: int, dtype: jnp.dtype) -> Gemm:
        groups_along_k = bool(self.groups) and self.name == "wgrad"
        has_group_scales = groups_along_k and quant_spec(self.recipe, LHS).block[1] == WHOLE
        return Gemm(
            m=m,
            k=k,
            n=n,
            dtypes=(a.format, b.format),
            blocks=(PER_ROW, PER_ROW) if has_group_scales else (a.block, b.block),
            out_dtype=dtype,
            promote=True,
            groups=self.groups,
            groups_along_k=groups_along_k,
            epilogue=self.epilogue,
        ).summing_at_most(
            SCALE_BLOCK if self.precision == lax.Precision.HIGHEST else promote_every(self.recipe, self.name)
        )

    def _product(
        self,
        backend: Backend | None,
        a: GemmOperand,
        b: GemmOperand,
        dtype: jnp.dtype,
        rows: range | None,
        third: Any = None,
    ) -> Product:
        offsets, epilogue = (third if self.epilogue else (third, None)) if self.groups else (None, third)
        epilogue = epilogue if self.epilogue else None  # Under Auto axes, the third operand is only a hint.
        offsets = None if offsets is None else offsets[0]
        if offsets is not None and self.name != "wgrad":
            b = jax.tree.map(lambda x: x.reshape(len(offsets) - 1, -1, x.shape[-1]), b)
        if backend is None or not isinstance(a, QArray) or not isinstance(b, QArray):
            return self._high_precision(backend, a, b, dtype, offsets)  # type: ignore[arg-type]
        if rows is not None:
            gemm = self._describe(a, b, a.shape[0], a.shape[1], len(rows), dtype)
            return backend.gemm_of_rows(gemm, from_bytes(a), from_bytes(b), rows)
        if isinstance(epilogue, Accumulate):
            stack = epilogue.stack.reshape(*self.matrices[2].rows.shape[: 1 + bool(self.groups)], -1, b.shape[0])
            epilogue = Accumulate(stack=stack, index=epilogue.index.reshape(1))
        m, k, n = self.shape if self.groups else (*a.shape, b.shape[0])
        gemm, all_reduce = self._describe(a, b, m, k, n, dtype), self.cast.all_reduce if self.cast else None
        return backend.gemm(gemm, from_bytes(a), from_bytes(b), offsets, epilogue, all_reduce=all_reduce)

    def _high_precision(
        self, backend: Backend | None, a: Array, b: Array, dtype: jnp.dtype, offsets: Array | None
    ) -> Array:
        if offsets is None:
            dims = ((self._contracting[:1], self._contracting[1:]), ((), ()))
            return lax.dot_general(a, b, dims, self.precision, jnp.promote_types(dtype, a.dtype)).astype(dtype)
        m, k, n = self.shape
        gemm = Gemm(
            m=m,
            k=k,
            n=n,
            dtypes=(a.dtype, b.dtype),
            blocks=(PER_TENSOR, PER_TENSOR),
            out_dtype=dtype,
            promote=False,
            groups=self.groups,
            groups_along_k=self.name == "wgrad",
            transposed=(not self._contracting[0], not self._contracting[1]),
        )
        return (backend or Xla(tensor_cores=False)).unquantized_gemm(gemm, a, b, offsets, self.precision)


def _saved_as_a_dot(
    policy: Callable[..., object], unknown: Sequence[bool], at_hand: Sequence[bool], eqn: JaxprEqn
) -> tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Var]]:
    """JAX's stock remat policies know matmuls by their primitive, so they are asked about a `dot_general` too."""
    avals, is_known = [var.aval for var in eqn.invars], not any(unknown)
    batch, count = tuple(range(eqn.params["batch_rank"])), len(eqn.outvars)
    dot = {"dimension_numbers": (((len(batch) + 1,), (len(batch),)), (batch, batch)), "precision": None}
    if is_known:
        answers = (
            policy(gemm_p, *avals, **eqn.params),
            policy(lax.dot_general_p, avals[0], avals[len(avals) // 2], **dot),
        )
        if any(answer and answer is not Recompute for answer in answers):
            return eqn, None, [False] * count, [False] * count, []
    residuals = [var for var, has in zip(eqn.invars, at_hand, strict=True) if isinstance(var, Var) and not has]
    return eqn if is_known else None, eqn, [not is_known] * count, [True] * count, residuals


partial_eval.partial_eval_jaxpr_custom_rules[gemm_p] = _saved_as_a_dot
