import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fp8jax
from tests import oracle
from tests.fp8jax.passes import RECIPES, assert_right, exact, operands, state_for, three_gemms
from tests.oracle import error, gaussian

each_recipe = pytest.mark.parametrize("recipe", RECIPES)


@each_recipe
@pytest.mark.parametrize("shape", [(1, 576, 40), (133, 200, 712)])
def test_all_three_gemms_equal_the_oracles(recipe, shape):
    x, w, dy = operands(*shape)
    for actual, expected in zip(three_gemms(x, w, dy, recipe), oracle.three_gemms(x, w, dy, recipe), strict=True):
        assert error(actual, expected) < 1e-5


@each_recipe
@given(exponents=st.tuples(*[st.integers(-12, 12)] * 3), seed=st.integers(0, 99))
def test_uneven_data_of_any_size_equals_the_oracle(recipe, exponents, seed):
    x, w, dy = (
        a * 10.0**exponent * np.exp(gaussian(seed, len(a), 1))
        for a, exponent in zip(operands(), exponents, strict=True)
    )
    for actual, expected in zip(three_gemms(x, w, dy, recipe), oracle.three_gemms(x, w, dy, recipe), strict=True):
        assert error(actual, expected) < 1e-5


@each_recipe
@pytest.mark.parametrize(
    "sizes", [(1e4, 1, 1e-8), (1e-9, 1, 1e-14), (1e-30, 1, 1), (1, 1e-30, 1), (1e-17, 1e-17, 1e-17), (1e30, 1e-30, 1)]
)
def test_tiny_and_huge_values_are_right(recipe, sizes):
    x, w, dy = (a * np.float32(size) for a, size in zip(operands(), sizes, strict=True))
    assert_right(three_gemms(x, w, dy, recipe), x, w, dy)


@each_recipe
@pytest.mark.parametrize("zeroed", range(3))
def test_a_zero_tensor_gives_exact_zeros(recipe, zeroed):
    args = [a * (i != zeroed) for i, a in enumerate(operands())]
    for actual, expected in zip(three_gemms(*args, recipe), exact(*args), strict=True):
        assert error(actual, expected) <= (0.08 if expected.any() else 0)


@each_recipe
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("spoiled", range(3))
def test_a_nonfinite_element_is_never_hidden(recipe, bad, spoiled):
    args = operands()
    args[spoiled][3, 5] = bad
    with np.errstate(invalid="ignore"):
        expected = exact(*args)
    for actual, wide in zip(three_gemms(*args, recipe), expected, strict=True):
        assert not np.isfinite(np.asarray(actual)[~np.isfinite(wide)]).any()
        assert np.isfinite(actual).all() == np.isfinite(wide).all()


@each_recipe
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_sixteen_bit_operands(recipe, dtype):
    x, w, dy = (jnp.asarray(a * size, dtype) for a, size in zip(operands(), (3000, 1e-3, 1e-2), strict=True))
    results = three_gemms(x, w, dy, recipe)
    assert {result.dtype for result in results} == {jnp.dtype(dtype)}
    assert_right(results, x, w, dy)


@pytest.mark.parametrize("name", ["current", "block"])
@pytest.mark.parametrize("formats", [("float8_e4m3fnuz", "float8_e5m2fnuz"), ("float8_e5m2", "float8_e4m3fn")])
def test_chosen_dtypes(name, formats):
    recipe = fp8jax.get_recipe(name, forward_dtype=formats[0], gradient_dtype=jnp.dtype(formats[1]))
    args = operands()
    for actual, expected in zip(three_gemms(*args, recipe), oracle.three_gemms(*args, name, *formats), strict=True):
        assert error(actual, expected) < 1e-5


def test_row_scales_need_not_be_powers_of_two():
    args = operands()
    results = three_gemms(*args, fp8jax.RowwiseScaling(pow2=False))
    assert max(map(error, results, oracle.three_gemms(*args, "rowwise, exact"))) < 1e-5


