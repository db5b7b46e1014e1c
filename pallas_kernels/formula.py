"""An elementwise jaxpr, in a form that can be hashed, and evaluated both by XLA and inside a kernel."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.typing import DTypeLike

Operations = Mapping[str, Callable[..., Any]]


def round_to(x: Array, dtype: DTypeLike) -> Array:
    """Casts to `dtype` in a way that XLA may not skip when the result is widened again."""
    if jnp.dtype(dtype) == jnp.bfloat16:
        x = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    return x.astype(dtype)


COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
OPERATIONS: Operations = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", *COMPARISONS)},
    **{name: getattr(lax, name) for name in ("abs", "sign", "sqrt", "rsqrt", "logistic", "tanh", "erf", "erfc")},
    **{name: getattr(lax, name) for name in ("exp", "exp2", "expm1", "log", "log1p", "integer_pow")},
    "add_any": operator.add,
    "div": operator.truediv,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "select_n": lambda which, if_false, if_true: jnp.where(which, if_true, if_false),
}
"""By the name of each primitive, on float32 and on booleans."""


class Read(NamedTuple):
    """How a formula reads one of its arrays, for a result of [m, n]."""

    array: int
    # A matrix is [m, windows × n], a row vector [m, 1] and a column vector [1, n].
    # A block array has one entry for each 128 columns of a matrix.
    kind: Literal["matrix", "row", "column", "block"] = "matrix"
    window: int = 0
    windows: int = 1


class Step(NamedTuple):
    operation: str  # a key of `OPERATIONS`, "read" or "constant"
    operands: tuple[int, ...] = ()  # earlier steps
    detail: Any = None  # the `Read`, the constant, or the exponent of `integer_pow`


class Formula(NamedTuple):
    steps: tuple[Step, ...]
    results: tuple[int, ...]  # the steps that give its parts, which lie side by side
    name: str = "chain"  # for the kernel's name
    summed: int | None = None  # a step whose sum along each row is wanted too

    @classmethod
    def traced(
        cls, function: Callable[..., Sequence[Array]], reads: Sequence[Read], name: str, sums_last: bool = False
    ) -> Self:
        """Of a function of one float32 for each read. With `sums_last`, its last result is the one that is summed."""
        jaxpr = jax.make_jaxpr(function)(*[jax.ShapeDtypeStruct((), jnp.float32)] * len(reads)).jaxpr
        steps, places = [Step("read", detail=read) for read in reads], {x: i for i, x in enumerate(jaxpr.invars)}

        def place(atom: Any) -> int:
            if not isinstance(atom, core.Literal):
                return places[atom]
            steps.append(Step("constant", detail=float(atom.val)))
            return len(steps) - 1

        for eqn in jaxpr.eqns:
            steps.append(Step(eqn.primitive.name, tuple(map(place, eqn.invars)), eqn.params.get("y")))
            places[eqn.outvars[0]] = len(steps) - 1
        results = list(map(place, jaxpr.outvars))
        summed = results.pop() if sums_last else None
        return cls(results=tuple(results), steps=tuple(steps), name=name, summed=summed)

    def reads(self, *kinds: str) -> list[Read]:
        reads = (step.detail for step in self.steps if step.operation == "read")
        return [read for read in reads if read.kind in kinds or not kinds]

    def evaluate(self, values: Mapping[Read, Array], operations: Operations = OPERATIONS) -> list[Array]:
        """The parts, and then the step that is summed, if there is one."""
        results: list[Any] = []
        for operation, operands, detail in self.steps:
            if operation in ("read", "constant"):
                results.append(values[detail] if operation == "read" else detail)
            else:
                last = () if detail is None else (detail,)
                results.append(operations[operation](*(results[i] for i in operands), *last))
        return [results[i] for i in (*self.results, self.summed) if i is not None]

    @property
    def most_live(self) -> int:
        """The most values that are held at once, not counting constants and vectors."""
        last_use = {i: at for at, step in enumerate(self.steps) for i in step.operands}
        last_use |= dict.fromkeys(self.results, len(self.steps))
        held = [i for i, step in enumerate(self.steps) if step.operands or getattr(step.detail, "kind", "") == "matrix"]
        return max(sum(i <= at < last_use.get(i, 0) for i in held) for at in range(len(self.steps)))

    def masked(self, read: Read) -> "Formula":
        """Gives zeros wherever `read` does."""
        at = len(self.steps)
        mask = Step("read", detail=read), Step("constant", detail=0.0), Step("ne", (at, at + 1))
        selects = tuple(Step("select_n", (at + 2, at + 1, result)) for result in self.results)
        return self._replace(steps=self.steps + mask + selects, results=tuple(range(at + 3, at + 3 + len(selects))))
