"""The Mosaic GEMM with a fused epilogue."""

import dataclasses

import jax
import numpy as np
import pytest

from fp8jax._gpus.candidates import variant_of
from fp8jax._quant.descriptors import Gemm
from fp8jax._quant.qarray import QArray
from pallas_kernels.epilogues import Accumulate, SquaredNorm, SwiGLUAmax, SwiGLUCast, SwiGLUGradAmax
from pallas_kernels.scaling import TensorScaling
from tests.oracle import error
from tests.pallas_kernels.backends import BF16, E4M3, F16, F32, MOSAIC, MOSAICS, needs_mosaic, on_gpu, run
from tests.pallas_kernels.test_gemm import CASES, operand
from tests.pallas_kernels.test_h100 import compiled
from tests.pallas_kernels.test_variants import H100, abstract, compiles


def fused(out_dtype, promote, mainloop="plain", columns=256):
    def multiply(backend, a, b, epilogue):
        gemm = Gemm.of(a, b, out_dtype=out_dtype, promote=promote, epilogue=epilogue.name)
        gemm = dataclasses.replace(gemm, may_split=True)
        offered = backend.candidates(gemm)
        tiles = next(tiles for tiles in offered if variant_of(tiles) == mainloop and columns in (None, tiles.columns))
        return backend.gemm(gemm, a, b, None, epilogue, tiles=tiles)

    return multiply


def operands(case, m, n, k):
    """Their product is of order 1."""
    a_block, a_dtype, b_block, b_dtype, *_ = CASES[case]
    (a, a_value), (b, b_value) = operand(0, (m, k), a_block, a_dtype), operand(1, (n, k), b_block, b_dtype)
    size = np.float32(2.0 ** np.round(np.log2((a_value[:64] @ b_value.T).std())))
    return QArray(a.data, a.scale / size, a.block), b, a_value @ b_value.T / size


def activation(gate, gelu):
    if gelu:
        return gate * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) / 2
    return gate * (1 + np.tanh(gate / 2)) / 2


def shape_for(backend, m, n):
    """Several tiles for each CTA, and more steps than stages."""
    return (4096 - 256 + m, 4096, 1400) if on_gpu(backend) else (m, n, 250)


@pytest.mark.parametrize("backend", MOSAICS)
@pytest.mark.parametrize(
    ("dtype", "gelu", "promote", "columns", "rows"),
    [(BF16, False, False, 256, 250), (F32, True, True, 256, 100), (F16, False, False, 128, 3)],
    ids=str,
)
def test_the_amax_of_a_swiglu(backend, dtype, gelu, promote, columns, rows):
    a, b, product = operands("fast", *shape_for(backend, rows, 512))
    y, amax = run(fused(dtype, promote, columns=columns), backend, a, b, SwiGLUAmax(gelu))
    gate, up = np.split(y.astype(np.float64), 2, 1)
    assert error(y, product) < 0.004
    assert amax == amax.astype(dtype)
    assert amax == pytest.approx(np.abs(activation(gate, gelu) * up).max(), rel=2**-8)


@pytest.mark.parametrize("backend", MOSAICS)
@pytest.mark.parametrize(
    ("dtype", "gelu", "mainloop", "columns", "rows"),
    [
        (BF16, False, "plain", 256, 250),
        (F32, True, "plain", 128, 100),
        (BF16, False, "split-8", None, 256),
        (BF16, False, "pingpong", None, 256),
    ],
    ids=str,
)
def test_the_amax_of_its_gradient(backend, dtype, gelu, mainloop, columns, rows):
    a, b, product = operands("promoted", *shape_for(backend, rows, 512))
    gate_up = np.random.default_rng(2).normal(size=(len(product), 2 * product.shape[1])).astype(dtype)
    y, amax = run(fused(dtype, True, mainloop, columns), backend, a, b, SwiGLUGradAmax(gate_up, gelu))
    (gate, up), grad = np.split(gate_up.astype(np.float64), 2, 1), y.astype(np.float64)
    slope = (activation(gate + 1e-6, gelu) - activation(gate - 1e-6, gelu)) / 2e-6
    assert error(y, product) < 0.004
    assert amax == pytest.approx(np.abs([grad * up * slope, grad * activation(gate, gelu)]).max(), rel=2**-8)


@pytest.mark.parametrize("backend", MOSAICS)
def test_a_value_that_stands_out_is_found_wherever_it_lies_and_so_is_a_nan(backend):
    a, b, product = operands("promoted", 256, 512, 128)
    gemm, random = fused(BF16, True), np.random.default_rng(3)
    for value in (1000, 1000, np.nan):
        gate_up, (row, column) = np.zeros((256, 1024), BF16), random.integers(product.shape)
        gate_up[row, 512 + column] = value  # At a gate of 0, the activation is 0 and its slope a half.
        y, amax = run(gemm, backend, a, b, SwiGLUGradAmax(gate_up))
        np.testing.assert_allclose(amax, abs(float(y[row, column])) * value / 2, rtol=2**-8)


