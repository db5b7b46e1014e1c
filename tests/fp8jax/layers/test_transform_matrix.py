"""Every recipe under every transform, for a converted NNX model and a converted Linen model.

Each cell maps `x` [2, rows, in] to `y` [2, rows, out], with one layer or with a stack of two. Its oracle is the same
stock model, not converted, in float32.
"""

import contextlib
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import fp8jax
from tests.cases import matrix
from tests.fp8jax.models import assert_quantized, built, initialized, newest_amax, quick_jit, recorded
from tests.fp8jax.passes import RECIPES, explicit_mesh
from tests.oracle import gaussian

ROWS, IN, OUT = 16, 32, 24
X = gaussian(0, 2, ROWS, IN) * np.float32([[[1]], [[100]]])
DY = gaussian(1, 2, ROWS, OUT)
STACKED = ("vmap", "scan")
TRANSFORMS = ("grad", *STACKED, "remat", "tied", "microbatches", "shard_map", "auto_mesh", "explicit_mesh")


def nnx_model(transform, recipe):
    def layer(key):
        return nnx.Linear(IN, OUT, rngs=nnx.Rngs(key))

    keys = jax.random.split(jax.random.key(0))
    model = built(lambda: nnx.vmap(layer)(keys) if transform in STACKED else layer(keys[0]))
    if recipe:
        fp8jax.nnx.convert(model, recipe)
    graph, variables = nnx.split(model)

    def call(layer, x):
        return layer(x)

    forward = {
        "vmap": nnx.vmap(call),
        "scan": nnx.scan(call, in_axes=0, out_axes=0),
        "remat": nnx.remat(call),
        "tied": lambda layer, x: jnp.stack([layer(x[0]), layer(x[1])]),
    }.get(transform, call)
    return lambda variables, x: forward(nnx.merge(graph, variables, copy=True), x), variables


class Step(nn.Module):
    @nn.compact
    def __call__(self, carry, x):
        return carry, nn.Dense(OUT)(x)


class LinenModel(nn.Module):
    """Written with no thought of scale state: its transforms name only "params"."""

    transform: str

    @nn.compact
    def __call__(self, x):
        if self.transform in STACKED:
            lift = nn.vmap if self.transform == "vmap" else nn.scan
            return lift(Step, variable_axes={"params": 0}, split_rngs={"params": True})()(None, x)[1]
        layer = (nn.remat(nn.Dense) if self.transform == "remat" else nn.Dense)(OUT)
        return jnp.stack([layer(x[0]), layer(x[1])]) if self.transform == "tied" else layer(x)


def linen_model(transform, recipe):
    model = fp8jax.linen.convert(LinenModel(transform), recipe) if recipe else LinenModel(transform)
    variables = initialized(model, X, recipe=recipe)
    return model.apply, variables


def by_name(tree):
    """Leaves by the last name in their path."""
    names = ("kernel", "bias", "fp8_scales")
    paths = ((jax.tree_util.keystr(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree))
    return {max(names, key=path.rfind): leaf for path, leaf in paths}


@functools.cache
def run(make, transform, recipe):
    forward, variables = make(transform, recipe)
    context, x = contextlib.nullcontext(), X
    if transform == "shard_map":
        forward = jax.shard_map(forward, in_specs=(P(), P("data")), out_specs=P("data"))
        context = jax.set_mesh(explicit_mesh(AxisType.Auto, data=2))
    elif transform.endswith("_mesh"):
        context = jax.set_mesh(explicit_mesh(AxisType[transform.split("_")[0].title()], data=2, tensor=2))

    def passes(variables, x, dy):
        y, pull = jax.vjp(forward, variables, x)
        return y, *pull(dy)

    def step(variables, x, dy):
        if transform == "microbatches":
            y, grads, dx = jax.lax.map(lambda batch: passes(variables, *batch), (x, dy))
            grads = jax.tree.map(lambda leaf: leaf.mean(0), grads)
        else:
            y, grads, dx = passes(variables, x, dy)
        return y, dx, by_name(grads)["kernel"], by_name(fp8jax.update_state(variables, grads)).get("fp8_scales")

    with context:
        dy = DY
        if transform.endswith("_mesh"):
            specs = {"kernel": P("data", "tensor"), "bias": P("tensor"), "fp8_scales": P()}
            placed = (jax.device_put(leaf, specs[name]) for name, leaf in by_name(variables).items())
            variables = jax.tree.unflatten(jax.tree.structure(variables), placed)
            x, dy = jax.device_put(X, P("data")), jax.device_put(DY, P("data", None, "tensor"))
        return jax.device_get(quick_jit(step)(variables, x, dy))


each_model = pytest.mark.parametrize("make", [nnx_model, linen_model])
each_recipe = pytest.mark.parametrize("recipe", RECIPES)


@matrix(
    make=[nnx_model, linen_model],
    recipe=RECIPES,
    transform=TRANSFORMS,
    ci=[
        # The default recipe, and the one with state, meet every transform in both APIs.
        *itertools.product([nnx_model, linen_model], ["current", "delayed"], TRANSFORMS),
        (nnx_model, "rowwise", "vmap"),
        (linen_model, "rowwise", "auto_mesh"),
        (nnx_model, "block", "explicit_mesh"),
        (linen_model, "block", "scan"),
        (nnx_model, "mxfp8", "shard_map"),
        (linen_model, "mxfp8", "remat"),
    ],
)
def test_results_gradients_and_state(make, recipe, transform):
    *results, scales = run(make, transform, recipe)
    plain = transform if transform in (*STACKED, "microbatches") else "grad"
    for actual, expected, limit in zip(results, run(make, plain, None), (0.05, 0.08, 0.08), strict=False):
        assert_quantized(actual, expected, limit)
    assert (scales is not None) == (recipe == "delayed")
    if scales is not None:
        axes = (1, 2) if transform in STACKED else None
        np.testing.assert_array_equal(newest_amax(scales)[..., 0], recorded(np.abs(X).max(axes)))
        np.testing.assert_array_equal(newest_amax(scales)[..., 2], recorded(np.abs(DY).max(axes)))


@each_model
@each_recipe
def test_remat_changes_nothing(make, recipe):
    jax.tree.map(np.testing.assert_array_equal, run(make, "remat", recipe), run(make, "grad", recipe))


@each_model
@each_recipe
def test_jit_alone_gives_the_result_of_the_differentiated_call(make, recipe):
    forward, variables = make("grad", recipe)
    np.testing.assert_array_equal(quick_jit(forward)(variables, X), run(make, "grad", recipe)[0])


@each_model
@each_recipe
def test_grad_of_grad_is_refused(make, recipe):
    forward, variables = make("grad", recipe)
    slope = jax.grad(lambda x: jnp.sum(forward(variables, x) ** 2))
    with pytest.raises(NotImplementedError, match=r"second-order.*without_fp8"):
        jax.eval_shape(jax.grad(lambda x: slope(x).sum()), X)
