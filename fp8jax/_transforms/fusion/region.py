"""A run of equations with our matmuls in it, as one equation, so that its backward pass can be fused too.

`grad(autocast(fn))` differentiates after `autocast` has returned. So the equation has a gradient rule of its own,
which differentiates the run as JAX would, and then fuses the casts of both passes.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, Var, jaxprs_in_params
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.sharding import AbstractMesh

from ..._core.gemm import gemm_p
from ..._core.primitive import Tangents, jvp_of
from ..._core.weight_op import matmul_p
from .casts import FusedCasts
from .chains import MOST_PARTS
from .merge import merged, with_gradients_apart
from .programs import Program, avals, expanded_body, free_variables, inputs_of, jaxpr_of, run, size_of, variables

fused_p = Primitive("fp8jax_fused")


def fused(function: Callable[[], Sequence[Any]]) -> list[Any]:
    """`function()`, with the elementwise work around our matmuls in their casts."""
    closed = jax.make_jaxpr(function)()
    closed = jax.make_jaxpr(lambda: run(closed, (), _our_body))()
    program = Program((), closed.jaxpr.eqns, closed.jaxpr.outvars, closed.jaxpr.constvars, closed.consts)
    last_use = {x: i for i, eqn in enumerate(program.eqns) for x in variables(eqn.invars)}
    last_use |= dict.fromkeys(variables(program.outvars), len(program.eqns))

    def equations() -> Iterator[JaxprEqn]:
        end = 0
        for (ends_run, _), group in itertools.groupby(program.eqns, lambda e: (_ends_run(e), _mesh_of(e))):
            eqns = list(group)
            end += len(eqns)
            if ends_run or not any(eqn.primitive is matmul_p for eqn in eqns):
                yield from eqns
                continue
            inputs, outputs = free_variables(eqns), [x for e in eqns for x in e.outvars if last_use.get(x, 0) >= end]
            params = {"jaxpr": merged(Program(inputs, eqns, outputs))}
            no_scope = source_info_util.new_source_info()
            yield eqns[0].replace(
                invars=[*inputs], outvars=outputs, primitive=fused_p, params=params, source_info=no_scope
            )

    return run(program._replace(eqns=list(equations())), ())


def _our_body(eqn: JaxprEqn) -> Any:
    is_our_jit = eqn.primitive.name == "jit" and eqn.params["name"] in ("fp8_matmul", "fp8_prepare")
    return eqn.params["jaxpr"] if is_our_jit or eqn.primitive is fused_p else None


def fusion_notes(eqn: JaxprEqn) -> dict[int, str]:
    """What the cast of each matmul's activation computes, and what it cannot. The keys identify their results."""
    program = Program.of(eqn.params["jaxpr"])
    matmuls = [inner for inner in program.eqns if inner.primitive is matmul_p]
    with eqn.ctx.manager:
        expanded = Program.traced(lambda *xs: run(program, xs), avals(program.invars), expanded_body)
    casts, gemms = FusedCasts(expanded), [inner for inner in expanded.eqns if inner.primitive is gemm_p]
    if len(gemms) != len(matmuls):  # A matmul is empty, or a `vmap` over its weight has expanded it.
        return {}
    return {id(of.outvars[0]): casts.notes.get(gemm.invars[0], "") for of, gemm in zip(matmuls, gemms, strict=True)}


def _mesh_of(eqn: JaxprEqn) -> AbstractMesh:
    with eqn.ctx.manager:
        return jax.sharding.get_abstract_mesh()


def _ends_run(eqn: JaxprEqn) -> bool:
    """Effects, loops, remat, a `custom_vjp` and a call with our matmuls in it all stay as they are."""
    inner = [inner for jaxpr in jaxprs_in_params(eqn.params) for inner in jaxpr.eqns]
    if eqn.effects or (inner and not eqn.primitive.name.startswith(("jit", "custom_jvp_call", "reduce", "scatter"))):
        return True
    return any(inner.primitive is matmul_p or _ends_run(inner) for inner in inner)


def _forward(*inputs: Array, jaxpr: ClosedJaxpr) -> list[Array]:
    return FusedCasts(Program.traced(lambda *xs: run(jaxpr, xs), inputs_of(jaxpr), expanded_body))(inputs)