@pytest.mark.parametrize("name", ["delayed", "rowwise"])
@pytest.mark.parametrize("wide", [("forward",), ("dgrad",), ("wgrad",), ("forward", "dgrad", "wgrad")])
def test_high_precision_spares_only_the_gemms_it_names(name, wide):
    args = operands()
    results = three_gemms(*args, fp8jax.get_recipe(name, high_precision=wide))
    for i, gemm in enumerate(("forward", "dgrad", "wgrad")):
        assert error(results[i], (exact(*args) if gemm in wide else oracle.three_gemms(*args, name))[i]) < 1e-3


@pytest.mark.parametrize(
    ("options", "precision", "promoted"),
    [
        ({}, None, 3),
        ({"fast_accumulation": "forward"}, "highest", 3),
        ({"fast_accumulation": ("forward", "dgrad")}, None, 1),
    ],
)
def test_accumulation_is_chosen_for_each_gemm(options, precision, promoted):
    def loss(x, w):
        return fp8jax.matmul(x, w, precision=precision, recipe=fp8jax.CurrentScaling(**options), backend="xla").sum()

    text = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*operands(256, 256, 256)[:2]).as_text()
    assert text.count("dot_general") == 3
    assert text.count("[HIGHEST, HIGHEST]") == promoted


@each_recipe
@pytest.mark.parametrize("frozen", [False, True])
def test_the_backward_pass_keeps_one_byte_of_each_operand_that_it_needs(recipe, frozen):
    x, w = jnp.ones((256, 512), jnp.bfloat16), jnp.ones((512, 384))

    def op(x, w):
        return fp8jax.matmul(x, fp8jax.quantize(w) if frozen else w, recipe=recipe, state=state_for(recipe))

    kept = jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(op, *args)[1], x, w))
    sizes = sorted(a.size * a.dtype.itemsize for a in kept if a.size > 10_000)
    assert sizes == ([w.size] if frozen else [x.size, w.size])


def test_recipes_are_values():
    assert {fp8jax.get_recipe(" Block"), fp8jax.BlockScaling(high_precision=[])} == {fp8jax.BlockScaling()}
    assert [fp8jax.get_recipe(name.upper()).name for name in (*RECIPES, "bf16")] == [*RECIPES, "bf16"]
    assert fp8jax.DelayedScaling(4, 0.5).margin == 0.5


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("fp4", {}, "Unknown recipe 'fp4'. Use one of current"),
        ("block", {"margin": 1}, "no option margin"),
        ("current", {"high_precision": ("backward",)}, "wgrad"),
        ("current", {"forward_dtype": jnp.float16}, "not an FP8 dtype"),
        ("current", {"promote_every": 512}, "128 or 1024"),
        ("rowwise", {"pow2": "no"}, "True or False"),
        ("delayed", {"history_len": 0}, "history_len"),
        ("delayed", {"interval": 1.5}, "interval"),
        ("delayed", {"margin": float("nan")}, "margin"),
        ("delayed", {"algo": "mean"}, "most_recent"),
    ],
)
def test_bad_options(name, options, message):
    with pytest.raises(ValueError, match=message):
        fp8jax.get_recipe(name, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "mosaic", "triton", "xla"])
def test_promoted_accumulation_keeps_a_long_sum(backend):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(1, 8, shape).astype(np.float32) for shape in ((256, 16384), (16384, 256)))
    assert error(fp8jax.matmul(x, w, precision="highest", backend=backend), x.astype(np.float64) @ w) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("shape", [(133, 576, 712), (1024, 1024, 2048)])
def test_the_default_backend_on_a_card_equals_the_oracle(recipe, shape):
    x, w, dy = operands(*shape)
    for actual, expected in zip(three_gemms(x, w, dy, recipe), oracle.three_gemms(x, w, dy, recipe), strict=True):
        assert error(actual, expected) < 5e-3  # the forward GEMM's short accumulator
