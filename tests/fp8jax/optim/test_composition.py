"""Scale state under optax's chains and wrappers, against a plain model of the history."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fp8jax
from fp8jax import optim
from tests.oracle import error, gaussian

STEPS, LENGTH = 48, 8
W = gaussian(0, 8, 4)

INSIDE = [
    lambda: optax.adamw(0.01, weight_decay=0.5),
    lambda: optax.chain(optax.clip_by_global_norm(1e-3), optax.sgd(0.1, momentum=0.9)),
    lambda: optax.chain(optax.lion(0.01), optax.ema(0.5)),
    lambda: optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(patience=1)),
    lambda: optax.inject_hyperparams(optax.adagrad)(optax.linear_schedule(0.1, 0.0, STEPS)),
    lambda: optim.stochastic_rounding(optim.adamw(0.01, moments="fp8")),
]
AROUND = [
    lambda tx: optax.chain(optax.clip_by_global_norm(1e-3), tx),
    lambda tx: optax.chain(optax.scale(-2.0), tx, optax.identity()),
    lambda tx: optax.chain(optax.centralize(), optax.add_decayed_weights(0.1), tx, optax.zero_nans()),
    lambda tx: optax.named_chain(("clip", optax.clip(0.5)), ("rest", tx)),
    lambda tx: optax.chain(tx, optax.masked(optax.scale(0.5), lambda tree: {name: name == "w" for name in tree})),
    lambda tx: optax.partition({"all": tx}, lambda tree: dict.fromkeys(tree, "all")),
]
SKIPPERS = [optim.skip_nonfinite, lambda tx: optax.apply_if_finite(tx, STEPS)]


def fresh(interval=1):
    recipe = fp8jax.DelayedScaling(history_len=LENGTH, interval=interval)
    return {"w": jnp.asarray(W), "state": fp8jax.init_state(recipe)}


@functools.partial(jax.jit, static_argnums=1)
def gradients(amaxes, interval=1):
    def loss(params, amax):
        return fp8jax.matmul(jnp.linspace(-1, 1, 8)[None] * amax, params["w"], state=params["state"]).sum()

    return jax.lax.map(functools.partial(jax.grad(loss), fresh(interval)), amaxes)


def trained(tx, params, grads):
    def step(carry, grads):
        updates, state = tx.update(grads, carry[1], carry[0], value=1.0)
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.jit(lambda params, grads: jax.lax.scan(step, (params, tx.init(params)), grads)[0][0])(params, grads)


def plain_history(amaxes, per_entry):
    finite = amaxes[np.isfinite(amaxes)]
    entries = finite[: len(finite) // per_entry * per_entry].reshape(-1, per_entry).max(1)
    return [*2.0 ** np.ceil(np.log2(entries[::-1])), *[0] * LENGTH][:LENGTH]


@pytest.mark.parametrize("seed", range(12))
def test_random_compositions_keep_the_history_and_the_weights(seed):
    rng = random.Random(seed)
    inside, skipper = INSIDE[seed % len(INSIDE)], rng.choice(SKIPPERS)
    around = [AROUND[seed // 2], *rng.sample(AROUND, rng.randrange(2))]
    microbatches, interval = rng.randint(1, 3), rng.randint(1, 2)
    amaxes = np.float32([1.5 * 2.0 ** rng.randint(-8, 8) for _ in range(STEPS)])
    amaxes[rng.sample(range(STEPS), 5)] = [np.nan, np.nan, np.nan, np.inf, -np.inf]

    def composed(tx):
        tx = functools.reduce(lambda tx, wrap: wrap(tx), around, tx)
        accumulating = optax.MultiSteps(tx, microbatches)
        return optax.GradientTransformationExtraArgs(accumulating.init, accumulating.update)

    grads = gradients(amaxes, interval)
    params = trained(skipper(composed(optim.with_scales(inside()))), fresh(interval), grads)
    assert params["state"].amax_history[0].tolist() == plain_history(amaxes, microbatches * interval)
    expected = trained(composed(inside()), {"w": W}, {"w": grads["w"][np.isfinite(amaxes)]})
    np.testing.assert_allclose(params["w"], expected["w"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda tx: optax.chain(tx, optax.contrib.reduce_on_plateau(patience=1, factor=0.5)),
        lambda tx: optax.chain(optax.chain(tx), optax.identity(), optax.scale_by_schedule(lambda step: 0.5)),
        lambda tx: optax.chain(tx, optax.scale(2.0)),
        lambda tx: optax.named_chain(("ours", tx), ("average", optax.ema(0.9))),
        lambda tx: optax.chain(optim.skip_nonfinite(tx), optax.add_decayed_weights(0.01)),
        lambda tx: optax.chain(tx, optax.clip(1.0)),
        lambda tx: optax.chain(optax.scale_by_adam(), tx),
        lambda tx: optax.chain(optax.add_noise(0.1, 0.5, key=0), tx),
        lambda tx: optax.contrib.schedule_free(tx, 0.1),
        lambda tx: optax.flatten(tx),
        lambda tx: optax.lookahead(tx, 2, 0.5),
    ],
)
def test_what_spoils_the_history_leaves_the_matmul_right_even_with_no_rescale(spoil):
    x, tx = gaussian(1, 64, 8), spoil(optim.with_scales(optax.sgd(1e-4)))
    params = {"w": jnp.asarray(W), "state": fp8jax.init_state(fp8jax.DelayedScaling(LENGTH, rescale=False))}

    def step(carry, _):
        used = getattr(carry[0], "fast", carry[0])
        y, pull = jax.vjp(lambda used: fp8jax.matmul(x, used["w"], state=used["state"]), used)
        updates, state = tx.update(*pull(jnp.ones_like(y)), carry[1], carry[0], **extra)
        return (optax.apply_updates(carry[0], updates), state), (y, used["w"])

    is_lookahead = isinstance(tx.init(params), optax.LookaheadState)
    params, extra = (optax.LookaheadParams.init_synced(params), {}) if is_lookahead else (params, {"value": 1.0})
    ys, ws = jax.jit(lambda params: jax.lax.scan(step, (params, tx.init(params)), length=STEPS)[1])(params)
    assert max(error(y, x @ w) for y, w in zip(np.asarray(ys), np.asarray(ws), strict=True)) < 0.05


def test_skip_nonfinite_takes_multisteps_as_it_is():
    inner, amaxes = optim.with_scales(INSIDE[3]()), np.float32([3, np.nan, 5, 9, 1])
    params = trained(optim.skip_nonfinite(optax.MultiSteps(inner, 2)), fresh(), gradients(amaxes))
    assert params["state"].amax_history[0].tolist() == plain_history(amaxes, 2)


@pytest.mark.parametrize(
    "masked",
    [
        lambda tree: optax.adamw(0.1, mask=jax.tree.map(lambda leaf: leaf.ndim > 1, tree)),
        lambda tree: optax.partition({"all": optax.sgd(0.1)}, jax.tree.map(lambda _: "all", tree)),
    ],
)
def test_a_mask_that_names_the_scale_state_is_refused_with_the_fix(masked):
    variables = {"params": {"w": W}, "fp8_scales": {"fp8_scales": fresh()["state"].fp8_scales}}
    with pytest.raises(ValueError, match=r"with_scales gives its optimizer the parameters without 'fp8_scales'"):
        optim.with_scales(masked(variables)).init(variables)
    optim.with_scales(masked({"params": variables["params"]})).init(variables)


@pytest.mark.parametrize("moments", ["fp32", "bf16", "fp8"])
@pytest.mark.parametrize("rounding", [lambda tx: tx, optim.stochastic_rounding])
def test_bfloat16_weights_pass_through_a_branch_under_strict_promotion(moments, rounding):
    def stepped(tx):
        tx, params = optax.apply_if_finite(tx, 3), {"w": jnp.ones((4, 128), jnp.bfloat16)}
        return optax.apply_updates(params, tx.update(params, tx.init(params), params)[0])["w"].astype(jnp.float32)

    with jax.numpy_dtype_promotion("strict"):
        weights = jax.jit(lambda: stepped(optim.with_scales(rounding(optim.adamw(0.25, moments=moments)))))()
    np.testing.assert_allclose(weights, 0.75, atol=2**-8)


@pytest.mark.parametrize("setting", [lambda: jax.numpy_dtype_promotion("strict"), jax.enable_x64])
def test_jax_settings_do_not_change_the_state(setting):
    def step(params, grads):
        tx = optim.skip_nonfinite(optim.with_scales(optim.adamw(0.1, moments="fp8")))
        params = optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0])
        state = fp8jax.adapt_state(fp8jax.update_state(params["state"], grads["state"]), "delayed")
        return params, state, state.amax_history, fp8jax.health(grads)

    arguments = fresh(), jax.tree.map(lambda leaf: leaf[0], gradients(np.float32([3] * 5)))
    expected = jax.jit(step)(*arguments)
    with setting():
        actual = jax.jit(step)(*arguments)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5, strict=True), actual, expected)
