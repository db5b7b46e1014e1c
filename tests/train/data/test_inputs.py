"""Which tokens a run takes, at its start and when it goes on. No model is trained."""

import datetime
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from fp8jax_train.parallel.mesh import one_device_mesh
from fp8jax_train.run.folder import RunFolder
from fp8jax_train.run.inputs import Inputs
from fp8jax_train.run.stage import Stage
from tests.train import small
from tests.train.data.random_chats import saved, tokenizer_with

TURNS = "{% for m in messages %}{{ m.role[0] }}{{ m.content }}<|end|>{% endfor %}{{ 'a' if add_generation_prompt }}"
CHATS = ("data.path=chats.jsonl", "data.tokenizer=tok", "model.vocab_size=259", "data.batch_size=2")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("d").mkdir()
    for letter in "abv":
        Path(f"d/{letter}.txt").write_text(letter * 400)
    turns = [[{"role": "user", "content": str(at)}, {"role": "assistant", "content": "y"}] for at in range(40)]
    saved(Path("chats.jsonl"), [{"messages": messages} for messages in turns])


def started(*keys):
    """The inputs of a run that has then saved a checkpoint."""
    config, folder = small.config("out_dir=run", *keys), RunFolder("run")
    inputs = Inputs(config, folder)
    folder.claim(config, inputs.tokenizer, inputs.facts)
    Path("run/checkpoints/1").mkdir(parents=True, exist_ok=True)
    Path("run/checkpoints/1/commit_success.txt").touch()
    return inputs


def letters(corpora):
    return [
        "".join(sorted({chr(token) for file in of.files for token in np.load(file.path)} - {"\n"})) for of in corpora
    ]


@pytest.mark.parametrize(
    ("keys", "trained", "judged"),
    [
        (("data.path=d", "data.val_path=d/v.txt"), ["ab"], ["v"]),
        (("data.path=d/*.txt", "data.val_path=[link.txt,./d/b.txt]"), ["a"], ["v", "b"]),
        (("data.path=d", "data.val_path=copy.txt"), ["ab"], ["v"]),
        (("data.path=[d/a.txt,'d/[bv].txt']", "data.weights=[1,1]", "data.val_path=d/v.txt"), ["a", "b"], ["v"]),
        (("data.path=d/a.txt", "data.val_path=d"), ["a"], ["bv"]),
    ],
    ids=["folder", "link", "copy", "mixture", "training_inside_validation"],
)
def test_no_file_is_both_trained_on_and_validated_on(keys, trained, judged, capsys):
    os.symlink("d/v.txt", "link.txt")
    shutil.copy("d/v.txt", "copy.txt")
    inputs = started(*keys)
    assert (letters(inputs.corpora), letters(inputs.validation)) == (trained, judged)
    assert "in both data.path and data.val_path" in capsys.readouterr().err


@pytest.mark.parametrize(("keys", "is_masked"), [((), True), (("data.mask_documents=false",), False)])
def test_chats_are_masked_by_default_and_text_is_not(keys, is_masked):
    tokenizer_with(Path("tok"), TURNS)
    dataset = started(*CHATS, "data.path=[chats.jsonl,d]", "data.weights=[1,1]", *keys).dataset(Stage())
    for index in range(dataset.sources[1].epoch):
        batch = dataset.batch(one_device_mesh(), index)
        if is_masked:
            assert [len(np.unique(row)) > 1 for row in np.asarray(batch.documents)] == [True, False]
        else:
            assert batch.documents is None


def test_a_resume_on_another_day_gets_the_tokens_of_the_first():
    tokenizer_with(Path("tok"), "{{ strftime_now('%Y') }}" + TURNS)
    started(*CHATS)
    record = json.loads(Path("run/run.json").read_text())
    assert record["date"] == datetime.date.today().isoformat()
    Path("run/run.json").write_text(json.dumps(record | {"date": "2001-02-03"}))
    digest = started(*CHATS, "stage=2").facts["digest"]
    shutil.rmtree("run/tokens")
    inputs = started(*CHATS, "stage=2")
    assert inputs.facts["digest"] == digest != record["digest"]
    assert inputs.tokenizer.decode(np.load(inputs.corpora[0].files[0].path)[:4].tolist()) == "2001"


@pytest.mark.parametrize("name", ["tok", "other"], ids=["edited", "named"])
def test_a_stage_takes_a_new_template_and_a_resume_keeps_it(name):
    tokenizer_with(Path("tok"), None)
    Path("tok/chat_template.jinja").write_text("O" + TURNS)
    first = started(*CHATS).facts["digest"]
    Path("tok/chat_template.jinja").unlink()
    tokenizer_with(Path(name), "N" + TURNS)
    assert started(*CHATS).facts["digest"] == first
    second = started(*CHATS, "stage=2", f"data.tokenizer={name}").facts["digest"]
    shutil.rmtree(name)
    resumed = started(*CHATS, "stage=2", f"data.tokenizer={name}")
    assert resumed.facts["digest"] == second != first
    assert resumed.tokenizer.pretrained.chat_template == "N" + TURNS
