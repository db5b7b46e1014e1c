import json

import pytest

from fp8jax._gpus import tuning
from fp8jax_train.errors import UserError
from fp8jax_train.run.tuning import pin_tuning

KEY = "tensor 128x128x128"


@pytest.fixture
def tuned_host(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def tune(backend):
        tuning.Table("cpu", {KEY: backend}, {}).write(tuning.default_path("cpu"))
        tuning.load_tuning(None)

    yield tune
    tuning.load_tuning(None)


def test_a_run_keeps_the_choices_that_it_started_with(tmp_path, tuned_host, capsys):
    tuned_host("xla")
    pin_tuning(tmp_path)
    assert json.loads((tmp_path / "tuning-cpu.json").read_text())["backends"] == {KEY: "xla"}
    tuned_host("mosaic")
    pin_tuning(tmp_path)
    assert tuning.table_for("cpu").backends == {KEY: "xla"}
    assert "keeps the tuning choices" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:Ignoring the damaged")
def test_a_damaged_table_is_neither_ignored_nor_overwritten(tmp_path):
    (tmp_path / "tuning-cpu.json").write_text("{")
    with pytest.raises(UserError, match="is damaged"):
        pin_tuning(tmp_path)
    assert (tmp_path / "tuning-cpu.json").read_text() == "{"
