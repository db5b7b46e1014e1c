import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxprs_in_params
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import fp8jax
from tests import oracle
from tests.fp8jax.passes import RECIPES, explicit_mesh, observe, state_for, with_gradients
from tests.oracle import error, gaussian
from tests.pallas_kernels.backends import needs_mosaic

ROWS, K, N = 288, 160, 136
X, W, DY = gaussian(0, ROWS, K), gaussian(1, 4, K, N), gaussian(2, ROWS, N)
EDGE_CASES = [(0, 1, 0, 255), (127, 129, 1, 0), (0, 0, ROWS, 0), (0, 0, 0, 0)]
RANDOM = [tuple(np.random.default_rng(seed).multinomial(ROWS, [0.05, 0.5, 0.01, 0.3, 0.14])[:4]) for seed in range(3)]


@functools.partial(jax.jit, static_argnums=(4, 5))
def passes(x, w, dy, sizes, recipe, backend="auto"):
    options = {"group_sizes": jnp.asarray(sizes), "recipe": recipe, "state": state_for(recipe), "backend": backend}
    return with_gradients(functools.partial(fp8jax.ragged_dot, **options), x, w, dy)


def group_by_group(gemms, x, w, dy, sizes):
    y, dx, dw = np.zeros(dy.shape), np.zeros(x.shape), np.zeros(w.shape)
    for group, (size, end) in enumerate(zip(sizes, np.cumsum(sizes), strict=True)):
        if size:
            rows = slice(end - size, end)
            y[rows], dx[rows], dw[group] = gemms(x[rows], w[group], dy[rows])
    return y, dx, dw


def exact(x, w, dy):
    x, w, dy = (np.asarray(a, np.float64) for a in (x, w, dy))
    return x @ w, dy @ w.T, x.T @ dy


def with_nan_past(sizes, *arrays):
    return [np.where(np.arange(len(a))[:, None] < sum(sizes), a, np.float32("nan")) for a in arrays]


@pytest.mark.parametrize("recipe", [*RECIPES, "bf16"])
def test_each_group_equals_its_own_dense_matmul(recipe):
    gemms = exact if recipe == "bf16" else functools.partial(oracle.three_gemms, recipe=recipe)
    for sizes in EDGE_CASES + RANDOM:
        x, dy = with_nan_past(sizes, X, DY)
        y, dx, dw = found = passes(x, W, dy, np.array(sizes), recipe)
        assert max(map(error, found, group_by_group(gemms, x, W, dy, sizes))) < 1e-5, sizes
        assert not any(zeros.any() for zeros in (y[sum(sizes) :], dx[sum(sizes) :], dw[np.equal(sizes, 0)]))


