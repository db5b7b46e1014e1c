"""Tracing a function whose arguments hold arrays, leaves that are not arrays, and NNX objects."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
from jax.tree_util import GetAttrKey, KeyPath


class Traced:
    """The jaxpr of `function(*arguments)`. Only arrays are traced, and each is known by its path in its argument."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self._nnx = cast(Any, sys.modules.get("flax.nnx"))  # There are no NNX objects before it is imported.
        held, tree = jax.tree.flatten_with_path(list(arguments), is_leaf=self._is_object)
        places = [i for i, (_, leaf) in enumerate(held) if self._is_object(leaf)]
        self._objects = [held[i][1] for i in places]
        # One split for all, so that what the objects share stays shared.
        graph, state = self._nnx.split(self._objects) if places else (None, {})
        in_state, state_tree = jax.tree.flatten_with_path(state)
        leaves = held + [((*held[places[path[0].key]][0], *path[1:]), leaf) for path, leaf in in_state]  # type: ignore[attr-defined]
        traced = [i for i, (_, leaf) in enumerate(leaves) if is_array(leaf) and i not in places]
        self.arrays = [leaves[i][1] for i in traced]
        self.positions: list[int] = [leaves[i][0][0].idx for i in traced]  # type: ignore[attr-defined]
        self.paths = [_name(leaves[i][0][1:]) for i in traced]

        def call(*arrays: Any) -> list[Any]:
            given = dict(zip(traced, arrays, strict=True))
            values = [given.get(i, leaf) for i, (_, leaf) in enumerate(leaves)]
            before = values[len(held) :]
            objects = self._nnx.merge(graph, jax.tree.unflatten(state_tree, before)) if places else []
            for place, merged in zip(places, objects, strict=True):
                values[place] = merged
            result = function(*jax.tree.unflatten(tree, values[: len(held)]))
            outputs, self._out_tree = jax.tree.flatten((result, self._changed(objects, before)))
            self._outputs = [_TRACED if isinstance(leaf, jax.Array) else leaf for leaf in outputs]
            return [leaf for leaf in outputs if isinstance(leaf, jax.Array)]

        self.jaxpr = jax.make_jaxpr(call)(*self.arrays)

    def result(self, outputs: Sequence[Any]) -> Any:
        """The function's result, from the jaxpr's. What it changed in NNX objects, such as an RNG's count, is kept."""
        arrays = iter(outputs)
        leaves = [next(arrays) if leaf is _TRACED else leaf for leaf in self._outputs]
        result, changed = jax.tree.unflatten(self._out_tree, leaves)
        if changed:
            self._nnx.update(self._objects, changed)
        return result

    def _is_object(self, node: Any) -> bool:
        return self._nnx is not None and isinstance(node, self._nnx.Pytree | self._nnx.Variable)

    def _changed(self, objects: list[Any], before: list[Any]) -> Any:
        old = set(map(id, before))

        def is_new(_: Any, variable: Any) -> bool:
            return any(id(leaf) not in old for leaf in jax.tree.leaves(variable))

        return self._nnx.state(objects, is_new) if objects else None


_TRACED = object()


def is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)


def _name(path: KeyPath) -> str:
    path = path[:-1] if path[-1:] == (GetAttrKey("value"),) else path  # inside a variable of Flax's
    return jax.tree_util.keystr(path, simple=True, separator="/")
