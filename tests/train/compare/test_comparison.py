import json
import math
import re

import pytest

import fp8jax
from fp8jax_train.cli import main
from fp8jax_train.compare.comparison import Arm, Comparison, Run, parse_recipes, parse_seeds, parse_threshold
from fp8jax_train.compare.report import write_report
from fp8jax_train.errors import UserError
from tests.train import small

pytestmark = pytest.mark.usefixtures("quick_compiles")


def compare(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["compare", "tiny", *small.KEYS, *small.LONGER, "--seeds", "1", *arguments])
    return stop.value.code


def test_compare_trains_judges_and_reuses(tmp_path, monkeypatch, capsys):
    for name, value in small.ONE_CPU.items():
        monkeypatch.setenv(name, value)
    assert compare(f"out_dir={tmp_path}", "--recipes", "Delayed", "--threshold", "2%") == 0
    bf16, fp8 = (small.rows(tmp_path / f"{recipe}-seed0") for recipe in ("bf16", "delayed"))
    assert fp8[0]["loss"] == pytest.approx(bf16[0]["loss"], rel=1e-3)
    assert fp8[0]["loss"] != bf16[0]["loss"]
    figures = json.loads((tmp_path / "report.json").read_text())["recipes"]["delayed"]
    assert figures["gap"] == pytest.approx(fp8[-1]["val_loss"] / bf16[-1]["val_loss"] - 1)
    page = (tmp_path / "report.html").read_text()
    assert re.findall(r'(?:src|href)="(.{14})', page) == ["data:image/png"] * len(list(tmp_path.glob("*.png")))
    assert (tmp_path / "health.png").exists()
    stated = json.loads((tmp_path / "report.json").read_text())
    assert (stated["tokens"], stated["version"]) == (len(fp8) * 8 * 16, fp8jax.__version__)
    assert "model.width=32" in stated["overrides"]
    assert all(text in page for text in ("model.width=32", f"{stated['tokens']:,} tokens", fp8jax.__version__))

    assert compare("--out", str(tmp_path), "--threshold", "0") == 1
    assert "Fail: not within 0%" in capsys.readouterr().out
    assert small.rows(tmp_path / "delayed-seed0") == fp8
    assert compare(f"out_dir={tmp_path}", "steps=24") == 2
    assert "was trained with steps=60" in capsys.readouterr().err


def test_names_stay_text_and_a_run_that_stopped_fails(tmp_path):
    name = r"<script>$\frac$[/b]&"
    health = {name: {"input": {"amax": 1.0, "saturated": 0.5, "flushed": 0.0, "nonfinite": 0.0}}}
    rows = [{"step": 1, "loss": 2.0, "val_loss": 2.0, "grad_norm": None, "bf16_layers": 0, "health": health}]
    events = [{"step": 1, "event": "stop", "layer": name, "reason": name}]
    arms = Arm("bf16", [Run(0, rows, [], 2.0)]), [Arm(name, [Run(0, rows, events, math.nan)])]
    comparison = Comparison(name, name, *arms, threshold=0.01)
    page = write_report(comparison, tmp_path).read_text()
    assert not comparison.passed
    assert "did not finish" in page
    assert "<script" not in page
    assert r"<td>&lt;script&gt;$\frac$[/b]&amp;</td>" in page


def test_seeds_and_thresholds():
    assert [parse_seeds(text, 5) for text in ("2", "0, 7", "7,")] == [[5, 6], [0, 7], [7]]
    assert parse_threshold("0.5 %") == parse_threshold("0.005") == 0.005
    for parse, text in ((parse_threshold, "1"), (parse_threshold, "some"), (lambda text: parse_seeds(text, 0), "-1")):
        with pytest.raises(UserError):
            parse(text)


def test_a_recipes_own_keys_may_hold_commas_and_pluses(tmp_path, capsys):
    own = "current+precision.high_precision=[dgrad,wgrad]+optim.warmup_steps=1e+1"
    assert parse_recipes([f"block,{own},delayed"]) == ["block", own, "delayed"]
    for recipe, message in ((f"{own}+steps=0", "steps is 0"), ("current+seed=1", "compare sets itself")):
        assert compare(f"out_dir={tmp_path}", "--recipes", recipe) == 2
        assert message in capsys.readouterr().err
