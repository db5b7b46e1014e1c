"""What each matmul of a function runs on, and why."""

import dataclasses
import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn
from jax.interpreters import partial_eval

from .._backends.base import Request
from .._backends.select import choose, emulation
from .._core.weight_op import matmul_p
from .._gpus.speedup import gains_from_fp8
from .._gpus.target import Target, named_target
from .._ops.attention import attention_p
from .._ops.moe.exchange import RARELY
from .._quant.recipes import LHS, Recipe, quant_spec
from .._quant.state import SCALES_NAME
from .._sharding.layout import shard_count
from .._sharding.meshes import mesh_of
from .fusion.region import fused_p, fusion_notes
from .table import table_text
from .tracing import Traced
from .walker import DATA, Body, Origin, Visit, Walker, is_ours, is_plain_matmul

LEFT_ALONE = "left alone[{}]"
"""The named scope in which `autocast` leaves its reason."""


@dataclasses.dataclass(frozen=True)
class Row:
    """One matmul. For an op of ours it stands for the two GEMMs of the backward pass as well."""

    shape: tuple[int, ...]  # m, k, n
    batch: int
    dtypes: tuple[str, ...]  # of the forward GEMM's operands and result
    recipe: str | None  # None for a matmul that is not ours
    backend: str
    why: str
    too_small: bool = False  # estimated to gain little or nothing on an H100
    name: str = ""  # the path of its weight, or else its named scope
    trips: int = 1  # of the scans around it
    in_fp8: bool = False
    tensor_cores: bool = False  # It runs on FP8 tensor cores, and is not emulated.
    fused: str = ""  # under `autocast`: the operations that the activation's cast computes, or why it does not

    def cells(self) -> list[str]:
        m, k, n = self.shape
        shape = f"{f'{self.batch} of ' if self.batch != 1 else ''}{m}×{k} @ {k}×{n}"
        lhs, rhs, result = self.dtypes
        fp8 = "tensor cores" if self.tensor_cores else "emulated" if self.in_fp8 else "no"
        why = f"{self.why}; too small to gain from FP8" if self.too_small else self.why
        dtypes = f"{lhs} @ {rhs} → {result}"
        return [self.name, str(self.trips), shape, dtypes, self.recipe or "none", fp8, self.backend, why, self.fused]


class Explanation(tuple[Row, ...]):
    """The rows of `explain`. It prints as a table."""

    fp8_share = 0.0
    """The share of all matmul FLOPs, counting each trip of a scan, whose operands are quantized."""

    tensor_core_share = 0.0
    """The share of all matmul FLOPs that the target runs on FP8 tensor cores."""

    def __repr__(self) -> str:
        header = "name", "trips", "shape", "dtypes", "recipe", "FP8", "backend", "why", "fused"
        shares = (
            f"{self.fp8_share:.1%} of the matmul FLOPs are in FP8, {self.tensor_core_share:.1%} on its tensor cores."
        )
        return f"{table_text(header, [row.cells() for row in self])}\n{shares}"


