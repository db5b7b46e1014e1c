"""Every backend, wherever it can run, and inputs for it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fp8jax._backends.mosaic import Mosaic
from fp8jax._backends.triton import Triton
from fp8jax._backends.xla import Xla
from fp8jax._quant.descriptors import Cast, Gemm
from fp8jax._quant.recipes import QuantSpec
from pallas_kernels import h100
from pallas_kernels.layer_chains import Gated, rms_norm
from pallas_kernels.prologues import Plain

E4M3, E5M2 = jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e5m2)
BF16, F16, F32 = map(jnp.dtype, (jnp.bfloat16, jnp.float16, jnp.float32))
XLA = Xla(tensor_cores=False)
MOSAIC, TRITON = Mosaic(interpret=True, device_kind="cpu"), Triton(interpret=True, device_kind="cpu")
_KIND = jax.devices()[0].device_kind

needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="Mosaic GPU needs JAX 0.11.2")
INTERPRETED = [
    pytest.param(MOSAIC, id="mosaic", marks=needs_mosaic),
    pytest.param(TRITON, id="triton"),
]
ON_GPU = [
    pytest.param(Mosaic(device_kind=_KIND), id="mosaic-gpu", marks=[pytest.mark.gpu, needs_mosaic]),
    pytest.param(Triton(device_kind=_KIND), id="triton-gpu", marks=pytest.mark.gpu),
]
KERNELS = INTERPRETED + ON_GPU
MOSAICS = [INTERPRETED[0], ON_GPU[0]]
ALL = [pytest.param(XLA, id="xla"), pytest.param(Xla(tensor_cores=True), id="xla-tensor-cores"), *KERNELS]


def on_an_h100(test):
    return needs_mosaic(pytest.mark.h100_compile(pytest.mark.skipif(not h100.available(), reason=h100.INSTALL)(test)))


def on_gpu(backend):
    return backend.name != "xla" and not backend.interpret


@functools.cache
def _jitted(function, backend):
    return jax.jit(functools.partial(function, backend))


def run(function, backend, *arguments):
    """`function(backend, *arguments)` as NumPy arrays. `xla` runs on the CPU, whose division is exact."""
    device = jax.devices()[0] if on_gpu(backend) else jax.devices("cpu")[0]
    return jax.device_get(_jitted(function, backend)(*jax.device_put(arguments, device)))


def cast_of(dtype, block, pow2=True, delay=None, **options):
    return Cast(spec=QuantSpec(dtype, block, pow2, delay), **{"count": True} | options)


def product(backend, a, b, epilogue=None, tiles=None, **options):
    gemm = Gemm.of(a, b, epilogue=epilogue and epilogue.name, **options)
    return backend.gemm(gemm, a, b, None, epilogue, tiles=tiles)


def matrix(seed, rows, columns, dtype=BF16, spread=3):
    """Rows and columns differ in size, so that a scale in the wrong place shows."""
    random = np.random.default_rng(seed)
    exponents = random.integers(-spread, spread + 1, (rows, 1)) + random.integers(-spread, spread + 1, (1, columns))
    return (random.normal(size=(rows, columns)) * 2.0**exponents).astype(dtype)


def prologue(kind, rows, columns, make=matrix):
    """`columns` is the width of SwiGLU's product."""
    if kind in ("bfloat16", "float16", "float32"):
        return Plain(make(0, rows, columns, jnp.dtype(kind)))
    if kind == "norm":
        return rms_norm(make(0, rows, columns, BF16), make(1, 1, columns, F32), make(2, rows, 1, F32))
    wide = F32 if "float32" in kind else BF16
    if "stash" in kind:
        scale = make(1, rows, -(-2 * columns // 128), F32, 0)
        forward = Gated(make(0, rows, 2 * columns, E4M3, 1), scale, make(2, 1, columns, F32))
    else:
        forward = Gated(make(0, rows, 2 * columns, wide, 1))
    return forward.chain(wide, "gelu" in kind, make(3, rows, columns, wide) if "grad" in kind else None)
