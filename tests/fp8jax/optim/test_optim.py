import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import fp8jax
from fp8jax import optim
from fp8jax.optim._rounding import key_of, round_at_random
from tests.fp8jax.passes import explicit_mesh
from tests.oracle import error, gaussian

X, W = gaussian(0, 16, 32), gaussian(1, 32, 8)


def fresh_params():
    return {"w": jnp.asarray(W), "state": fp8jax.init_state(fp8jax.DelayedScaling(history_len=64))}


def loss(params, x):
    return (fp8jax.matmul(x, params["w"], state=params["state"]) ** 2).mean()


def train(tx, batches, params=None, loss=loss):
    def step(carry, x):
        params, state = carry
        updates, state = tx.update(jax.grad(loss)(params, x), state, params)
        return (optax.apply_updates(params, updates), state), None

    params = fresh_params() if params is None else params
    return jax.jit(lambda *carry: jax.lax.scan(step, carry, batches)[0])(params, tx.init(params))


def with_amax(*amaxes):
    return np.stack([X / np.abs(X).max() * amax for amax in amaxes]).astype(np.float32)


def test_clipping_and_decay_do_not_touch_scale_state():
    batches = with_amax(*[3] * 40)
    harsh = optax.chain(optax.clip_by_global_norm(1e-3), optax.adamw(1e-6, weight_decay=0.5))
    params, state = train(optim.with_scales(harsh), batches)
    still, _ = train(optim.with_scales(optax.set_to_zero()), batches)
    np.testing.assert_array_equal(params["state"].amax_history, still["state"].amax_history)
    np.testing.assert_array_equal(params["state"].amax_history[0], [4] * 40 + [0] * 24)
    assert [leaf.shape for leaf in jax.tree.leaves(state)] == [(), W.shape, W.shape]


def test_a_tally_does_not_change_the_gradient_norm():
    grads = jax.grad(loss)(fresh_params(), X)
    assert optax.tree.norm(grads) == optax.tree.norm(grads["w"])


def test_multisteps_makes_one_entry_of_the_largest_amax():
    params, _ = train(optax.MultiSteps(optim.with_scales(optax.sgd(0.0)), 4), with_amax(*[1, 100, 2, 3] * 10))
    np.testing.assert_array_equal(params["state"].amax_history[0], [128] * 10 + [0] * 54)


@pytest.mark.parametrize(
    "inner",
    [
        optax.MultiSteps(optax.sgd(1.0), 2),
        optax.chain(optax.clip(1.0), optax.apply_if_finite(optax.sgd(1.0), 3)),
        optim.skip_nonfinite(optax.sgd(1.0)),
    ],
)
def test_the_wrong_nesting_is_refused(inner):
    with pytest.raises(ValueError, match="Put it outside"):
        optim.with_scales(inner).init(fresh_params())


def test_with_scales_asks_for_the_parameters():
    tx, params = optim.with_scales(optax.sgd(1.0)), fresh_params()
    with pytest.raises(ValueError, match="params"):
        tx.update(params, tx.init(params))


