"""Running an op forward and backward."""

import functools

import jax

import fp8jax

RECIPES = ("current", "delayed", "rowwise", "block", "mxfp8")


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
