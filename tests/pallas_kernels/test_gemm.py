"""The GEMM of every backend against float64."""

import dataclasses
import functools

import numpy as np
import pytest

from fp8jax._backends.cases import gemm_arguments
from fp8jax._quant.descriptors import Gemm
from fp8jax._quant.qarray import QArray
from pallas_kernels.blocks import PER_ROW, PER_TENSOR
from pallas_kernels.plans import BLOCK_1X128, BLOCK_128X128, Tiles
from tests.oracle import error
from tests.pallas_kernels.backends import (
    ALL,
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    MOSAIC,
    MOSAICS,
    ON_GPU,
    needs_mosaic,
    on_gpu,
    product,
    run,
)

CASES = {  # the blocks and dtype of a and b, the result's dtype, and whether to promote
    "fast": (PER_TENSOR, E4M3, PER_TENSOR, E4M3, BF16, False),
    "promoted": (PER_TENSOR, E5M2, PER_TENSOR, E4M3, F32, True),
    "rows": (PER_ROW, E4M3, PER_ROW, E5M2, F32, False),
    "rows by tensor": (PER_ROW, E5M2, PER_TENSOR, E5M2, F16, True),
    "1D2D": (BLOCK_1X128, E4M3, BLOCK_128X128, E4M3, BF16, True),
    "1D1D": (BLOCK_1X128, E4M3, BLOCK_1X128, E4M3, F32, True),
}


