import jax
import pytest

from fp8jax._backends import cases, check
from fp8jax_train.cli import main


def doctor(capsys, *arguments):
    with pytest.raises(SystemExit) as ended:
        main(["doctor", *arguments])
    return ended.value.code, capsys.readouterr().out


def test_it_says_what_is_supported(capsys):
    status, text = doctor(capsys, "--no-test")
    assert status == 0
    assert f"jax {jax.__version__}" in text
    assert "block            supported, not tested" in text
    assert "mxfp8            left to xla" in text
    assert ("mosaic: not here, because Mosaic GPU kernels need JAX 0.11" in text) == (jax.__version_info__ < (0, 11))


def test_every_kind_of_kernel_is_checked_and_a_wrong_one_fails_it(capsys, monkeypatch):
    checked = []

    def fault_of(backend, kernels):
        checked.append((backend.name, kernels))
        return "[planted]" if kernels == "row" else None

    monkeypatch.setattr(check, "fault_of", fault_of)
    status, text = doctor(capsys)
    assert status == 1
    assert "rowwise          WRONG: [planted]" in text
    assert "current          matches xla" in text
    of_mosaic = {kernels for name, kernels in checked if name == "mosaic"}
    assert of_mosaic == ({*cases.DEFAULT_KERNELS, *cases.TUNED_KERNELS} if jax.__version_info__ >= (0, 11) else set())
