"""The two forms of the xla backend, against NumPy."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fp8jax
from fp8jax import E4M3, QArray
from fp8jax._backends.xla import Xla
from pallas_kernels import h100
from pallas_kernels.blocks import PER_ROW, PER_TENSOR
from pallas_kernels.prologues import Plain
from tests.pallas_kernels.backends import cast_of, product

both_forms = pytest.mark.parametrize("backend", [Xla(tensor_cores=False), Xla(tensor_cores=True)], ids=["cpu", "gpu"])
SPECIAL = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0]


def matrices(dtype):
    """Of mixed signs, of one sign or of zeros, with up to two special values planted."""
    rng = np.random.default_rng(0)
    for sign in (lambda x: x, np.abs, lambda x: -np.abs(x), lambda x: x * 0):
        for planted in (0, 1, 1, 1, 2, 2, 2, 2):
            x = sign(rng.normal(size=(37, 150)) * 2.0 ** rng.integers(-12, 12, (37, 150)))
            x.flat[rng.choice(x.size, planted)] = rng.choice(SPECIAL, planted)
            yield x.astype(dtype)


@both_forms
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_amax_is_the_largest_magnitude_and_keeps_a_nan_of_either_sign(backend, dtype):
    amaxes = jax.jit(lambda x: (backend.tensor_amax(Plain(x)), *backend.amax(Plain(x), PER_ROW, PER_ROW)))
    for x in matrices(dtype):
        magnitude = np.abs(x.astype(np.float32))
        expected = magnitude.max(), magnitude.max(1)[:, None], magnitude.max(0)[:, None]
        for found, wanted in zip(amaxes(x), expected, strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)
            assert not np.signbit(found).any()


@both_forms
def test_each_block_of_a_row_is_scaled_by_its_own_amax(backend):
    cast = jax.jit(lambda x: backend.cast(cast_of(E4M3, (1, 128)), Plain(x)))
    for x in matrices(np.float32):
        amax = np.stack([np.abs(run).max(1) for run in (x[:, :128], x[:, 128:])], 1).astype(np.float64)
        scale = 2.0 ** np.ceil(np.log2(np.maximum(amax / 448, 2.0**-126)))
        np.testing.assert_array_equal(cast(x).rowwise.scale, np.where(np.isfinite(amax), scale, np.nan))


@both_forms
def test_counts_are_those_of_saturated_flushed_and_nonfinite_elements(backend):
    counts = jax.jit(
        lambda x: backend.cast(cast_of(E4M3, PER_TENSOR), Plain(x), scales=[jnp.full((1, 1), 2.0)] * 2).counts
    )
    for x in matrices(np.float32):
        scaled, finite = np.abs(x) / 2, np.isfinite(x)
        masks = finite & (scaled > 448), (scaled > 0) & (scaled <= 2.0**-10), ~finite
        np.testing.assert_array_equal(counts(x), [mask.sum() for mask in masks])


@pytest.mark.parametrize("recipe", ["block", "mxfp8"])
@pytest.mark.parametrize("size", [1e20, 1e35])
def test_all_three_gemms_are_right_where_the_operands_spread_in_opposite_ways(recipe, size):
    falling = np.repeat(np.float32([size, 1 / size]), 128)
    ones, rising = np.ones((256, 256), np.float32), falling[::-1]

    @jax.jit
    def products(x, w, dy):
        y, pull = jax.vjp(lambda x, w: fp8jax.matmul(x, w, recipe=recipe, backend="xla"), x, w)
        return y, *pull(dy)

    forward = products(ones * falling, ones * rising[:, None], ones)[0]
    dgrad = products(ones, ones * falling, ones * rising)[1]
    wgrad = products(ones * falling[:, None], ones, ones * rising[:, None])[2]
    np.testing.assert_allclose([forward, dgrad, wgrad], 256, rtol=0.13)


@both_forms
def test_a_block_at_the_top_of_float32_is_right(backend):
    x = np.full((2, 256), 3.4e38, np.float32)  # It rounds up to 2¹²⁸.
    a, b = (fp8jax.quantize(y, block=(1, 128), pow2=True) for y in (x, np.full_like(x, 2.0**-100)))
    np.testing.assert_array_equal(product(backend, a, b, out_dtype=jnp.float32, promote=True), 2.0**36)


@both_forms
def test_a_scale_for_the_tensor_stays_exact_beside_block_scales(backend):
    a = QArray(jnp.full((2, 256), 3, E4M3), jnp.full((2, 2), 0.25), (1, 128))
    b = QArray(jnp.full((2, 256), 7, E4M3), jnp.full((1, 1), 0.1234), (-1, -1))
    np.testing.assert_allclose(product(backend, a, b, out_dtype=jnp.float32, promote=True), 1344 * 0.1234, rtol=1e-6)


@pytest.mark.h100_compile
@pytest.mark.skipif(not h100.available(), reason=h100.INSTALL)
@pytest.mark.parametrize("recipe", ["current", "rowwise"])
def test_on_an_h100_all_three_gemms_are_fp8_calls_of_cublaslt(recipe):
    def products(x, w, dy):
        y, pull = jax.vjp(lambda x, w: fp8jax.matmul(x, w, recipe=recipe, backend="xla"), x, w)
        return y, pull(dy)

    x = jax.ShapeDtypeStruct((256, 256), jnp.bfloat16)
    text = h100.lower(products, x, x, x).compile({"xla_gpu_enable_triton_gemm": False}).as_text()
    assert re.findall(r'custom_call_target="(__cublas[^"]*)"', text) == ["__cublas$lt$matmul$f8"] * 3
