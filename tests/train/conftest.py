import os

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache


@pytest.fixture(scope="session")
def compiled_steps(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    return str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled")


@pytest.fixture(scope="module")
def quick_compiles(compiled_steps):
    """These models are so small that compiling is all their cost. So compile each once, and optimize little."""
    options = {
        "jax_compilation_cache_dir": compiled_steps,
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_disable_most_optimizations": True,
    }
    before = {name: jax.config.values[name] for name in options}

    def use(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    use(options)
    # Only these names are restored: Mosaic GPU sets one of its own when it is first imported.
    with pytest.MonkeyPatch.context() as patch:
        for name, value in options.items():
            patch.setenv(name.upper(), str(value))
        yield
    use(before)