@pytest.mark.parametrize("where", [pytest.param("cpu", marks=needs_mosaic), pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("recipe", ["current", "block"])
@pytest.mark.filterwarnings("ignore:On a CPU the mosaic backend")
def test_the_kernels_give_each_group_its_own_dense_matmul(recipe, where):
    w, dy = W[:, :100, :72], DY[:, :72]
    for sizes in [EDGE_CASES[0], RANDOM[0]] if where == "cpu" else EDGE_CASES + RANDOM:
        x, cotangent = with_nan_past(sizes, X[:, :100], dy)
        arguments = jax.device_put((x, w, cotangent, np.array(sizes)), jax.devices(where)[0])
        with jax.default_device(jax.devices(where)[0]):
            y, dx, dw = found = jax.device_get(passes(*arguments, recipe, "mosaic"))
        expected = group_by_group(functools.partial(oracle.three_gemms, recipe=recipe), x, w, cotangent, sizes)
        assert max(map(error, found, expected)) < (1e-5 if where == "cpu" else 5e-3), sizes
        assert not any(zeros.any() for zeros in (y[sum(sizes) :], dx[sum(sizes) :], dw[np.equal(sizes, 0)]))


def test_it_is_near_lax_in_float64():
    sizes = np.array(RANDOM[0])
    with jax.enable_x64():
        dot = functools.partial(lax.ragged_dot, group_sizes=sizes)
        expected = with_gradients(dot, *(a.astype(np.float64) for a in (X, W, DY)))
    for found, right, limit in zip(passes(X, W, DY, sizes, "current"), expected, (0.05, 0.08, 0.08), strict=True):
        assert 0.01 < error(found, right) < limit


@pytest.mark.parametrize("recipe", ["current", "rowwise", "block"])
@pytest.mark.parametrize("factor", [1e4, float("nan")])
def test_one_group_changes_no_other(recipe, factor):
    sizes, (x, w, dy) = np.array([100, 60, 90, 38]), (a.copy() for a in (X, W, DY))
    x[100, 0], w[1, 0, 0], dy[100:160] = factor, factor, dy[100:160] * factor
    others = [np.r_[:100, 160:ROWS]] * 2 + [np.array([0, 2, 3])]
    found = passes(x, w, dy, sizes, recipe)
    for changed, before, at in zip(found, passes(X, W, DY, sizes, recipe), others, strict=True):
        np.testing.assert_array_equal(changed[at], before[at])
    assert np.isnan(found[0][100:160, 0]).all() == np.isnan(factor)


@pytest.mark.parametrize(
    ("given", "meant"),
    [((-5, 100, 2**31 - 1, 2**31 - 1), (0, 100, 188, 0)), ((200, -(2**31), 200, 1), (200, 0, 88, 0))],
)
def test_traced_sizes_out_of_range_stay_within_the_rows(given, meant):
    found, expected = (passes(X, W, DY, np.array(sizes), "block") for sizes in (given, meant))
    jax.tree.map(np.testing.assert_array_equal, found, expected)


@pytest.mark.parametrize(
    ("w", "sizes", "message"),
    [
        (W, [1, -2, 3, 4], "cannot be negative, but has -2"),
        (W, [200, 200, 0, 0], "add up to 400, which is more than the 288 rows"),
        (W, [1, 2], "group dimension size to be 2, got 4"),
        (W, [1.0, 2, 3, 4], "must be integers"),
        (W[0], [1], r"takes \[rows, k\] and \[groups, k, n\]"),
        (W[:, 1:], [1, 2, 3, 4], "contracting axes must be equal"),
    ],
)
def test_mistakes_name_their_cause(w, sizes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.jit(lambda x: fp8jax.ragged_dot(x, w, sizes))(X)


def test_no_rows():
    y, _, dw = passes(X[:0], W, DY[:0], np.zeros(4, int), "current")
    assert y.shape == (0, N)
    assert not dw.any()


@pytest.mark.parametrize(
    ("lhs", "rhs", "sizes", "numbers", "subscripts"),
    [
        ((24, 20), (16, 3, 24), [5, 0, 13], ((((0,), (2,)), ((), ())), (1,), (1,)), "km,ngk,gm->mn"),
        (
            (2, 20, 24),
            (3, 2, 24, 16),
            [[5, 0, 13], [1, 9, 10]],
            ((((2,), (2,)), ((0,), (1,))), (1,), (0,)),
            "bmk,gbkn,bgm->bmn",
        ),
        ((20, 2, 24), (3, 24, 4, 4), [5, 0, 13], ((((2,), (1,)), ((), ())), (0,), (0,)), "mik,gknj,gm->minj"),
        ((20, 24), (20, 16), [5, 0, 13], ((((0,), (0,)), ((), ())), (0,), ()), "mk,mn,gm->gkn"),
    ],
)
def test_the_general_form(lhs, rhs, sizes, numbers, subscripts):
    sizes, numbers, x, w = (
        np.array(sizes),
        lax.RaggedDotDimensionNumbers(*numbers),
        gaussian(0, *lhs),
        gaussian(1, *rhs),
    )
    ends, rows = np.cumsum(sizes, -1)[..., None], np.arange(20)
    masked = functools.partial(
        lambda x, w: jnp.einsum(subscripts, x, w, (rows < ends) & (rows >= ends - sizes[..., None]))
    )
    dy = gaussian(2, *masked(x, w).shape)
    found = jax.jit(functools.partial(with_gradients, lambda x, w: fp8jax.ragged_dot_general(x, w, sizes, numbers)))(
        x, w, dy
    )
    for actual, expected, limit in zip(found, with_gradients(masked, x, w, dy), (0.05, 0.08, 0.08), strict=True):
        assert 0.01 < error(actual, expected) < limit


def test_the_backward_pass_keeps_fp8_and_the_state_records_amaxes():
    state, sizes = fp8jax.init_state("delayed"), np.array(RANDOM[0])
    y, pull = jax.vjp(lambda x, w, state: fp8jax.ragged_dot(x, w, sizes, state=state), 3 * X, W, state)
    assert {leaf.dtype.itemsize for leaf in jax.tree.leaves(pull) if leaf.size >= X.size} == {1}
    np.testing.assert_array_equal(fp8jax.health(pull(jnp.full_like(y, 100))[2]).amax, [16, 8, 128])


def test_a_quantized_weight_is_not_rounded_again():
    w, sizes = fp8jax.quantize(W, block=(128, 128)), RANDOM[0]

    def forward(x, w, dy):
        return oracle.round_trip(x, oracle.E4M3, (1, 128), True) @ w, 0, 0

    expected = group_by_group(forward, X, np.asarray(w.dequantize()), DY, sizes)[0]
    assert error(fp8jax.ragged_dot(X, w, sizes, recipe="block"), expected) < 1e-5


def test_autocast_and_explain_know_it():
    sizes = np.array(RANDOM[0])
    fn = fp8jax.autocast(lambda params, x, sizes: lax.ragged_dot(x, params["experts"], sizes), "block")
    found = jax.jit(functools.partial(with_gradients, lambda x, w: fn({"experts": w}, x, sizes)))(X, W, DY)
    assert max(map(error, found, passes(X, W, DY, sizes, "block"))) < 1e-6
    (row,) = rows = fp8jax.explain(fn, {"experts": W}, X, sizes)
    assert (row.name, row.shape, row.recipe, rows.fp8_share) == ("experts", (ROWS, K, N), "block", 1)


@pytest.mark.parametrize(
    ("kind", "of_x", "of_w"),
    [
        (AxisType.Explicit, P("a"), P(None, "a", "b")),
        (AxisType.Explicit, P("a", "b"), P(None, "b")),
        (AxisType.Explicit, P(("a", "b")), P("b")),
        (AxisType.Auto, P("a"), P(None, "a")),
    ],
)
def test_meshes_equal_one_device(kind, of_x, of_w):
    # Rows of a device have scales of their own, so the shards here end where groups do.
    args, sizes = (gaussian(0, 64, 256), gaussian(1, 4, 256, 256), gaussian(2, 64, 256)), np.array([16, 16, 16, 9])
    expected = passes(*args, sizes, "block")
    with jax.set_mesh(explicit_mesh(kind, a=2, b=2)):
        x, w = jax.device_put(args[0], of_x), jax.device_put(args[1], of_w)
        dot = functools.partial(fp8jax.ragged_dot, group_sizes=sizes, recipe="block")
        found = jax.jit(lambda x, w: (dot(x, w), *jax.grad(lambda *a: (dot(*a) * args[2]).sum(), (0, 1))(x, w)))(x, w)
    assert max(map(error, found, expected)) < 1e-5


def test_it_is_one_equation_as_a_matmul_is():
    def primitives(jaxpr):
        for eqn in jaxpr.eqns:
            yield eqn.primitive.name
            yield from (name for inner in jaxprs_in_params(eqn.params) for name in primitives(inner))

    names = primitives(jax.make_jaxpr(fp8jax.ragged_dot)(X, W, np.array(RANDOM[0])).jaxpr)
    assert [name for name in names if name.startswith(("fp8jax", "custom_vjp"))] == ["fp8jax_matmul"]


@pytest.mark.parametrize("backend", ["xla", pytest.param("mosaic", marks=needs_mosaic)])
@pytest.mark.filterwarnings("ignore:On a CPU the mosaic backend")
def test_under_delayed_every_group_takes_its_scales_from_the_history_as_a_dense_matmul_does(backend):
    (x, w, dy), sizes = (X[:200, :100], W[:2, :100, :72], DY[:200, :72]), np.array([130, 70])
    state = fp8jax.init_state(fp8jax.DelayedScaling(rescale=False))
    state = fp8jax.update_state(state, observe(x / 4, w[0] / 4, dy / 4, state)[3])  # so low that all three saturate
    dot = functools.partial(fp8jax.ragged_dot, group_sizes=sizes, state=state, backend=backend)
    with jax.default_device(jax.devices("cpu")[0]):
        found = jax.jit(functools.partial(with_gradients, dot))(x, w, dy)
    assert max(map(error, found, group_by_group(lambda *arrays: observe(*arrays, state)[:3], x, w, dy, sizes))) < 1e-5
    assert min(map(error, found, group_by_group(exact, x, w, dy, sizes))) > 0.15
