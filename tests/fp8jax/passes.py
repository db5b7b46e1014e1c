"""Running an op forward and backward."""

import functools

import jax
import numpy as np

import fp8jax
from tests.oracle import error, gaussian

RECIPES = ("current", "delayed", "rowwise", "block", "mxfp8")


def operands(m=50, k=160, n=136):
    return [gaussian(0, m, k), gaussian(1, k, n), gaussian(2, m, n)]


def exact(*args):
    x, w, dy = (np.asarray(a).astype(np.float64) for a in args)
    return x @ w, dy @ w.T, x.T @ dy


def assert_right(results, x, w, dy):
    """As near to the exact results as healthy FP8 is on Gaussian data."""
    for actual, expected, limit in zip(results, exact(x, w, dy), (0.05, 0.08, 0.08), strict=False):
        assert error(actual, expected) < limit


def state_for(recipe):
    recipe = fp8jax.get_recipe(recipe) if isinstance(recipe, str) else recipe
    return fp8jax.init_state(recipe) if isinstance(recipe, fp8jax.DelayedScaling) else None


def with_gradients(op, x, w, dy):
    y, pull = jax.vjp(op, x, w)
    return y, *pull(dy)


@functools.partial(jax.jit, static_argnames=("recipe", "backend", "out_sharding"))
def three_gemms(x, w, dy, recipe, backend="auto", out_sharding=None):
    options = {"recipe": recipe, "state": state_for(recipe), "backend": backend, "out_sharding": out_sharding}
    return with_gradients(functools.partial(fp8jax.matmul, **options), x, w, dy)


@jax.jit
def observe(x, w, dy, state):
    """The result, the two gradients and the tally."""
    y, pull = jax.vjp(lambda x, w, state: fp8jax.matmul(x, w, state=state), x, w, state)
    return y, *pull(dy)


def explicit_mesh(axis_type=jax.sharding.AxisType.Explicit, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (axis_type,) * len(sizes), devices=jax.devices("cpu"))
