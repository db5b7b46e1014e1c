import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fp8jax
from fp8jax import quantize
from tests import oracle
from tests.fp8jax.passes import RECIPES, assert_right, operands, state_for, three_gemms, with_gradients
from tests.oracle import error, gaussian


def assert_follows(op, namesake, a_shape, b_shape):
    # FP8 holds these values exactly, so any misplaced axis shows.
    def numbers(seed, shape):
        return np.random.default_rng(seed).choice([-2, -1, 0.5, 1, 4], shape).astype(np.float32)

    args = numbers(0, a_shape), numbers(1, b_shape)
    args += (numbers(2, jax.eval_shape(namesake, *args).shape),)
    actual, expected = jax.jit(lambda *args: (with_gradients(op, *args), with_gradients(namesake, *args)))(*args)
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), actual, expected)


@pytest.mark.parametrize(
    "shapes",
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 4, 5), (5,)),
        ((2, 7, 5), (5, 3)),
        ((7, 5), (2, 5, 3)),
        ((2, 7, 5), (2, 5, 3)),
        ((6, 1, 2, 7, 5), (4, 2, 5, 3)),
        ((2, 3, 7, 5), (4, 2, 1, 5, 1)),
        ((0, 5), (5, 3)),
        ((4, 0), (0, 3)),
        ((0, 4, 5), (1, 5, 0)),
    ],
)
def test_matmul_follows_jnp(shapes):
    assert_follows(functools.partial(fp8jax.matmul, recipe="rowwise"), jnp.matmul, *shapes)


@pytest.mark.parametrize("recipe", ["delayed", "block"])
@pytest.mark.parametrize(
    ("shapes", "dims"),
    [
        (((5, 7), (3, 5)), (((0,), (1,)), ((), ()))),
        (((2, 3, 4), (4, 5, 3)), (((2, 1), (0, 2)), ((), ()))),
        (((3, 2, 4, 6), (4, 6, 5, 2)), (((2,), (0,)), ((3, 1), (1, 3)))),
        (((3,), (4,)), (((), ()), ((), ()))),
    ],
)
def test_dot_general_follows_lax(recipe, shapes, dims):
    op = functools.partial(fp8jax.dot_general, dimension_numbers=dims, recipe=recipe, state=state_for(recipe))
    assert_follows(op, functools.partial(lax.dot_general, dimension_numbers=dims), *shapes)


def test_each_member_of_a_batch_has_its_own_scale():
    x, w = gaussian(0, 3, 8, 16) * np.float32([1, 7, 50]).reshape(3, 1, 1), gaussian(1, 3, 16, 4)
    expected = [quantize(a).dequantize() @ quantize(b).dequantize() for a, b in zip(x, w, strict=True)]
    assert error(fp8jax.matmul(x, w), np.stack(expected)) < 1e-6


@pytest.mark.parametrize(
    ("a", "b", "preferred", "result"),
    [
        ("bfloat16", "float32", None, "float32"),
        ("bfloat16", "float32", "bfloat16", "bfloat16"),
        ("float16", "float16", "float32", "float32"),
    ],
)
def test_dtypes_of_the_result_and_the_gradients(a, b, preferred, result):
    op = functools.partial(fp8jax.matmul, preferred_element_type=preferred)
    args = jnp.ones((2, 3), a), jnp.ones((3, 4), b), jnp.ones((2, 4), result)
    assert [y.dtype for y in jax.eval_shape(functools.partial(with_gradients, op), *args)] == [result, a, b]


def test_float64_mode():
    with jax.enable_x64():
        x, w, dy = (a.astype(np.float64) for a in operands())
        results = three_gemms(x, w, dy, "delayed")
    assert {result.dtype for result in results} == {np.dtype(np.float64)}
    assert_right(results, x, w, dy)


@pytest.mark.parametrize(
    ("x_shape", "x_block", "w_shape", "w_block"),
    [
        ((50, 200), None, (200, 136), None),
        ((2, 25, 200), (1, -1), (200, 136), (-1, 1)),
        ((2, 25, 200), (1, 128), (200, 136), (128, 128)),
        ((2, 25, 200), (7, 64), (2, 200, 136), None),
    ],
)
def test_qarrays_are_multiplied_as_they_are(x_shape, x_block, w_shape, w_block):
    x, w = quantize(gaussian(0, *x_shape), block=x_block), quantize(gaussian(1, *w_shape), fp8jax.E5M2, block=w_block)
    assert error(fp8jax.matmul(x, w), np.matmul(x.dequantize(), w.dequantize())) < 1e-6


