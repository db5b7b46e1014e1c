"""One walk over a jaxpr and all that it calls, which finds where each value came from."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params, primitives

from .._core.gemm import gemm_p
from .._core.weight_op import matmul_p

Product = tuple[int, frozenset[str]]
"""A matmul by a weight: the identity of its equation, which layers may share, and the weight's paths."""


class Origin(NamedTuple):
    """Where a value came from: weights alone, data, or neither, which makes it a constant."""

    paths: frozenset[str] = frozenset()  # of those weights
    is_data: bool = False
    is_computed: bool = False  # It is not a weight as it is stored, nor one layer of a stack of them.
    is_stored: bool = False  # It is data as it was passed in or closed over, at most moved and cast.
    is_one_hot: bool = False  # It holds the zeros and ones of a test for equality.
    products: frozenset[Product] = frozenset()  # It was made from their results, element by element.
    is_exponential: bool = False  # The last such step was `exp`.


CONSTANT, DATA, STORED = Origin(), Origin(is_data=True), Origin(is_data=True, is_stored=True)

MOVES = {"reshape", "squeeze", "broadcast_in_dim", "slice", "dynamic_slice", "split", "unstack", "rev", "gather"}
MOVES |= {"transpose", "concatenate", "stack", "copy", "stop_gradient"}
"""The primitives that only move elements, so that a cast gives the same before them as after."""

