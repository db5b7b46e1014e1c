"""Runs that fp8jax 0.1.0 wrote, each with its checkpoint of step 4 of 8, go on by their own commands.

format_1/ is from commit e6a4a85. runs_of_06b2b1e/ is from that commit, and its metrics go on to step 8.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from fp8jax_train import migrations
from fp8jax_train.config import Config, flatten
from fp8jax_train.config.load import load_config
from fp8jax_train.errors import UserError
from fp8jax_train.parallel.mesh import one_device_mesh
from fp8jax_train.run.folder import RunFolder
from fp8jax_train.run.inputs import Inputs
from fp8jax_train.run.loop import train
from tests.train import small

pytestmark = pytest.mark.usefixtures("quick_compiles")

# Those of e6a4a85, going on from the same folder on one device.
LOSSES, VAL_LOSS = [2.3864083, 2.3085184, 2.2341166, 2.1833506], 2.1455827


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    monkeypatch.setattr("fp8jax_train.run.loop.make_mesh", lambda config: one_device_mesh())


@pytest.fixture
def early(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "copy"))


@pytest.fixture
def late(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("runs_of_06b2b1e"), tmp_path / "copy"))


def record(run):
    return json.loads(Path(run, "run.json").read_text())


def inputs(name, *keys):
    config = load_config(name, keys)
    return Inputs(config, RunFolder(config.out_dir))


@pytest.mark.parametrize("keys", [[], ["data.path=tokens.npy"]], ids=["text", "token_file"])
def test_a_run_of_e6a4a85_goes_on_as_it_would_have(early, keys):
    Path("run/tokens").mkdir()
    shutil.copy("tokens.npy", "run/tokens/0123456789abcdef.npy")  # The run's own copy of its tokens.
    before = small.losses("run")[:4]
    for _ in range(2):  # The second time, the record is in today's format and the checkpoint is not.
        train(load_config("run.yaml", keys))
        assert small.losses("run")[:4] == before
        np.testing.assert_allclose([row["loss"] for row in small.rows("run")[4:]], LOSSES, rtol=1e-4)
        assert small.rows("run")[-1]["val_loss"] == pytest.approx(VAL_LOSS, rel=1e-4)
        assert (record("run")["format"], record("run")["stages"]) == (migrations.FORMAT, [])
        shutil.rmtree("run/checkpoints/8")


def test_a_run_whose_tokens_cannot_be_made_again_goes_on_as_a_new_stage(early, capsys):
    """That version put no begin token before a document."""
    train(load_config("run.yaml", ["checkpoint.every=2"]))
    assert "goes on as a new stage" in capsys.readouterr().out
    whole = small.losses("run")
    shutil.rmtree("run/checkpoints/8")
    train(load_config("run.yaml", ["checkpoint.every=2"]))
    assert "new stage" not in capsys.readouterr().out
    assert small.losses("run") == whole
    assert record("run")["stages"] == [{"stage": 1, "changed": {}, "after_step": 4}]
    Path("corpus.jsonl").write_text(Path("corpus.jsonl").read_text().replace("cat", "dog", 1))
    with pytest.raises(UserError, match="on other tokens"):
        inputs("run.yaml")


@pytest.mark.parametrize("name", ["mixture", "experts", "lora"])
def test_a_run_of_06b2b1e_goes_on_as_it_did(late, name):
    """The mixture has FP8 moments and chats that see each other. The LoRA run's chats have turns of weight 0, which
    counted, and it rounded the layers that it kept in BF16."""
    before = small.rows(name)
    train(load_config(f"{name}.yaml"))
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose(*([row[key] for row in rows] for rows in (small.rows(name), before)), rtol=1e-3)
    assert small.rows(name)[-1]["val_loss"] == pytest.approx(before[-1]["val_loss"], rel=1e-3)
    assert [row.get("epochs") for row in small.rows(name)] == [row.get("epochs") for row in before]
    assert record(name)["stages"] == []
    assert load_config(f"{name}.yaml").data.mask_documents is False
    assert load_config(f"{name}.yaml", ["out_dir=new"]).data.mask_documents is None


def test_an_edit_is_not_taken_for_a_change_of_version(late):
    Path("notes.txt").write_text(Path("notes.txt").read_text().replace("cat", "dog", 1))
    with pytest.raises(UserError, match="on other tokens"):
        inputs("experts.yaml")


def test_a_run_keeps_its_tokens_if_its_chats_are_now_refused(late, capsys):
    Path("weighted.jsonl").write_text(Path("weighted.jsonl").read_text().replace('"weight": 0', '"weight": 0.5'))
    assert inputs("lora.yaml").facts["digest"] == record("lora")["digest"]
    assert "It goes on with its own" in capsys.readouterr().out


def test_a_run_keeps_a_default_that_changes_later(late):
    stored = record("experts") | {"format": migrations.FORMAT, "defaults": flatten(Config()) | {"optim.b2": 0.5}}
    Path("experts/run.json").write_text(json.dumps(stored))
    assert load_config("experts.yaml").optim.b2 == 0.5
    assert load_config("experts.yaml", ["optim.b2=0.9"]).optim.b2 == 0.9