def test_optimizer_state_is_that_of_a_model_without_scales():
    def structure(recipe):
        layer = fp8jax.nnx.Linear(4, 4, recipe=recipe, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(layer, optim.with_scales(optax.adam(0.1)), wrt=fp8jax.nnx.trainable)
        return jax.tree.structure(nnx.state(optimizer))

    assert structure("delayed") == structure("current")


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_nonfinite_step_changes_nothing(bad):
    tx = optim.skip_nonfinite(optim.with_scales(optim.adamw(0.01, moments="fp8")))
    clean = with_amax(1, 2, 3)
    spoiled = np.insert(clean, 1, X * 1000, axis=0)
    spoiled[1, 2, 3] = bad
    (params, state), (expected, expected_state) = train(tx, spoiled), train(tx, clean)
    jax.tree.map(np.testing.assert_array_equal, (params, state.inner_state), (expected, expected_state.inner_state))
    assert (state.skipped, state.last_finite) == (1, True)


def test_a_nonfinite_loss_alone_skips_the_step():
    tx = optim.skip_nonfinite(optax.sgd(1.0))
    updates, state = tx.update(jnp.ones(2), tx.init(jnp.ones(2)), value=jnp.nan)
    assert (updates.tolist(), state.skipped, state.last_finite) == ([0, 0], 1, False)


def adam_directions(tx, grads):
    def step(state, grad):
        return tx.update(grad, state)[::-1]

    return jax.jit(lambda grads: jax.lax.scan(step, tx.init(grads[0]), grads))(grads)


@pytest.mark.parametrize(
    ("moments", "bytes_each", "decades", "tolerance"),
    [("bf16", 4, 4, 0.03), ("fp8", 2.06, 0.5, 0.12), ("fp8", 2.06, 4, 0.25)],
)
@pytest.mark.parametrize("b2", [0.95, 0.999])
def test_narrow_moments_follow_adam(moments, bytes_each, decades, tolerance, b2):
    # With columns four decades apart, a block's second moments span more than E4M3's whole range.
    grads = gaussian(0, 300, 4, 256) * np.logspace(-7, decades - 7, 256, dtype=np.float32)[np.arange(256) * 37 % 256]
    state, directions = adam_directions(optim.scale_by_adam(b2=b2, eps=1e-12, moments=moments), grads)
    _, expected = adam_directions(optax.scale_by_adam(b2=b2, eps=1e-12), grads)
    assert error(directions[-50:], expected[-50:]) < tolerance
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(state)) <= bytes_each * grads[0].size + 4


@pytest.mark.parametrize("moments", ["bf16", "fp8"])
def test_a_narrow_second_moment_still_decays(moments):
    grads = np.concatenate([gaussian(0, 100, 2, 128, scale=30), gaussian(1, 3000, 2, 128)])
    _, directions = adam_directions(optim.scale_by_adam(moments=moments), grads)
    _, expected = adam_directions(optax.scale_by_adam(), grads)
    # The second moment falls twentyfold. If it stalled, the steps would be a quarter of their size.
    assert np.abs(directions[-100:]).mean() == pytest.approx(np.abs(expected[-100:]).mean(), rel=0.1)


def test_fp8_moments_take_any_shape_and_zero_gradients():
    params = [jnp.ones(shape) for shape in [(), (3,), (0, 4), (130, 2), (2, 3, 200)]]
    tx = optim.scale_by_adam(moments="fp8")
    update = jax.jit(tx.update)
    idle, state = update(optax.tree.zeros_like(params), tx.init(params))
    moved, _ = update(params, state)
    _, exact = optax.scale_by_adam().update(idle, optax.scale_by_adam().init(params))
    assert not any(leaf.any() for leaf in idle)
    jax.tree.map(np.testing.assert_allclose, moved, jax.jit(optax.scale_by_adam().update)(params, exact)[0])


@pytest.mark.parametrize("shape", [(16, 1024), (16, 200)])
def test_fp8_moments_stay_sharded_and_match_one_device(shape):
    tx, grad = optim.scale_by_adam(moments="fp8"), gaussian(0, *shape)

    @jax.jit
    def two_steps(grad):
        return tx.update(-grad, tx.update(grad, tx.init(grad))[1])

    expected, _ = two_steps(grad)
    with jax.set_mesh(explicit_mesh(a=2, b=4)):
        direction, state = two_steps(jax.device_put(grad, P("a", "b")))
    np.testing.assert_allclose(direction, expected, rtol=1e-5)
    assert state.mu.sharding.spec == state.nu.sharding.spec == P("a", "b")


def test_bfloat16_weights_feel_updates_far_below_their_last_place():
    start, slopes = jnp.ones(4096, jnp.bfloat16), np.linspace(0.5, 1.5, 4096, dtype=np.float32)
    options = {"batches": np.zeros(500), "params": start, "loss": lambda w, _: (w * slopes).sum()}
    stuck, _ = train(optax.sgd(2e-4), **options)
    moved, _ = train(optim.stochastic_rounding(optax.sgd(2e-4)), **options)
    assert moved.dtype == jnp.bfloat16
    assert (stuck == 1).all()
    assert moved.astype(np.float32).mean() == pytest.approx(0.9, abs=2e-3)


