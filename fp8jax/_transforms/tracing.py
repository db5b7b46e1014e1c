"""Tracing a function whose arguments hold arrays, leaves that are not arrays, and NNX objects."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.tree_util import GetAttrKey, KeyPath

from .._quant.qarray import QArray

_TRACED = object()
_LINEN_STATE = ("cache", "batch_stats")


class Traced:
    """The jaxpr of `function(*arguments)`. Only arrays are traced, and each is known by its path in its argument.

    With `dequantizes`, each `QArray` is one of `arrays`, and the function sees an array in its place.
    """

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any], dequantizes: bool = False) -> None:
        self._nnx = cast(Any, sys.modules.get("flax.nnx"))  # There are no NNX objects before it is imported.
        self._is_whole = lambda node: dequantizes and isinstance(node, QArray)
        held, self._tree = jax.tree.flatten_with_path(
            list(arguments), is_leaf=lambda node: self._is_object(node) or self._is_whole(node)
        )
        self._held = len(held)
        self._places = [i for i, (_, leaf) in enumerate(held) if self._is_object(leaf)]
        self._objects = [held[i][1] for i in self._places]

        def with_full_paths(pairs: Sequence[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
            return [((*held[self._places[path[0].key]][0], *path[1:]), leaf) for path, leaf in pairs]

        # NNX's own transforms keep track of objects in such a context. One split for all keeps shared parts shared.
        with self._nnx.update_context(self) if self._objects else contextlib.nullcontext():
            self._graph, self._state = self._split(self._objects)
            in_state, self._state_tree = jax.tree.flatten_with_path(self._state, is_leaf=self._is_whole)
            leaves = held + with_full_paths(in_state)
            self._leaves = [leaf for _, leaf in leaves]
            self._traced = [
                i for i, x in enumerate(self._leaves) if i not in self._places and (is_array(x) or self._is_whole(x))
            ]
            self.arrays = [self._leaves[i] for i in self._traced]
            types = [_dequantized_type(x) if self._is_whole(x) else x for x in self.arrays]
            self.jaxpr = jax.make_jaxpr(lambda *arrays: self._call(function, arrays))(*types)
        self.positions: list[int] = [leaves[i][0][0].idx for i in self._traced]
        self.paths = [_name(leaves[i][0][1:]) for i in self._traced]
        unlearned = self._nnx.filter_state(self._state, (self._nnx.Cache, self._nnx.BatchStat)) if self._objects else {}
        self.statistics = {_name(path[1:]) for path, _ in with_full_paths(jax.tree.leaves_with_path(unlearned))}
        """The paths of the arrays that Flax holds as caches or as statistics."""
        self.statistics |= {path for path in self.paths if "/" in path and path.partition("/")[0] in _LINEN_STATE}

    def arguments(self, arrays: Sequence[Any]) -> list[Any]:
        """A copy of the arguments, with these in the place of `self.arrays`."""
        return self._rebuilt(arrays, lambda state: self._nnx.merge(self._graph, state))[0]

    def result(self, outputs: Sequence[Any]) -> Any:
        """The function's result, from the jaxpr's. All that the function did to NNX objects is done to the caller's."""
        arrays = iter(outputs)
        leaves = [next(arrays) if leaf is _TRACED else leaf for leaf in self._outputs]
        result, assigned = jax.tree.unflatten(self._out_tree, leaves)
        changed = dict(zip(self._assigned, assigned, strict=True))
        if self._restructured is not None:
            (graph, paths), old = self._restructured, dict(self._nnx.to_flat_state(self._state))
            state = self._nnx.from_flat_state({path: changed[path] if path in changed else old[path] for path in paths})
            with self._nnx.update_context(self):
                self._split(self._objects)
                with self._nnx.merge_context(self, False) as context:
                    context.merge(graph, state)
        elif changed:  # Only these are set, since a model that `grad` closes over may not be changed under it.
            self._nnx.update(self._objects, self._nnx.from_flat_state(changed))
        return result

    def _call(self, function: Callable[..., Any], arrays: Sequence[Any]) -> list[Any]:
        def merge(state: Any) -> list[Any]:
            with self._nnx.merge_context(self, True) as context:
                return context.merge(self._graph, state)

        arguments, objects = self._rebuilt(arrays, merge)
        graph, before = self._contents(objects)
        values = {path: jax.tree.flatten(variable) for path, variable in before.items()}
        result = function(*arguments)
        new_graph, after = self._contents(objects)
        changed = {path: variable for path, variable in after.items() if not _holds(variable, values.get(path))}
        self._assigned = list(changed)
        self._restructured = None if new_graph == graph else (self._split(objects)[0], list(after))
        outputs, self._out_tree = jax.tree.flatten((result, list(changed.values())))
        self._outputs = [_TRACED if isinstance(leaf, jax.Array) else leaf for leaf in outputs]
        return [leaf for leaf in outputs if isinstance(leaf, jax.Array)]

    def _rebuilt(self, arrays: Sequence[Any], merge: Callable[[Any], list[Any]]) -> tuple[list[Any], list[Any]]:
        """The arguments, and the NNX objects among them."""
        given, count = dict(zip(self._traced, arrays, strict=True)), self._held
        values = [given.get(i, leaf) for i, leaf in enumerate(self._leaves)]
        objects = merge(jax.tree.unflatten(self._state_tree, values[count:])) if self._objects else []
        for place, merged in zip(self._places, objects, strict=True):
            values[place] = merged
        return jax.tree.unflatten(self._tree, values[:count]), objects

    def _split(self, objects: list[Any]) -> tuple[Any, Any]:
        if not objects:
            return None, {}
        with self._nnx.split_context(self) as context:
            return context.split(objects)

    def _contents(self, objects: list[Any]) -> tuple[Any, dict[tuple, Any]]:
        """The objects' structure, and their variables by path."""
        if not objects:
            return None, {}
        with self._nnx.split_context() as context:
            graph, state = context.split(objects)
        return graph, dict(self._nnx.to_flat_state(state))

    def _is_object(self, node: Any) -> bool:
        return self._nnx is not None and isinstance(node, self._nnx.Pytree | self._nnx.Variable)


def is_array(leaf: Any) -> bool:
    """NumPy's scalars are not: as Python's, they may be sizes."""
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSU"
    return isinstance(leaf, (jax.Array, jax.ShapeDtypeStruct, jax.core.ShapedArray, jax.Ref))


def _dequantized_type(x: QArray) -> jax.ShapeDtypeStruct:
    return jax.eval_shape(lambda x: x.dequantize(x.orig_dtype), x)


def _holds(variable: Any, flattened: tuple[list[Any], Any] | None) -> bool:
    leaves, tree = jax.tree.flatten(variable)
    return flattened is not None and tree == flattened[1] and list(map(id, leaves)) == list(map(id, flattened[0]))


def _name(path: KeyPath) -> str:
    path = path[:-1] if path[-1:] == (GetAttrKey("value"),) else path  # inside a variable of Flax's
    return jax.tree_util.keystr(path, simple=True, separator="/")
