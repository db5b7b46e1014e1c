"""What `autocast` computes inside its casts. The oracle is the same function with `fp8jax.matmul` written in."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType

import fp8jax
from fp8jax import autocast
from fp8jax._transforms.fusion import merge
from pallas_kernels.prologues import Chain
from tests.chains import both_passes, plain_dot, random_mlp
from tests.fp8jax.passes import explicit_mesh
from tests.fp8jax.transforms.test_autocast import equations
from tests.oracle import error, gaussian
from tests.pallas_kernels.backends import needs_mosaic

pytestmark = pytest.mark.filterwarnings("ignore:On a CPU the")
RECIPES = ("current", "rowwise", "block")
D, F = 128, 256
W = {name: gaussian(i, *shape, scale=0.1) for i, (name, shape) in enumerate({"gate": (D, F), "up": (D, F)}.items())}
W |= {"down": gaussian(2, F, D, scale=0.1), "gain": gaussian(3, D), "bias": gaussian(4, F)}
X = gaussian(5, 4, 64, D)


def llama(dot, w, x):
    wide = x.astype(jnp.float32)
    x = (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True)) * w["gain"][None, None]).astype(x.dtype)
    gate = dot(x, w["gate"]) + w["bias"][None, None].astype(x.dtype)
    return dot(jax.nn.silu(gate) * dot(x, w["up"]), w["down"])


def fused(model, recipe="block", **options):
    return autocast(functools.partial(model, plain_dot), recipe, **options)


def assert_equals_unfused(model, w, x, recipe="block", tolerance=0.01, **options):
    """The last bit of a sum can move an FP8 value by a step."""
    unfused = functools.partial(model, functools.partial(fp8jax.matmul, preferred_element_type=x.dtype, recipe=recipe))
    actual, expected = (
        jax.jit(functools.partial(both_passes, f))(w, x) for f in (fused(model, recipe, **options), unfused)
    )
    for (path, a), b in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        assert a.dtype == b.dtype
        if a.size > 1 and np.any(b):  # A scalar's gradient is a sum that mostly cancels.
            assert error(a, b) < tolerance, path
    return actual


def named(name, function, *args):
    return [eqn for eqn in equations(jax.make_jaxpr(function)(*args).jaxpr) if eqn.primitive.name == name]


def chains(function, w=W, x=X):
    casts = named("fp8jax_cast", functools.partial(both_passes, function), w, x)
    sources = [jax.tree.unflatten(eqn.params["tree"], eqn.invars)[0].source for eqn in casts]
    return [source.formula for source in sources if isinstance(source, Chain)]


@pytest.fixture
def merging(monkeypatch):
    monkeypatch.setattr(merge, "gains_from_fp8", lambda *_: True)


@pytest.mark.parametrize("seed", range(12))
def test_random_chains_give_the_unfused_values_and_gradients(seed):
    model, w, x = random_mlp(seed, jnp.float32)
    assert_equals_unfused(model, w, x, RECIPES[seed % 3])
    assert chains(fused(model), w, x)


@pytest.mark.parametrize("seed", range(12, 16))
def test_a_chain_in_bfloat16_is_no_further_from_float32_than_the_unfused_one(seed):
    model, w, x = random_mlp(seed, jnp.bfloat16)
    exact = both_passes(functools.partial(random_mlp(seed, jnp.float32)[0], plain_dot), w, x.astype(np.float32))
    unfused = functools.partial(model, functools.partial(fp8jax.matmul, preferred_element_type=x.dtype, recipe="block"))
    actual, expected = (jax.jit(functools.partial(both_passes, f))(w, x) for f in (fused(model), unfused))
    for pick in (lambda r: r[0], lambda r: r[1]["up"], lambda r: r[2]):
        assert error(pick(actual), pick(exact)) < 1.2 * error(pick(expected), pick(exact))


@pytest.mark.parametrize(
    ("seed", "backend"), [*(pytest.param(seed, "mosaic", marks=needs_mosaic) for seed in (1, 2)), (3, "triton")]
)
def test_random_chains_in_the_interpreter(seed, backend):
    assert_equals_unfused(*random_mlp(seed, jnp.float32), "block", backend=backend)


def test_the_norm_the_gate_and_their_gradients_are_in_the_casts():
    operations = [{step.operation for step in formula.steps} for formula in chains(fused(llama))]
    assert ["logistic" in of for of in operations] == [False, True, True, True]
    assert not [
        eqn
        for eqn in named("reduce_sum", functools.partial(both_passes, fused(llama)), W, X)
        if eqn.outvars[0].aval.shape == (F,) and eqn.invars[0].aval.size > F
    ]


def test_a_scan_keeps_only_the_inputs_of_its_chains():
    def stack(dot, w, x):
        return lax.scan(lambda x, w: (x + llama(dot, w, x), None), x, w)[0]

    x, w = X.astype(jnp.bfloat16), jax.tree.map(lambda w: np.stack([w] * 3), W)
    kept = jax.tree.leaves(jax.eval_shape(lambda w, x: jax.vjp(fused(stack), w, x)[1], w, x))
    wide = [(x.shape[-1], x.dtype.name) for x in kept if x.shape[:3] == (3, 4, 64) and x.shape[-1] > 2]
    assert sorted(wide) == [(D, "bfloat16"), (F, "bfloat16"), (F, "bfloat16")]


def test_the_residual_stream_is_read_and_not_added_up_again():
    def stack(dot, w, x):
        return functools.reduce(lambda x, _: x + llama(dot, w, x), range(4), x)

    of_norms = [formula for formula in chains(fused(stack)) if formula.reads("row")]
    assert [len(formula.reads("matrix")) for formula in of_norms] == [1] * 4


def test_an_output_that_the_loss_does_not_use_adds_no_nan():
    def model(dot, w, x):
        hidden = dot(x, w["up"])
        return dot(jax.nn.relu(hidden), w["down"]).sum(), jnp.sqrt(0 * hidden)

    gradients, _ = jax.grad(fused(model), has_aux=True)(W, X)
    assert np.isfinite(gradients["up"]).all()
    assert np.any(gradients["up"])


def test_a_maximum_is_found_again_in_bfloat16():
    def model(dot, w, x):
        hidden = jax.nn.sigmoid(dot(x, w["up"])) * 3
        return dot(hidden * hidden.max(-1, keepdims=True), w["down"])

    assert_equals_unfused(model, W, X.astype(jnp.bfloat16), tolerance=0.05)


@pytest.mark.parametrize(
    "halves", [lambda y: jnp.split(y, 2, -1), lambda y: (y[..., :F], y[..., F:])], ids=["split", "slices"]
)
def test_halves_of_one_product_are_read_and_written_in_place(halves):
    def model(dot, w, x):
        gate, up = halves(dot(x, w["gate_up"]))
        return dot(jax.nn.gelu(gate) * up, w["down"])

    w = {"gate_up": np.concatenate([W["gate"], W["up"]], 1), "down": W["down"]}
    assert_equals_unfused(model, w, X)
    assert [len(formula.results) for formula in chains(fused(model), w)] == [1, 2]


@pytest.mark.parametrize(
    ("between", "why"),
    [
        (jnp.sin, "none: the kernel has no sin"),
        (lambda h: h * X[:, :1, :1] * jnp.tanh(h), "mul, tanh"),
        (lambda h: h * h[:, :1], "only some dimensions"),
        (lambda h: jnp.where(lax.broadcasted_iota(int, h.shape, 2) % 2 == 0, h, 0), "no matrix of booleans"),
        (lambda h: functools.reduce(lambda h, _: jnp.tanh(h) * 2, range(30), h), "too large"),
    ],
    ids=["sin", "by example", "by example and column", "mask", "long"],
)
def test_explain_says_what_is_fused_and_why_not(between, why):
    def model(dot, w, x):
        return dot(between(dot(x, w["up"])), w["down"])

    assert why in fp8jax.explain(fused(model), W, X)[1].fused
    assert_equals_unfused(model, W, X)


def test_small_matmuls_stay_apart_and_a_large_gate_and_up_become_one():
    def count(tokens, d, f):
        shapes = {"gate": (d, f), "up": (d, f), "down": (f, d), "gain": (d,), "bias": (f,)}
        w = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
        return [row.name for row in fp8jax.explain(fused(llama), w, jax.ShapeDtypeStruct((4, tokens, d), jnp.bfloat16))]

    assert count(64, D, F) == ["gate", "up", "down"]
    assert count(4096, 4096, 14336) == ["gate, up", "down"]


@pytest.mark.parametrize("backend", ["xla", pytest.param("mosaic", marks=needs_mosaic)])
def test_a_merged_gate_and_up_give_the_same_under_block_scales(merging, backend):
    x = X[:1] if backend == "mosaic" else X
    assert_equals_unfused(llama, W, x, backend=backend)
    gemms = named("fp8jax_gemm", functools.partial(both_passes, fused(llama)), W, x)
    assert sorted(eqn.params["op"].name for eqn in gemms) == ["dgrad"] * 2 + ["forward"] * 2 + ["wgrad"] * 3


def test_q_k_and_v_of_different_widths_merge(merging):
    def model(dot, w, x):
        q, k, v = (dot(x, w[name]) for name in "qkv")
        return q.reshape(4, 64, 4, D).sum(2) + k.reshape(4, 64, 2, D).max(2) * v[..., D:]

    w = {"q": gaussian(0, D, 4 * D), "k": gaussian(1, D, 2 * D), "v": gaussian(2, D, 2 * D)}
    assert [row.name for row in fp8jax.explain(fused(model), w, X)] == ["k, q, v"]
    assert_equals_unfused(model, w, X)


def test_merged_matmuls_both_learn_the_larger_amax(merging):
    f, w = fused(llama, "delayed"), W | {"up": 64 * W["up"]}
    state = f.init(w, X)
    for _ in range(2):
        y, pull = jax.vjp(lambda state: f(w, X, fp8_state=state), state)
        state = fp8jax.update_state(state, pull(X)[0])
    assert error(y, llama(plain_dot, w, X)) < 0.1
    np.testing.assert_array_equal(*(jax.tree.leaves(state[name]) for name in ("gate", "up")))
    assert np.abs(w["up"]).max() <= state["gate"].amax_history[1, 0] <= 2 * np.abs(w["up"]).max()


@pytest.mark.parametrize("recipe", ["current", "block"])
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
def test_a_mesh_changes_nothing(merging, axis_type, recipe):
    def model(w, x):
        def dot(x, w):
            out = P("data", None, "tensor" if w.shape[1] == F else None)
            if axis_type == AxisType.Auto:
                return lax.with_sharding_constraint(x, P("data", None, "tensor" if len(w) == F else None)) @ w
            return jnp.matmul(x, w, out_sharding=out)

        return llama(dot, w, x)

    expected = jax.jit(functools.partial(both_passes, fused(llama, recipe)))(W, X)
    specs = {"gate": P(None, "tensor"), "up": P(None, "tensor"), "down": P("tensor"), "gain": P(), "bias": P("tensor")}
    with jax.set_mesh(explicit_mesh(axis_type, data=2, tensor=2)):
        w, x = jax.device_put((W, X), (specs, P("data")))
        assert max(len(formula.results) for formula in chains(autocast(model, recipe), w, x)) == 2
        actual = jax.jit(functools.partial(both_passes, autocast(model, recipe)))(w, x)
    assert max(jax.tree.leaves(jax.tree.map(error, actual, expected))) < 0.01


def test_vmap_keeps_the_fusion_and_each_example_s_values():
    f, xs = fused(llama, "current"), np.stack([X, 100 * X[::-1] ** 2])
    assert error(jax.vmap(f, (None, 0))(W, xs), np.stack([f(W, x) for x in xs])) < 0.01
    assert len(chains(jax.vmap(f, (None, 0)), W, xs)) >= 3


def test_a_shared_cast_with_state_works_under_remat():
    plain, rematerialized = (fused(model, "delayed") for model in (llama, jax.checkpoint(llama, static_argnums=0)))
    state = plain.init(W, X)
    gradients = [jax.jit(jax.grad(lambda w, f=f: f(w, X, fp8_state=state).var()))(W) for f in (plain, rematerialized)]
    assert max(jax.tree.leaves(jax.tree.map(error, *gradients))) < 0.01


def test_a_weight_that_is_scaled_by_another_matmuls_result_is_not_merged_with_it(merging):
    def model(dot, w, x):
        gate = dot(x, w["gate"])
        return dot(gate * dot(x, w["up"] * gate.std()), w["down"])

    assert len(fp8jax.explain(fused(model), W, X)) == 3
    assert_equals_unfused(model, W, X)
