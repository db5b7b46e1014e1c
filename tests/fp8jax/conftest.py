import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compiles():
    """These tests mostly wait for LLVM. XLA's own rewrites, which can change numerics, stay on."""
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", False)
