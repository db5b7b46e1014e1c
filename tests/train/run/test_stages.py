import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from fp8jax_train.config.load import load_config
from fp8jax_train.errors import UserError
from fp8jax_train.parallel.mesh import one_device_mesh
from fp8jax_train.run.loop import Trainer
from tests.train import small

pytestmark = pytest.mark.usefixtures("quick_compiles")

ANNEAL = ("optim.schedule=linear", "optim.learning_rate=1e-3", "optim.warmup_steps=0", "optim.final_fraction=0")
MIXTURE = ("data.path=[corpus.jsonl,other.txt]", "data.weights=[3,1]", "data.batch_size=16", "data.seq_len=8")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Holds a run that version 0.1.0 stopped at step 4 of 8."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "copy"))
    monkeypatch.setattr("fp8jax_train.run.loop.make_mesh", lambda config: one_device_mesh())
    Path("other.txt").write_text("the cat sat on the dog\n" * 50)


def run(*keys):
    (trainer := Trainer(load_config("run.yaml", keys))).run()
    return trainer


def test_a_stage_keeps_the_optimizer_and_the_place_in_the_data():
    shutil.copytree("run", "plain")
    run("stage=2", "data.path=tokens.npy", *ANNEAL)
    run("out_dir=plain", "data.path=tokens.npy")
    staged, plain = small.rows("run")[4:], small.rows("plain")[4:]
    assert staged[0]["loss"] == plain[0]["loss"]
    np.testing.assert_allclose([row["learning_rate"] for row in staged], [1e-3, 7.5e-4, 5e-4, 2.5e-4], rtol=1e-5)
    (stage,) = json.loads(Path("run/run.json").read_text())["stages"]
    assert (stage["stage"], stage["after_step"], stage["changed"]["optim.schedule"]) == (2, 4, ["cosine", "linear"])
    with pytest.raises(UserError, match="is in stage 2"):
        run()


def test_a_stage_with_a_new_mixture_and_shape_resumes_exactly():
    keys = ("stage=2", *MIXTURE, "checkpoint.every=2")
    run(*keys)
    whole = small.losses("run")
    assert list(small.rows("run")[-1]["val_losses"]) == ["corpus.jsonl", "other.txt"]
    shutil.rmtree("run/checkpoints/8")  # as a kill before the last save leaves it
    run(*keys)
    assert small.losses("run") == whole
    with pytest.raises(UserError, match=r"data\.weights=\[3\.0, 1\.0\].*\n.*add stage=3"):
        run(*keys, "data.weights=[1,1]", "steps=9")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (ANNEAL, r"optim\.schedule=cosine \(now linear\).*\n.*add stage=2"),
        (("data.path=other.txt",), "on other tokens.*\n.*add stage=2"),
        (("stage=2", "optim.name=muon"), r"optim\.name=adamw \(now muon\)"),
        (("stage=2", "data.tokenizer=bytes"), "keeps the run's tokenizer"),
        (("stage=2", "out_dir=new"), "has none"),
        (("stage=2", *MIXTURE, "data.path=[corpus.jsonl,empty.txt]"), r"empty\.txt is empty"),
        (("stage=2", *MIXTURE, "data.path=[corpus.jsonl,./corpus.jsonl]"), "hold the same tokens"),
    ],
)
def test_what_was_not_asked_for_or_cannot_change_is_refused(keys, message):
    Path("empty.txt").touch()
    before = Path("run/run.json").read_text()
    with pytest.raises(UserError, match=message):
        run(*keys)
    assert Path("run/run.json").read_text() == before
