"""The grouped GEMMs against float64, and the casts that align groups against `xla`."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from flax import nnx

import fp8jax
from fp8jax._backends.cases import cast_matrix, gemm_arguments
from fp8jax._backends.check import fault_of
from fp8jax._quant.descriptors import Gemm, layer_gemms
from fp8jax._quant.qarray import QArray
from pallas_kernels import h100
from pallas_kernels.blocks import PER_ROW, PER_TENSOR
from pallas_kernels.plans import BLOCK_1X128, BLOCK_128X128
from pallas_kernels.prologues import Aligned
from tests.oracle import error
from tests.pallas_kernels import test_h100
from tests.pallas_kernels import test_quantize as casts
from tests.pallas_kernels.backends import (
    BF16,
    E4M3,
    E5M2,
    F32,
    MOSAICS,
    XLA,
    matrix,
    needs_mosaic,
    on_an_h100,
    on_gpu,
    prologue,
    run,
)
from tests.pallas_kernels.test_gemm import operand

ALONG_M = {  # the blocks of a and b, and whether to promote
    "fast": (PER_ROW, PER_TENSOR, False),
    "promoted": (PER_ROW, PER_ROW, True),
    "1D2D": (BLOCK_1X128, BLOCK_128X128, True),
    "delayed": (PER_TENSOR, PER_TENSOR, False),
}
ALONG_K = {"fast": (True, False), "promoted": (True, True), "1D1D": (False, True)}  # scales per group; promote


def grouped_product(backend, a, b, offsets, out_dtype, promote, **fields):
    gemm = Gemm.of(a, b, out_dtype=out_dtype, promote=False)
    return backend.gemm(dataclasses.replace(gemm, promote=promote, groups=len(offsets) - 1, **fields), a, b, offsets)


@functools.cache
def along_m(case):
    return functools.partial(grouped_product, out_dtype=BF16, promote=ALONG_M[case][2])


@functools.cache
def along_k(case):
    per_group, promote = ALONG_K[case]
    blocks = (PER_ROW if per_group else BLOCK_1X128,) * 2
    return functools.partial(grouped_product, out_dtype=F32, promote=promote, groups_along_k=True, blocks=blocks)


def loads(backend):
    """The tiles of rows, and some ways to share them out. On a GPU each SM gets several tiles."""
    if on_gpu(backend):
        skewed = np.random.default_rng(0).multinomial(150, np.arange(8) ** 3 / 784)
        return 160, [skewed, np.eye(8, dtype=int)[3] * 160, np.eye(8, dtype=int)[7], np.zeros(8, int)]
    return 4, [np.array([1, 0, 2]), np.zeros(3, int)]


def offsets_of(tiles):
    return np.int32([0, *np.cumsum(tiles) * 128])


def with_nan(x, where):
    data = x.data.copy()
    data[where] = np.nan
    return dataclasses.replace(x, data=data)


@pytest.mark.parametrize("backend", MOSAICS)
@pytest.mark.parametrize("case", ALONG_M)
def test_each_tile_of_rows_meets_the_weight_of_its_group(backend, case):
    (tiles, shares), (a_block, b_block, _) = loads(backend), ALONG_M[case]
    n, k = (1500, 700) if on_gpu(backend) else (250, 100) if case == "fast" else (100, 250)
    a, a_value = operand(0, (tiles * 128, k), a_block, E5M2)
    weights, values = zip(*(operand(1 + g, (n, k), b_block, E4M3) for g in range(len(shares[0]))), strict=True)
    b = jax.tree.map(lambda *leaves: np.stack(leaves), *weights)
    for share in shares:
        offsets = offsets_of(share)
        y = run(along_m(case), backend, with_nan(a, np.s_[offsets[-1] :]), with_nan(b, share == 0), offsets)
        assert y.shape == (tiles * 128, n)
        for group in np.flatnonzero(share):
            rows = slice(*offsets[group : group + 2])
            assert error(y[rows], a_value[rows] @ values[group].T) < 4e-3


@pytest.mark.parametrize("backend", MOSAICS)
@pytest.mark.parametrize("case", ALONG_K)
def test_each_group_sums_its_own_columns(backend, case):
    tiles, shares = loads(backend)
    m, n = (1000, 1500) if on_gpu(backend) else (250, 100) if case == "promoted" else (100, 250)
    for share in shares:
        offsets, operands = offsets_of(share), []
        for seed, rows in enumerate((m, n)):
            x, _ = operand(seed, (rows, tiles * 128), BLOCK_1X128, E4M3)
            if ALONG_K[case][0]:
                x.scale[:, : share.sum()] = np.repeat(x.scale[:, : len(share)], share, axis=1)
            x.scale[:, share.sum() :] = np.nan
            operands.append(with_nan(x, np.s_[:, offsets[-1] :]))
        y = run(along_k(case), backend, *operands, offsets)
        a, b = (x.data.astype(np.float64) * np.repeat(x.scale, 128, axis=1) for x in operands)
        assert y.shape == (len(share), m, n)
        assert not y[share == 0].any()
        for group in np.flatnonzero(share):
            columns = slice(*offsets[group : group + 2])
            assert error(y[group], a[:, columns] @ b[:, columns].T) < (1e-3 if ALONG_K[case][1] else 2e-2)


def by_tile(backend, x):
    return cast_matrix(backend, x, E4M3, PER_ROW, grouped=True)


@pytest.mark.parametrize("backend", MOSAICS)
@pytest.mark.parametrize(("function", "dtype"), [(by_tile, BF16), (casts.by_block, F32)])
def test_a_cast_aligns_groups_that_start_at_any_row(backend, function, dtype):
    x = matrix(0, 141, 250 if on_gpu(backend) else 100, dtype)
    x[134:] = np.nan  # in no group
    aligned = Aligned(x, np.int32([[0], [3], [131], [134]]), np.int32([[3], [128], [3], [0]]))
    actual = run(function, backend, aligned)
    casts.assert_same(actual, run(function, XLA, aligned))
    assert error(actual.rowwise.dequantize()[128:259], x[3:134]) < 0.06


@pytest.mark.parametrize("backend", MOSAICS)
def test_swiglu_is_fused_into_a_cast_by_tiles(backend):
    x = prologue("swiglu grad", 256, 128)
    casts.assert_nearly_same(run(by_tile, backend, x), run(by_tile, XLA, x))


@pytest.mark.parametrize("backend", MOSAICS)
@pytest.mark.parametrize("kernels", ["grouped tensor", "grouped block", "grouped 16-bit"])
def test_the_kernels_of_the_expert_layer_give_the_values_of_xla(backend, kernels):
    assert fault_of(backend, kernels) is None


@on_an_h100
@pytest.mark.parametrize(
    "recipe", ["current", "bf16", *(pytest.param(x, marks=pytest.mark.exhaustive) for x in ("block", "stashed"))]
)
def test_the_expert_layer_compiles_with_no_spills_and_no_loop(recipe):
    options = {"recipe": "delayed", "fp8_residuals": True} if recipe == "stashed" else {"recipe": recipe}
    layer = nnx.eval_shape(lambda: fp8jax.nnx.MoE(2048, 768, 16, 4, dtype=BF16, rngs=nnx.Rngs(0), **options))
    gradient = jax.value_and_grad(lambda layer, x: (layer(x).astype(F32) ** 2).sum(), (0, 1))
    lowered = h100.lower(gradient, layer, jax.ShapeDtypeStruct((8192, 2048), BF16))
    binaries = h100.binaries(lowered)
    assert "stablehlo.while" not in lowered.as_text()
    assert [binary for binary in binaries if binary.spilled_bytes or binary.serializes_wgmma] == []
    assert any(binary.count("LDGSTS") for binary in binaries) == (recipe != "bf16")


def abstract(shape, block):
    scales = [1 if size == -1 else length // size for size, length in zip(block, shape[-2:], strict=True)]
    return QArray(jax.ShapeDtypeStruct(shape, E4M3), jax.ShapeDtypeStruct((*shape[:-2], *scales), F32), block)


@needs_mosaic
@pytest.mark.h100_compile
@pytest.mark.skipif(not h100.available(), reason=h100.INSTALL)
@pytest.mark.parametrize("case", ["m fast", "m promoted", "m 1D2D", "k promoted", "k 1D1D", "cast"])
def test_it_compiles_to_one_kernel_with_no_spills(case):
    (groups, rows, k, n), (axis, _, name) = (64, 40960, 2048, 1536), case.partition(" ")
    offsets, tiles = np.zeros(groups + 1, np.int32), np.zeros((rows // 128, 1), np.int32)
    if axis == "m":
        call = along_m(name), abstract((rows, k), ALONG_M[name][0]), abstract((groups, n, k), ALONG_M[name][1]), offsets
    elif axis == "k":
        call = along_k(name), abstract((k, rows), BLOCK_1X128), abstract((n, rows), BLOCK_1X128), offsets
    else:
        call = casts.by_block, Aligned(jax.ShapeDtypeStruct((32767, k), BF16), tiles, tiles)
    (binary,) = test_h100.compiled(call[0], test_h100.MOSAIC, *call[1:])
    assert binary.count("UTMALDG")
    assert bool(binary.count("QGMMA")) == (axis != "cast")


@on_an_h100
@pytest.mark.parametrize("recipe", ["current", "block"])
def test_a_grouped_gemm_adds_to_its_total_by_tma_with_no_spills(recipe):
    gemm = layer_gemms(fp8jax.get_recipe(recipe), 8192, 2048, 1536, groups=16)["wgrad"]
    gemm = dataclasses.replace(gemm, epilogue="accumulate")
    arguments = jax.eval_shape(functools.partial(gemm_arguments, gemm))
    (binary,) = h100.binaries(h100.lower(functools.partial(test_h100.MOSAIC.gemm, gemm), *arguments))
    assert binary.count("UTMAREDG")
    assert not binary.spilled_bytes
    assert not binary.serializes_wgmma
