import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import fp8jax
from tests.fp8jax.passes import explicit_mesh
from tests.oracle import error, gaussian


def layer(x, w):
    return jnp.tanh(x @ w)


def scanned(inner, **options):
    """Each of these takes one more leading axis of weights than what it wraps."""
    return lambda x, ws: jax.lax.scan(lambda x, w: (inner(x, w), None), x, ws, **options)[0]


STACKING = {
    "scan": scanned,
    "reversed": lambda inner: scanned(inner, reverse=True, unroll=2),
    "unrolled": lambda inner: lambda x, ws: inner(inner(x, ws[0]), ws[1]),
}
WRAPPERS = STACKING | {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "tied": lambda inner: lambda x, w: inner(inner(x, w), w),
    "closed over": lambda inner: lambda x, w: jax.lax.scan(lambda x, _: (inner(x, w), None), x, length=2)[0],
    "cond": lambda inner: lambda x, w: jax.lax.cond(x.sum() < 99, inner, lambda x, _: x, x, w),
}


@hypothesis.settings(max_examples=25)
@hypothesis.given(st.lists(st.sampled_from(sorted(WRAPPERS)), max_size=3))
@hypothesis.example(["remat", "scan", "reversed", "jit"])
def test_it_equals_adding_afterwards(names):
    model = layer
    for name in names:
        model = WRAPPERS[name](model)
    shape = (2,) * sum(name in STACKING for name in names) + (4, 4)
    x, w, total = gaussian(0, 3, 4), gaussian(1, *shape), gaussian(2, *shape)
    gradient = jax.grad(lambda w, x: (model(x, w) ** 2).sum())
    actual = jax.jit(fp8jax.accumulate(gradient))(total, w, x)
    np.testing.assert_allclose(actual, total + jax.jit(gradient)(w, x), rtol=1e-5, atol=1e-6)


def test_a_constant_in_a_jitted_function_under_remat():
    weighted = jax.custom_vjp(lambda w: w)
    weighted.defvjp(lambda w: (w, None), jax.jit(lambda _, dw: (dw * np.float32([[1, 2, 3, 4]]),)))
    gradient = jax.grad(lambda w, x: scanned(jax.checkpoint(lambda x, w: layer(x, weighted(w))))(x, w).sum())
    x, w, total = gaussian(0, 3, 4), gaussian(1, 2, 4, 4), gaussian(2, 2, 4, 4)
    actual = jax.jit(fp8jax.accumulate(gradient))(total, w, x)
    np.testing.assert_allclose(actual, total + gradient(w, x), rtol=1e-5, atol=1e-6)


def test_results_that_are_inputs_constants_repeated_or_used_again():
    def results(x):
        last, stacked = jax.lax.scan(lambda carry, row: (carry + row, (row, 2 * row, 2.0)), x[0], x)
        nothing = jax.lax.scan(lambda carry, row: (carry, 2 * row), 0, x[:0])[1]
        twice = x * 3
        return [x, 1.0, twice, twice, last, *stacked, stacked[1] + 1, nothing], {"aux": stacked[0]}

    x = gaussian(0, 3, 2)
    values, aux = results(x)
    total = [jnp.full(jnp.shape(value), float(i)) for i, value in enumerate(values)]
    found, found_aux = fp8jax.accumulate(results, has_aux=True)(total, x=x)
    for i, (actual, value) in enumerate(zip(found, values, strict=True)):
        np.testing.assert_allclose(actual, value + i, rtol=1e-6)
    np.testing.assert_array_equal(found_aux["aux"], aux["aux"])


def test_a_float32_total_keeps_what_bfloat16_would_lose():
    small = fp8jax.accumulate(lambda: jax.lax.map(lambda x: x / 1024, jnp.ones(3, jnp.bfloat16)))
    np.testing.assert_array_equal(small(np.ones(3, np.float32)), np.full(3, 1 + 2**-10, np.float32), strict=True)


def test_a_scan_holds_no_second_set_of_gradients():
    ws, xs = jnp.ones((16, 128, 128)), jnp.ones((2, 4, 128))
    gradient = jax.grad(lambda ws, x: scanned(layer)(x, ws).sum())

    def peak(add):
        step = jax.jit(
            lambda total, ws: jax.lax.scan(lambda to, x: (add(to, ws, x), None), total, xs)[0], donate_argnums=0
        )
        return step.lower(ws, ws).compile().memory_analysis().temp_size_in_bytes

    assert peak(lambda total, *args: total + gradient(*args)) >= ws.nbytes
    assert peak(fp8jax.accumulate(gradient)) < ws.nbytes / 4


