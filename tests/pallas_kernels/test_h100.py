"""What ptxas makes of each kernel for an H100. These also cover the private JAX API that lowering needs."""

import functools
import re

import jax
import numpy as np
import pytest

from fp8jax._backends.mosaic import Mosaic
from fp8jax._backends.triton import Triton
from fp8jax._quant.qarray import QArray
from pallas_kernels import h100
from pallas_kernels.plans import BLOCK_1X128, BLOCK_128X128
from tests.pallas_kernels import test_quantize as casts
from tests.pallas_kernels.backends import E4M3, F32, needs_mosaic, product, prologue
from tests.pallas_kernels.test_gemm import CASES

pytestmark = [pytest.mark.h100_compile, pytest.mark.skipif(not h100.available(), reason=h100.INSTALL), needs_mosaic]
MOSAIC, TRITON = Mosaic(device_kind=h100.KIND), Triton(device_kind=h100.KIND)
SCALE = np.float32(1)
# Mosaic GPU compiles a kernel once in a process, so these are shapes that no other test has.
M, N, K = 8448, 14592, 4224


def compiled(function, backend, *arguments):
    binaries = h100.binaries(h100.lower(functools.partial(function, backend), *arguments))
    assert binaries
    for binary in binaries:
        assert binary.spilled_bytes == 0, binary.name
        assert not binary.serializes_wgmma, binary.name
        assert binary.count("CALL") == 0, f"{binary.name} has a slow path, such as a division's"
        assert not re.search(r"FMNMX(?!\.NAN)", binary.sass), f"{binary.name} may drop a NaN"
        assert not re.search(r"F2FP(?!\.SATFINITE)\S*\.E[45]M[23]\.F32", binary.sass), f"{binary.name} may overflow"
    return binaries


@pytest.mark.parametrize(
    ("backend", "case"),
    [*((MOSAIC, case) for case in CASES), *((TRITON, case) for case in ("promoted", "rows", "1D1D"))],
    ids=lambda value: getattr(value, "name", value),
)
def test_gemm_runs_on_the_fp8_tensor_cores(backend, case):
    a_block, a_dtype, b_block, b_dtype, out_dtype, promote = CASES[case]

    # Spills have come and gone with the shape: with short loops, no cluster, or a short last group of tiles.
    m, n, k = (2944, 2816, 896) if case in ("rows by tensor", "1D1D") else (M, N, K)

    def operand(rows, block, dtype):
        counts = [1 if size == -1 else length // size for size, length in zip(block, (rows, k), strict=True)]
        return QArray(jax.ShapeDtypeStruct((rows, k), dtype), jax.ShapeDtypeStruct(counts, F32), block)

    def gemm(backend, a, b):
        return product(backend, a, b, out_dtype=out_dtype, promote=promote)

    (binary,) = compiled(gemm, backend, operand(m, a_block, a_dtype), operand(n, b_block, b_dtype))
    assert binary.count("QGMMA") >= 4
    assert binary.count("HMMA") == binary.count("HGMMA") == 0
    assert not re.search(r"FMUL\.FTZ|FFMA\.FTZ", binary.sass), "the product of two scales may be subnormal"
    if backend is MOSAIC:
        assert bool(binary.count("UTMALDG.4D.MULTICAST")) == (m % 256 == 0)
        assert binary.count("UTMASTG")
        assert binary.count("USETMAXREG") == 2
    if promote:  # Each product starts from zero, and is added outside the tensor cores.
        assert len(re.findall(r"QGMMA.*RZ, !UPT", binary.sass)) == binary.count("QGMMA") // 4


@pytest.mark.parametrize("b_block", [BLOCK_1X128, BLOCK_128X128])
def test_narrow_tiles_leave_room_for_the_scales_of_their_longer_pipeline(b_block):
    a, b = (QArray(np.zeros((128, 128), E4M3), np.ones((128 // x[0], 1), F32), x) for x in (BLOCK_1X128, b_block))
    lowered = h100.lower(functools.partial(product, MOSAIC, out_dtype=F32, promote=True), a, b)
    assert "mosaic_gpu" in lowered.as_text()


def abstract(kind):
    return prologue(kind, M, K, lambda _, rows, columns, dtype, spread=0: jax.ShapeDtypeStruct((rows, columns), dtype))


@pytest.mark.parametrize(
    ("function", "kind", "arguments"),
    [
        (casts.DELAYED, "bfloat16", (None, SCALE)),
        (casts.CURRENT, "float16", (None, None)),
        (casts.by_row, "float16", ()),
        (casts.by_square, "float32", ()),
        (casts.with_scale, "norm", (SCALE,)),
        (casts.by_block, "swiglu", ()),
        (casts.with_scale, "gelu grad", (SCALE,)),
        (casts.with_scale, "stash grad", (SCALE,)),
    ],
    ids=lambda value: getattr(value, "__name__", value if isinstance(value, str) else ""),
)
def test_mosaic_casts_move_their_tiles_by_tma(function, kind, arguments):
    for binary in compiled(function, MOSAIC, abstract(kind), *arguments):
        assert binary.count("UTMALDG")
        assert bool(binary.count("UTMASTG")) == ("amax" not in binary.name)


@pytest.mark.parametrize(("function", "arguments"), [(casts.DELAYED, (None, SCALE)), (casts.by_block, ())])
def test_triton_casts_load_sixteen_bytes_at_a_time(function, arguments):
    for binary in compiled(function, TRITON, abstract("bfloat16"), *arguments):
        assert binary.count("LDG.E.128")


def test_device_counts():
    assert len(h100.devices(12)) == 12
    assert h100.mesh((2, 4), ("a", "b")).abstract_mesh.abstract_device.device_kind == h100.KIND
    with pytest.raises(ValueError, match="1 to 4096"):
        h100.devices(4097)
