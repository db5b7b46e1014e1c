"""Following a value that is added to a total back to the equation that makes it.

A weight's gradient may pass through a barrier, a change of its type, or a loop that adds more to it. None of those
keeps its GEMM from adding it to the total.
"""

import collections
from collections.abc import Collection, Mapping
from typing import Any

from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from .._sharding.layout import only_over, spec_of, type_of
from .._sharding.meshes import mesh_of, reshard, varying_alike


def addends_of(jaxpr: Jaxpr, dtypes: Mapping[int, object]) -> dict[Var, int]:
    """The variables that can be added in place of each output, which has a total of that dtype."""
    uses = _uses(jaxpr)
    outputs = {jaxpr.outvars[i]: i for i in dtypes if not isinstance(jaxpr.outvars[i], Literal)}
    addends: dict = {x: i for x, i in outputs.items() if uses[x] == 1}
    for eqn in reversed(jaxpr.eqns):
        for index, x in enumerate(eqn.outvars):
            source = source_of(eqn, index) if x in addends and x.aval.dtype == dtypes[addends[x]] else None  # type: ignore[attr-defined]
            if source is not None and not isinstance(eqn.invars[source], Literal) and uses[eqn.invars[source]] == 1:
                addends[eqn.invars[source]] = addends[x]
    return addends


def source_of(eqn: JaxprEqn, index: int) -> int | None:
    """The operand that this result equals, but for what a loop adds to it."""
    name, sizes = eqn.primitive.name, mesh_of(eqn.outvars[index].aval).shape
    split = [axis for axis, size in sizes.items() if size > 1]
    if name == "optimization_barrier":
        return index
    if name == "psum_invariant" and len(eqn.invars) == 1 and all(sizes.get(axis) == 1 for axis in eqn.params["axes"]):
        return 0
    if name == "reshard":
        types: list[Any] = [eqn.invars[0].aval, eqn.outvars[0].aval]
        return 0 if len({only_over(split, spec_of(of)) for of in types}) == 1 else None
    if name == "while" and _sum_in(eqn, index) is not None:
        return len(eqn.invars) - len(eqn.outvars) + index
    return None


def body_of_addends(loop: JaxprEqn, indices: Collection[int]) -> ClosedJaxpr:
    """The loop's body, which for these carries gives only what it adds to them."""
    body, sums = loop.params["body_jaxpr"], {index: _sum_in(loop, index) for index in indices}
    outvars = [sums[i].invars[1] if i in sums else x for i, x in enumerate(body.jaxpr.outvars)]  # type: ignore[union-attr]
    eqns = [eqn for eqn in body.jaxpr.eqns if not any(eqn is added for added in sums.values())]
    return ClosedJaxpr(body.jaxpr.replace(outvars=outvars, eqns=eqns), body.consts)


def typed_like(stack: Array, like: Any) -> Array:
    """`like` is such a stack, or one entry. Its type may differ from the stack's over mesh axes of one device."""
    mesh, spec = mesh_of(like), spec_of(like)
    stack = varying_alike(reshard(stack, mesh, ((),) * (stack.ndim - len(spec)) + spec), like)
    surplus = type_of(stack).manual_axis_type.varying - type_of(like).manual_axis_type.varying
    axes = tuple(axis for axis in mesh.axis_names if axis in surplus and mesh.shape[axis] == 1)
    return lax.psum(stack, axes) if axes else stack


def _sum_in(loop: JaxprEqn, index: int) -> JaxprEqn | None:
    """The equation that adds to this carry, if nothing else in the loop reads the carry or the sum."""
    test, body, place = loop.params["cond_jaxpr"].jaxpr, loop.params["body_jaxpr"].jaxpr, index - len(loop.outvars)
    if test.outvars[0].aval.shape:  # Under vmap, some examples stop before others.
        return None
    before, after, uses = body.invars[place], body.outvars[index], _uses(body)
    if isinstance(after, Literal) or (uses[before], uses[after], _uses(test)[test.invars[place]]) != (1, 1, 0):
        return None
    (eqn,) = [eqn for eqn in body.eqns if after in eqn.outvars] or [None]
    is_sum = eqn is not None and eqn.primitive.name == "add" and eqn.invars[0] is before
    return eqn if is_sum and eqn.invars[1].aval == before.aval else None


def _uses(jaxpr: Jaxpr) -> collections.Counter:
    atoms = (*jaxpr.outvars, *(x for eqn in jaxpr.eqns for x in eqn.invars))
    return collections.Counter(x for x in atoms if not isinstance(x, Literal))
