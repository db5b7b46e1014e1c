"""Which values of a program can be computed element by element from others, and which belong in memory.

Take `x1 = x0 + y; h = norm(x1); x2 = x1 + mlp(h)`. The cast of `h` could compute `x0 + y` itself. But `x1` joins two
matrices and goes on to two places, so it is kept in memory: the cast reads `x1`, and so does the backward pass.
"""

import collections
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from pallas_kernels.formula import COMPARISONS, OPERATIONS

from ..._core.cast import cast_p
from ..._core.weight_op import matmul_p
from .programs import Program, size_of, variables

_DTYPES = tuple(map(jnp.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.bool_)))
_KEEP_VALUES = {"convert_element_type", "copy", "stop_gradient", "reshape", "squeeze", "broadcast_in_dim"}
_KEEP_VALUES |= {"pvary", "reshard", "sharding_constraint"}
_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min")  # XLA computes their operands on the way.
_STORE = ("fp8jax_gemm", "fp8jax_matmul", "dot_general", "conv_general_dilated", "name", "optimization_barrier")


class Leaf(NamedTuple):
    """A matrix in memory, or one of the equal windows that a `split` makes of it."""

    array: Var
    window: int = 0
    windows: int = 1

    @property
    def itemsize(self) -> int:
        return self.array.aval.dtype.itemsize  # type: ignore[attr-defined]


def keeps_values(eqn: Any) -> bool:
    """Whether its result has the elements of its operand, in their order, and at most rounded."""
    name = eqn.primitive.name
    if name not in _KEEP_VALUES or (name == "reshape" and eqn.params["dimensions"] is not None):
        return False
    x, y = eqn.invars[0], eqn.outvars[0]
    if x.aval.dtype not in _DTYPES or y.aval.dtype not in _DTYPES or size_of(x) != size_of(y):
        return False
    return x.aval.sharding == y.aval.sharding if name == "reshard" else is_mask(x) == is_mask(y)


def is_elementwise(eqn: Any) -> bool:
    """Whether a formula can stand for it."""
    name = eqn.primitive.name
    if name == "convert_element_type" and eqn.outvars[0].aval.dtype == jnp.bool_:
        return False
    if name == "split" and len(set(eqn.params["sizes"])) > 1:
        return False
    if name == "integer_pow" and not 0 < abs(eqn.params["y"]) <= 8:
        return False
    if name in OPERATIONS or name in ("broadcast_in_dim", "convert_element_type", "split"):
        dtypes = [x.aval.dtype for x in (*eqn.invars, *eqn.outvars)]
        takes_masks = name in ("and", "or", "not", "broadcast_in_dim", "convert_element_type")
        floats = dtypes[name == "select_n" : len(eqn.invars)]
        return all(dtype in _DTYPES for dtype in dtypes) and (takes_masks or jnp.dtype(jnp.bool_) not in floats)
    return keeps_values(eqn)


def is_mask(x: Any) -> bool:
    return x.aval.dtype == jnp.bool_


class Graph:
    def __init__(self, program: Program, outputs: Iterable[Any]) -> None:
        """Only `outputs` must be in memory at the end. The program's other outputs are residuals."""
        self.makers = {x: eqn for eqn in program.eqns for x in eqn.outvars}
        self.sinks: dict[Var, frozenset[int]] = collections.defaultdict(frozenset)  # the readers at the ends of chains
        self.in_memory = set(variables(outputs))
        self.leaves: dict[Var, frozenset[Leaf]] = {}  # of each value that a chain computes, and does not read
        for x in self.in_memory:
            self.sinks[x] = frozenset([id(x)])
        for eqn in reversed(program.eqns):
            self._note_reads(eqn)
        for eqn in filter(is_elementwise, program.eqns):
            self._note_leaves(eqn)

    def is_stored(self, x: Var) -> bool:
        """Whether `x` would be written to memory even if no cast read it."""
        eqn = self.makers.get(x)
        if eqn is None or eqn.primitive.name in _STORE or x in self.in_memory or len(self.sinks[x]) > 1:
            return True
        return eqn.primitive.name == "sharding_constraint" and self.is_stored(eqn.invars[0])  # type: ignore[arg-type]

    def source_of(self, x: Any) -> Any:
        """The earliest variable that has the same values."""
        while isinstance(x, Var) and x in self.makers and keeps_values(self.makers[x]):
            x = self.makers[x].invars[0]
        return x

    def constant(self, x: Any) -> float | bool | None:
        dtypes = []
        while isinstance(x, Var) and x in self.makers:
            eqn = self.makers[x]
            if not (keeps_values(eqn) or eqn.primitive.name in ("broadcast_in_dim", "convert_element_type")):
                return None
            dtypes.append(x.aval.dtype)  # type: ignore[attr-defined]
            x = eqn.invars[0]
        if not isinstance(x, Literal) or np.size(x.val) != 1:
            return None
        value = np.asarray(x.val).reshape(())
        for dtype in (x.aval.dtype, *dtypes[::-1]):  # type: ignore[attr-defined]
            value = value.astype(dtype)
        return bool(value) if value.dtype == np.bool_ else float(value)

    def compares_safely(self, eqn: JaxprEqn, is_computed: Callable[[Var], bool]) -> bool:
        """A chain does not round between its steps, so what it computes would not equal a value that XLA stored.

        It may compare with a constant, and with a maximum or a minimum of its own, as their gradients do.
        """
        if eqn.primitive.name not in COMPARISONS or any(self.constant(x) is not None for x in eqn.invars):
            return True
        made = (x for x in variables(eqn.invars) if x in self.makers)
        return any(self.makers[x].primitive.name in ("max", "min") and is_computed(x) for x in made)

    def _note_reads(self, eqn: JaxprEqn) -> None:
        if eqn.primitive.name in _REDUCTIONS:
            return
        passes_on = is_elementwise(eqn) or eqn.primitive.name == "concatenate"
        sinks = frozenset().union(*(self.sinks[x] for x in eqn.outvars)) if passes_on else frozenset([id(eqn)])
        for x in variables(eqn.invars):
            self.sinks[x] |= sinks
            if not (passes_on or eqn.primitive in (cast_p, matmul_p)):
                self.in_memory.add(x)

    def _note_leaves(self, eqn: JaxprEqn) -> None:
        matrices = [x for x in variables(eqn.invars) if size_of(x) >= size_of(eqn.outvars[0])]
        if any(is_mask(x) and x not in self.leaves for x in matrices):
            return
        if not self.compares_safely(eqn, self.leaves.__contains__):
            return
        for window, x in enumerate(eqn.outvars):
            if eqn.primitive.name == "split":
                leaves = frozenset(Leaf(array, window, len(eqn.outvars)) for array in matrices)
            else:
                leaves = frozenset().union(*(self.leaves.get(of, [Leaf(of)]) for of in matrices))
            is_shared_join = len(leaves) > 1 and len(self.sinks[x]) > 1
            is_cheaper = x in self.in_memory and Leaf(x).itemsize <= sum(leaf.itemsize for leaf in leaves)
            if is_mask(x) or not (is_shared_join or is_cheaper):
                self.leaves[x] = leaves
