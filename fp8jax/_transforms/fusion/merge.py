"""Makes one GEMM of the matmuls that share an activation, such as a gate and an up, where that is faster."""

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from pallas_kernels import cost
from pallas_kernels.cost import Work
from pallas_kernels.plans import TILE

from ..._core.gemm import gemm_p
from ..._core.weight_op import Arguments, matmul_p
from ..._gpus.speedup import gains_from_fp8, layer_work
from ..._quant.operand import Operand
from ..._sharding.layout import flat, spec_of
from ..interpreter import bind, evaluate
from .chains import MOST_PARTS
from .graph import Graph
from .programs import Program, avals, plain_body, run, variables


def merged(program: Program) -> ClosedJaxpr:
    """`program` as a jaxpr. Slices that take equal windows of a product become a `split`, which a cast can read."""
    matmuls, groups = [eqn for eqn in program.eqns if eqn.primitive is matmul_p], collections.defaultdict(list)
    for index, eqn in enumerate(matmuls):
        groups[_key(eqn) or index].append(index)
    replaced: dict[int, JaxprEqn | None] = {}
    for group in _that_pay(program, matmuls, [group for group in groups.values() if len(group) > 1]):
        eqns = [matmuls[index] for index in group]
        invars, outvars = [x for eqn in eqns for x in eqn.invars], [eqn.outvars[0] for eqn in eqns]
        replaced |= dict.fromkeys(map(id, eqns))
        replaced[id(eqns[0])] = eqns[0].replace(invars=invars, outvars=outvars)
    products, splits = {eqn.outvars[0] for eqn in matmuls}, dict[Hashable, Sequence[Array]]()

    def rule(_: int, eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
        if eqn.primitive is matmul_p and len(eqn.outvars) > 1:
            return _one_matmul(eqn, operands)
        if eqn.primitive.name == "slice" and eqn.invars[0] in products and (window := _window(eqn)):
            axis, index, count = window
            if (key := (eqn.invars[0], axis, count)) not in splits:
                splits[key] = jnp.split(operands[0], count, axis)
            return [splits[key][index]]
        return bind(eqn, operands)

    eqns = [kept for eqn in program.eqns if (kept := replaced.get(id(eqn), eqn))]
    ordered = program._replace(eqns=eqns).in_order()
    with program.eqns[0].ctx.manager:
        return jax.make_jaxpr(lambda *xs: evaluate(ordered, xs, rule))(*avals(program.invars))  # type: ignore[arg-type]


def with_gradients_apart(program: Program) -> Program:
    """Gives each weight of a stack its own wgrad GEMM, so that its gradient need not be copied out of the stack's."""
    readers = collections.Counter(variables([*(x for eqn in program.eqns for x in eqn.invars), *program.outvars]))
    gemms = {eqn.outvars[0]: eqn for eqn in program.eqns if eqn.primitive is gemm_p and readers[eqn.outvars[0]] == 1}

    def equations(eqn: JaxprEqn) -> list[JaxprEqn]:
        gemm = gemms.get(eqn.invars[0]) if eqn.primitive.name == "split" else None  # type: ignore[arg-type]
        if gemm is None or set(eqn.params["sizes"]) != {1} or gemm.params["batch_rank"]:
            return [eqn]
        op, count = gemm.params["op"], len(eqn.outvars)
        if op.name != "wgrad" or not op.quantizes or eqn.params["axis"] != len(op.matrices[2].rows.shape):
            return [eqn]
        op = dataclasses.replace(op, shape=(*op.shape[:2], op.shape[2] // count))
        ops = (dataclasses.replace(op, part=part) for part in range(count))
        return [
            gemm.replace(outvars=[x], params=gemm.params | {"op": op}) for x, op in zip(eqn.outvars, ops, strict=True)
        ]

    return program._replace(eqns=[new for eqn in program.eqns for new in equations(eqn)]).needed()


def _arguments(eqn: JaxprEqn) -> Any:
    return jax.tree.unflatten(eqn.params["tree"], eqn.invars)


def _key(eqn: JaxprEqn) -> Hashable:
    """Equal for matmuls that read the same FP8 copy, and whose weights are not cast yet and are laid out alike."""
    args, op = _arguments(eqn), eqn.params["op"]
    if args.x.rowwise is None or args.x.is_constant or op.batch_rank or len(jax.tree.leaves(args.weights)) > 1:
        return None
    w = args.weights[0].value.aval
    return args.x.rowwise.data, op, eqn.params["tree"], w.dtype, w.ndim, spec_of(w)


def _that_pay(program: Program, matmuls: list[JaxprEqn], groups: list[list[int]]) -> list[list[int]]:
    @functools.cache
    def sinks() -> list[frozenset[int]]:
        """Of each matmul's result. Activations are calls, which are opened to see where their operands go."""
        closed = jax.make_jaxpr(lambda *xs: run(program, xs, plain_body))(*avals(program.invars)).jaxpr
        graph = Graph(Program(closed.invars, closed.eqns, closed.outvars), closed.outvars)
        return [graph.sinks[eqn.outvars[0]] for eqn in closed.eqns if eqn.primitive is matmul_p]

    def pays(group: list[int]) -> bool:
        eqns = [matmuls[index] for index in group]
        weights, op = [_arguments(eqn).weights[0].value.aval for eqn in eqns], eqns[0].params["op"]
        k, recipe = math.prod(weights[0].shape[: op.k_rank]), op.settings[0].recipe
        m, widths = _arguments(eqns[0]).x.value.aval.size // max(k, 1), [w.size // max(k, 1) for w in weights]
        is_stack = _is_stack(weights)
        if any(n % TILE or not gains_from_fp8(m, k, n) for n in widths):
            return False
        if not is_stack and flat(spec_of(weights[0])[op.k_rank :]):
            return False
        of_weights = program._replace(outvars=[_arguments(eqn).weights[0].value for eqn in eqns]).needed()
        if any(eqn.primitive is matmul_p for eqn in of_weights.eqns):  # It may be scaled by another's result.
            return False
        is_gated = is_stack and len({sinks()[index] for index in group}) == 1 and len(sinks()[group[0]]) == 1
        n = sum(widths)
        # Apart, each matmul writes a gradient of the activation, and a gated pair's two casts read the same inputs.
        apart = [work for width in widths for work in layer_work(recipe, m, k, width, shares=(0, 1, 1))]
        apart.append(Work(kind="xla", bytes=4 * m * k * (len(group) - 1) + 2 * m * n * is_gated))
        # Together, XLA copies what no cast can read in place: the results, their gradients and the weights.
        copied = 8 * m * n * (not is_gated) + 8 * k * n * (not is_stack)
        together = [*layer_work(recipe, m, k, n, shares=(0, 1, 1)), Work(kind="xla", bytes=copied)]
        return cost.total_seconds(together) < cost.total_seconds(apart)

    with program.eqns[0].ctx.manager:
        return list(filter(pays, groups))


def _is_stack(weights: Sequence[Any]) -> bool:
    return len({w.shape for w in weights}) == 1 and len(weights) <= MOST_PARTS


def _one_matmul(eqn: JaxprEqn, operands: list[Array]) -> list[Array]:
    """The results of the matmuls whose operands follow each other in `operands`."""
    op, count = eqn.params["op"], len(operands) // len(eqn.outvars)
    each = [jax.tree.unflatten(eqn.params["tree"], operands[i : i + count]) for i in range(0, len(operands), count)]
    weights, states = [args.weights[0].value for args in each], [args.states[0] for args in each]
    shapes, rank = [var.aval.shape for var in eqn.outvars], each[0].x.value.ndim - op.k_rank  # type: ignore[attr-defined]
    if is_stack := _is_stack(weights):
        weights, out = (
            [w.reshape(*w.shape[: op.k_rank], 1, *w.shape[op.k_rank :]) for w in weights],
            (*op.out[:rank], (), *op.out[rank:]),
        )
    else:  # Interleaved, so that Auto axes can still split each weight's heads without moving them.
        groups = math.gcd(*(math.prod(w.shape[op.k_rank :]) // TILE for w in weights))
        weights, out = [w.reshape(*w.shape[: op.k_rank], groups, -1) for w in weights], (*op.out[:rank], (), ())
    axis = 0 if is_stack else 1
    joined = Operand.of(jnp.concatenate(weights, op.k_rank + axis))
    y = dataclasses.replace(op, out=out)(Arguments(x=each[0].x, weights=(joined,), states=(_shared(states),)))
    parts = lax.split(y, [w.shape[op.k_rank + axis] for w in weights], rank + axis)
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def _shared(states: list[Array]) -> Array | None:
    """The larger history of each tensor. Every state gets the tally of the merged matmul."""
    if states[0] is None:
        return None
    largest = lax.stop_gradient(functools.reduce(jnp.maximum, states))
    return sum((state - lax.stop_gradient(state) for state in states), largest)


def _window(eqn: Any) -> tuple[int, int, int] | None:
    """The axis, the index and the number of windows, if the slice takes one of two or three equal ones."""
    whole, part = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
    axes = [i for i in range(len(whole)) if whole[i] != part[i]]
    if len(axes) != 1 or set(eqn.params["strides"] or (1,)) != {1} or not part[axes[0]]:
        return None
    (count, rest), (index, offset) = (divmod(x[axes[0]], part[axes[0]]) for x in (whole, eqn.params["start_indices"]))
    return None if rest or offset or count > MOST_PARTS else (axes[0], index, count)