_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "shard_map": "jaxpr", "scan": "jaxpr", "fp8jax_fused": "jaxpr"}
_CALLS |= dict.fromkeys(("call", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr")
_PAIRWISE = ("optimization_barrier", "device_put", "pvary", "psum", "psum_invariant", "shard_alike")
_KEEP_VALUES = ("copy", "name", "reshard", "sharding_constraint")
_PARTS = ("slice", "dynamic_slice", "split", "unstack", "concatenate", "stack", "pad", "all_gather")
_RANKS = ("top_k", "approx_top_k", "sort", "argmax", "argmin")


def is_plain_matmul(eqn: JaxprEqn) -> bool:
    plain = primitives.dot_general_p, primitives.conv_general_dilated_p
    return eqn.primitive in plain or eqn.primitive.name == "ragged_dot_general"


def product_of(eqn: JaxprEqn, inputs: Sequence[Origin]) -> Product:
    return id(eqn), inputs[0].paths | inputs[1].paths


def is_ours(eqn: JaxprEqn) -> bool:
    return eqn.primitive in (matmul_p, gemm_p)


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """A jaxpr, as one equation calls it."""

    jaxpr: Any
    inputs: tuple[Origin, ...]
    visits: list["Visit"]
    outputs: list[Origin]

    def all_visits(self) -> Iterator["Visit"]:
        for visit in self.visits:
            yield visit
            for body in visit.bodies.values():
                yield from body.all_visits()


class Visit(NamedTuple):
    eqn: JaxprEqn
    inputs: list[Origin]
    bodies: dict[Any, Body]  # by the name of the parameter that holds each, or by the index of a branch
    sealed: str | None = None  # the kind of equation, if its bodies cannot be rewritten


class Walker:
    """With `merges`, a product of two weights is a weight, as where LoRA's factors are added to a kernel."""

    def __init__(self, merges: bool) -> None:
        self.tables: set[str] = set()  # the weights that are indexed by data, as an embedding is
        self.caches: set[str] = set()  # the weights into which data is written
        self.ranked: set[Product] = set()  # The largest entries of their results are looked for.
        self.softmaxed: set[Product] = set()
        self.hidden: set[Product] = set()  # Their results go on to another weight.
        self._merges = merges
        self._walked: dict[tuple[int, tuple[Origin, ...]], Body] = {}

    def walk(self, jaxpr: Any, inputs: Iterable[Origin]) -> Body:
        key = id(jaxpr), tuple(inputs)
        if key not in self._walked:
            self._walked[key] = self._walk(jaxpr, key[1])
        return self._walked[key]

    def _walk(self, jaxpr: Any, inputs: tuple[Origin, ...]) -> Body:
        # An array that the function closes over may be its input, so it counts as data. A single number does not.
        origins = {var: STORED if _size(var) > 1 else CONSTANT for var in jaxpr.constvars}
        origins |= zip(jaxpr.invars, inputs, strict=True)

        def read(atoms: Sequence[Any]) -> list[Origin]:
            return [origins[x] if not isinstance(x, Literal) else STORED if _size(x) > 1 else CONSTANT for x in atoms]

        visits = []
        for eqn in jaxpr.eqns:
            visit, outputs = self._visit(eqn, read(eqn.invars))
            visits.append(visit)
            origins |= zip(eqn.outvars, outputs, strict=True)
        return Body(jaxpr, inputs, visits, read(jaxpr.outvars))

    def _visit(self, eqn: JaxprEqn, inputs: list[Origin]) -> tuple[Visit, list[Origin]]:
        name, params = eqn.primitive.name, eqn.params
        if name == "cond":
            branches = {i: self.walk(branch, inputs[1:]) for i, branch in enumerate(params["branches"])}
            outputs = zip(*(body.outputs for body in branches.values()), strict=True)
            return Visit(eqn, inputs, branches), list(map(_joined, outputs))
        if name == "while":
            start, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            body = self._loop(params["body_jaxpr"], inputs[start:], range(end - start, len(inputs) - start))
            carry = list(body.inputs[end - start :])
            test = self.walk(params["cond_jaxpr"], inputs[:start] + carry)
            return Visit(eqn, inputs, {"cond_jaxpr": test, "body_jaxpr": body}), carry
        if _CALLS.get(name) in params:
            body = self._loop(params[_CALLS[name]], inputs, carry_of(eqn))
            sealed = "a custom_vjp" if name == "custom_vjp_call" else None
            return Visit(eqn, inputs, {_CALLS[name]: body}, sealed), body.outputs
        inner = {i: self.walk(jaxpr, [DATA] * len(jaxpr.invars)) for i, jaxpr in enumerate(jaxprs_in_params(params))}
        sealed = "a Pallas kernel" if name in ("pallas_call", "mpmd_map", "core_map") else name
        return Visit(eqn, inputs, inner, sealed if inner else None), self._outputs(eqn, inputs)

    def _loop(self, jaxpr: Any, inputs: list[Origin], carry: range) -> Body:
        """Walks a loop's body until the origins of its carry, which comes first among the outputs, stop changing."""
        while True:
            body = self.walk(jaxpr, inputs)
            again = list(inputs)
            for place, output in zip(carry, body.outputs, strict=False):
                again[place] = _joined((inputs[place], output))
            if again == inputs:
                return body
            inputs = again

    def _outputs(self, eqn: JaxprEqn, inputs: list[Origin]) -> list[Origin]:
        name = eqn.primitive.name
        if (name in (*_PAIRWISE, *_KEEP_VALUES) or _unstacks(eqn)) and len(inputs) == len(eqn.outvars):
            return inputs
        if name == "dynamic_slice" and _long_axes(eqn.outvars[0]) > 1:  # one layer's matrix, out of a stack
            return inputs[:1]
        if name in ("gather", "dynamic_slice") and _joined(inputs[1:]).is_data:
            self.tables |= inputs[0].paths
        if name in ("dynamic_update_slice", "scatter") and inputs[1 if name != "scatter" else 2].is_data:
            self.caches |= inputs[0].paths
        marks = self._marks(eqn, inputs)
        operands = list(zip(inputs, eqn.invars, strict=True))
        if name in ("mul", "div") and any(of.paths and _long_axes(x) > 1 for of, x in operands):
            inputs = [of for of, x in operands if _size(x) > 1]  # A matrix is scaled by one number.
        origin = _joined(inputs)
        if (is_plain_matmul(eqn) or is_ours(eqn)) and not (self._merges and all(of.paths for of in inputs[:2])):
            origin = DATA if origin.paths else origin
        marked = marks._replace(paths=origin.paths, is_data=origin.is_data, is_computed=bool(origin.paths))
        return [marked] * len(eqn.outvars)

    def _marks(self, eqn: JaxprEqn, inputs: list[Origin]) -> Origin:
        """What is known of the results beyond their source. It also notes what the equation does to products."""
        name = eqn.primitive.name
        if not (inputs and eqn.outvars):
            return CONSTANT
        first, size = inputs[0], _size(eqn.outvars[0])
        if is_plain_matmul(eqn) or is_ours(eqn):
            if any(origin.paths for origin in inputs):
                self.hidden.update(*(origin.products for origin in inputs))
            is_product = is_plain_matmul(eqn) and bool(first.paths) != bool(inputs[1].paths)
            return Origin(products=frozenset([product_of(eqn, inputs)])) if is_product else CONSTANT
        if name in _RANKS or (name == "reduce_sum" and first.is_exponential):
            (self.ranked if name in _RANKS else self.softmaxed).update(first.products)
            return CONSTANT
        whole = [of for of, x in zip(inputs, eqn.invars, strict=True) if _size(x) == size or name in _PARTS]
        if name in MOVES or name == "convert_element_type":
            return first._replace(products=_joined(whole).products)
        if name == "select_n":  # A mask does not hide a softmax, and `where(a == b, 1, 0)` is one-hot.
            chosen = _joined(inputs[1:])
            is_exponential = any(origin.is_exponential for origin in inputs[1:])
            is_one_hot = first.is_one_hot and not (chosen.is_data or chosen.paths)
            return Origin(is_one_hot=is_one_hot, products=chosen.products, is_exponential=is_exponential)
        products = _joined(origin for origin in whole if not origin.is_exponential).products
        return Origin(is_one_hot=name == "eq", products=products, is_exponential=name in ("exp", "exp2"))


def carry_of(eqn: JaxprEqn) -> range:
    """The places of a scan's carry among its operands."""
    if eqn.primitive.name != "scan":
        return range(0)
    params = eqn.params
    before, length = (
        map(len, params["ft_in"].unpack()[:2]) if "ft_in" in params else (params["num_consts"], params["num_carry"])
    )
    return range(before, before + length)


def _unstacks(eqn: JaxprEqn) -> bool:
    """Whether it moves one axis of a stack of matrices to the front, as Flax does before a scan."""
    rest = list(eqn.params["permutation"][1:]) if eqn.primitive.name == "transpose" else []
    return len(rest) > 1 and rest == sorted(rest)


def _joined(origins: Iterable[Origin]) -> Origin:
    distinct = set(origins)
    if len(distinct) == 1:
        return distinct.pop()
    products = frozenset[Product]().union(*(origin.products for origin in distinct))
    if any(origin.is_data for origin in distinct):
        return Origin(is_data=True, products=products)
    paths = frozenset[str]().union(*(origin.paths for origin in distinct))
    return Origin(paths=paths, is_computed=any(origin.is_computed for origin in distinct), products=products)


def _size(atom: Any) -> int:
    return math.prod(getattr(atom.aval, "shape", ()))


def _long_axes(atom: Any) -> int:
    return sum(size > 1 for size in getattr(atom.aval, "shape", ()))
