"""The model of the H100's accumulator, the defaults that follow from it, and the real kernels against it."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from hypothesis import strategies as st

import fp8jax
from benchmarks import tensor_core
from fp8jax._backends.xla import Xla
from fp8jax._gpus.candidates import variant_of
from fp8jax._quant.descriptors import Gemm
from fp8jax._quant.qarray import QArray
from fp8jax._quant.recipes import is_shaped_like_a_head
from pallas_kernels.blocks import PER_TENSOR
from tests.pallas_kernels.backends import E4M3, E5M2, F32, ON_GPU, run


def fp8(values, dtype=E4M3):
    return np.asarray(values, F32).astype(dtype)


def test_the_model_on_sums_that_are_worked_out_by_hand():
    def dot(a, b):
        return tensor_core.accumulated(fp8(a), fp8(b))

    assert dot([1, 2, 3], [4, 5, 6]) == 32
    assert dot([128, 2**-6], [1, 1]) == 128 + 2**-6  # 13 bits below the largest term are kept,
    assert dot([128, 2**-6], [2, 1]) == 256  # and the next one is not.
    assert dot([128, -1.75], [128, 1]) == 2**14  # Terms are cut toward zero.
    assert dot([192, 2**-6], [1.5, 1]) == 288  # The sum is cut again, below its own exponent.
    assert dot([192, -192, 2**-6], [1.5, 1.5, 1]) == 2**-6  # A product's exponent is that of its factors.


def test_a_long_positive_sum_loses_a_fifth_unless_it_is_promoted_or_split():
    a, b = (fp8(np.random.default_rng(seed).uniform(1, 2, (16, 16384))) for seed in (0, 1))
    exact = (a.astype(float) * b.astype(float)).sum(1)
    lost = {name: np.abs(1 - add(a, b) / exact).max() for name, add in tensor_core.SUMS.items()}
    assert lost["promoted"] < 1e-3 < lost["split"] < 0.015 < 0.15 < lost["fast"], lost


@hypothesis.settings(max_examples=60)
@hypothesis.given(st.integers(0, 2**32), st.integers(1, 3000), st.floats(0, 6), st.sampled_from([E4M3, E5M2]))
def test_promotion_keeps_any_sum_of_one_sign_within_two_percent(seed, length, spread, dtype):
    a, b = (fp8(np.minimum(x, 448), dtype) for x in np.random.default_rng(seed).lognormal(0, spread, (2, 8, length)))
    a[0], b[0] = 1.75, 2**-2
    a[0, ::128], b[0, ::128] = 64, 64  # The worst case: each small term lies just below the last bit of a large one.
    np.testing.assert_allclose(tensor_core.promoted(a, b), (a.astype(float) * b.astype(float)).sum(1), rtol=0.02)


def sums_of(monkeypatch, fn, *arguments):
    """How the forward GEMM, dgrad and wgrad of each matmul sum."""
    seen, product = [], Xla._product

    def spy(backend, gemm, *rest):
        seen.append("split" if gemm.may_split else "promoted" if gemm.promote else "fast")
        return product(backend, gemm, *rest)

    monkeypatch.setattr(Xla, "_product", spy)
    jax.clear_caches()
    with jax.default_device(jax.devices("cpu")[0]):
        jax.jit(jax.value_and_grad(lambda *arguments: fn(*arguments).sum(), (0, 1))).lower(*arguments)
    return seen


def shape(*sizes):
    return jax.ShapeDtypeStruct(sizes, F32)


def through(api, outputs, **options):
    recipe, x, w = fp8jax.CurrentScaling(**options), shape(2048, 256), shape(256, outputs)
    if api == "bare":
        return lambda w, x: fp8jax.matmul(x, w, recipe=recipe), w, x
    if api == "autocast":
        return fp8jax.autocast(lambda w, x: x @ w, recipe), w, x
    if api == "linen":
        layer = fp8jax.linen.convert(linen.Dense(outputs, use_bias=False), recipe)
        return layer.apply, {"params": {"kernel": w}}, x
    kind = fp8jax.nnx.Linear if api == "nnx" else fp8jax.nnx.RMSNormLinear
    return lambda layer, x: layer(x), nnx.eval_shape(lambda: kind(256, outputs, recipe=recipe, rngs=nnx.Rngs(0))), x


@pytest.mark.parametrize("api", ["nnx", "linen", "autocast", "fused"])
def test_a_layer_takes_the_fastest_sums_that_its_weight_allows(monkeypatch, api):
    assert sums_of(monkeypatch, *through(api, 4096)) == ["fast", "fast", "split"]
    assert sums_of(monkeypatch, *through(api, 8192)) == ["fast", "split", "split"]  # It may be a head.
    assert sums_of(monkeypatch, *through(api, 512, fast_accumulation=())) == ["promoted"] * 3


def test_the_layers_of_real_mlps_are_not_taken_for_heads():
    assert not any(is_shaped_like_a_head(*shape) for shape in ((4096, 14336), (4096, 16384), (768, 3072), (8192, 8192)))
    assert all(is_shaped_like_a_head(*shape) for shape in ((768, 30522), (8192, 32000), (512, 8192)))


def test_a_bare_matmul_promotes_every_sum_that_is_longer_than_one_step(monkeypatch):
    assert sums_of(monkeypatch, *through("bare", 512)) == ["promoted"] * 3
    assert sums_of(monkeypatch, *through("bare", 128)) == ["promoted", "fast", "promoted"]
    assert sums_of(monkeypatch, *through("bare", 2048, promote_every=1024)) == ["fast", "split", "split"]


def test_a_swiglu_is_no_head_however_wide(monkeypatch):
    mlp = nnx.eval_shape(lambda: fp8jax.nnx.SwiGLU(256, 14336, rngs=nnx.Rngs(0)))
    assert sorted(sums_of(monkeypatch, lambda mlp, x: mlp(x), mlp, shape(2048, 256))) == ["fast"] * 4 + ["split"] * 2


@pytest.mark.parametrize("backend", ON_GPU[:1])
@pytest.mark.parametrize(
    ("variant", "sums"),
    [
        ("plain", "fast"),
        ("plain", "promoted"),
        ("split-8", "split"),
        ("pingpong", "promoted"),
        ("overlapped", "promoted"),
    ],
)
@pytest.mark.parametrize("mean", [0, 4])
def test_each_mainloop_sums_as_the_model_does(backend, variant, sums, mean):
    random = np.random.default_rng(0)
    a, b = (fp8(random.normal(mean, 1, (256, 4480)), dtype) for dtype in (E5M2, E4M3))

    def multiply(backend, a, b):
        a, b = (QArray(x, jnp.ones((1, 1)), PER_TENSOR) for x in (a, b))
        gemm = Gemm.of(a, b, out_dtype=F32, promote=True).summing_at_most(None if sums == "fast" else 1024)
        return backend.gemm(gemm, a, b, tiles=next(x for x in backend.candidates(gemm) if variant_of(x) == variant))

    expected = tensor_core.SUMS[sums](a[::8, None], b[None, ::8])
    exact = a[::8].astype(float) @ b[::8].astype(float).T
    # Far nearer to the model than the model is to the exact sum.
    assert np.linalg.norm(run(multiply, backend, a, b)[::8, ::8] - expected) <= 0.1 * np.linalg.norm(expected - exact)
