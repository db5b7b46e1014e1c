"""Whole training loops. Each runs 40 steps, because faults in scale state take that long to show."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.dynamic_scale import DynamicScale

import fp8jax
from fp8jax.nnx import convert, trainable
from tests.fp8jax.models import assert_quantized, assert_trees_equal, built, newest_amax, quick_jit, recorded
from tests.fp8jax.passes import RECIPES
from tests.oracle import gaussian

STEPS, RATE = 40, 0.15
XS = gaussian(0, STEPS, 32, 16) * (1.5 ** (np.arange(STEPS, dtype=np.float32) % 5))[:, None, None]
TARGET = gaussian(1, 16, 16, scale=0.25)


def linear(**options):
    return built(lambda: nnx.Linear(16, 16, use_bias=False, **options, rngs=nnx.Rngs(0)))


def loss_of(model, x):
    return jnp.mean((model(x).astype(jnp.float32) - x @ TARGET) ** 2)


def train(model, tx, wrt, loss=loss_of, between=lambda model: None):
    optimizer, traces = nnx.Optimizer(model, tx, wrt=wrt), []

    @nnx.jit
    def step(model, optimizer, x):
        traces.append(None)
        optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, wrt))(model, x))

    for x in XS:
        step(model, optimizer, x)
        between(model)
    assert len(traces) == 1
    return optimizer


@functools.cache
def trained_in_float32():
    model = linear()
    train(model, optax.sgd(RATE), nnx.Param)
    return model.kernel[...]


@pytest.mark.parametrize("recipe", RECIPES)
def test_an_unchanged_loop_trains(recipe):
    model = linear()
    convert(model, recipe)
    train(model, optax.sgd(RATE), nnx.Param)
    assert_quantized(model.kernel[...], trained_in_float32(), 0.05)


def test_with_three_edits_the_history_is_that_of_the_functional_api():
    recipe, model = fp8jax.DelayedScaling(history_len=64), linear()
    convert(model, recipe)
    tx = optax.chain(optax.clip_by_global_norm(1e-3), optax.adamw(0.01, weight_decay=0.5))
    kernels, evaluate = [model.kernel[...]], nnx.jit(loss_of)

    def between(model):
        kernels.append(model.kernel[...])
        evaluate(model, 1000 * XS[0, :7])

    optimizer = train(model, fp8jax.optim.with_scales(tx), trainable, between=between)

    @quick_jit
    def advance(state, kernel, x):
        observed = jax.grad(lambda state: loss_of(lambda x: fp8jax.matmul(x, kernel, state=state), x))(state)
        return fp8jax.update_state(state, observed)

    state = fp8jax.init_state(recipe)
    for kernel, x in zip(kernels, XS, strict=False):
        state = advance(state, kernel, x)
    assert_trees_equal(model.scale_state, state)
    expected = np.pad(recorded(np.abs(XS).max((1, 2)))[::-1], (0, 64 - STEPS))
    np.testing.assert_array_equal(model.fp8_scales.amax_history[0], expected)
    assert not nnx.state(optimizer, nnx.PathContains("fp8_scales"))


def test_an_rnn_cell_records_the_largest_step_and_an_idle_layer_nothing():
    model = built(
        lambda: nnx.Dict(cell=nnx.Linear(16, 16, rngs=nnx.Rngs(0)), idle=nnx.Linear(16, 16, rngs=nnx.Rngs(0)))
    )
    convert(model, "delayed")

    def loss(model, x):
        def step(total, row):
            return total + jnp.mean(model["cell"](row[None]) ** 2), None

        return jax.lax.scan(step, 0.0, x)[0]

    train(model, fp8jax.optim.with_scales(optax.sgd(1e-3)), trainable, loss)
    np.testing.assert_array_equal(model["cell"].fp8_scales.amax_history[0], recorded(np.abs(XS).max((1, 2)))[:-17:-1])
    assert not model["idle"].fp8_scales.amax_history.any()


def test_lora_trains_on_a_frozen_kernel_whose_layer_keeps_its_history():
    model = built(lambda: nnx.LoRALinear(16, 16, use_bias=False, lora_rank=16, rngs=nnx.Rngs(0)))
    fp8jax.nnx.freeze(model, "delayed")
    frozen, before = nnx.state(model, fp8jax.nnx.Frozen), float(nnx.jit(loss_of)(model, XS[0]))
    frozen = jax.tree.map(np.asarray, frozen)
    train(model, fp8jax.optim.with_scales(optax.adam(0.03)), (nnx.LoRAParam, fp8jax.nnx.Scales))
    assert nnx.jit(loss_of)(model, XS[0]) < 0.1 * before
    assert_trees_equal(nnx.state(model, fp8jax.nnx.Frozen), frozen)
    np.testing.assert_array_equal(model.fp8_scales.amax_history[0], recorded(np.abs(XS).max((1, 2)))[:-17:-1])


def test_float16_with_dynamic_loss_scaling():
    model = linear(dtype=jnp.float16)
    convert(model, fp8jax.DelayedScaling(history_len=64))
    graph, params = nnx.split(model, trainable)
    tx = fp8jax.optim.skip_nonfinite(fp8jax.optim.with_scales(optax.sgd(RATE)))

    @quick_jit
    def step(params, state, scaler, x):
        grad = scaler.value_and_grad(lambda params: loss_of(nnx.merge(graph, params, copy=True), x))
        scaler, finite, _, grads = grad(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, scaler, finite

    state, scaler, counted = (
        tx.init(params),
        DynamicScale(scale=jnp.float32(2**28), fin_steps=jnp.int32(0), growth_interval=5),
        [],
    )
    expected = np.asarray(model.kernel[...], np.float64)
    for x in XS:
        before = params["fp8_scales"][...]
        params, state, scaler, finite = step(params, state, scaler, x)
        if finite:
            expected -= RATE * 2 * x.T @ (x @ (expected - TARGET)) / x.size
            counted.append(recorded(np.abs(x.astype(np.float16)).max()))
            assert 1 <= newest_amax(params["fp8_scales"][...])[2] <= 2**16  # of the scaled gradient
        else:
            np.testing.assert_array_equal(params["fp8_scales"][...], before)
    assert 3 < int(state.skipped) == STEPS - len(counted) < 20
    np.testing.assert_array_equal(params["fp8_scales"].amax_history[0], np.pad(counted[::-1], (0, 64 - len(counted))))
    assert_quantized(params["kernel"][...], expected, 0.05)


def test_health_names_layers_as_the_report_does():
    model = built(lambda: nnx.Sequential(nnx.Linear(16, 16, rngs=nnx.Rngs(0))))
    report = convert(model, "block", health=True)
    grad = nnx.grad(loss_of, argnums=nnx.DiffState(0, trainable))
    health = quick_jit(lambda model: fp8jax.health(grad(model, XS[0])))(model)
    assert list(health) == list(report.converted) == ["layers/0"]
    assert health["layers/0"].amax[0] == recorded(np.abs(XS[0]).max())
