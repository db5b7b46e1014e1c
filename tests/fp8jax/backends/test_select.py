import warnings

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import fp8jax
from fp8jax._gpus.tuning import warn_once


def warnings_on(kind, **options):
    """From lowering two layers for a GPU that is not here."""
    warn_once.cache_clear()
    device = AbstractDevice(device_kind=kind, num_cores=None, platform="gpu")
    mesh = AbstractMesh((1,), ("x",), (AxisType.Explicit,), abstract_device=device)
    x = jax.ShapeDtypeStruct((64, 64), jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P()))
    with warnings.catch_warnings(record=True) as caught, jax.sharding.use_abstract_mesh(mesh):
        warnings.simplefilter("always")
        layers = jax.jit(lambda x: fp8jax.matmul(fp8jax.matmul(x, x, **options), x, recipe="block", **options))
        layers.trace(x).lower(lowering_platforms=("cuda",))
    return [str(warning.message) for warning in caught if "fp8jax" in str(warning.message)]


@pytest.mark.parametrize(
    ("kind", "expect"),
    [
        ("NVIDIA A100-SXM4-80GB", "slower than BF16"),
        ("NVIDIA GeForce RTX 5090", "less gain"),
        ("NVIDIA B200", "block-scaled tensor cores" if jax.__version_info__ >= (0, 12) else "less gain"),
    ],
)
def test_a_gpu_with_no_kernels_gets_one_warning_that_says_what_to_expect(kind, expect):
    (message,) = warnings_on(kind)
    assert f"On {kind} fp8jax runs its xla backend" in message
    assert expect in message
    assert warnings_on(kind, backend="xla") == []
