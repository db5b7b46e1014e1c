"""The variants of the Mosaic GEMM that a tuning table can switch on."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest

from benchmarks import traffic
from fp8jax._backends import cublaslt
from fp8jax._backends.mosaic import Mosaic
from fp8jax._gpus.candidates import CUBLASLT, variant_of
from fp8jax._quant.blocks import scale_shape
from fp8jax._quant.descriptors import Gemm
from fp8jax._quant.qarray import QArray, rows_of
from pallas_kernels import h100
from pallas_kernels.blocks import PER_TENSOR
from pallas_kernels.plans import Tiles
from tests.oracle import error
from tests.pallas_kernels.backends import BF16, E4M3, F32, MOSAIC, MOSAICS, needs_mosaic, on_gpu, product, run
from tests.pallas_kernels.test_batch import mapped, stack
from tests.pallas_kernels.test_gemm import CASES, check, multiply, operand
from tests.pallas_kernels.test_h100 import compiled

H100 = Mosaic(device_kind=h100.KIND)
compiles = [pytest.mark.h100_compile, pytest.mark.skipif(not h100.available(), reason=h100.INSTALL), needs_mosaic]


def abstract(case, m, n, k):
    a_block, a_dtype, b_block, b_dtype, out_dtype, promote = CASES[case]
    a, b = (
        QArray(jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct(scale_shape(shape, block), F32), block)
        for shape, block, dtype in (((m, k), a_block, a_dtype), ((n, k), b_block, b_dtype))
    )
    return a, b, out_dtype, promote


def candidates(backend, variant, *problem):
    a, b, out_dtype, promote = abstract(*problem)
    offered = backend.candidates(
        dataclasses.replace(Gemm.of(a, b, out_dtype=out_dtype, promote=promote), may_split=True)
    )
    return [tiles for tiles in offered if variant_of(tiles) == variant]


@pytest.mark.parametrize("backend", MOSAICS)
@pytest.mark.parametrize(
    ("variant", "case", "steps"),
    [
        ("split-8", "promoted", 19),
        ("split-8", "rows by tensor", 8),
        ("pingpong", "1D2D", 3),
        ("overlapped", "1D2D", 4),
        ("overlapped", "1D1D", 3),
        ("cublaslt", "promoted", 2),
    ],
)
def test_matches_float64(backend, variant, case, steps):
    shape = (4090, 4070, 128 * steps * 3 - 9) if on_gpu(backend) else (120, 500, 128 * steps - 9)
    (tiles,) = candidates(backend, variant, case, *shape)
    check(backend, case, *shape, tiles=tiles)


@pytest.mark.parametrize("backend", MOSAICS)
@pytest.mark.parametrize(("case", "rows", "width"), [("fast", 1, 0), ("1D2D", 13, 1), ("rows", 64, 2)])
def test_few_rows(backend, case, rows, width):
    shape = (rows, 14336, 4096) if on_gpu(backend) else (rows, 250, 300)
    check(backend, case, *shape, tiles=candidates(backend, "few-rows", case, *shape)[width])


@needs_mosaic
def test_splitting_a_sum_of_whole_numbers_loses_nothing():
    data = np.random.default_rng(0).integers(1, 16, (2, 128, 1024))
    a, b = (QArray(x.astype(F32).astype(E4M3), np.ones((1, 1), F32), PER_TENSOR) for x in data)
    split = multiply(out_dtype=F32, promote=True, tiles=Tiles(128, 6, 1, 1, mainloop="split", interval=2))
    np.testing.assert_array_equal(run(split, MOSAIC, a, b), data[0] @ data[1].T)


@needs_mosaic
def test_under_vmap_cublaslt_gives_way_to_the_kernel():
    (a, a_value), (b, b_value) = (
        operand(0, (9, 128), PER_TENSOR, E4M3),
        stack([operand(seed, (128, 128), PER_TENSOR, E4M3, 0.1234) for seed in (1, 2)]),
    )
    gemm = mapped(multiply(out_dtype=F32, promote=True, tiles=CUBLASLT), (None, 0))
    assert "dot_general" not in str(jax.make_jaxpr(functools.partial(gemm, MOSAIC))(a, b))
    assert error(run(gemm, MOSAIC, a, b), a_value @ b_value.mT) < 1e-6


@pytest.mark.parametrize(
    ("variant", "case", "rows", "instruction"),
    [
        pytest.param(*values, marks=compiles)
        for values in [
            ("split-8", "promoted", 8704, "64x256x32"),
            ("pingpong", "1D1D", 8704, "64x128x32"),
            ("overlapped", "1D2D", 8704, "64x128x32"),
            ("few-rows", "fast", 16, "64x32x32"),
        ]
    ],
)
def test_compiles_with_no_spills_and_no_serialized_wgmma(variant, case, rows, instruction):
    a, b, out_dtype, promote = abstract(case, rows, 14848, 4224)
    tiles = candidates(H100, variant, case, rows, 14848, 4224)[0]
    (binary,) = compiled(multiply(out_dtype=out_dtype, promote=promote, tiles=tiles), H100, a, b)
    assert binary.count(f"QGMMA.{instruction}") == binary.count("QGMMA") > 0


@pytest.mark.parametrize("out_dtype", [pytest.param(dtype, marks=compiles) for dtype in (BF16, F32)], ids=str)
def test_cublaslt_is_one_call_on_the_float32_scales(out_dtype):
    a, b, *_ = abstract("promoted", 4096, 1024, 2048)
    lowered = h100.lower(functools.partial(product, H100, out_dtype=out_dtype, promote=True, tiles=CUBLASLT), a, b)
    (call,) = traffic.kernels(lowered.compile({"xla_gpu_enable_triton_gemm": False}).as_text())
    assert (call.name, call.read) == (cublaslt.CALL, a.data.size + b.data.size + 8)


@pytest.mark.parametrize("out_dtype", [pytest.param(dtype, marks=compiles) for dtype in (BF16, F32)], ids=str)
def test_cublaslt_stays_in_fp8_for_gemms_that_share_an_operand_or_read_a_part_of_one(out_dtype):
    def products(a, b):
        parts = (rows_of(b, range(start, start + 512)) for start in (0, 512))
        return [product(H100, a, part, out_dtype=out_dtype, promote=False, tiles=CUBLASLT) for part in parts]

    lowered = h100.lower(products, *abstract("promoted", 4096, 1024, 2048)[:2])
    text = lowered.compile({"xla_gpu_enable_triton_gemm": False}).as_text()
    assert re.findall(r'custom_call_target="(__cublas[^"]*)"', text) == [cublaslt.CALL] * 2
