"""The check that a variant of the GEMM passes before it is timed."""

import dataclasses
import sys

import jax
import pytest

from fp8jax._backends import fused_gemm, vetting
from fp8jax._backends.mosaic import Mosaic
from fp8jax._backends.selfcheck import REFERENCE
from tests.pallas_kernels.backends import MOSAIC, needs_mosaic


def test_one_that_hangs_crashes_or_differs_is_named_and_costs_the_others_nothing(monkeypatch):
    programs = {
        "hangs": "import time; time.sleep(60)",
        "crashes": "raise RuntimeError('illegal instruction')",
        "differs": f"import sys; print('differs from xla by 0.3'); sys.exit({vetting._WRONG})",
        "right": "print('noise')",
    }
    monkeypatch.setattr(vetting, "_command", lambda variant: [sys.executable, "-S", "-c", programs[variant]])
    assert vetting.vet(programs, seconds=2) == {
        "hangs": "did not finish in 2 s",
        "crashes": "crashed with status 1: RuntimeError: illegal instruction",
        "differs": "differs from xla by 0.3",
    }


@dataclasses.dataclass(frozen=True)
class OffBy(Mosaic):
    share: float = 0

    def gemm(self, a, b, *, tiles, **options):
        return REFERENCE.gemm(a, b, **options) * (1 - self.share)


def test_it_holds_a_variant_to_xla_and_to_the_bound_of_promotion():
    assert list(vetting.faults(OffBy(True, "cpu"), "cublaslt")) == []
    assert next(vetting.faults(OffBy(True, "cpu", 0.1), "split-8")) == "differs from xla by 0.1, for tensor scales"
    (fault,) = vetting.faults(OffBy(True, "cpu", 0.004), "split-8")
    assert fault == "is off by 0.004 in a long positive sum, where promotion allows 0.001"


@needs_mosaic
@pytest.mark.parametrize("epilogue", fused_gemm.EPILOGUES)
def test_it_passes_a_fused_epilogue_until_its_last_result_is_off(monkeypatch, epilogue):
    from pallas_kernels.mosaic import gemm

    def off(*arguments, kernel=gemm.fused_gemm, **options):
        (*rest, last), tree = jax.tree.flatten(kernel(*arguments, **options))
        return jax.tree.unflatten(tree, [*rest, last * 0.9])

    assert list(vetting.faults(MOSAIC, epilogue)) == []
    monkeypatch.setattr(gemm, "fused_gemm", off)
    (fault,) = vetting.faults(MOSAIC, epilogue)
    assert float(fault.removeprefix("differs from xla by ")) == pytest.approx(0.1, abs=0.01)
