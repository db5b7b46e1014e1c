"""Gives each cast of a program its chain as a prologue, and the sums of its columns if a bias's gradient needs them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn, Var

from pallas_kernels.blocks import WHOLE
from pallas_kernels.prologues import Plain

from ..._core.cast import CastInputs, cast_p
from ..._sharding.layout import Matrix, flat, spec_of, unsharded
from ..._sharding.meshes import varying_alike
from ..interpreter import bind, evaluate
from .chains import Found, find, parts_of, reshaped
from .graph import Graph
from .programs import Program, size_of, variables


class _Fusion(NamedTuple):
    """It stands in an equation for a cast and the sums that the cast replaces."""

    cast: JaxprEqn
    inputs: CastInputs  # variables
    found: Found | None
    sums: list[tuple[int, JaxprEqn]]  # each with the part that it adds up

    def equation(self) -> JaxprEqn:
        source = [of.var for of in self.found.inputs] if self.found else self.cast.invars[:1]
        outvars = [*self.cast.outvars, *(eqn.outvars[0] for _, eqn in self.sums)]
        return self.cast.replace(invars=[*self.cast.invars[1:], *source], outvars=outvars, params={"fusion": self})

    def results(self, operands: list[Array]) -> list[Array]:
        op, batch_rank, root = self.cast.params["op"], self.cast.params["batch_rank"], self.cast.invars[0].aval
        (matrix,), count = op.matrices, len(self.cast.invars) - 1
        inputs = jax.tree.unflatten(self.cast.params["tree"], [None, *operands[:count]])[0]
        rank, parts = batch_rank + len(matrix.rows.shape), len(self.found.formula.results) if self.found else 1
        if parts > 1 and matrix.cols.shape[0] != parts:
            matrix = Matrix(matrix.rows, unsharded((), (parts, matrix.cols.size // parts)).cols)
        source: Any = Plain(operands[-1])
        if self.found:
            source = self.found.chain(operands[count:], root.shape[:rank], spec_of(root)[:rank], matrix, root.dtype)  # type: ignore[attr-defined, arg-type]
        op = dataclasses.replace(op, matrices=(matrix,), cast=dataclasses.replace(op.cast, sums=bool(self.sums)))
        results = op.bind(cast_p, batch_rank, varying_alike(inputs._replace(source=source), root))
        results, sums = list(map(_typed_as, self.cast.outvars, results)), results[-1]
        if self.found and self.found.constraint and op.cast.rowwise:
            (results[0],) = bind(self.found.constraint, results[:1])
        for part, eqn in self.sums:
            is_whole = sums.size == size_of(eqn.outvars[0])
            results.append(_typed_as(eqn.outvars[0], sums if is_whole else jnp.take(sums, part, rank)))
        return results


class FusedCasts:
    """`program`, of whose outputs the first `count` are results and the others are residuals."""

    def __init__(self, program: Program, count: int | None = None) -> None:
        self.program, self.graph = program, Graph(program, program.outvars[:count])
        self._sums = [eqn for eqn in program.eqns if eqn.primitive.name == "reduce_sum"]
        self.notes: dict[Any, str] = {}  # for `explain`, by each cast's first result
        fusions = (self._fusion(eqn) for eqn in program.eqns if eqn.primitive is cast_p)
        self._fusions = {id(fusion.cast): fusion for fusion in fusions if fusion}

    @property
    def chain_inputs(self) -> set[Var]:
        chains = (fusion.found for fusion in self._fusions.values() if fusion.found)
        return {of.var for found in chains for of in found.inputs if of.kind == "matrix"}

    def __call__(self, inputs: Sequence[Array], outputs: Sequence[Any] | None = None) -> list[Array]:
        """The values of `outputs`, which are by default the program's."""
        outputs = self.program.outvars if outputs is None else outputs
        replaced = {id(eqn) for fusion in self._fusions.values() for _, eqn in fusion.sums}
        eqns = [eqn for eqn in self.program.eqns if id(eqn) not in replaced]
        eqns = [self._fusions[id(eqn)].equation() if id(eqn) in self._fusions else eqn for eqn in eqns]

        def rule(_: int, eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
            return eqn.params["fusion"].results(operands) if "fusion" in eqn.params else bind(eqn, operands)

        program = self.program._replace(eqns=eqns, outvars=outputs).in_order().needed()
        return evaluate(program, inputs, rule)  # type: ignore[arg-type]

    def _fusion(self, eqn: JaxprEqn) -> _Fusion | None:
        op, batch_rank, root = eqn.params["op"], eqn.params["batch_rank"], eqn.invars[0]
        (inputs,), (matrix,) = jax.tree.unflatten(eqn.params["tree"], eqn.invars), op.matrices
        if op.cast is None or op.is_whole or not isinstance(inputs.source, Plain) or not isinstance(root, Var):
            return None
        rank = batch_rank + len(matrix.rows.shape)
        needs_amax = op.cast.spec.block[1] == WHOLE and inputs.amax is None and inputs.guess is None
        found = find(self.graph, root, rank, passes=1 + needs_amax)
        self.notes[eqn.outvars[0]] = _note(found)
        rows = math.prod(root.aval.shape[:rank])  # type: ignore[attr-defined]
        parts = [root] if isinstance(found, str) else parts_of(self.graph, root, rows)
        if not matrix.cols.shape or (len(parts) > 1 and matrix.cols.shape[0] != len(parts) and flat(matrix.cols.spec)):
            return None
        can_sum = op.cast.columnwise and op.cast.spec.element is None and not batch_rank
        sums = self._sums_of(eqn, parts, rows) if can_sum else []
        if isinstance(found, str):
            return _Fusion(eqn, inputs, None, sums) if sums else None
        return _Fusion(eqn, inputs, found, sums)

    def _sums_of(self, cast: JaxprEqn, parts: list[Any], rows: int) -> list[tuple[int, JaxprEqn]]:
        """The equations that add up all rows of a part. A sum that the cast itself depends on stays."""

        def adds_rows(eqn: Any) -> bool:
            shape, axes = eqn.invars[0].aval.shape, eqn.params["axes"]
            leading = math.prod(shape[: max(axes, default=-1) + 1])
            return leading == rows == math.prod(shape[i] for i in axes) and not eqn.params.get("out_sharding")

        sources = [self.graph.source_of(x) for x in parts]
        pairs = ((self.graph.source_of(eqn.invars[0]), eqn) for eqn in self._sums if adds_rows(eqn))
        sums = [(i, eqn) for x, eqn in pairs for i, source in enumerate(sources) if x is source]
        if sums:
            needed = {id(eqn) for eqn in self.program._replace(outvars=variables(cast.invars)).needed().eqns}
            sums = list({id(eqn): (part, eqn) for part, eqn in sums if id(eqn) not in needed}.values())
            self._sums = [eqn for eqn in self._sums if all(eqn is not taken for _, taken in sums)]
        return sums


def _note(found: Found | str) -> str:
    if isinstance(found, str):
        return found and f"none: {found}"
    names = dict.fromkeys(step.operation for step in found.formula.steps if step.operands)
    return ", ".join(names) + (f"; no more: {found.obstacle}" if found.obstacle else "")


def _typed_as(var: Any, x: Array) -> Array:
    return reshaped(x, var.aval.shape, spec_of(var.aval)).astype(var.aval.dtype)