def test_unknown_moments_are_refused():
    with pytest.raises(ValueError, match="fp32, bf16, fp8"):
        optim.adamw(0.1, moments="int8")


@pytest.mark.parametrize("b2", [0.95, 0.999])
def test_fp8_moments_follow_adam_for_idle_tiny_and_rare_gradients(b2):
    grads, (idle, tiny, rare) = gaussian(0, 1000, 4, 128, scale=0.01), np.arange(24).reshape(3, 8)
    grads[1:, :, idle] = 0
    grads[..., tiny] *= 1e-6
    grads[..., rare] *= 1e-3 * (gaussian(1, 1000, 4, 8) > 2)
    _, directions = adam_directions(optim.scale_by_adam(b2=b2, eps=1e-12, moments="fp8"), grads)
    _, expected = adam_directions(optax.scale_by_adam(b2=b2, eps=1e-12), grads)
    for columns in (idle, tiny, rare, np.arange(24, 128)):
        assert error(directions[..., columns], expected[..., columns]) < 0.35
    assert np.abs(directions[-1, :, idle]).max() < 1e-6


@pytest.mark.parametrize("size", [1e-30, 1e-19, 1e-12, 1e12, 1e18])
def test_fp8_moments_follow_adam_at_any_magnitude(size):
    grads = gaussian(0, 20, 2, 128, scale=size)
    _, directions = adam_directions(optim.scale_by_adam(moments="fp8"), grads)
    assert error(directions, adam_directions(optax.scale_by_adam(), grads)[1]) < 0.12


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_fp32_moments_are_float32_for_narrow_weights(dtype):
    state, directions = adam_directions(optim.scale_by_adam(), jnp.ones((3000, 4), dtype))
    assert (state.mu.dtype, state.nu.dtype, directions.dtype) == (jnp.float32, jnp.float32, dtype)
    np.testing.assert_allclose(directions[-1].astype(np.float32), 1, atol=0.01)


@pytest.mark.parametrize(
    ("dtype", "value", "below", "above"),
    [
        (jnp.bfloat16, 1 + 2**-9, 1, 1 + 2**-7),
        (fp8jax.E4M3, -17.5, -18, -16),
        (fp8jax.E4M3, 2.25 * 2**-9, 2 * 2**-9, 3 * 2**-9),
        (fp8jax.E4M3, -(2**-11), -(2**-9), 0),
        (fp8jax.E4M3, 7.25 * 2**-9, 7 * 2**-9, 2**-6),
    ],
)
def test_equal_values_are_rounded_independently_and_without_bias(dtype, value, below, above):
    rounded = np.asarray(round_at_random(jnp.full((256, 256), value), dtype, key_of(0)).astype(dtype), np.float64)
    assert set(rounded.flat) == {below, above}
    up = rounded == above
    assert up.mean() == pytest.approx((value - below) / (above - below), abs=0.01)
    for other in (np.roll(up, 1, 0), np.roll(up, 1, 1), up.T):
        assert abs(np.corrcoef(up.flat, other.flat)[0, 1]) < 0.02


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("step", [1e-4, 0.3, 0.998, 100.3])
def test_a_step_of_any_size_is_unbiased_and_differs_between_equal_arrays(dtype, step):
    params = [jnp.ones(2**15, jnp.bfloat16)] * 2
    tx = optim.stochastic_rounding(optax.sgd(step))
    first, second = optax.apply_updates(params, tx.update(optax.tree.cast(params, dtype), tx.init(params), params)[0])
    assert np.asarray(first, np.float64).mean() == pytest.approx(1 - step, abs=1e-4 * max(step, 0.3))
    assert (first != second).any()