@pytest.mark.parametrize("backend", MOSAICS)
@pytest.mark.parametrize(
    ("case", "mainloop"), [("promoted", "plain"), ("1D1D", "pingpong"), ("rows", "plain"), ("promoted", "split-8")]
)
def test_adding_changes_one_matrix_of_the_stack(backend, case, mainloop):
    a, b, product = operands(case, *shape_for(backend, 256, 256))
    stack = np.random.default_rng(2).normal(size=(3, *product.shape)).astype(F32)
    found = run(fused(F32, CASES[case][-1], mainloop, None), backend, a, b, Accumulate(stack, np.int32([1])))
    np.testing.assert_array_equal(found[::2], stack[::2])
    assert error(found[1], stack[1] + product) < (2e-3 if on_gpu(backend) else 1e-6)


@needs_mosaic
@pytest.mark.parametrize(
    ("epilogue", "case", "m", "n", "dtype"),
    [
        (SwiGLUAmax, "fast", 128, 384, BF16),
        (SwiGLUAmax, "1D2D", 128, 256, BF16),
        (SwiGLUGradAmax, "promoted", 128, 200, BF16),
        (Accumulate, "promoted", 120, 128, F32),
        (Accumulate, "promoted", 128, 128, BF16),
    ],
)
def test_it_is_not_offered_where_it_would_need_padding_or_other_scales(epilogue, case, m, n, dtype):
    a, b, _, promote = abstract(case, m, n, 128)
    assert MOSAIC.candidates(Gemm.of(a, b, out_dtype=dtype, promote=promote, epilogue=epilogue.name)) == []


@pytest.mark.parametrize(
    ("epilogue", "case", "dtype", "instruction"),
    [
        pytest.param(*values, marks=compiles, id=values[0].name)
        for values in [
            (SwiGLUAmax(), "fast", BF16, "MUFU.EX2"),
            (SwiGLUGradAmax(jax.ShapeDtypeStruct((8704, 2 * 14848), BF16)), "promoted", BF16, "MUFU.EX2"),
            (Accumulate(*map(jax.ShapeDtypeStruct, [(2, 8704, 14848), (1,)], "fi")), "promoted", F32, "UTMAREDG"),
            (
                SwiGLUCast(jax.ShapeDtypeStruct((), F32), TensorScaling(E4M3, pow2=True)),
                "fast",
                BF16,
                "F2FP.SATFINITE.E4M3",
            ),
            (SquaredNorm(), "promoted", F32, "SHFL"),
        ]
    ],
)
def test_compiles_with_no_spills_and_no_serialized_wgmma(epilogue, case, dtype, instruction):
    a, b, _, promote = abstract(case, 8704, 14848, 4224)
    (binary,) = (x for x in compiled(fused(dtype, promote), H100, a, b, epilogue) if "fp8_gemm" in x.name)
    assert binary.count(instruction) > 0


@pytest.mark.parametrize("backend", MOSAICS)
@pytest.mark.parametrize(("case", "mainloop"), [("promoted", "split-8"), ("rows", "plain")])
def test_the_squared_norm_of_the_result(backend, case, mainloop):
    a, b, product = operands(case, *shape_for(backend, 256, 256))
    y, squares = run(fused(F32, True, mainloop, None), backend, a, b, SquaredNorm())
    assert error(y, product) < (2e-3 if on_gpu(backend) else 1e-6)
    assert squares == pytest.approx(np.square(y.astype(np.float64)).sum(), rel=1e-5)


@pytest.mark.parametrize("backend", MOSAICS)
@pytest.mark.parametrize(("guess", "rescale"), [(64, True), (0.25, True), (0.25, False)])
def test_the_cast_of_a_swiglu_from_a_guess(backend, guess, rescale):
    a, b, product = operands("fast", *shape_for(backend, 256, 512))
    scaling = TensorScaling(dtype=E4M3, pow2=True, rescale=rescale)
    y, cast = run(fused(BF16, False), backend, a, b, SwiGLUCast(np.float32(guess), scaling))
    gate, up = np.split(y.astype(np.float64), 2, 1)
    hidden = (activation(gate, False) * up).astype(BF16).astype(np.float64)
    largest = np.abs(hidden).max()
    scale = 2 ** np.ceil(np.log2((largest if rescale and largest > guess else guess) / 448))
    assert error(y, product) < 0.004
    assert (cast.rowwise.scale.item(), cast.amax) == (scale, pytest.approx(largest, rel=2**-7))
    assert (cast.rowwise.data != np.clip(hidden / scale, -448, 448).astype(F32).astype(E4M3)).mean() < 0.002
    np.testing.assert_array_equal(cast.columnwise.data, cast.rowwise.data.T)
    counts = (np.abs(hidden) > 448 * scale).sum(), ((hidden != 0) & (np.abs(hidden) <= scale * 2**-10)).sum(), 0
    np.testing.assert_allclose(cast.counts, counts, rtol=0.01, atol=2)
