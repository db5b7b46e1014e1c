"""Finds the chain of elementwise equations that makes a cast's matrix, and whether the cast should compute it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn, Var

from pallas_kernels.formula import OPERATIONS, Formula, Read, Step
from pallas_kernels.plans import TILE
from pallas_kernels.prologues import Chain

from ..._sharding.layout import Matrix, Spec, partition_spec, spec_of
from ..._sharding.meshes import mesh_of
from .graph import Graph, Leaf, is_mask
from .programs import size_of

# What the Mosaic kernel holds without spilling registers, and in an SM's shared memory.
_MOST = {"matrix": 4, "row": 4, "column": 4}
_MOST_STEPS = 64
_MOST_LIVE = 8
MOST_PARTS = 3  # equal matrices side by side, such as Q, K and V
_MOST_BYTES = 12  # for each element, over all of its tiles


class Input(NamedTuple):
    var: Var
    kind: str
    windows: int = 1
    # Only for a vector: the shape to reshape it to, and the shape to broadcast that to.
    shapes: tuple[tuple[int, ...], ...] = ()


class Found(NamedTuple):
    formula: Formula
    inputs: list[Input]
    constraint: JaxprEqn | None  # a sharding constraint that the chain passed through
    obstacle: str  # why it starts no earlier, if XLA writes one of its inputs only for it

    def chain(self, values: Sequence[Array], lead: Sequence[int], spec: Spec, matrix: Matrix, dtype: Any) -> Chain:
        """The prologue for `matrix`. Its batch and its rows have the shape `lead`, and are split as `spec`."""
        parts, sizes = len(self.formula.results), mesh_of(values).shape
        of_cols = matrix.cols.spec[parts > 1 :]
        cols = [
            size * math.prod(sizes[axis] for axis in axes)
            for size, axes in zip(matrix.cols.shape[parts > 1 :], of_cols, strict=True)
        ]

        def laid_out(of: Input, x: Array) -> Array:
            if of.kind == "matrix":
                windows = [of.windows] * (of.windows > 1)
                return reshaped(x, (*lead, *windows, *cols), (*spec, *[()] * len(windows), *of_cols))
            x = jnp.broadcast_to(jnp.asarray(x, jnp.float32).reshape(of.shapes[0]), of.shapes[1])
            if of.kind == "row":
                return reshaped(x, (*lead, 1), (*spec, ()))
            return reshaped(x, (*[1] * len(lead), *cols), (*[()] * len(lead), *of_cols))

        return Chain(tuple(map(laid_out, self.inputs, values)), self.formula, jnp.dtype(dtype))


def reshaped(x: Array, shape: Sequence[int], spec: Spec) -> Array:
    if x.shape == tuple(shape):
        return x
    mesh = mesh_of(x)
    sharding = jax.NamedSharding(mesh, partition_spec(spec)) if mesh.explicit_axes else None
    return lax.reshape(x, shape, out_sharding=sharding)


def parts_of(graph: Graph, root: Var, rows: int) -> list[Any]:
    """The equal matrices that `root` sets side by side, or else `root` alone."""
    source: Any = graph.source_of(root)
    eqn = graph.makers.get(source) if isinstance(source, Var) else None
    if eqn is None or eqn.primitive.name != "concatenate" or source in graph.in_memory:
        return [root]
    is_even = len({x.aval for x in eqn.invars}) == 1 and len(eqn.invars) <= MOST_PARTS
    fits = _has_windows(source, eqn.params["dimension"], len(eqn.invars), rows)
    return list(eqn.invars) if is_even and fits and source.aval.dtype == root.aval.dtype else [root]  # type: ignore[attr-defined]


def find(graph: Graph, root: Any, rank: int, passes: int) -> Found | str:
    """The chain for `root`, whose first `rank` dimensions are rows and which a cast reads `passes` times.

    Or else why the cast reads `root` from memory. That is empty if `root` would be there anyway.
    """
    rows, dtype = math.prod(root.aval.shape[:rank]), root.aval.dtype
    parts = parts_of(graph, root, rows)
    builder = _Builder(graph, rows, size_of(parts[0]), root.aval.shape)
    if not all(graph.leaves.get(x, True) for x in parts if isinstance(x, Var)) or size_of(root) < 2:
        return ""
    results = tuple(builder.step(x, x.aval.shape) for x in parts)
    formula = Formula(tuple(builder.steps), results)
    leaves = [Leaf(builder.inputs[read.array].var) for read in formula.reads("matrix")]
    unstored = [leaf for leaf in leaves if not graph.is_stored(leaf.array)]
    obstacles = [builder.obstacle(leaf.array) for leaf in unstored]
    if not all(builder.depends_on_a_matrix[i] for i in results):
        return ""
    if formula.steps == (Step("read", detail=Read(0)),) and leaves[0].array.aval.dtype == dtype:  # type: ignore[attr-defined]
        return "".join(obstacles)
    read, written = (sum(leaf.itemsize for leaf in of) for of in (leaves, unstored))
    result, reused = len(parts) * dtype.itemsize, sum(leaf.array.aval.dtype == dtype for leaf in leaves)  # type: ignore[attr-defined]
    if (
        len(formula.steps) > _MOST_STEPS
        or formula.most_live > _MOST_LIVE
        or any(len(formula.reads(kind)) > most for kind, most in _MOST.items())
        or read + max(0, len(parts) - reused) * dtype.itemsize > _MOST_BYTES
    ):
        return "the chain is too large for a kernel"
    if passes * read + written >= read - written + (1 + passes) * result:
        return next(iter(obstacles), "the chain's inputs are too large to read twice")
    return Found(*builder.with_a_matrix_first(formula), builder.constraint, next(iter(obstacles), ""))


class _Builder:
    """Writes the steps for matrices of `size` elements in `rows` rows, of whatever shape."""

    def __init__(self, graph: Graph, rows: int, size: int, shape: tuple[int, ...]) -> None:
        self.graph, self.rows, self.size, self.shape = graph, rows, size, shape
        self.steps: list[Step] = []
        self.depends_on_a_matrix: list[bool] = []
        self.inputs: list[Input] = []
        self.constraint: JaxprEqn | None = None
        self._places: dict[Var, int] = {}
        self._computed: dict[Var, bool] = {}

    def step(self, x: Any, shape: tuple[int, ...], view: tuple[int, ...] = ()) -> int:
        """The step that gives `x`. If it is a vector, it meets a matrix of `shape` as an array of shape `view`."""
        if (constant := self.graph.constant(x)) is not None:
            return self._add(Step("constant", detail=constant))
        if size_of(x) < self.size:
            kind, shapes = self._vector(view, shape) or ("", ())
            place = self._read(Input(x, kind, shapes=shapes))
            return self._operation("ne", place, self._add(Step("constant", detail=0.0))) if is_mask(x) else place
        if x not in self._places:
            self._places[x] = self._computation(x) if self._is_computed(x) else self._read(Input(x, "matrix"))
        return self._places[x]

    def obstacle(self, x: Var) -> str:
        """Why the chain stops at `x`."""
        eqn = self.graph.makers[x]
        if any(is_mask(of) and size_of(of) == self.size and not self._is_computed(of) for of in eqn.invars):
            return "the kernel reads no matrix of booleans"
        if x in self.graph.leaves and eqn.primitive.name not in ("split", "sharding_constraint"):
            return "an operand varies along only some dimensions of the rows or the columns"
        return f"the kernel has no {eqn.primitive.name}"

    def with_a_matrix_first(self, formula: Formula) -> tuple[Formula, list[Input]]:
        order = sorted(range(len(self.inputs)), key=lambda i: self.inputs[i].kind != "matrix")
        steps = tuple(
            step._replace(detail=step.detail._replace(array=order.index(step.detail.array)))
            if step.operation == "read"
            else step
            for step in formula.steps
        )
        return formula._replace(steps=steps), [self.inputs[i] for i in order]

    def _computation(self, x: Any) -> int:
        eqn, shape = self.graph.makers[x], x.aval.shape
        name, first = eqn.primitive.name, eqn.invars[0]
        if name == "split":
            return self._read(Input(first, "matrix", len(eqn.outvars)), eqn.outvars.index(x))  # type: ignore[arg-type]
        if name == "sharding_constraint":
            self.constraint = self.constraint or eqn
        operands = [self.step(of, shape, _view(eqn, of)) for of in eqn.invars]
        if name in OPERATIONS:
            return self._operation(name, *operands, detail=eqn.params.get("y"))
        if is_mask(first) and not is_mask(x):
            return self._operation("select_n", *operands, *(self._add(Step("constant", detail=c)) for c in (0.0, 1.0)))
        return operands[0]

    def _is_computed(self, x: Any, depth: int = 0) -> bool:
        if x not in self._computed:
            self._computed[x] = x in self.graph.leaves and depth < _MOST_STEPS and self._can_compute(x, depth)
        return self._computed[x]

    def _can_compute(self, x: Any, depth: int) -> bool:
        eqn = self.graph.makers[x]
        if eqn.primitive.name == "split":
            parts = math.prod(self.shape) // self.size
            fits = _has_windows(eqn.invars[0], eqn.params["axis"], len(eqn.outvars), self.rows)
            return fits and parts in (1, len(eqn.outvars))
        if eqn.primitive.name == "sharding_constraint" and x.aval.shape != self.shape:
            return False
        if not self.graph.compares_safely(eqn, lambda of: self._is_computed(of, depth + 1)):
            return False
        return all(
            self._is_computed(of, depth + 1) or not is_mask(of)
            if size_of(of) == self.size
            else self._vector(_view(eqn, of), x.aval.shape) is not None
            for of in eqn.invars
            if self.graph.constant(of) is None
        )

    def _vector(self, view: tuple[int, ...], shape: tuple[int, ...]) -> tuple[str, tuple[tuple[int, ...], ...]] | None:
        """The kind and the shapes of its `Input`, if it varies along the rows alone or along the columns alone."""
        if math.prod(view) == 1:
            return "column", ((1,), (self.size // self.rows,))
        rank = next((i for i in range(len(shape) + 1) if math.prod(shape[:i]) == self.rows), None)
        if rank is not None and math.prod(view[rank:]) == 1:
            return "row", (view[:rank], shape[:rank])
        return ("column", (view[rank:], shape[rank:])) if rank is not None and math.prod(view[:rank]) == 1 else None

    def _read(self, of: Input, window: int = 0) -> int:
        if of not in self.inputs:
            self.inputs.append(of)
        return self._add(Step("read", detail=Read(self.inputs.index(of), of.kind, window, of.windows)))  # type: ignore[arg-type]

    def _operation(self, name: str, *operands: int, detail: Any = None) -> int:
        constants = [self.steps[i].detail if self.steps[i].operation == "constant" else None for i in operands]
        if name == "select_n" and constants[0] is not None:
            return operands[1 + constants[0]]
        if None in constants:
            return self._add(Step(name, operands, detail))
        with jax.ensure_compile_time_eval():  # A kernel's operations take arrays.
            value = OPERATIONS[name](*map(jnp.asarray, constants), *[detail] * (detail is not None))
            return self._add(Step("constant", detail=value.item()))

    def _add(self, step: Step) -> int:
        if step.operation == "constant" or step not in self.steps:  # As constants, 1.0 and True would be equal.
            is_matrix = step.operation == "read" and step.detail.kind == "matrix"
            self.depends_on_a_matrix.append(is_matrix or any(self.depends_on_a_matrix[i] for i in step.operands))
            self.steps.append(step)
            return len(self.steps) - 1
        return self.steps.index(step)


def _view(eqn: Any, operand: Any) -> tuple[int, ...]:
    """The operand's shape, with the rank of the equation's result."""
    if eqn.primitive.name != "broadcast_in_dim":
        return operand.aval.shape
    sizes = dict(zip(eqn.params["broadcast_dimensions"], operand.aval.shape, strict=True))
    return tuple(sizes.get(i, 1) for i in range(eqn.outvars[0].aval.ndim))


def _has_windows(whole: Any, axis: int, count: int, rows: int) -> bool:
    """Whether cutting `axis` into so many parts gives windows of whole tiles, and a device holds all of them."""
    is_first_column = math.prod(whole.aval.shape[:axis]) == rows
    return is_first_column and size_of(whole) % (rows * count * TILE) == 0 and not spec_of(whole.aval)[axis]
