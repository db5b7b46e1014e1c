"""The casts of the kernel backends against those of `xla`."""

import dataclasses

import jax
import numpy as np
import pytest

from fp8jax._backends.cases import cast_matrix
from fp8jax._quant.recipes import Delay
from pallas_kernels.blocks import PER_ROW, PER_TENSOR
from pallas_kernels.plans import BLOCK_1X128, BLOCK_128X128
from pallas_kernels.prologues import Plain
from tests.pallas_kernels.backends import (
    E4M3,
    E5M2,
    F32,
    KERNELS,
    MOSAICS,
    ON_GPU,
    XLA,
    cast_of,
    matrix,
    on_gpu,
    prologue,
    run,
)


def by_row(backend, x):
    return cast_matrix(backend, x, E4M3, PER_ROW)


def by_block(backend, x):
    return backend.cast(cast_of(E4M3, BLOCK_1X128), x)


def by_square(backend, x):
    return backend.cast(cast_of(E5M2, BLOCK_128X128), x)


def columnwise_only(backend, x):
    return backend.cast(cast_of(E5M2, BLOCK_1X128, rowwise=False), x)


def with_scale(backend, x, scale):
    return backend.cast(cast_of(E4M3, PER_TENSOR), x, scales=[scale.reshape(1, 1)] * 2)


def with_found_scale(cast, all_reduce=None):
    return lambda backend, x, amax, guess: backend.cast(cast, x, amax=amax, guess=guess, all_reduce=all_reduce)


CURRENT = with_found_scale(cast_of(E4M3, PER_TENSOR, pow2=False))
DELAYED = with_found_scale(cast_of(E4M3, PER_TENSOR, delay=Delay(0.5, "max", rescale=True)))


def copies(x):
    return x.rowwise, x.columnwise


def with_own_scale(backend, x):
    """The scale is found on the CPU, because XLA's division on a GPU may be off in the last place."""
    amax = run(amax_of, backend, x)
    return amax, run(with_scale, backend, x, np.float32(amax) / np.float32(448))


def amax_of(backend, x):
    return backend.tensor_amax(x)


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a.astype(F32), b.astype(F32), strict=True)
        assert a.dtype == b.dtype
        assert (np.signbit(a) == np.signbit(b))[a == 0].all()


