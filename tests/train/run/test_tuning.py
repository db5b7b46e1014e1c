import json
import os
import subprocess
import sys

import jax
import pytest

from fp8jax._backends.child import Child
from fp8jax._gpus import tuning
from fp8jax_train.config.load import load_config
from fp8jax_train.errors import UserError
from fp8jax_train.parallel.mesh import MeshShape, make_mesh
from fp8jax_train.run.duration import step_time
from fp8jax_train.run.loop import train
from fp8jax_train.run.tuning import pin_tuning
from tests.fp8jax.perf import stand_in
from tests.fp8jax.perf.stand_in import CRASHES, DEFAULT, WINNER, WRONG
from tests.train import small
from tests.train.parallel.test_hosts import cluster, reserved_port

KEY = "tensor 128x128x128"
(GEMM,) = (job.key for job in stand_in.jobs())


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    tuning.load_tuning(None)
    yield
    tuning.load_tuning(None)


def pin(folder, *keys, steps=12):
    config = small.config(*keys)
    pin_tuning(folder, config, make_mesh(config), steps)


def test_a_run_keeps_the_choices_that_it_started_with(tmp_path, capsys):
    for backend in ("xla", "mosaic"):
        tuning.Table("cpu", {KEY: backend}, {}).write(tuning.default_path("cpu"))
        tuning.load_tuning(None)
        pin(tmp_path)
        assert json.loads((tmp_path / "tuning-cpu.json").read_text())["backends"] == {KEY: "xla"}
    assert tuning.table_for("cpu").backends == {KEY: "xla"}
    assert "keeps the tuning choices" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:Ignoring the damaged")
def test_a_damaged_table_is_neither_ignored_nor_overwritten(tmp_path):
    (tmp_path / "tuning-cpu.json").write_text("{")
    with pytest.raises(UserError, match="is damaged"):
        pin(tmp_path)
    assert (tmp_path / "tuning-cpu.json").read_text() == "{"


@pytest.mark.usefixtures("quick_compiles")
def test_a_run_tunes_past_bad_candidates_and_neither_a_resume_nor_a_second_run_tunes_again(
    tmp_path, monkeypatch, capsys
):
    stand_in.pretend_a_gpu(monkeypatch.setattr, stand_in.jobs(DEFAULT, CRASHES, WRONG, WINNER))
    keys = ("precision.tune=on", f"out_dir={tmp_path / 'run'}")
    train(small.config(*keys))
    said = capsys.readouterr()
    assert "Tuning 1 GEMMs" in said.out
    assert "which crashed" in said.err
    assert "which differs from xla" in said.err
    monkeypatch.setattr(Child, "call", None)
    for folder in (tmp_path, tmp_path / "run"):  # The second run has only the cache, and the resume only its folder.
        tuning.load_tuning(None)
        pin(folder, *keys)
        assert tuning.table_for("cpu").tiles == tuning.read(folder / "tuning-cpu.json").tiles == {GEMM: WINNER}
        tuning.default_path("cpu").unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("choice", "hours", "tunes"), [("auto", 0.5, False), ("auto", 1, False), ("auto", 2, True), ("off", 99, False)]
)
def test_auto_tunes_only_if_that_costs_under_a_percent_of_the_run(tmp_path, monkeypatch, choice, hours, tunes):
    stand_in.pretend_a_gpu(monkeypatch.setattr, stand_in.jobs())
    monkeypatch.setattr(Child, "call", lambda _, function, *arguments: function(*arguments))
    steps = int(hours * 3600 / sum(step_time(small.config(), MeshShape(fsdp=jax.device_count()))))
    pin(tmp_path, f"precision.tune={choice}", steps=steps)
    assert tuning.table_for("cpu").tiles == ({GEMM: WINNER} if tunes else {})


def test_two_hosts_use_the_first_ones_choices_and_avoid_what_fails_on_either(tmp_path):
    with reserved_port() as holder:
        port = holder.getsockname()[1]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.train.run.tuned_host", f"out_dir={tmp_path}", *cluster(port, index, 60)],
            env=os.environ | small.ONE_CPU | {"XDG_CACHE_HOME": str(tmp_path / f"cache{index}")},
            cwd=small.SCRIPT.parents[1],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for index in range(2)
    ]
    for output in map(small.finish, processes):
        assert all(line in output for line in ("fault: [planted]", f"trainer: {WINNER}", f"library: {WINNER}")), output


@pytest.mark.parametrize(("recipe", "measured"), [("bf16", 0.596), ("current", 0.435), ("delayed", 0.430)])
def test_the_formula_for_a_step_is_near_the_measured_ones(recipe, measured):
    keys = ("model.layers=7", "model.vocab_size=27904", "model.scan=false", "data.batch_size=8", "data.seq_len=4096")
    config = load_config("llama3-8b", [*keys, f"precision.recipe={recipe}", "precision.fast_accumulation=[forward]"])
    assert sum(step_time(config, MeshShape())) == pytest.approx(measured, rel=0.05)
