"""The models here are so small that tracing and compiling are nearly all that the tests cost."""

import gc
import os

# Eight simulated devices for the sharding tests. A GPU, where there is one, stays the default device.
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count=8"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
gc.set_threshold(200_000, 20, 100)  # Tracing makes millions of small objects.

import hypothesis  # noqa: E402
import jax  # noqa: E402
import pytest  # noqa: E402

jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-h100", action="store_true", help="Fail an H100 compile test that is skipped.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    needs_no_gpu = item.get_closest_marker("h100_compile") and not item.get_closest_marker("gpu")
    if report.skipped and needs_no_gpu and item.config.getoption("require_h100"):
        report.outcome, report.longrepr = "failed", f"An H100 compile test was skipped: {report.longrepr}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and getattr(jax.devices()[0], "compute_capability", None) != "9.0":
        pytest.skip("needs a Hopper GPU")
    # This turns off LLVM's optimizations. XLA's own rewrites, which can change numerics, stay on.
    quick = jax.default_backend() == "cpu" and not item.get_closest_marker("h100_compile")
    jax.config.update("jax_disable_most_optimizations", quick)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(quick)
