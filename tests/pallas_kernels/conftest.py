import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compiles(request):
    """An interpreted kernel mostly waits for LLVM."""
    real = request.node.get_closest_marker("gpu") or request.node.get_closest_marker("h100_compile")
    jax.config.update("jax_disable_most_optimizations", not real)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(autouse=True)
def no_races(capfd):
    """The Mosaic GPU interpreter only prints a race."""
    yield
    assert "RACE DETECTED" not in "".join(capfd.readouterr())
