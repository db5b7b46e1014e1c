"""The casts of the chains that `autocast` finds: their values, and what ptxas makes of them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fp8jax
from fp8jax._backends.cases import biased_gelu, cast_matrix
from fp8jax._transforms.fusion.chains import _MOST_LIVE
from pallas_kernels import h100
from pallas_kernels.blocks import PER_TENSOR
from pallas_kernels.formula import OPERATIONS, Formula, Read, Step
from pallas_kernels.plans import BLOCK_1X128
from pallas_kernels.prologues import Chain
from tests.chains import both_passes, plain_dot, random_mlp
from tests.pallas_kernels.backends import BF16, E4M3, F32, KERNELS, MOSAICS, XLA, cast_of, matrix, on_an_h100, run
from tests.pallas_kernels.test_h100 import MOSAIC, compiled
from tests.pallas_kernels.test_quantize import Delay, assert_nearly_same, by_block, shape_for

_UNARY = [name for name in OPERATIONS if name[:3] in ("exp", "log", "erf", "tan", "sqr", "rsq", "sig", "one")]


def every_function(x):
    """The sum of the functions that the kernel does not take from Mosaic as they are, and of some that it does."""
    steps = [Step("read", detail=Read(0)), Step("integer_pow", (0,), -3), Step("div", (1, 0))]
    for name in _UNARY:
        steps += [Step(name, (0,)), Step("add", (len(steps) - 1, len(steps)))]
    return Chain((x,), Formula(tuple(steps), (len(steps) - 1,)), F32)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("block", [PER_TENSOR, BLOCK_1X128])
def test_padding_stays_out_of_the_scales_and_the_sums(backend, block):
    def cast(backend, x):
        return cast_matrix(backend, x, E4M3, block, sums=True)

    rows, columns = shape_for(backend)
    chain = biased_gelu(matrix(0, rows, columns, spread=0) - np.array(50, BF16), np.full((1, columns), 50, F32))
    actual, expected = run(cast, backend, chain), run(cast, XLA, chain)
    assert_nearly_same(actual, expected)
    np.testing.assert_allclose(actual.sums, np.asarray(chain.value(), np.float64).sum(0, keepdims=True), rtol=1e-3)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("guess", [1e-3, 1e3])
def test_the_sums_outlast_a_second_cast(backend, guess):
    def cast(backend, x):
        spec = cast_of(E4M3, PER_TENSOR, delay=Delay(0, "max", rescale=True))
        return backend.cast(dataclasses.replace(spec, sums=True), x, guess=jnp.float32(guess)).sums

    chain = biased_gelu(matrix(0, 128, 128), matrix(1, 1, 128, F32))
    np.testing.assert_allclose(run(cast, backend, chain), run(cast, XLA, chain), rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("backend", MOSAICS)
def test_the_kernel_s_functions_agree_with_xla(backend):
    chain = every_function(np.geomspace(0.02, 4, 128 * 128, dtype=F32).reshape(128, 128))
    assert_nearly_same(run(by_block, backend, chain), run(by_block, XLA, chain))


@on_an_h100
def test_no_function_has_a_slow_path():
    compiled(by_block, MOSAIC, every_function(jax.ShapeDtypeStruct((1280, 1408), F32)))


@on_an_h100
def test_the_largest_chain_does_not_spill():
    reads = [Read(i, kind) for i, kind in enumerate(["matrix"] * 4 + ["column"] * 4 + ["row"] * 4)]

    def function(*values):
        held = [
            jax.lax.erf(x * column + row) for x, column, row in zip(values[:4], values[4:8], values[8:], strict=True)
        ]
        total = functools.reduce(jax.lax.mul, [*held, *values[:4]])
        return [total, total * held[0]]

    shapes = [(1280, 1536)] * 4 + [(1, 1536)] * 4 + [(1280, 1)] * 4
    arrays = tuple(jax.ShapeDtypeStruct(shape, F32 if 1 in shape else BF16) for shape in shapes)
    chain = Chain(arrays, Formula.traced(function, reads, "chain"), BF16)
    assert chain.formula.most_live == _MOST_LIVE
    compiled(by_block, MOSAIC, chain)


@on_an_h100
@pytest.mark.parametrize(
    "seed", [3, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in (1, 2, *range(4, 12)))]
)
def test_no_random_chain_spills(seed):
    model, w, x = random_mlp(seed, jnp.bfloat16, rows=(2, 500), d=384, f=640 + 128 * seed)
    function = fp8jax.autocast(functools.partial(model, plain_dot), ("block", "current", "rowwise")[seed % 3])
    binaries = h100.binaries(h100.lower(functools.partial(both_passes, function), w, x))
    assert any("chain" in binary.name for binary in binaries)
    assert [binary.name for binary in binaries if binary.spilled_bytes or binary.count("CALL")] == []
