"""`vmap` of the Mosaic GPU kernels: one launch, which gives what a loop gives."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from benchmarks import traffic
from fp8jax._backends.mosaic import Mosaic
from pallas_kernels import h100
from pallas_kernels.prologues import Plain
from tests.oracle import error
from tests.pallas_kernels import test_quantize as casts
from tests.pallas_kernels.backends import (
    BF16,
    E4M3,
    F32,
    MOSAICS,
    XLA,
    matrix,
    needs_mosaic,
    on_gpu,
    product,
    prologue,
    run,
)
from tests.pallas_kernels.test_gemm import CASES, operand


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def mapped(function, in_axes):
    return lambda backend, *arguments: jax.vmap(functools.partial(function, backend), in_axes)(*arguments)


@pytest.mark.parametrize("backend", MOSAICS)
@pytest.mark.parametrize(
    ("case", "axes"), [("fast", (0, 0)), ("rows", (None, 0)), ("1D2D", (0, None)), ("1D1D", (0, 0))]
)
def test_each_member_of_a_gemm_matches_float64(backend, case, axes):
    a_block, a_dtype, b_block, b_dtype, out_dtype, promote = CASES[case]
    m, n, k = (2040, 2000, 700) if on_gpu(backend) else (100, 250, 200)
    (a, a_value), (b, b_value) = (
        operand(seed, shape, *kind) if axis is None else stack([operand(seed + i, shape, *kind) for i in range(3)])
        for seed, shape, kind, axis in (
            (0, (m, k), (a_block, a_dtype), axes[0]),
            (9, (n, k), (b_block, b_dtype), axes[1]),
        )
    )
    gemm = mapped(lambda backend, a, b: product(backend, a, b, out_dtype=out_dtype, promote=promote), axes)
    for actual, expected in zip(run(gemm, backend, a, b), a_value @ b_value.mT, strict=True):
        assert error(actual, expected) < (1e-2 if on_gpu(backend) else 2**-8)


@pytest.mark.parametrize("backend", MOSAICS)
def test_nested_maps_over_different_operands(backend):
    (a, a_value), (b, b_value) = (
        stack([operand(seed, (128, 128), (-1, -1), E4M3) for seed in seeds]) for seeds in ((0, 1), (2, 3, 4))
    )
    gemm = mapped(
        mapped(lambda backend, a, b: product(backend, a, b, out_dtype=F32, promote=True), (None, 0)), (0, None)
    )
    assert error(run(gemm, backend, a, b), a_value[:, None] @ b_value.mT) < 1e-3


@pytest.mark.parametrize("backend", MOSAICS)
@pytest.mark.parametrize("function", [casts.by_row, casts.by_square], ids=lambda function: function.__name__)
def test_each_member_is_cast_with_its_own_scales(backend, function):
    x = Plain(np.stack([matrix(seed, 133, 100) * 8**seed for seed in range(2)]).astype(BF16))
    casts.assert_same(*(run(mapped(function, 0), each, x) for each in (backend, XLA)))


@pytest.mark.parametrize("backend", MOSAICS)
def test_only_the_members_that_need_it_are_cast_again(backend):
    norm = prologue("norm", 128, 256)
    matrix, gain, inv_rms = norm.arrays
    x = dataclasses.replace(norm, arrays=(np.stack([matrix, matrix[::-1], -matrix]), gain, np.stack([inv_rms] * 3)))
    guesses = np.abs(np.asarray(norm.value(), F32)).max() * np.float32([8, 1 / 8, 8])
    delayed = mapped(casts.DELAYED, (dataclasses.replace(norm, arrays=(0, None, 0)), None, 0))
    casts.assert_same(*(run(delayed, each, x, None, guesses) for each in (backend, XLA)))


@pytest.mark.parametrize("backend", MOSAICS)
def test_each_member_settles_its_own_guess(backend):
    x = Plain(np.stack([matrix(seed, 128, 128, spread=6) for seed in range(2)]))
    guesses = np.abs(x.x.astype(F32)).max((1, 2)) * np.float32([8, 1 / 8])
    delayed = mapped(casts.DELAYED, 0)
    casts.assert_same(*(run(delayed, each, x, None, guesses) for each in (backend, XLA)))


@pytest.mark.parametrize("backend", MOSAICS)
def test_a_mapped_swiglu_gradient(backend):
    one = prologue("stash grad", 100, 128)
    x = stack([one, jax.tree.map(lambda leaf: leaf[::-1], one)])
    casts.assert_nearly_same(*(run(mapped(casts.by_block, 0), each, x) for each in (backend, XLA)))


@pytest.mark.parametrize("backend", MOSAICS)
def test_an_empty_batch(backend):
    assert run(mapped(casts.amax_of, 0), backend, Plain(np.zeros((0, 128, 128), BF16))).shape == (0,)


@needs_mosaic
@pytest.mark.h100_compile
@pytest.mark.skipif(not h100.available(), reason=h100.INSTALL)
def test_on_an_h100_there_is_no_loop_and_no_copy_of_the_shared_operand():
    backend = Mosaic(device_kind=h100.KIND)

    def experts(x, w):
        a, b = casts.by_block(backend, Plain(x)).rowwise, casts.by_square(backend, Plain(w)).columnwise
        return product(backend, a, b, out_dtype=BF16, promote=True)

    x, w = jax.ShapeDtypeStruct((4096, 2048), BF16), jax.ShapeDtypeStruct((64, 2048, 1536), F32)
    lowered = h100.lower(jax.vmap(experts, (None, 0)), x, w)
    assert [(found.spilled_bytes, found.serializes_wgmma) for found in h100.binaries(lowered)] == [(0, False)] * 3
    text = lowered.compile().as_text()
    assert " while(" not in text
    (gemm,) = (kernel for kernel in traffic.kernels(text) if kernel.kind == "gemm")
    assert gemm.read < 1.01 * (x.size + w.size)