def operand(seed, shape, block, dtype, size=1.0):
    """It and its value."""
    random = np.random.default_rng(seed)
    data = random.normal(size=shape).astype(dtype)
    down, across = (length if side == -1 else side for side, length in zip(block, shape, strict=True))
    scale = (size * 2.0 ** random.integers(-2, 3, (-(-shape[0] // down), -(-shape[1] // across)))).astype(F32)
    scales = scale[np.ix_(np.arange(shape[0]) // down, np.arange(shape[1]) // across)]
    return QArray(data, scale, block), data.astype(np.float64) * scales


@functools.cache
def multiply(**options):
    return lambda backend, a, b: product(backend, a, b, **options)


def check(backend, case, m, n, k, sizes=(1.0, 1.0), grow=1.0, **options):
    a_block, a_dtype, b_block, b_dtype, out_dtype, promote = CASES[case]
    (a, a_value), (b, b_value) = (
        operand(0, (m, k), a_block, a_dtype, sizes[0]),
        operand(1, (n, k), b_block, b_dtype, sizes[1]),
    )
    a, b = (QArray((x.data.astype(F32) * grow).astype(x.data.dtype), x.scale, x.block) for x in (a, b))
    actual = run(multiply(out_dtype=out_dtype, promote=promote, **options), backend, a, b)
    assert actual.dtype == out_dtype
    accumulator = 1e-6 if not on_gpu(backend) else 1e-3 if promote else 1e-2
    expected = a_value @ b_value.T * grow**2
    tolerance = accumulator + {BF16: 2**-8, F16: 2**-11, F32: 0}[out_dtype]
    assert error(actual, expected) <= tolerance
    # One wrong tile among hundreds would hardly move the norm.
    assert np.abs(actual.astype(np.float64) - expected).max() <= 4 * tolerance * np.abs(expected).max()


def shape_for(backend):
    """Wide tiles in clusters, several for each CTA, and more steps than stages. None is a whole number of tiles."""
    return (4090, 4070, 1400) if on_gpu(backend) else (250, 500, 300)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("case", CASES)
def test_matches_float64(backend, case):
    check(backend, case, *shape_for(backend))


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("case", ["fast", "rows", "1D2D", "1D1D"])
@pytest.mark.parametrize("exponents", [(-64, -64), (-120, 115), (115, -120)])
def test_scales_whose_product_or_first_factor_leaves_float32(backend, case, exponents):
    check(backend, case, *shape_for(backend), sizes=[2.0**exponent for exponent in exponents], grow=64.0)


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("case", ["fast", "rows", "1D2D"])
def test_a_nan_scale_shows(backend, case):
    (m, n, k), (a_block, a_dtype, b_block, b_dtype, out_dtype, promote) = shape_for(backend), CASES[case]
    (a, _), (b, _) = operand(0, (m, k), a_block, a_dtype), operand(1, (n, k), b_block, b_dtype)
    b.scale[0, -1] = np.nan
    assert np.isnan(run(multiply(out_dtype=out_dtype, promote=promote), backend, a, b)[:, 0].astype(F32)).all()


@pytest.mark.parametrize("backend", ALL)
@pytest.mark.parametrize("case", ["1D2D", "1D1D"])
@pytest.mark.parametrize("exponent", [40, 100])
def test_block_scales_that_spread_in_opposite_ways(backend, case, exponent):
    """Each term is near 1, and a row's smallest block meets the other operand's largest."""
    (m, n, k), (a_block, a_dtype, b_block, b_dtype, out_dtype, promote) = shape_for(backend), CASES[case]
    (a, a_value), (b, b_value) = operand(0, (m, k), a_block, a_dtype), operand(1, (n, k), b_block, b_dtype)
    spread = np.resize(2.0 ** np.array([exponent, -exponent, 0]), a.scale.shape[1]).astype(F32)
    a.scale[:], b.scale[:] = a.scale * spread, b.scale / spread
    assert error(run(multiply(out_dtype=out_dtype, promote=promote), backend, a, b), a_value @ b_value.T) < 2**-8


@pytest.mark.parametrize("backend", ALL)
def test_one_element(backend):
    check(backend, "1D2D", 1, 1, 1)


@needs_mosaic
def test_an_uneven_share_of_tiles_in_a_short_last_group():
    check(MOSAIC, "fast", 384, 768, 128, tiles=Tiles(columns=256, stages=3, cluster=1, group=2))


@pytest.mark.parametrize("backend", ON_GPU)
@pytest.mark.parametrize("case", ["fast", "1D2D", "1D1D"])
@pytest.mark.parametrize("shape", [(2944, 2816, 128), (2816, 2944, 896)], ids=["odd rows", "odd columns"])
def test_results_that_allow_no_cluster_or_no_wide_tile(backend, case, shape):
    check(backend, case, *shape)


@pytest.mark.parametrize("backend", ON_GPU)
@pytest.mark.parametrize("case", ["fast", "promoted", "1D1D"])
def test_repeated_runs_agree_bit_for_bit(backend, case):
    """A missing barrier shows as a result that moves."""
    (m, n, k), (a_block, a_dtype, b_block, b_dtype, out_dtype, promote) = shape_for(backend), CASES[case]
    (a, _), (b, _) = operand(0, (m, k), a_block, a_dtype), operand(1, (n, k), b_block, b_dtype)
    function = multiply(out_dtype=out_dtype, promote=promote)
    assert len({run(function, backend, a, b).tobytes() for _ in range(10)}) == 1


@pytest.mark.parametrize("backend", ON_GPU)
def test_promotion_keeps_a_long_positive_sum(backend):
    data = np.random.default_rng(0).uniform(1, 2, (2, 256, 16384)).astype(E4M3)
    a, b = (QArray(x, np.ones((1, 1), F32), PER_TENSOR) for x in data)
    expected = data[0].astype(np.float64) @ data[1].astype(np.float64).T
    np.testing.assert_allclose(run(multiply(out_dtype=F32, promote=True), backend, a, b), expected, rtol=1e-3)


@pytest.mark.parametrize("backend", MOSAICS)
def test_some_rows_of_b_are_multiplied_where_they_lie(backend):
    gemm = Gemm(m=128, k=256, n=384, dtypes=(E4M3, E4M3), blocks=(BLOCK_1X128,) * 2, out_dtype=F32, promote=True)

    def middle(backend, a, b):
        return backend.gemm_of_rows(dataclasses.replace(gemm, n=128), a, b, range(128, 256))

    a, b, *_ = gemm_arguments(gemm)
    expected = np.asarray(a.dequantize(), np.float64) @ np.asarray(b.dequantize(), np.float64)[128:256].T
    assert error(run(middle, backend, a, b), expected) < 2e-3


@pytest.mark.parametrize("backend", MOSAICS)
def test_a_gemm_beside_collectives_gives_the_same_bits(backend):
    m, n = (4352, 8192) if on_gpu(backend) else (512, 512)
    gemm = Gemm(m=m, k=128, n=n, dtypes=(E4M3, E4M3), blocks=(PER_TENSOR,) * 2, out_dtype=BF16, promote=False)
    a, b, *_ = gemm_arguments(gemm)
    results = (run(lambda of, a, b: of.gemm(gemm, a, b), of, a, b) for of in (backend, backend.beside_collectives()))
    np.testing.assert_array_equal(*results)
