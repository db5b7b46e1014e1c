"""Making and running small Flax models, with as little compiling as possible."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import fp8jax
from tests.oracle import error, gaussian

quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def exact_numbers(seed, shape):
    """FP8 holds these exactly under power-of-two scales, so any misplaced element shows."""
    return np.random.default_rng(seed).choice([-2, -1, 0.5, 1, 4], shape).astype(np.float32)


def filled(abstract, recipe=None):
    """Gaussian weights and fresh scale state, for a tree of shapes."""
    seeds = iter(range(100, 1000))

    def fill(path, leaf):
        if "fp8_scales" in jax.tree_util.keystr(path):
            return jnp.asarray(np.broadcast_to(fp8jax.init_state(recipe).fp8_scales, leaf.shape))
        return jnp.asarray(gaussian(next(seeds), *leaf.shape, scale=0.2).astype(leaf.dtype))

    return jax.tree.map_with_path(fill, abstract)


def built(make):
    """An NNX model with Gaussian weights, and no initializer compiled."""
    return filled(jax.eval_shape(make))


def initialized(model, *args, recipe=None):
    """The same for the variables of a Linen model."""
    return filled(jax.eval_shape(model.init, jax.random.key(0), *args), recipe)


def recipes_in(fn, *args):
    """The recipe of each matmul that `fn` traces; None for one that is not ours."""
    return [row.recipe for row in fp8jax.explain(fn, *args)]


def assert_quantized(actual, expected, limit):
    """Near the wide result, and yet too far from it to have been computed in 16 bits."""
    assert 0.01 < error(actual, expected) < limit


def assert_trees_equal(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), actual, expected)


def newest_amax(scales):
    """[..., 3]: the newest entry of each history."""
    return np.asarray(fp8jax.ScaleState(scales, fp8jax.DelayedScaling()).amax_history)[..., 0]


def recorded(amax):
    """The power of two above `amax`."""
    return 2.0 ** (np.floor(np.log2(amax)) + 1)