class _Counted(NamedTuple):
    row: Row
    flops: float
    is_listed: bool


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Traces `fn(*args, **kwargs)`, runs nothing, and lists its matmuls: ours, and any that are not in FP8.

    Arguments may be arrays, `jax.ShapeDtypeStruct`s or models. With `target="h100"`, or another GPU's name, it tells
    what that GPU would run. A `target` that is not a string, or that `fn` has a parameter for, goes to `fn`.
    """
    names_a_gpu = isinstance(kwargs.get("target"), str) and "target" not in inspect.signature(fn).parameters
    target = named_target(kwargs.pop("target")) if names_a_gpu else None
    traced = Traced(lambda fn, *args: fn(*args[:-1], **args[-1]), (fn, *args, kwargs))
    origins = [
        Origin(frozenset([path])) if path and jnp.issubdtype(array.dtype, jnp.floating) else DATA
        for path, array in zip(traced.paths, traced.arrays, strict=True)
    ]

    def matmuls(jaxpr: Any) -> list[_Counted]:
        return list(_matmuls(Walker(merges=False).walk(jaxpr, origins), target, _Context()))

    jaxpr = traced.jaxpr.jaxpr
    explanation = Explanation(x.row for x in matmuls(jaxpr) if x.is_listed)
    # Our gradient rule traces both backward GEMMs, even for a frozen weight. Only those that are read will run.
    counted = matmuls(partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0])
    total = sum(x.flops for x in counted) or 1
    explanation.fp8_share = sum(x.flops for x in counted if x.row.in_fp8) / total
    explanation.tensor_core_share = sum(x.flops for x in counted if x.row.tensor_cores) / total
    return explanation


class _Context(NamedTuple):
    scope: str = ""
    trips: int = 1
    copies: int = 1  # of the work, on the devices of a `shard_map` or over the grid of a kernel
    note: str = ""
    fused: Mapping[int, str] = {}

    def inside(self, visit: Visit) -> "_Context":
        eqn, (scope, trips, copies, note, fused) = visit.eqn, self
        name, params = eqn.primitive.name, eqn.params
        if name == "shard_map":
            copies *= math.prod(params["mesh"].shape[axis] for axis in params["newly_manual_axes"])
        elif name == "pallas_call":
            copies *= math.prod(size for size in params["grid_mapping"].grid if isinstance(size, int))
        elif name == "while":
            note = "; in a while loop, whose trips are not counted"
        scope = "/".join(filter(None, (scope, str(eqn.source_info.name_stack))))
        return _Context(
            scope,
            trips * (params["length"] if name == "scan" else 1),
            copies,
            note,
            fusion_notes(eqn) if eqn.primitive is fused_p else fused,
        )


def _matmuls(body: Body, target: Target | None, outer: _Context) -> Iterator[_Counted]:
    for visit in body.visits:
        eqn = visit.eqn
        if eqn.primitive is attention_p:
            yield from _attention(eqn, target, outer.inside(visit))
        if not (visit.bodies or is_ours(eqn) or is_plain_matmul(eqn)):
            continue
        context = outer.inside(visit)
        if RARELY in context.scope:
            continue
        for inner in visit.bodies.values():
            yield from _matmuls(inner, target, context)
        if visit.bodies:
            continue
        reasons = re.findall(r"left alone\[(.*?)\](?=[)/]|$)", context.scope)
        scope = plain_scope(context.scope)
        rows = _our_rows(visit, target) if is_ours(eqn) else [(_plain_row(eqn, reasons), visit.inputs[1::-1], True, 1)]
        for row, origins, is_listed, devices in rows:
            paths = (sorted(path for path in of.paths if SCALES_NAME not in path) for of in origins)
            name = ", ".join(next(filter(None, paths), [scope]))
            row = dataclasses.replace(
                row,
                name=name,
                trips=context.trips,
                why=row.why + context.note,
                fused=context.fused.get(id(eqn.outvars[0]), ""),
            )
            yield _Counted(row, 2.0 * math.prod((*row.shape, row.batch, row.trips, context.copies, devices)), is_listed)


def _attention(eqn: JaxprEqn, target: Target | None, context: _Context) -> Iterator[_Counted]:
    """The two products of the forward pass, or the four of the backward pass, which are not in FP8."""
    op = eqn.params["op"]
    first, k = jax.tree.unflatten(eqn.params["tree"], [var.aval for var in eqn.invars])[:2]
    q, (_, keys, _, width) = first if op.is_forward else first.out, k.shape
    backend, why = choose(dataclasses.replace(op.request, target=target or op.request.target))
    for part, shape in (("scores", (q.shape[1], width, keys)), ("values", (q.shape[1], keys, width))):
        row = Row(
            shape=shape,
            batch=q.shape[0] * q.shape[2],
            dtypes=(k.format.name, k.format.name, q.dtype.name),
            recipe=op.recipe.name,
            backend=backend.name,
            why=why,
            name=f"attention {part}",
            trips=context.trips,
            in_fp8=op.is_forward,
            tensor_cores=op.is_forward and backend.name != "xla" and not backend.interpret,
        )
        flops = 2.0 * math.prod((*shape, row.batch, row.trips, context.copies))
        yield _Counted(row, flops if op.is_forward else 2 * flops, op.is_forward)


def _our_rows(visit: Visit, target: Target | None) -> list[tuple[Row, Sequence[Origin], bool, int]]:
    """Each row, the origins that may name it, whether it is a forward GEMM, and how many devices each run it."""
    eqn, op = visit.eqn, visit.eqn.params["op"]
    avals = [var.aval for var in eqn.invars]
    if eqn.primitive is not matmul_p:  # The driver has expanded the op, under `grad` or a `vmap` over its weight.
        a, b = jax.tree.unflatten(eqn.params["tree"], avals)[:2]
        batch = math.prod(eqn.outvars[0].aval.shape[: eqn.params["batch_rank"]])  # type: ignore[attr-defined]
        operands = [(x.format, x.block) if op.quantizes else (x.dtype, None) for x in (a, b)]
        row = _our_row((batch, *op.shape), operands, op.dtype, op.recipe, op.request if op.quantizes else None, target)
        return [(row, [visit.inputs[len(jax.tree.leaves(a))]], op.name == "forward", 1)]
    args, places = (jax.tree.unflatten(eqn.params["tree"], leaves) for leaves in (avals, range(len(avals))))
    mesh, rows = mesh_of(avals), []
    plan = op.plan(mesh, args)
    for linear, place in zip(plan.linears, places.weights, strict=True):
        recipe = linear.settings.recipe
        quantized = "forward" not in recipe.high_precision
        operands = [(spec.dtype, spec.block) if quantized else (linear.dtypes[0], None) for spec in linear.specs]
        row = _our_row(linear.sizes, operands, op.dtype, recipe, linear.request if quantized else None, target)
        rows.append((row, [visit.inputs[place.value]], True, shard_count(mesh.shape, plan.manual_axes)))
    return rows  # type: ignore[return-value]


def _our_row(
    sizes: Sequence[int],
    operands: list,
    dtype: jnp.dtype,
    recipe: Recipe,
    request: Request | None,
    target: Target | None,
) -> Row:
    """`operands` has the dtype and the scale block of each."""
    batch, *shape = sizes
    element = None if request is None else quant_spec(recipe, LHS).element
    dtypes = tuple(jnp.dtype(of).name for of in (*(of if element is None else element for of, _ in operands), dtype))
    kept = f"{' and '.join(recipe.high_precision)} in high precision" if recipe.high_precision else None
    row = Row(shape=tuple(shape), batch=batch, dtypes=dtypes, recipe=recipe.name, backend="xla", why=kept or "")
    if request is None:
        return row if recipe.uses_fp8 else dataclasses.replace(row, why="the recipe quantizes no GEMM")
    target = target or request.target
    backend, why = choose(dataclasses.replace(request, target=target))
    emulated = emulation(backend, target, operands)
    why = "; ".join(filter(None, (why, emulated if target.platform == "gpu" else None, kept)))
    too_small = not gains_from_fp8(*request.shape, sums_as=recipe)
    return dataclasses.replace(
        row, backend=backend.name, why=why, too_small=too_small, in_fp8=True, tensor_cores=not emulated
    )


def plain_scope(scope: str) -> str:
    """A name stack without the names of transforms, and without our reasons."""
    return re.sub(r"left alone\[.*?\](?=[)/]|$)|\w+\(|\)", "", scope).strip("/")


def plain_sizes(eqn: JaxprEqn) -> tuple[int, int, int, int]:
    """The batch, m, k and n of a `dot_general`, a convolution or a `ragged_dot`."""
    lhs, rhs, result = (var.aval.shape for var in (*eqn.invars[:2], *eqn.outvars))  # type: ignore[attr-defined]
    if eqn.primitive.name == "conv_general_dilated":
        features, *contracting = eqn.params["dimension_numbers"].rhs_spec
        return 1, math.prod(result) // max(rhs[features], 1), math.prod(rhs[i] for i in contracting), rhs[features]
    ragged = eqn.params.get("ragged_dot_dimension_numbers")
    (of_lhs, of_rhs), (lhs_batch, rhs_batch) = (
        ragged.dot_dimension_numbers if ragged else eqn.params["dimension_numbers"]
    )
    groups = ragged.rhs_group_dimensions if ragged else ()
    m = math.prod(size for i, size in enumerate(lhs) if i not in (*of_lhs, *lhs_batch))
    n = math.prod(size for i, size in enumerate(rhs) if i not in (*of_rhs, *rhs_batch, *groups))
    return math.prod(lhs[i] for i in lhs_batch), m, math.prod(lhs[i] for i in of_lhs), n


def _plain_row(eqn: JaxprEqn, reasons: list[str]) -> Row:
    batch, *shape = plain_sizes(eqn)
    dtypes = [var.aval.dtype for var in (*eqn.invars[:2], *eqn.outvars)]  # type: ignore[attr-defined]
    why = reasons[-1] if reasons else f"a plain {eqn.primitive.name}, not an fp8jax op"
    in_fp8 = all(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize == 1 for dtype in dtypes[:2])
    names = tuple(dtype.name for dtype in dtypes)
    return Row(shape=tuple(shape), batch=batch, dtypes=names, recipe=None, backend="xla", why=why, in_fp8=in_fp8)
