"""Equations in a flat list, which is the form that the other modules here read."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var
from jax.interpreters import partial_eval

from ..._core.weight_op import matmul_p
from ..interpreter import bind, evaluate, open_jaxpr


class Program(NamedTuple):
    """It stands for a jaxpr in `evaluate`."""

    invars: Sequence[Var]
    eqns: Sequence[JaxprEqn]
    outvars: Sequence[Any]
    constvars: Sequence[Var] = ()
    consts: Sequence[Any] = ()

    @classmethod
    def of(cls, closed: ClosedJaxpr) -> "Program":
        """Without the equations that no output needs."""
        jaxpr = closed.jaxpr
        live = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]
        return cls(live.invars, live.eqns, live.outvars, live.constvars, closed.consts)

    @classmethod
    def traced(cls, function: Callable[..., Sequence[Any]], inputs: Iterable[Any], opens: "Opens") -> "Program":
        """`function` of those types, with the body of each call that `opens` gives in place of the call."""
        closed = jaxpr_of(function, inputs)
        return cls.of(jaxpr_of(lambda *xs: run(closed, xs, opens), closed.in_avals))

    def reached_from(self, given: Sequence[bool], is_gradient: bool = False) -> set[Var]:
        """The variables that depend on those inputs."""
        reached = {x for x, is_given in zip(self.invars, given, strict=True) if is_given}
        for eqn in self.eqns:
            is_stopped = is_gradient and eqn.primitive.name == "stop_gradient"
            if not is_stopped and reached.intersection(variables(eqn.invars)):
                reached.update(x for x in eqn.outvars if not is_gradient or is_inexact(x))
        return reached

    def needed(self) -> "Program":
        """Without the equations that no output needs. None of them may have an effect."""
        wanted, eqns = set(variables(self.outvars)), []
        for eqn in reversed(self.eqns):
            if wanted.intersection(eqn.outvars):
                eqns.append(eqn)
                wanted.update(variables(eqn.invars))
        return self._replace(eqns=eqns[::-1])

    def in_order(self) -> "Program":
        """Moves an equation up wherever an earlier one needs its result."""
        makers, done, eqns = {x: eqn for eqn in self.eqns for x in eqn.outvars}, set[int](), []
        waiting = list(reversed(self.eqns))
        while waiting:
            missing = [makers[x] for x in variables(waiting[-1].invars) if x in makers and id(makers[x]) not in done]
            if missing:
                waiting += missing
            elif id(eqn := waiting.pop()) not in done:
                done.add(id(eqn))
                eqns.append(eqn)
        return self._replace(eqns=eqns)


Opens = Callable[[JaxprEqn], Any]


def jaxpr_of(function: Callable[..., Any], inputs: Iterable[Any]) -> ClosedJaxpr:
    """It also works for the equations of a `shard_map` that is no longer being traced."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.make_jaxpr(function, axis_env=[(axis, mesh.shape[axis]) for axis in mesh.manual_axes])(*inputs)


def run(jaxpr: Any, inputs: Sequence[Any], opens: Opens = lambda _: None) -> list[Any]:
    def rule(_: int, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
        body = opens(eqn)
        return bind(eqn, operands) if body is None else evaluate(body, operands, rule)

    return evaluate(jaxpr, inputs, rule)


def plain_body(eqn: JaxprEqn) -> Any:
    """Of a call on floats that gives no shardings. Opening a call drops its own gradient rule."""
    name, params = eqn.primitive.name, eqn.params
    if not any(map(is_inexact, eqn.invars)):
        return None
    if name == "jit":
        shardings = *params["in_shardings"], *params["out_shardings"]
        return None if any(isinstance(x, jax.sharding.Sharding) for x in shardings) else params["jaxpr"]
    return params["call_jaxpr"] if name in ("custom_jvp_call", "custom_vjp_call") else None


def expanded_body(eqn: JaxprEqn) -> Any:
    """The same, and for a matmul of ours its casts and its GEMM."""
    if eqn.primitive is not matmul_p:
        return plain_body(eqn)
    return jax.make_jaxpr(lambda *xs: [matmul_p.impl(*xs, **eqn.params)])(*avals(eqn.invars))


def variables(atoms: Iterable[Any]) -> list[Var]:
    return [x for x in atoms if not isinstance(x, Literal)]


def avals(atoms: Iterable[Any]) -> list[Any]:
    return [x.aval for x in atoms]


def inputs_of(jaxpr: Any) -> list[Any]:
    return avals(open_jaxpr(jaxpr).invars)


def size_of(atom: Any) -> int:
    return math.prod(atom.aval.shape)


def is_inexact(atom: Any) -> bool:
    return hasattr(atom.aval, "dtype") and jax.dtypes.issubdtype(atom.aval.dtype, jnp.inexact)


def free_variables(eqns: Collection[JaxprEqn]) -> list[Var]:
    made = {x for eqn in eqns for x in eqn.outvars}
    return [x for x in dict.fromkeys(x for eqn in eqns for x in variables(eqn.invars)) if x not in made]
