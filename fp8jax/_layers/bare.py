"""Finding the products that conversion cannot reach, such as a bare `@`, by reading a module's bytecode."""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

_PRODUCTS = {
    *("dot", "matmul", "einsum", "tensordot", "inner", "matvec", "vecmat", "multi_dot", "batch_matmul"),
    *("dot_general", "ragged_dot", "ragged_dot_general", "scaled_dot_general", "dot_product_attention"),
    *("conv_general_dilated", "conv_general_dilated_local", "conv_transpose", "conv_with_general_padding"),
}
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")
_LIBRARIES = ("jax", "flax", "fp8jax")

ATTENTION = "attention scores stay in 16 or 32 bits"


def why_left_alone(module: Any, methods: Iterable[Any], matrices: Sequence[str]) -> str | None:
    """What to report of a module that is no stock layer, and has the parameters `matrices`. None if nothing."""
    if products := bare_products(methods):
        return products
    if type(module).__module__.startswith("flax.nnx.bridge"):
        return "wraps a module of Flax's other API, which needs that API's own convert"
    if matrices and _package(type(module)) not in _LIBRARIES:
        return f"holds {', '.join(matrices)} outside any stock layer"
    return None


def bare_products(methods: Iterable[Any]) -> str | None:
    found = [
        f"{method.__name__} multiplies with a bare {' and '.join(products)}"
        for method in map(inspect.unwrap, methods)
        if isinstance(method, FunctionType) and (products := _products(method))
    ]
    return "; ".join(dict.fromkeys(found)) or None


def calls_super(method: Any) -> bool:
    code = getattr(inspect.unwrap(method), "__code__", None)
    return code is not None and {"super", code.co_name} <= set(code.co_names)


@functools.lru_cache(maxsize=4096)
def _products(method: FunctionType) -> tuple[str, ...]:
    """The products in `method`, and in the user's own global functions that it calls."""
    found, reached = [], [method]
    for function in reached:
        for before, instruction in _instructions(function.__code__):
            name = instruction.argval
            if instruction.opname == "BINARY_OP" and instruction.argrepr.startswith("@"):
                found.append("@")
            elif instruction.opname in _LOADS:
                is_global = instruction.opname == "LOAD_GLOBAL"
                owner = instruction if is_global else before
                source = function.__globals__.get(owner.argval) if owner.opname == "LOAD_GLOBAL" else None
                # `self.einsum` is a sublayer with a row of its own.
                if name in _PRODUCTS and _package(source) != "fp8jax" and (is_global or before.argval != "self"):
                    found.append(name)
                helper = inspect.unwrap(source) if is_global and callable(source) else None
                if isinstance(helper, FunctionType) and _package(helper) not in _LIBRARIES and helper not in reached:
                    reached.append(helper)
    return tuple(dict.fromkeys(found))


def _instructions(code: CodeType) -> Iterator[tuple[dis.Instruction, dis.Instruction]]:
    """Each instruction after the one before it, in `code` and in the functions that it defines."""
    yield from itertools.pairwise(dis.get_instructions(code))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _package(thing: Any) -> str:
    name = thing.__name__ if inspect.ismodule(thing) else getattr(thing, "__module__", None)
    return str(name).partition(".")[0]
