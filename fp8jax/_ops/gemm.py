"""The GEMM as an equation: `a @ b.T`, with the gathers before it and the sums after it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import Recompute
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import partial_eval

from .._backends.select import Request
from .._quant.qarray import QArray
from .._quant.recipes import Recipe, gemm_spec
from .._sharding.collectives import gather, reduce, splitting
from .._sharding.layout import Dim, Dims, Matrix, Problem, Side, Sizes, Spec, divide, lay_out, most_shards
from .._sharding.local import Stored
from .cast import from_bytes
from .primitive import call, local_primitive

gemm_p = local_primitive("fp8jax_gemm")


@dataclasses.dataclass(frozen=True)
class Gemm:
    """FP8 operands are [m, k] and [n, k]. The others are taken as they lie: their labels say which side is k."""

    matrices: tuple[Matrix, Matrix, Matrix]  # a, b and the result
    labels: tuple[str, str, str]  # k has a letter for each operand, since FSDP shards it in the weight alone
    name: str  # "forward", "dgrad" or "wgrad"
    recipe: Recipe
    request: Request | None  # None if it is not quantized
    precision: lax.Precision | None
    dtype: jnp.dtype
    is_stacked: bool = False  # Its result is a residual as well.

    def __call__(self, a: QArray | Array, b: QArray | Array, lead: int) -> Array:
        return call(gemm_p, self, lead, a, b)

    @property
    def results(self) -> Any:
        return Stored(self.matrices[2], self.dtype)

    @property
    def contracting(self) -> tuple[int, ...]:
        return tuple(int(label[1] in "jk") for label in self.labels[:2])

    @property
    def along_k(self) -> list[Matrix]:
        """The operands' matrices, with the contraction last."""
        return [matrix if last else matrix.T for matrix, last in zip(self.matrices, self.contracting, strict=False)]

    def sizes(self, a: Any, result: Any, lead: int) -> tuple[int, ...]:
        """Batch, m, k and n, over all devices."""
        middle = lead + len(self.matrices[2].rows.shape)
        batch, m, n = (
            math.prod(part) for part in (result.shape[:lead], result.shape[lead:middle], result.shape[middle:])
        )
        return batch, m, math.prod(a.shape[lead:]) // m, n

    def with_hints(self, lead: int, operands: Sequence[Any]) -> tuple[Self, Sequence[Any]]:
        """Where tokens and a weight's columns share an axis, XLA lets the larger array have it, and gathers the other.

        So only one row of the weight is related to the result. The tokens then keep their axis, as FSDP means them to.
        """
        if self.name == "wgrad":
            return self, operands
        weight, m, (n, k) = jax.tree.leaves(operands[1])[0], self.along_k[0].rows, self.along_k[1]
        row = weight[(slice(None),) * (lead + len(n.shape) * self.contracting[1]) + (0,) * len(k.shape)]
        labels = self.labels[0], self.labels[1].replace("n", "w"), self.labels[2]
        return dataclasses.replace(self, labels=labels), (
            *operands,
            jnp.expand_dims(row, range(lead, lead + len(m.shape))),
        )

    def divided(self, sizes: Sizes, operands: Sequence[Any], specs: Sequence[Spec]) -> Self:
        blocks = [[max(size, 1) for size in getattr(x, "block", (1, 1))] for x in operands]
        (m, k), (n, _) = self.along_k
        sides = [m, k, n]
        lengths = [blocks[0][0], math.lcm(blocks[0][1], blocks[1][1]), blocks[1][0]]
        limits = [most_shards(side.shape, length) for side, length in zip(sides, lengths, strict=True)]

        def stored(index: int) -> tuple[Spec, Spec]:
            rank = len(self.matrices[index].rows.shape)
            rows, cols = specs[index][:rank], specs[index][rank:]
            return (rows, cols) if self.contracting[index] else (cols, rows)

        def whole(side: Side, dims: Dims) -> Dims:
            return tuple(Dim(length, dim.axes) for length, dim in zip(side.shape, dims, strict=True))

        a, b = sum(stored(0), ()), sum(stored(1)[::-1], ())
        x, w = tuple(map(Dim, limits[0] + limits[1], a)), tuple(map(Dim, limits[1] + limits[2], b))
        problem = divide(sizes, x, w, 0, len(k.shape), (specs[-1], None))
        layout = lay_out(sizes, Problem((), *map(whole, sides, problem[1:])), a, b, specs[-1], math.lcm(*lengths))
        laid = (
            matrix if last else matrix.T for matrix, last in zip((layout.x, layout.w.T), self.contracting, strict=True)
        )
        return dataclasses.replace(self, matrices=(*laid, layout.y))  # type: ignore[arg-type]

    def run(self, backend: Any, a: Any, b: Any, *hints: Array) -> Array:
        (a, b), out, k = self.gathered(a, b), self.matrices[2], self.along_k[0].cols
        over = tuple(axis for axis in splitting(k.spec) if not any(axis in axes for axes in k.extra))
        dtype = summed_in(self.recipe, self.name, self.dtype) if over else self.dtype
        # A reduce-scatter splits rows. Making dwᵀ leaves only a shard to transpose, not the whole gradient.
        flipped = self.name == "wgrad" and backend is not None and any(out.cols.extra) and not any(out.rows.extra)
        with jax.named_scope(self.name):
            y = self._product(backend, *((b, a) if flipped else (a, b)), dtype)
        y = self.run_once(backend, y)
        return (reduce(y, out.T, over).T if flipped else reduce(y, out, over)).astype(self.dtype)

    def gathered(self, *operands: Any) -> list[Any]:
        residual = {"dgrad": 1, "wgrad": 0}.get(self.name)
        if residual is not None and self.matrices[residual].gathered_axes:
            # Tied to the gradient, or XLA would reuse the forward pass's gather, and keep it whole till now.
            operands = lax.optimization_barrier(operands)
        return list(map(gather, operands, self.matrices))

    def run_once(self, backend: Any, results: Any) -> Any:
        """If a scan both stacks and uses a custom call's result, XLA runs it a second time to write into the stack."""
        is_custom_call = backend is not None and backend.name != "xla"
        may_be_stacked = self.is_stacked or (self.name == "forward" and is_custom_call)
        return lax.optimization_barrier(results) if may_be_stacked else results

    def _product(self, backend: Any, a: Any, b: Any, dtype: jnp.dtype) -> Array:
        if backend is None:
            dims = ((self.contracting[:1], self.contracting[1:]), ((), ()))
            return lax.dot_general(a, b, dims, self.precision, jnp.promote_types(dtype, a.dtype)).astype(dtype)
        promote = promotes(self.recipe, self.name, self.precision)
        return backend.gemm(from_bytes(a), from_bytes(b), out_dtype=dtype, promote=promote)


def promotes(recipe: Recipe, gemm: str, precision: lax.Precision | None) -> bool:
    return gemm_spec(recipe, gemm).promote or precision == lax.Precision.HIGHEST


def summed_in(recipe: Recipe, gemm: str, dtype: jnp.dtype) -> jnp.dtype:
    """The dtype in which devices add up their parts of a result."""
    is_narrowed = gemm == "wgrad" and recipe.reduction_dtype is not None and dtype.itemsize > 2
    return jnp.dtype(recipe.reduction_dtype) if is_narrowed else dtype


def _saved_as_a_dot(policy: Any, unknown: Sequence[bool], at_hand: Sequence[bool], eqn: JaxprEqn) -> Any:
    """JAX's stock remat policies know matmuls by their primitive, so they are asked about a `dot_general` too."""
    avals, is_known = [var.aval for var in eqn.invars], not any(unknown)
    batch, count = tuple(range(eqn.params["lead"])), len(eqn.outvars)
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
