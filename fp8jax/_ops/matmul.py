"""`matmul` and `dot_general`: their arguments are checked, and brought to `[*batch, *m, *k] @ [*batch, *k, *n]`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh
from jax.typing import DTypeLike

from .._core import operands
from .._core.linear import Residuals
from .._core.operands import Checked, OperandLike
from .._core.settings import Settings, settings_of
from .._core.weight_op import Arguments, WeightOp, WeightPlan
from .._quant.operand import Operand, Role
from .._quant.recipes import LHS, RHS, Recipe
from .._quant.state import ScaleState
from .._sharding.layout import Spec, dims_of, lay_out, partition, spec_of
from .._sharding.meshes import OutSharding, explicit_sizes, mesh_of, out_spec


@dataclasses.dataclass(frozen=True, kw_only=True)
class Matmul(WeightOp[WeightPlan, Residuals]):
    k_rank: int = 1

    def plan(self, mesh: AbstractMesh, args: Arguments) -> WeightPlan:
        sizes, x, w = explicit_sizes(mesh), args.x.value, args.weights[0].value
        problem = partition(sizes, dims_of(x), dims_of(w), self.batch_rank, self.k_rank, [self.out])
        layout = lay_out(sizes, problem, spec_of(x), spec_of(w), self.out, *self.settings[0].blocks)
        return self.dense_plan([self.plan_linear(args, 0, problem, layout)], problem)

    def forward(self, plan: WeightPlan, args: Arguments, keep: bool) -> tuple[Array, Residuals]:
        result = plan.linears[0].forward(args.x, args.weights[0], args.states[0], dx=keep, dw=keep)
        return result.y, result.residuals

    def backward(self, plan: WeightPlan, residuals: Residuals, dy: Array) -> Arguments:
        result = plan.linears[0].backward(residuals, Operand.of(dy))
        return Arguments.gradients(result.dx, [result.dw], [result.tally])


class Contraction(NamedTuple):
    lhs_order: tuple[int, ...]  # batch, m, k
    rhs_order: tuple[int, ...]  # batch, k, n
    batch_rank: int
    k_rank: int
    out_order: tuple[int, ...]  # the product's dimensions as the result has them; any left out has size one

    def role(self, tensor: int) -> Role:
        if tensor == RHS:
            return Role(tensor=RHS, order=self.rhs_order, rows_rank=self.k_rank)
        return Role(tensor=LHS, order=self.lhs_order, rows_rank=len(self.lhs_order) - self.batch_rank - self.k_rank)


def matmul(
    a: OperandLike,
    b: OperandLike,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    recipe: Recipe | str | None = None,
    state: ScaleState | None = None,
    backend: str = "auto",
) -> Array:
    """`jnp.matmul` in FP8, forward and backward, for an activation `a` and a weight `b`. See `dot_general`.

    >>> matmul(jnp.ones((2, 3)), jnp.ones((3, 1)), recipe="block").tolist()
    [[3.0], [3.0]]
    """
    a, b = operands.checked(a, "a"), operands.checked(b, "b")
    if not (a.ndim and b.ndim):
        raise ValueError(f"matmul needs at least one axis on each side, not shapes {a.shape} and {b.shape}.")
    a_outer, b_outer = max(a.ndim - 2, 0), max(b.ndim - 2, 0)
    # The axes that broadcast against each other. An index is negative where an operand has no such axis.
    pairs = [(a_outer + i, b_outer + i) for i in range(-max(a_outer, b_outer), 0)]
    shared = [(i, j) for i, j in pairs if i >= 0 and j >= 0 and a.shape[i] == b.shape[j]]
    contraction = contraction_of(a, b, (([a.ndim - 1], [b_outer]), ([i for i, _ in shared], [j for _, j in shared])))
    rhs_shift = a.ndim - 2 - len(shared)

    def place(i: int, j: int) -> int:
        """Where the product has the axis that survives broadcasting."""
        if (i, j) in shared or j < 0 or (i >= 0 and b.shape[j] == 1):
            return contraction.lhs_order.index(i)
        if i >= 0 and a.shape[i] != 1:
            raise ValueError(f"The leading axes of shapes {a.shape} and {b.shape} do not broadcast together.")
        return contraction.rhs_order.index(j) + rhs_shift

    pairs += [(a.ndim - 2, -1)] * (a.ndim > 1) + [(-1, b.ndim - 1)] * (b.ndim > 1)
    contraction = contraction._replace(out_order=tuple(place(i, j) for i, j in pairs))
    settings, scales = settings_of(a, b, recipe, state, backend, precision)
    return _contract(a, b, scales, settings, contraction, preferred_element_type, out_sharding)


def dot_general(
    lhs: OperandLike,
    rhs: OperandLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: OutSharding = None,
    recipe: Recipe | str | None = None,
    state: ScaleState | None = None,
    backend: str = "auto",
) -> Array:
    """`lax.dot_general` in FP8, forward and backward. The backward pass keeps one FP8 copy of each operand.

    Args:
        lhs: The activation: an array, or a `QArray`, which gets no gradient.
        rhs: The weight: an array, a `QArray`, or the result of `prepare`.
        dimension_numbers: `((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch))`.
        precision: `HIGHEST` promotes the accumulation of every GEMM.
        preferred_element_type: The result's dtype; by default the operands' common one.
        out_sharding: The result's sharding over Explicit mesh axes.
        recipe: A recipe or its name. The default is that of `state`, or of a prepared `rhs`, or `CurrentScaling()`.
        state: From `init_state`. `DelayedScaling` needs it.
        backend: "auto", "mosaic", "triton" or "xla".
    """
    lhs, rhs = operands.checked(lhs, "lhs"), operands.checked(rhs, "rhs")
    contraction = contraction_of(lhs, rhs, dimension_numbers)
    settings, scales = settings_of(lhs, rhs, recipe, state, backend, precision)
    return _contract(lhs, rhs, scales, settings, contraction, preferred_element_type, out_sharding)


def contraction_of(lhs: Checked, rhs: Checked, dimension_numbers: lax.DotDimensionNumbers) -> Contraction:
    (lhs_k, rhs_k), (lhs_batch, rhs_batch) = ((tuple(map(int, a)), tuple(map(int, b))) for a, b in dimension_numbers)

    def free(x: Checked, named: Sequence[int]) -> tuple[int, ...]:
        if len(set(named)) != len(named) or not all(0 <= i < x.ndim for i in named):
            raise ValueError(f"{dimension_numbers} repeats an axis, or names one that shape {x.shape} lacks.")
        return tuple(i for i in range(x.ndim) if i not in named)

    m, n = free(lhs, lhs_k + lhs_batch), free(rhs, rhs_k + rhs_batch)
    for kind, left, right in (("contracting", lhs_k, rhs_k), ("batch", lhs_batch, rhs_batch)):
        sizes = [lhs.shape[i] for i in left], [rhs.shape[i] for i in right]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"Cannot multiply shapes {lhs.shape} and {rhs.shape}: their {kind} axes must be equal in size, "
                f"but are {sizes[0]} and {sizes[1]}."
            )
    out_order = tuple(range(len(lhs_batch + m + n)))
    return Contraction(lhs_batch + m + lhs_k, rhs_batch + rhs_k + n, len(lhs_batch), len(lhs_k), out_order)


def result_dtype(lhs: Checked, rhs: Checked, preferred: DTypeLike | None) -> jnp.dtype:
    dtype = jnp.promote_types(operands.dtype_of(lhs), operands.dtype_of(rhs)) if preferred is None else preferred
    if not jnp.issubdtype(dtype, jnp.floating) or jnp.dtype(dtype).itemsize < 2:
        raise TypeError(f"preferred_element_type must be a float of 16 bits or more, not {jnp.dtype(dtype)}.")
    return jax.dtypes.canonicalize_dtype(dtype)


def _contract(
    lhs: Checked,
    rhs: Checked,
    state: Array | None,
    settings: Settings,
    contraction: Contraction,
    dtype: DTypeLike | None,
    out_sharding: OutSharding,
) -> Array:
    out = out_spec(out_sharding, mesh_of(lhs, rhs), len(contraction.out_order))
    return fp8_matmul(lhs, rhs, state, settings, contraction, result_dtype(lhs, rhs, dtype), out)


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def fp8_matmul(
    lhs: Checked,
    rhs: Checked,
    state: Array | None,
    settings: Settings,
    contraction: Contraction,
    dtype: jnp.dtype,
    out: Spec | None,
) -> Array:
    _, _, batch_rank, k_rank, out_order = contraction
    x = operands.operand_of(lhs, contraction.role(LHS), settings.recipe, batch_rank)
    w = operands.operand_of(rhs, contraction.role(RHS), settings.recipe, batch_rank)
    rank = lhs.ndim + rhs.ndim - batch_rank - 2 * k_rank
    dropped = [i for i in range(rank) if i not in out_order]
    if out is not None:
        out = tuple(() if i in dropped else out[out_order.index(i)] for i in range(rank))
    y_dtype = jnp.dtype(jnp.float32) if dtype == jnp.float64 else dtype
    op = Matmul(settings=(settings,), dtype=y_dtype, out=out, batch_rank=batch_rank, k_rank=k_rank)
    y = op(Arguments(x=x, weights=(w,), states=(state,)))
    return lax.squeeze(y.astype(dtype).transpose([*dropped, *out_order]), range(len(dropped)))