def assert_nearly_same(actual, expected):
    """A sigmoid may differ in its last place, which now and then moves an FP8 value by one step."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    if expected.amax is not None:
        np.testing.assert_allclose(actual.amax, expected.amax, rtol=2**-7)
    for a, b in zip(copies(actual), copies(expected), strict=True):
        assert a.block == b.block
        assert np.mean(~np.isclose(a.scale, b.scale, rtol=1e-5, atol=0)) <= 1e-3
        assert np.mean(a.data != b.data) <= 2e-3


def shape_for(backend):
    """On a GPU, enough tiles that CTAs follow each other on every SM."""
    return (4100, 4200) if on_gpu(backend) else (133, 200)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("kind", ["bfloat16", "norm"])
def test_one_scale_gives_the_bytes_of_xla(backend, kind):
    x = prologue(kind, *shape_for(backend))
    assert_same(with_own_scale(backend, x), with_own_scale(XLA, x))


@pytest.mark.parametrize("backend", KERNELS)
def test_row_scales_that_are_not_powers_of_two_give_the_bytes_of_xla(backend):
    def with_row_scales(backend, x, of_rows, of_columns):
        return backend.cast(cast_of(E4M3, PER_ROW), x, scales=(of_rows, of_columns))

    x = prologue("bfloat16", *shape_for(backend))
    scales = [np.asarray(amax, F32) / np.float32(448) for amax in XLA.amax(x, PER_ROW, PER_ROW)]
    assert_same(run(with_row_scales, backend, x, *scales), run(with_row_scales, XLA, x, *scales))


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize(
    ("function", "kind"),
    [(by_row, "float16"), (by_block, "bfloat16"), (by_square, "float32"), (columnwise_only, "float32")],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_finer_scales_give_the_bytes_of_xla(backend, function, kind):
    x = prologue(kind, *shape_for(backend))
    assert_same(run(function, backend, x), run(function, XLA, x))


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize(
    ("function", "kind", "width"),
    [
        (by_block, "swiglu", 256),
        (by_row, "grad", 128),
        (by_block, "stash grad", 256),
        (by_block, "stash grad", 100),
        (by_row, "gelu", 128),
        (by_row, "gelu grad", 128),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_swiglu_and_its_gradient(backend, function, kind, width):
    x = prologue(kind, shape_for(backend)[0], width)
    assert_nearly_same(run(function, backend, x), run(function, XLA, x))


@pytest.mark.parametrize("backend", KERNELS)
def test_saturation_flushing_and_zeros(backend):
    x = matrix(0, *shape_for(backend), spread=10)
    x[0, :8] = 448, 464, 465, -1000, 3e38, 0.0, -0.0, 2.0**-10
    x[128:] = 0
    for scale in (1.0, 3.0, 1e-3):
        actual = run(with_scale, backend, Plain(x), np.float32(scale))
        assert_same(actual, run(with_scale, XLA, Plain(x), np.float32(scale)))
        assert actual.counts[:2].all()
    assert_same(run(by_block, backend, Plain(x)), run(by_block, XLA, Plain(x)))


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_tiny_and_huge_values(backend, size):
    x = Plain((matrix(0, *shape_for(backend), F32) * size).astype("bfloat16"))
    assert_same(copies(with_own_scale(backend, x)[1]), copies(with_own_scale(XLA, x)[1]))
    # A CPU would not count a subnormal.
    assert_same(*((*copies(made), made.amax) for made in (run(by_block, each, x) for each in (backend, XLA))))


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_one_bad_element_shows(backend, bad):
    x = matrix(0, *shape_for(backend))
    x[131, 77] = bad
    assert not np.isfinite(run(amax_of, backend, Plain(x)))
    for function, *arguments in ((with_scale, np.float32(0.3)), (by_block,)):
        actual = run(function, backend, Plain(x), *arguments)
        assert_same(actual, run(function, XLA, Plain(x), *arguments))
        assert actual.counts[2] == 1


@pytest.mark.parametrize("backend", ON_GPU)
@pytest.mark.parametrize("kind", ["stash", "grad", "float32 grad"])
def test_the_second_cast_of_a_fused_source(backend, kind):
    x, too_low = prologue(kind, 4100, 2048), np.float32(2**-9)
    assert_nearly_same(run(DELAYED, backend, x, None, too_low), run(DELAYED, XLA, x, None, too_low))


@pytest.mark.parametrize("backend", KERNELS)
def test_division_is_exact(backend):
    """An amax that seven divides gives an exact scale, and so many ties."""
    rows, columns = shape_for(backend)
    normal = np.arange(0x3000, 0x5000, dtype=np.uint16).view("bfloat16")
    x = np.resize(np.concatenate([normal, -normal]), (rows, columns))
    for amax in (133, 134.4, 161, 255):
        scale = np.float32(amax) / np.float32(448)
        with np.errstate(over="ignore"):
            expected = np.clip(x.astype(F32) / scale, -448, 448).astype(E4M3).view(np.uint8)
        actual = run(with_scale, backend, Plain(x), scale)
        np.testing.assert_array_equal(actual.rowwise.data.view(np.uint8), expected)
        np.testing.assert_array_equal(actual.columnwise.data.view(np.uint8), expected.T)


@pytest.mark.parametrize("backend", MOSAICS)
def test_a_kernel_finds_the_scale_from_the_amax(backend):
    for size, bad in ((1, 0), (1.37e30, 0), (0, 0), (1, np.nan), (1, np.inf)):
        x = (matrix(0, *shape_for(backend), F32) * size).astype("bfloat16")
        x[131, 77] = bad
        actual = run(CURRENT, backend, Plain(x), None, None)
        assert_same(actual, run(CURRENT, XLA, Plain(x), None, None))
        amax = np.abs(x.astype(F32)).max()
        np.testing.assert_array_equal(
            actual.rowwise.scale, max(amax / F32.type(448), 2.0**-126) if bad == 0 else np.nan
        )


@pytest.mark.parametrize("backend", KERNELS)
def test_a_kernel_keeps_a_good_guess_and_casts_again_after_a_bad_one(backend):
    x = matrix(0, *((9000, 9100) if on_gpu(backend) else (384, 250)), spread=6)  # more tiles than CTAs
    amax, flushed = np.abs(x.astype(F32)).max(), set()
    for guess in (amax * 8, amax / 4, amax * 128, 0):
        actual = run(DELAYED, backend, Plain(x), None, np.float32(guess))
        assert_same(actual, run(DELAYED, XLA, Plain(x), None, np.float32(guess)))
        flushed.add(int(actual.counts[1]))
    assert len(flushed) == 2


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize(("amax", "guess"), [(None, None), (None, np.float32(64)), (np.float32(900), np.float32(64))])
def test_a_kernel_goes_by_the_amax_of_all_shards(backend, amax, guess):
    cast = with_found_scale(cast_of(E5M2, PER_TENSOR, delay=Delay(0, "max", True), count=False), lambda x: x + 900)
    x = Plain(matrix(0, 100, 100, spread=0))
    actual = run(cast, backend, x, amax, guess)
    assert_same(actual, run(cast, XLA, x, amax, guess))
    assert actual.rowwise.scale == 2.0**-5


@pytest.mark.parametrize("backend", MOSAICS)
@pytest.mark.parametrize(("kind", "rows"), [("norm", 1), ("bfloat16", 5), ("float16", 24)])
def test_rows_that_end_inside_a_tile_are_read_where_they_lie(backend, kind, rows):
    x = prologue(kind, rows, 128)
    assert_same(run(by_block, backend, x), run(by_block, XLA, x))


@pytest.mark.parametrize("backend", MOSAICS)
def test_a_tensor_too_large_for_int32_counts_is_measured_before_it_is_cast(backend, monkeypatch):
    monkeypatch.setattr("fp8jax._backends.mosaic._MOST_COUNTED", 100)
    x, guess = Plain(matrix(0, 128, 128)), np.float32(2)
    text = str(jax.make_jaxpr(lambda x: DELAYED(dataclasses.replace(backend, interpret=False), x, None, guess))(x))
    assert ("fp8_amax" in text, "fp8_requantize" in text) == (True, False)
    assert_same(run(DELAYED, backend, x, None, guess), run(DELAYED, XLA, x, None, guess))
