"""Scale state and health under `autocast`. The oracle is the same function with our op and its state written in."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType

import fp8jax
from fp8jax import autocast
from tests.fp8jax.passes import explicit_mesh
from tests.fp8jax.transforms.test_autocast import DY, STACK, W, X, reasons, with_a_rule
from tests.oracle import error


def layers(dot, w, x):
    return lax.scan(lambda x, w: (2 * jnp.tanh(dot(x, w)), None), x, w)[0]


def microbatches(dot, w, x):
    return lax.map(jax.checkpoint(functools.partial(layers, dot, w)), x.reshape(2, 12, 32)).reshape(x.shape)


STRUCTURES = {  # A weight is a pytree here, so that the oracle's state travels with it.
    "jit": (W, lambda dot, w, x: jax.jit(dot)(x, w)),
    "tied": (W, lambda dot, w, x: dot(dot(x, w), w)),
    "cond": (W, lambda dot, w, x: lax.cond(x.sum() > 0, lambda: dot(x, w), lambda: dot(4 * x, w))),
    "scan": (STACK, layers),
    "remat in microbatches": (STACK, microbatches),
    "nested scans": (
        np.stack([STACK, STACK / 2]),
        lambda dot, w, x: lax.scan(lambda x, w: (layers(dot, w, x), None), x, w)[0],
    ),
}


def steps(fn, w, state, count=2):
    """The outputs and gradients of the last step, what it saw, and the state after it."""

    @jax.jit
    def step(state, x):
        y, (dw, seen) = jax.value_and_grad(lambda w, state: (fn(w, x, state) * DY).sum(), (0, 1))(w, state)
        return (y, dw), seen, fp8jax.update_state(state, seen)

    for factor in (8, 1)[:count]:
        found, seen, state = step(state, factor * X)
    return found, seen, state


@pytest.mark.parametrize("name", STRUCTURES)
def test_delayed_equals_our_op_with_its_state_written_in(name):
    (w, structure), recipe = STRUCTURES[name], fp8jax.DelayedScaling(history_len=4)
    f = autocast(lambda p, x: structure(jnp.matmul, p["w"], x), recipe)
    fresh = f.init({"w": w}, X)
    assert jax.tree.map(jnp.shape, fresh["w"].amax_history) == (*w.shape[:-2], 3, 4)

    def by_hand(w, x, state):
        return structure(lambda x, pair: fp8jax.matmul(x, pair[0], state=pair[1]), (w, state), x)

    found, seen, state = steps(lambda w, x, state: f({"w": w}, x, fp8_state=state), w, fresh)
    expected, expected_seen, expected_state = steps(by_hand, w, fresh["w"])
    assert max(map(error, found, expected)) < 1e-3
    np.testing.assert_array_equal(state["w"].amax_history, expected_state.amax_history)
    assert (state["w"].amax_history[..., :2] > 0).all()
    np.testing.assert_allclose(fp8jax.health(seen)["w"], fp8jax.health(expected_seen), atol=2e-3)


def test_the_history_sets_the_scale_also_of_a_shared_activation_and_in_a_while_loop():
    def fn(p, x):
        return lax.while_loop(lambda c: c[0] < 1, lambda c: (1, c[1] @ p["a"] + c[1] @ p["b"]), (0, x))[1]

    params, recipe = {"a": W, "b": W.T}, fp8jax.DelayedScaling(rescale=False)
    once = autocast(lambda p, x: (x @ p["a"] + x @ p["b"]).sum(), recipe)
    state = once.init(params, X)
    state = fp8jax.update_state(state, jax.grad(lambda state: once(params, X, fp8_state=state))(state))
    f = jax.jit(autocast(fn, recipe))
    assert error(f(params, X, fp8_state=state), fn(params, X)) < 0.05
    assert error(f(params, 64 * X, fp8_state=state), fn(params, 64 * X)) > 0.5


@pytest.mark.parametrize("recipe", ["current", "rowwise", "block"])
def test_health_names_the_weight_and_the_layer_and_changes_no_result(recipe):
    def loss(p, x):
        return (x @ p["q"] + x @ p["k"]).sum() + lax.map(lambda w: X @ w, p["stack"]).sum()

    params, x = {"q": W, "k": W, "stack": STACK.copy()}, X.copy()
    params["stack"][1, 0, 0], x[:6] = np.nan, np.inf
    f = autocast(loss, recipe, health=True)
    state = f.init(params, x)
    found = fp8jax.health(jax.jit(jax.grad(lambda state: f(params, x, fp8_state=state)))(state))
    np.testing.assert_array_equal([found[name].nonfinite for name in "qk"], [[0.25, 0, 0]] * 2)
    np.testing.assert_array_equal(found["stack"].nonfinite[:, 1], [0, 1 / W.size, 0])
    clean = {"q": W, "k": W, "stack": STACK}
    assert f(clean, X, fp8_state=state) == f(clean, X)


@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_meshes_see_what_one_device_sees(kind):
    def plain(w, x):
        return layers(jnp.matmul, w, x)

    def run(fn, place):
        f = autocast(fn, "delayed")
        return steps(
            lambda w, x, state: f(w, place(x), fp8_state=state), STACK, autocast(plain, "delayed").init(STACK, X)
        )

    expected, _, expected_state = run(plain, lambda x: x)
    mapped = jax.shard_map(plain, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data"))
    place = lax.with_sharding_constraint if kind == "auto" else jax.sharding.reshard
    with jax.set_mesh(explicit_mesh(AxisType.Auto if kind == "auto" else AxisType.Explicit, data=2)):
        found, _, state = run(mapped if kind == "shard_map" else plain, lambda x: place(x, jax.P("data")))
    assert max(map(error, found, expected)) < 0.01
    np.testing.assert_array_equal(state["weight"].amax_history, expected_state["weight"].amax_history)


def test_stock_optimizers_and_checkpoints_take_the_state(tmp_path):
    f = autocast(lambda p, x: jnp.square(layers(jnp.matmul, p["blocks"]["w"], x)).mean(), "delayed", keep_first=1)
    params = {"blocks": {"w": jnp.asarray(STACK)}}
    both, tx = (params, f.init(params, X)), fp8jax.optim.with_scales(optax.adamw(1e-2))
    grads = jax.grad(lambda both: f(both[0], X, fp8_state=both[1]))(both)
    stepped = optax.apply_updates(both, tx.update(grads, tx.init(both), both)[0])
    history = stepped[1]["blocks/w"].amax_history
    np.testing.assert_array_equal(history, fp8jax.update_state(both[1], grads[1])["blocks/w"].amax_history)
    assert (history[..., 0] > 0).all(1).tolist() == [False, True, True]
    with fp8jax.checkpoint.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, stepped)
        restored = checkpoints.restore(both).model
    jax.tree.map(np.testing.assert_array_equal, restored, stepped)


def test_state_from_one_batch_suits_another_at_which_fewer_matmuls_gain():
    f = autocast(lambda p, x: x @ p["large"] @ p["small"], "delayed")
    params = {name: jax.ShapeDtypeStruct((8192, n), jnp.bfloat16) for name, n in (("large", 8192), ("small", 64))}
    many, few = (jax.ShapeDtypeStruct((rows, 8192), jnp.bfloat16) for rows in (16384, 1))
    state = f.init(params, many)
    found = [[row.in_fp8 for row in fp8jax.explain(f, params, x, fp8_state=state)] for x in (many, few)]
    assert found == [[True, False], [True, True]]


def test_delayed_says_that_it_cannot_enter_a_custom_jvp():
    f = autocast(lambda p, x: with_a_rule(jnp.matmul, p["ruled"], x @ p["w"]), "delayed")
    params = {"w": W, "ruled": STACK}
    ours, other = reasons(functools.partial(f, fp8_state=f.init(params, X)), params, X)
    assert ours is None
    assert "custom_jvp" in other


def test_state_that_does_not_fit_is_refused_by_its_path():
    f = autocast(lambda p, x: layers(jnp.matmul, p["w"], x), "delayed")
    state = f.init({"w": STACK}, X)
    shorter = {"w": fp8jax.adapt_state(state["w"], fp8jax.DelayedScaling(history_len=2))}
    for given, w, message in (
        (state, STACK[:2], r"fp8_state\['w'\] has the shape \(3, "),
        (shorter, STACK, r"fp8_state\['w'\].*adapt_state"),
        ({}, STACK, "no ScaleState for the weight 'w'"),
        (state | {"other/w": state["w"]}, STACK, "has 'other/w'"),
    ):
        with pytest.raises(ValueError, match=message):
            f({"w": w}, X, fp8_state=given)
    with pytest.raises(ValueError, match="health=True"):
        autocast(jnp.matmul).init(W, W)
    with pytest.raises(ValueError, match=r"no scale state.*health=True"):
        fp8jax.health({"w": W})