@pytest.mark.parametrize("inside_shard_map", [False, True])
def test_on_a_mesh(inside_shard_map):
    def added(ws, x):
        ws = jax.lax.pcast(ws, "x", to="varying") if inside_shard_map else ws
        total = fp8jax.accumulate(jax.grad(lambda ws: model(x, ws).sum()))(jnp.ones(ws.shape), ws)
        return jax.lax.psum(total, "x") - 1 if inside_shard_map else total

    model, ws, x = (
        scanned(lambda x, w: fp8jax.matmul(x, w, recipe="rowwise")),
        gaussian(0, 2, 16, 16),
        gaussian(1, 8, 16),
    )
    with jax.set_mesh(explicit_mesh(x=2)):
        run = jax.shard_map(added, in_specs=(P(), P("x")), out_specs=P()) if inside_shard_map else added
        actual = jax.jit(run)(jax.device_put(ws, P() if inside_shard_map else P(None, "x")), jax.device_put(x, P("x")))
    np.testing.assert_allclose(actual, 1 + jax.grad(lambda ws: model(x, ws).sum())(ws), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("total", "has_aux", "message"),
    [
        ({"w": jnp.zeros(3)}, False, r"total\['w'\] has the shape \(3,\), but what is added to it has \(2,\)"),
        (0.0, False, "not the same pytree"),
        ({"w": jnp.zeros(2)}, True, "must return a pair"),
    ],
)
def test_a_total_that_does_not_fit_is_refused(total, has_aux, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fp8jax.accumulate(lambda: {"w": jnp.ones(2)}, has_aux)(total)


def test_it_takes_nnx_grad_and_keeps_what_the_model_changes():
    model = nnx.Sequential(nnx.Linear(16, 8, rngs=nnx.Rngs(0)), nnx.BatchNorm(8, rngs=nnx.Rngs(0)))
    twin, x = nnx.clone(model), gaussian(0, 4, 16)
    gradient = nnx.value_and_grad(lambda model, x: (model(x) ** 3).mean())
    total = 0, jax.tree.map(jnp.ones_like, nnx.state(model, nnx.Param))
    found = nnx.jit(fp8jax.accumulate(gradient))(total, model, x)
    expected = jax.tree.map(jnp.add, total, nnx.jit(gradient)(twin, x))
    assert max(jax.tree.leaves(jax.tree.map(error, (found, nnx.state(model)), (expected, nnx.state(twin))))) < 1e-5


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
def test_a_python_number_adds_as_it_does_in_jax_and_an_integer_array_is_refused(wrap):
    added = wrap(fp8jax.accumulate(lambda x: (x, 2)))
    total, count = added((0, 1), jnp.bfloat16(0.75))
    assert (total.item(), total.dtype, count.item(), count.dtype) == (0.75, jnp.bfloat16, 3, jnp.int32)
    with pytest.raises(TypeError, match=r"total\[0\] is int32, which would truncate"):
        added((jnp.zeros((), jnp.int32), 0), jnp.float32(0.75))


@pytest.mark.parametrize("loop", ["adds", "reads the sum", "tests the sum", "scales the sum"])
def test_a_loop_that_adds_to_a_result(loop):
    def fn(x, trips):
        def body(state):
            trip, total, other = state
            total, other = total * 2 if loop == "scales the sum" else total, other + total * (loop == "reads the sum")
            return trip + 1, total + jnp.sin(x + trip), other if loop == "reads the sum" else state[2]

        def goes_on(state):
            return state[1].max() < 1.5 if loop == "tests the sum" else state[0] < trips

        start = jax.lax.optimization_barrier((0, jax.jit(jnp.cos)(x), x))
        return jax.lax.while_loop(goes_on, body, start)[1:]

    x, totals = jnp.linspace(0.2, 1, 6), (jnp.full(6, 5.0), jnp.ones(6))
    for trips in (0, 3):
        expected = jax.tree.map(jnp.add, totals, fn(x, trips))
        np.testing.assert_allclose(jax.jit(fp8jax.accumulate(fn))(totals, x, trips), expected, rtol=1e-6)
    mapped, trips = jax.vmap(fn), jnp.arange(6) % 4
    expected = jax.tree.map(jnp.add, totals, mapped(x, trips))
    np.testing.assert_allclose(fp8jax.accumulate(mapped)(totals, x, trips), expected, rtol=1e-6)


@pytest.mark.parametrize(("recipe", "skewed"), [("current", False), ("block", True)])
def test_the_gemms_of_experts_add_their_own_gradients_in_every_round(recipe, skewed):
    with jax.set_mesh(explicit_mesh(data=1, expert=4)):
        layer = fp8jax.nnx.MoE(128, 128, 8, 1, recipe=recipe, rngs=nnx.Rngs(0))
        for part in (layer.gate_up, layer.down):
            part.kernel = nnx.Param(jax.device_put(part.kernel[...], P("expert")))
        x = gaussian(0, 64, 128)
        x = jax.device_put(x[:1] + x / 100 if skewed else x, P(("data", "expert")))
        gradient, total = jax.grad(lambda layer, x: (layer(x) ** 2).sum()), jax.tree.map(jnp.ones_like, layer)
        added = jax.jit(fp8jax.accumulate(gradient))
        assert str(jax.make_jaxpr(added)(total, layer, x)).count("epilogue='accumulate'") == 4
        actual, expected = added(total, layer, x), jax.jit(gradient)(layer, x)
    for found, exact in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(found, 1 + exact, rtol=1e-5, atol=1e-5)
