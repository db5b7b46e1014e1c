"""Weights that do not change under `autocast`: casts that leave loops, and weights that are stored in FP8."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.extend.core import jaxprs_in_params

import fp8jax
from fp8jax import QArray, autocast
from tests.fp8jax.transforms.test_autocast import DY, equations
from tests.oracle import error, gaussian

X, STACK = gaussian(0, 24, 32), gaussian(1, 3, 32, 32, scale=0.2) * np.float32([1, 4, 0.25])[:, None, None]
STEPS = {
    "a slice": lambda w, x: x @ w[1],
    "cast and transposed": lambda w, x: (x.astype(jnp.bfloat16) @ w[0].astype(jnp.bfloat16).T).astype(x.dtype),
    "scaled, in a jit": lambda w, x: jax.jit(lambda w: (jax.jit(lambda w: w[2] * 2)(w) @ x.T).T)(w),
    "scanned layers": lambda w, x: lax.scan(jax.checkpoint(lambda x, w: (jnp.tanh(x @ w.T), None)), x, w)[0],
    "stacked along axis 1": lambda w, x: lax.scan(
        lambda x, w: (jnp.tanh(x @ w), None), x, w.reshape(32, 3, 32).swapaxes(0, 1)
    )[0],
    "cond": lambda w, x: lax.cond(x.sum() > 0, lambda: x @ w[0], lambda: x @ w[1]),
}


def weight_casts(jaxpr, in_loop=False):
    """For each cast of a weight, whether it lies in a loop."""
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "fp8jax_cast" and eqn.invars[0].aval.shape[-2:] == (32, 32):
            yield in_loop
        for inner in jaxprs_in_params(eqn.params):
            yield from weight_casts(inner, in_loop or eqn.primitive.name in ("scan", "while"))


@pytest.mark.parametrize("name", STEPS)
def test_a_constant_weight_is_cast_before_the_loop_with_the_same_result(name):
    step, recipe = STEPS[name], "rowwise" if name != "a slice" else "block"

    def looped(w, x):
        return (lax.scan(lambda x, _: (step(w, x), None), x, length=2)[0] * DY).sum()

    def unrolled(w, x):
        return (step(w, step(w, x)) * DY).sum()

    found, expected = (jax.jit(jax.value_and_grad(autocast(fn, recipe), (0, 1))) for fn in (looped, unrolled))
    assert max(map(error, jax.tree.leaves(found(STACK, X)), jax.tree.leaves(expected(STACK, X)))) < 1e-3
    assert set(weight_casts(jax.make_jaxpr(found)(STACK, X).jaxpr)) == {False}


def test_a_weight_that_changes_in_a_loop_is_cast_in_it():
    def fn(dot, w, x):
        return lax.while_loop(
            lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1].T, dot(dot(c[2], c[1]), w[1])), (0, w[0], x)
        )[2]

    assert error(autocast(functools.partial(fn, jnp.matmul))(STACK, X), fn(fp8jax.matmul, STACK, X)) < 1e-5


def model(p, x):
    def layer(x, w):
        return jnp.tanh(jnp.einsum("bd,fd->bf", x, w["kernel"].astype(x.dtype)) + w["bias"]), None

    return lax.scan(layer, x, {"kernel": jnp.moveaxis(p["kernel"], 1, 0), "bias": p["bias"]})[0] @ p["head"]


PARAMS = {"kernel": STACK.swapaxes(0, 1), "bias": STACK[:, :1], "head": STACK[0]}


@pytest.mark.parametrize("recipe", ["current", "rowwise", "block", "mxfp8"])
def test_frozen_weights_are_read_as_they_are_stored(recipe):
    f = autocast(model, recipe, exclude="head")
    frozen = f.freeze(PARAMS, X)
    assert {name for name, leaf in frozen.items() if isinstance(leaf, QArray)} == {"kernel"}
    assert (frozen["kernel"].shape, frozen["kernel"].scale.shape[1]) == (PARAMS["kernel"].shape, 3)

    def by_hand(x):
        for i in range(3):
            block = frozen["kernel"].block[::-2]
            w = QArray(frozen["kernel"].data[:, i].T, frozen["kernel"].scale[:, i].T, block)
            assert error(w.dequantize(), STACK[i].T) < 0.03
            x = jnp.tanh(fp8jax.matmul(x, w, recipe=recipe) + PARAMS["bias"][i])
        return x @ PARAMS["head"]

    assert error(jax.jit(f)(frozen, X), by_hand(X)) < 1e-5
    gradient = jax.grad(lambda x: f(frozen, x).sum())
    assert error(gradient(X), jax.grad(lambda x: model(PARAMS, x).sum())(X)) < 0.4
    if recipe == "current":  # The others scale the backward pass's copy along its own contraction.
        assert not list(weight_casts(jax.make_jaxpr(gradient)(X).jaxpr))


def test_one_scale_for_a_whole_stack_and_a_reshaped_weight():
    whole = PARAMS | {"kernel": fp8jax.quantize(PARAMS["kernel"])}
    assert error(autocast(model)(whole, X), autocast(model)(PARAMS, X)) < 0.15

    f = autocast(lambda w, x: x @ w[2] @ w[0].reshape(32, 2, 16).reshape(32, 32))
    frozen = f.freeze(STACK, X)
    assert frozen.scale.shape == (3, 1, 1)
    assert error(f(frozen, X), f(STACK, X)) < 1e-5


def test_experts_and_convolutions_freeze():
    options = {"window_strides": (1,), "padding": "SAME", "dimension_numbers": ("NWC", "WIO", "NWC")}

    def fn(p, x):
        return lax.ragged_dot(lax.conv_general_dilated(x[None], p[0], **options)[0], p[1], jnp.array([8, 4, 12]))

    f, params = autocast(fn), [STACK, STACK]
    frozen = f.freeze(params, X)
    assert [w.scale.shape for w in frozen] == [(1, 1, 1), (3, 1, 1)]
    assert error(f(frozen, X), f(params, X)) < 1e-5


def test_lora_on_a_frozen_nnx_model():
    base = nnx.Linear(32, 32, rngs=nnx.Rngs(0))

    def loss(adapter, base, x):
        return jnp.square(base(x) + x @ adapter).mean()

    f = autocast(loss, include="kernel", weights=1)
    frozen = f.freeze(STACK[0], base, X)
    assert isinstance(frozen.kernel.get_value(), QArray)
    assert isinstance(base.kernel.get_value(), jax.Array)
    assert error(jax.jit(jax.grad(f))(STACK[0], frozen, X), jax.grad(f)(STACK[0], base, X)) < 1e-5
    assert isinstance(frozen.kernel.get_value(), QArray)


def test_a_function_that_was_written_for_qarrays_gets_them():
    def fn(p, x):
        return fp8jax.matmul(x, p["q"]) @ p["w"] + p["q"].dequantize()[:1]

    jaxpr = jax.make_jaxpr(autocast(fn))({"q": fp8jax.quantize(STACK[0]), "w": STACK[1]}, X).jaxpr
    assert sum(eqn.primitive.name == "fp8jax_matmul" for eqn in equations(jaxpr)) == 2