@pytest.mark.parametrize(("recipe", "block"), [("current", None), ("rowwise", (-1, 1)), ("block", (128, 128))])
def test_a_qarray_is_a_constant_that_passes_gradients_on(recipe, block):
    x, w, dy = operands()
    op = jax.jit(lambda x, w: fp8jax.matmul(x, quantize(w, block=block), recipe=recipe))
    y, dx, dw = with_gradients(op, x, w, dy)
    assert_right((y, dx), x, w, dy)
    assert not dw.any()


def test_a_qarray_scaled_along_the_contraction_is_quantized_again():
    x, w, _ = operands()
    q = quantize(w, block=(1, -1))
    assert (
        error(fp8jax.matmul(x, q, recipe="rowwise"), oracle.three_gemms(x, q.dequantize(), x @ w, "rowwise")[0]) < 1e-5
    )


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_prepared_weight_gives_the_same_results_with_no_further_cast(recipe):
    x, w, dy = operands()

    def op(x, w):
        return fp8jax.matmul(x, w, state=state_for(recipe), recipe=recipe)

    results = jax.jit(functools.partial(with_gradients, lambda x, w: op(x, fp8jax.prepare(w, recipe))))(x, w, dy)
    # Only the order of float32 sums may differ. One FP8 value cast otherwise would show as 1e-4 or more.
    assert max(map(error, results, three_gemms(x, w, dy, recipe))) < 1e-6
    hollow = jax.tree.map(
        lambda a: a * np.nan if a.dtype == np.float32 and a.shape == w.shape else a, fp8jax.prepare(w, recipe)
    )
    assert error(op(x, hollow), results[0]) < 1e-6


def test_a_prepared_weight_that_does_not_fit_the_call_is_cast_again():
    x, w, dy = operands()
    prepared, dims = fp8jax.prepare(w, "block"), (((1,), (1,)), ((), ()))
    np.testing.assert_array_equal(fp8jax.matmul(x, prepared, recipe="current"), fp8jax.matmul(x, w))
    np.testing.assert_array_equal(
        fp8jax.dot_general(dy, prepared, dims), fp8jax.dot_general(dy, w, dims, recipe="block")
    )
    exact = functools.partial(fp8jax.matmul, x, recipe=fp8jax.RowwiseScaling(pow2=False))
    np.testing.assert_array_equal(exact(fp8jax.prepare(w, "rowwise")), exact(w))


def test_vmap_scales_each_example_alone():
    xs, (_, w, _) = gaussian(0, 2, 8, 160) * np.float32([1, 1e9]).reshape(2, 1, 1), operands()
    for y, x in zip(jax.vmap(fp8jax.matmul, (0, None))(xs, w), xs, strict=True):
        assert error(y, fp8jax.matmul(x, w)) < 1e-6


def test_other_derivatives_are_refused():
    x, w, _ = operands(4, 8, 4)

    def loss(w, recipe="current"):
        return (fp8jax.matmul(x, w, recipe=recipe) ** 2).sum()

    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(loss, (w,), (w,))
    for second_order in (jax.hessian(loss), jax.grad(lambda w: jax.grad(loss)(w).sum())):
        with pytest.raises(NotImplementedError, match="first-order"):
            second_order(w)
    wide = jax.grad(lambda w: jax.grad(loss)(w, "bf16").sum())(w)
    assert error(wide, 2 * x.T @ x @ np.ones_like(w)) < 1e-3


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        ((2, 3), (4, 5), {}, r"shapes \(2, 3\) and \(4, 5\)"),
        ((2, 2, 3), (3, 3, 5), {}, "broadcast"),
        ((), (3,), {}, "at least one axis"),
        ((2, 3), (3, 5), {"recipe": "delayed"}, "init_state"),
        ((2, 3), (3, 5), {"recipe": fp8jax.BlockScaling}, "instance"),
        ((2, 3), (3, 5), {"state": {}}, "init_state"),
        ((2, 3), (3, 5), {"backend": "cublas"}, "auto, mosaic, triton, xla"),
        ((2, 3), (3, 5), {"recipe": "mxfp8", "backend": "mosaic"}, "mosaic backend cannot take"),
        ((2, 3), (3, 5), {"preferred_element_type": jnp.int32}, "must be a float"),
        ((2, 3), (3, 5), {"out_sharding": jax.P("data")}, "set_mesh"),
    ],
)
def test_bad_input(a, b, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fp8jax.matmul(jnp.ones(a), jnp.ones(b), **options)


@pytest.mark.parametrize(("dtype", "message"), [("int32", "astype"), ("complex64", "complex"), (fp8jax.E4M3, "QArray")])
def test_operands_must_be_wide_floats(dtype, message):
    with pytest.raises(TypeError, match=message):
        fp8jax.matmul(jnp.ones((2, 2)), jnp.ones((2, 2), dtype))
