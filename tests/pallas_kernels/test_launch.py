"""Kernels under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from fp8jax._quant.recipes import Delay
from pallas_kernels import h100
from pallas_kernels.blocks import PER_TENSOR
from pallas_kernels.prologues import Plain
from tests.oracle import error, gaussian
from tests.pallas_kernels import backends
from tests.pallas_kernels.backends import E4M3, F32, INTERPRETED, KERNELS, XLA, cast_of, on_gpu, run

X, W = gaussian(0, 4, 128, 128), gaussian(1, 128, 128)


def matmul(backend):
    """It casts twice, so that a kernel that works in place is part of it."""

    @jax.custom_vjp
    def product(x, w):
        cast = cast_of(E4M3, PER_TENSOR, delay=Delay(0, "max", rescale=True), columnwise=False, count=False)
        a = backend.cast(cast, Plain(x), guess=jnp.float32(2**-7))
        b = backend.cast(cast, Plain(w), scales=[jnp.full((1, 1), 2**-7)] * 2)
        return backends.product(backend, a.rowwise, b.rowwise, out_dtype=F32, promote=False)

    product.defvjp(lambda x, w: (product(x, w), w), lambda w, dy: (product(dy / 16, w), None))
    return product


def mapped(backend, x, w):
    return jax.vmap(matmul(backend), (0, None))(x, w)


def gradient_of_scanned_checkpoint(backend, x, w):
    def loss(x):
        ys = jax.lax.map(jax.checkpoint(lambda x: jnp.sin(matmul(backend)(x, w) / 16)), x)
        return 256 * ys.sum()

    return jax.grad(loss)(x)


def sharded(backend, mesh):
    return jax.shard_map(lambda x, w: mapped(backend, x, w), mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"))


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("function", [mapped, gradient_of_scanned_checkpoint])
def test_vmap_scan_and_checkpoint(backend, function):
    # The gradient is cast again, so the last bits of a sum can move some of its FP8 values.
    assert error(run(function, backend, X[:2], W), run(function, XLA, X[:2], W)) < (0.02 if on_gpu(backend) else 0.005)


@pytest.mark.parametrize("backend", INTERPRETED)
def test_shard_map_over_several_devices(backend):
    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        actual = jax.jit(sharded(backend, mesh))(jax.device_put(X, P("x")), W)
    assert error(actual, run(mapped, XLA, X, W)) < 1e-6


@pytest.mark.h100_compile
@pytest.mark.skipif(not h100.available(), reason=h100.INSTALL)
@pytest.mark.parametrize("backend", INTERPRETED)
def test_shard_map_over_h100s_gathers_and_copies_nothing(backend):
    mesh = h100.mesh((4,))
    x, w = (
        jax.ShapeDtypeStruct(y.shape, F32, sharding=NamedSharding(mesh, spec)) for y, spec in ((X, P("x")), (W, P()))
    )
    with jax.set_mesh(mesh):
        text = jax.jit(sharded(type(backend)(device_kind=h100.KIND), mesh)).lower(x, w).compile().as_text()
    calls = [line for line in text.splitlines() if " custom-call(" in line]
    assert np.array_equal([sum(name in line for line in calls) for name in ("fp8_quantize", "fp8_gemm")], [2, 1])
    (second_cast,) = (line for line in calls if "fp8_requantize" in line)
    assert "output_to_operand_aliasing" in second_cast
    assert "all-gather" not in text
    assert not [line for line in text.splitlines() if " copy(" in line and "f8e4m3fn" in line]
