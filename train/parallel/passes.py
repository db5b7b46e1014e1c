"""A layer's two passes as separate functions, for loops that choose for themselves what to keep between them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import Array, lax
from jax.interpreters import partial_eval

Tree = TypeVar("Tree")


@jax.tree_util.register_static
class Passes:
    """`jax.vjp(function, weights, x)` in two halves. Residuals that follow from the weights alone are made again."""

    def __init__(self, function: Callable[..., Any], weights: Any, fixed: Any, x: Array, marks: Any) -> None:
        def both(weights: Any, fixed: Any, x: Array, marks: Any) -> Any:
            return jax.vjp(lambda weights, x: function(weights, fixed, x, marks), weights, x)

        inputs = weights, fixed, x, marks
        closed, (results, pull) = jax.make_jaxpr(both, return_shape=True)(*inputs)
        self._tree, count = jax.tree.structure(pull), len(jax.tree.leaves(results))
        outputs, of_weights = range(len(closed.out_avals)), len(jax.tree.leaves(inputs[:2]))

        def needs_data(output: int) -> bool:
            return any(partial_eval.dce_jaxpr(closed.jaxpr, [i == output for i in outputs])[1][of_weights:])

        self._is_stashed = [needs_data(output) for output in outputs[count:]]
        self.stashed = list(itertools.compress(closed.out_avals[count:], self._is_stashed))
        wanted = [False] * count + [not is_stashed for is_stashed in self._is_stashed]
        keeps = [index < of_weights for index in range(len(closed.in_avals))]
        self._closed, self._of_weights = closed, partial_eval.dce_jaxpr(closed.jaxpr, wanted, instantiate=keeps)[0]
        self._results: Any = jax.tree.structure(results)

    def forward(self, *inputs: Any) -> tuple[Any, list[Array]]:
        outputs = jax.core.eval_jaxpr(self._closed.jaxpr, self._closed.consts, *jax.tree.leaves(inputs))
        count = self._results.num_leaves
        stashed = list(itertools.compress(outputs[count:], self._is_stashed))
        return jax.tree.unflatten(self._results, outputs[:count]), stashed

    def backward(self, weights: Any, fixed: Any, stashed: Sequence[Array], cotangents: Any) -> Any:
        made = jax.core.eval_jaxpr(self._of_weights, self._closed.consts, *jax.tree.leaves((weights, fixed)))
        sources = iter(made), iter(stashed)
        return jax.tree.unflatten(self._tree, [next(sources[is_stashed]) for is_stashed in self._is_stashed])(
            cotangents
        )


def at(tree: Tree, index: Any) -> Tree:
    """One entry of each stack."""
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, 0, False, allow_negative_indices=False), tree)
