"""Running a jaxpr's equation again, for the transforms that rewrite one."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn


@contextlib.contextmanager
def in_place_of(eqn: JaxprEqn) -> Iterator[None]:
    """What is traced inside it has the equation's source line, named scope and mesh."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=names), eqn.ctx.manager:
        yield


def bind(eqn: JaxprEqn, operands: Sequence[Any], **changed: Any) -> list[Any]:
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changed))
    return list(results) if eqn.primitive.multiple_results else [results]