class _Passes:
    """The forward and the backward pass, for the gradients of the `moving` inputs."""

    def __init__(self, jaxpr: ClosedJaxpr, moving: Sequence[bool], differentiable: Sequence[bool]) -> None:
        self.moving, self.differentiable = moving, differentiable
        self.types = list(itertools.compress(inputs_of(jaxpr), moving))

        def linearized(*inputs: Array) -> list[Array]:
            def of_moving(*values: Array) -> tuple[list[Array], list[Array]]:
                given = iter(values)
                outputs = run(jaxpr, [next(given) if moves else x for x, moves in zip(inputs, moving, strict=True)])
                return list(itertools.compress(outputs, differentiable)), outputs

            _, linear, outputs = jax.linearize(of_moving, *itertools.compress(inputs, moving), has_aux=True)
            residuals, self.linear = jax.tree.flatten(linear)
            return [*outputs, *residuals]

        count, program = len(differentiable), Program.traced(linearized, inputs_of(jaxpr), expanded_body)
        self.casts, self.outputs, residuals = (
            FusedCasts(program, count),
            program.outvars[:count],
            program.outvars[count:],
        )
        eqns = self._recomputed(program, residuals)
        made = {x for eqn in eqns for x in eqn.outvars}
        kept = dict.fromkeys([*free_variables(eqns), *(x for x in variables(residuals) if x not in made)])
        self.residuals = Program(list(kept), eqns, residuals)

    def _recomputed(self, program: Program, residuals: Sequence[Any]) -> list[JaxprEqn]:
        """The equations that make residuals from the inputs of the fused chains, so that only those inputs are kept."""
        graph, inputs = self.casts.graph, self.casts.chain_inputs

        def is_recomputed(x: Var) -> bool:
            return x in graph.leaves and x not in inputs and all(leaf.array in inputs for leaf in graph.leaves[x])

        # Only matrices are recomputed, not vectors. The smallest matrix is one part of a split input.
        smallest = min(map(size_of, inputs), default=0) // MOST_PARTS
        wanted, eqns = {x for x in variables(residuals) if is_recomputed(x) and size_of(x) >= smallest}, []
        for eqn in reversed(program.eqns):
            if wanted.intersection(eqn.outvars):
                eqns.append(eqn)
                matrices = (x for x in variables(eqn.invars) if size_of(x) == size_of(eqn.outvars[0]))
                wanted.update(filter(is_recomputed, matrices))
        return eqns[::-1]

    def forward(self, *primals: Any) -> tuple[list[Array], list[Array]]:
        results = self.casts([x.value for x in primals], [*self.outputs, *self.residuals.invars])
        return results[: len(self.outputs)], results[len(self.outputs) :]

    def backward(self, kept: list[Array], cotangents: Sequence[Any]) -> tuple[Array | None, ...]:
        # An output that the loss does not use must not take part: its zeros could meet an infinite derivative.
        cotangents = list(itertools.compress(cotangents, self.differentiable))
        is_given = [not isinstance(x, SymbolicZero) for x in cotangents]

        def transposed(*inputs: Array) -> Sequence[Array]:
            linear = jax.tree.unflatten(self.linear, run(self.residuals, inputs[: len(kept)]))
            pull = jax.linear_transpose(lambda *xs: list(itertools.compress(linear(*xs), is_given)), *self.types)
            return pull(list(inputs[len(kept) :]))

        inputs = [*kept, *itertools.compress(cotangents, is_given)]
        program = with_gradients_apart(Program.traced(transposed, map(jax.typeof, inputs), expanded_body))
        gradients = iter(FusedCasts(program)(inputs))
        return tuple(next(gradients) if moves else None for moves in self.moving)


def _jvp(primals: Sequence[Array], tangents: Tangents, *, jaxpr: ClosedJaxpr) -> tuple[list[Array], list[Any]]:
    program, moving = Program.of(jaxpr), [type(x) is not ad.Zero for x in tangents]
    reached = program.reached_from(moving, is_gradient=True)
    differentiable = [isinstance(x, Var) and x in reached for x in program.outvars]
    rule: Any = lambda *inputs: run(jaxpr, inputs)  # noqa: E731
    if any(eqn.primitive is matmul_p and eqn.outvars[0] in reached for eqn in program.eqns):
        passes, rule = _Passes(jaxpr, moving, differentiable), jax.custom_vjp(functools.partial(_forward, jaxpr=jaxpr))
        rule.defvjp(passes.forward, passes.backward, symbolic_zeros=True)
    outputs, tangents = jvp_of(rule, primals, tangents)
    pairs = zip(tangents, outputs, differentiable, strict=True)
    return outputs, [x if moves else ad.Zero(jax.typeof(of).to_tangent_aval()) for x, of, moves in pairs]


def _batch(axis: Any, inputs: Sequence[Array], axes: Sequence[int | None], *, jaxpr: ClosedJaxpr) -> tuple[list, list]:
    program = Program.of(jaxpr)
    reached = program.reached_from([place is not None for place in axes])
    out_axes = [0 if isinstance(x, Var) and x in reached else None for x in program.outvars]
    if not reached:
        return fused_p.bind(*inputs, jaxpr=jaxpr), out_axes
    mapped = jax.vmap(lambda *xs: run(jaxpr, xs), tuple(axes), out_axes, spmd_axis_name=axis.spmd_name)
    return fused_p.bind(*inputs, jaxpr=jax.make_jaxpr(mapped)(*inputs)), out_axes


def _without_unused(used: list[bool], *rest: object) -> tuple[list[bool], JaxprEqn | None]:
    eqn = next(item for item in rest if isinstance(item, JaxprEqn))  # JAX 0.12 passes more than the equation.
    if all(used) or not any(used):
        return [any(used)] * len(eqn.invars), eqn if any(used) else None
    program = Program.of(eqn.params["jaxpr"])
    program = program._replace(outvars=list(itertools.compress(program.outvars, used))).needed()
    read = {*free_variables(program.eqns), *variables(program.outvars)}
    is_read = [x in read for x in program.invars]
    program = program._replace(invars=list(itertools.compress(program.invars, is_read)))
    with eqn.ctx.manager:
        jaxpr = jaxpr_of(lambda *xs: run(program, xs), avals(program.invars))
    invars, outvars = list(itertools.compress(eqn.invars, is_read)), list(itertools.compress(eqn.outvars, used))
    return is_read, eqn.replace(invars=invars, outvars=outvars, params={"jaxpr": jaxpr})


fused_p.multiple_results = True
fused_p.def_impl(_forward)
fused_p.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
mlir.register_lowering(fused_p, mlir.lower_fun(_forward, multiple_results=True))
ad.primitive_jvps[fused_p] = _jvp
batching.fancy_primitive_batchers[fused_p] = _batch
partial_eval.dce_rules[fused_p] = _without_unused
