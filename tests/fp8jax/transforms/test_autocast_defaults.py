"""What `autocast` leaves alone by default, what it warns of, and what it must not change."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import lax
from jax.sharding import AxisType

import fp8jax
from fp8jax import autocast
from tests.fp8jax.passes import explicit_mesh
from tests.fp8jax.transforms.test_autocast import STACK, W, X, reasons
from tests.oracle import error, gaussian

TOKENS = np.arange(24)
SENSITIVE = {
    "one_hot": (lambda w, x: jax.nn.one_hot(TOKENS + x.argmax(), 32, dtype=x.dtype) @ w, "one-hot"),
    "where": (lambda w, x: jnp.where(x.argmax(1)[:, None] == jnp.arange(32)[None], 1.0, 0.0) @ w, "one-hot"),
    "rows of eye": (lambda w, x: jnp.einsum("vd,tv->td", w, jnp.eye(32)[x.argmax(1)]), "one-hot"),
    "top_k": (lambda w, x: lax.top_k(jax.nn.sigmoid(x @ w) + w[:1], 2), "ranked"),
    "argsort": (lambda w, x: jnp.argsort(-(x @ w)), "ranked"),
    "sampling": (lambda w, x: jax.random.categorical(jax.random.key(0), (x @ w)[-1] / 0.7), "ranked"),
    "softmax": (lambda w, x: jax.nn.softmax((x @ w).astype(jnp.bfloat16), where=x > 0), "softmax"),
    "log_softmax": (lambda w, x: jax.nn.log_softmax(30 * jnp.tanh(x @ w / 30)), "softmax"),
    "optax": (lambda w, x: optax.softmax_cross_entropy_with_integer_labels(x @ w + w[:1], TOKENS), "softmax"),
    "cache": (lambda w, x: (x @ w.T, lax.dynamic_update_slice(w, x[:1], (3, 0))), "cache"),
}


@pytest.mark.parametrize("name", SENSITIVE)
def test_lookups_routers_heads_and_caches_stay_exact_unless_they_are_named(name):
    part, why = SENSITIVE[name]

    def fn(p, x):
        return x @ p["hidden"], jax.jit(part)(p["special"], x)

    params = {"hidden": W, "special": W}
    for f in (autocast(fn), autocast(fn, include="*")):
        hidden, special = reasons(f, params, X)
        assert hidden is None
        assert why in special
    jax.tree.map(np.testing.assert_array_equal, jax.jit(f)(params, X)[1], jax.jit(fn)(params, X)[1])
    assert reasons(autocast(fn, include=["hidden", "special"]), params, X) == [None, None]


@pytest.mark.parametrize("activation", [jax.nn.softplus, jax.nn.elu, jax.nn.silu, jax.nn.relu, lambda x: x * (x == x)])
def test_hidden_layers_are_not_taken_for_heads(activation):
    def fn(p, x):
        def layer(x, w):
            scores = jax.nn.softmax(x @ w @ x.T)
            return x + activation(scores @ x @ w).sum(0)[None] + activation(x @ w) @ w, None

        return jax.nn.logsumexp(lax.scan(layer, x, p["layers"])[0] @ p["head"], -1)

    rows = fp8jax.explain(autocast(fn), {"layers": STACK, "head": W}, X)
    assert {(row.name, row.in_fp8) for row in rows if row.name in ("layers", "head")} == {
        ("layers", True),
        ("head", False),
    }


def test_flaxs_caches_and_statistics_are_not_weights():
    class Model(nnx.Module):
        def __init__(self):
            self.w, self.keys, self.whitening = nnx.Param(W), nnx.Cache(W), nnx.BatchStat(W)

    def of_linen(v, x):
        return x @ v["params"]["w"] @ v["cache"]["keys"] @ v["batch_stats"]["whitening"]

    variables = {"params": {"w": W}, "cache": {"keys": W}, "batch_stats": {"whitening": W}}
    for fn, held in ((lambda m, x: x @ m.w[...] @ m.keys[...] @ m.whitening[...], Model()), (of_linen, variables)):
        assert [why and why[:22] for why in reasons(autocast(fn), held, X)] == [None, *["a cache or a statistic"] * 2]


def test_a_function_that_has_only_a_head_runs_as_it_did_and_says_so():
    def fn(w, x):
        return jax.nn.softmax(x @ w)

    with pytest.warns(UserWarning, match="converts nothing.*softmax"):
        np.testing.assert_array_equal(autocast(fn)(W, X), fn(W, X))


@pytest.mark.parametrize("recipe", ["current", "delayed"])
@pytest.mark.parametrize("neighbour", [1e6, np.nan])
def test_a_member_of_a_batch_of_weights_does_not_feel_its_neighbour(recipe, neighbour):
    f, xs = autocast(jax.vmap(lambda w, x: x @ w), recipe, health=True), np.stack([X, X])
    loss = jax.jit(jax.value_and_grad(lambda w, x: f(w, x, fp8_state=f.init(w, x))[0].sum(), (0, 1)))
    calm, beside = (loss(np.stack([W, W * factor]), xs * np.float32([[[1]], [[factor]]])) for factor in (1, neighbour))
    assert calm[0] == beside[0]
    for ours, other in zip(calm[1], beside[1], strict=True):
        np.testing.assert_array_equal(ours[0], other[0])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
@pytest.mark.parametrize("by_hand", [False, True])
def test_gradients_are_summed_between_devices_in_the_models_dtype(dtype, by_hand):
    def loss(w, x):
        dot = jax.shard_map(
            lambda w, x: x @ w.astype(dtype), in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data")
        )
        return jnp.sin(dot(w, x) if by_hand else x @ w.astype(dtype)).astype(jnp.float32).sum()

    with jax.set_mesh(explicit_mesh(AxisType.Explicit, data=2)):
        x = jax.device_put(X.astype(dtype), jax.P("data"))
        text = jax.jit(jax.grad(autocast(loss))).lower(W, x).as_text()
    name = {jnp.bfloat16: "bf16", jnp.float16: "f16", jnp.float32: "f32"}[dtype]
    sums = [part.partition("}) : (")[2].partition(")")[0] for part in text.split("stablehlo.all_reduce")[1:]]
    assert [found for found in sums if "32x32" in found] == [f"tensor<32x32x{name}>"]


def test_a_large_matmul_that_is_out_of_reach_gets_a_warning_with_the_fix():
    base, x = jnp.ones((1024, 1024)), jnp.ones((8, 1024))
    sealed = jax.custom_vjp(jnp.matmul)
    sealed.defvjp(lambda x, w: (x @ w, None), lambda _, dy: (None, None))

    def said(fn, *args, **options):
        with warnings.catch_warnings(record=True) as found:
            warnings.simplefilter("always")
            jax.eval_shape(autocast(fn, **options), *args)
        return " ".join(str(warning.message) for warning in found if "16 bits" in str(warning.message))

    def lora(a, base, x):
        with jax.named_scope("base"):
            y = x @ base.astype(x.dtype).T
        return y + x @ a

    assert "list in weights=" in said(lambda a, x: lora(a, base, x), base[:, :1], x)
    assert "list in weights=" in said(lora, base[:, :1], base, x)
    assert "custom_vjp" in said(lambda p, x: sealed(x @ p[0], p[1]), [base, base], x)
    assert not said(lora, base[:, :1], base, x, weights=(0, 1))
    assert not said(lora, base[:, :1], base, x, exclude="base")
    assert not said(lambda w, x: x @ w, base, base)


class Changing(nnx.Module):
    def __init__(self):
        self.linear, self.target = (nnx.Linear(32, 32, rngs=nnx.Rngs(seed)) for seed in (0, 1))
        self.first, self.hidden = nnx.Param(jnp.zeros(32)), nnx.Variable(jnp.ones(32))
        self.calls, self.stride, self.mode = nnx.Variable(0), nnx.Variable(1), "new"


CHANGES = {
    "another variable's value": lambda m: m.hidden.set_value(m.first[...]),
    "a whole layer": lambda m: nnx.update(m.target, nnx.state(m.linear)),
    "a Python number": lambda m: m.calls.set_value(m.calls.get_value() + 1),
    "a new variable": lambda m: setattr(m, "seen", nnx.data(nnx.Intermediate(m.first[...] + m.hidden[...]))),
    "a static attribute": lambda m: setattr(m, "mode", "used"),
    "a deletion": lambda m: hasattr(m, "target") and delattr(m, "target"),
    "a tie": lambda m: setattr(m.target, "kernel", m.linear.kernel),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_a_function_does_to_an_nnx_model_is_kept_as_under_nnx_jit(change):
    def after(wrap):
        model, step = Changing(), wrap(lambda m, x: (CHANGES[change](m), m.linear(x))[1])
        kernel = model.linear.kernel
        for _ in range(2):
            step(model, X)
        assert model.linear.kernel is kernel
        return nnx.split(model)

    (graph, state), (expected_graph, expected) = after(autocast), after(nnx.jit)
    assert graph == expected_graph
    jax.tree.map(np.testing.assert_array_equal, state, expected)


def test_only_arrays_are_traced():
    class Decoder(linen.Module):
        shape: tuple = (4, 8)
        dtype: object = jnp.float32

        @linen.compact
        def __call__(self, x, rows, names):
            return linen.Dense(32, dtype=self.dtype, name=str(names[0]))(x)[:rows].reshape(-1, *self.shape)

    args = X, np.prod([2, 2]), np.array(["dense"])
    variables = Decoder().init(jax.random.key(0), *args)
    assert 0.01 < error(autocast(Decoder().apply)(variables, *args), Decoder().apply(variables, *args)) < 0.05


def test_it_takes_its_own_output():
    once = autocast(functools.partial(lambda v, w, x: x @ w * v, gaussian(0, 1, 32)))
    np.testing.assert_array_equal(autocast(once)(W, X), once(W, X))
