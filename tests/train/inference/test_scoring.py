"""`eval` scores the targets that training scores, and shows each of them what training shows it."""

import functools
import json
import shutil

import jax
import numpy as np
import pytest

from fp8jax_train.config import DataConfig
from fp8jax_train.data.tokenizer import Tokenizer
from fp8jax_train.inference.pretrained import opened
from fp8jax_train.inference.windows import first_windows
from tests.train import small
from tests.train.hf.folders import CHATS, TEMPLATE, chat_tokens, reference_chat_loss, reference_logits, write_chats

EXACT = ("--seq-len", 48, "--dtype", "fp32")


@pytest.mark.parametrize(("stored_as", "cache"), [("jsonl", "bf16"), ("npy", "bf16"), ("jsonl", "fp8")])
def test_only_answers_count_and_packed_chats_do_not_see_each_other(stored_as, cache, chat_model, tmp_path, output):
    data = write_chats(tmp_path / "chats.jsonl")
    if stored_as == "npy":
        output("tokenize", data, "--tokenizer", chat_model, "--out", data := tmp_path / "chats.npy")
    options = ("--recipe", "bf16", "--kv-cache", cache, "--json", *EXACT)
    printed = json.loads(output("eval", chat_model, "--data", data, *options))
    assert printed["tokens"] == sum(len(chat_tokens(*chat)[1]) for chat in CHATS)
    # The reference has no FP8 cache. Chats that saw each other would be off by more than 0.1.
    expected = reference_chat_loss(functools.partial(reference_logits, chat_model))
    assert printed["recipes"]["bf16"]["loss"] == pytest.approx(expected, abs=1e-5 if cache == "bf16" else 0.03)


def test_eval_of_a_run_gives_its_val_loss(chat_model, tmp_path, output, loss, monkeypatch):
    """With the run's own field, date and sequence length, at which some chats are cut in two."""
    first = jax.devices()[:1]
    monkeypatch.setattr(jax, "devices", lambda *_: first)
    chats, val = (write_chats(tmp_path / name, "dialog") for name in ("chats.jsonl", "val.jsonl"))
    chats.write_text(chats.read_text() * 2)
    shutil.copytree(chat_model, start := tmp_path / "start")
    (start / "chat_template.jinja").write_text("{{ strftime_now('%y') }}" + TEMPLATE)
    keys = f"init_from={start} out_dir={tmp_path / 'run'} data.path={chats} data.val_path={val} steps=1"
    keys += " data.text_field=dialog data.seq_len=16 precision.recipe=bf16 model.dtype=fp32 model.layers=1"
    output("train", "tiny", *keys.split(), "tensorboard=false")
    val_loss = small.rows(tmp_path / "run")[-1]["val_loss"]
    assert loss(tmp_path / "run", val, "bf16", "--dtype", "fp32") == pytest.approx(val_loss, abs=1e-5)
    record = tmp_path / "run/run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"date": "1999-01-01"}))
    with opened(str(tmp_path / "run")) as model:
        assert model.windows([str(val)], None, 16, None).tokens[0, :2].tolist() == list(b"99")


@pytest.mark.parametrize("masked", [False, True])
def test_documents_of_text_are_masked_if_the_run_masked_them(masked, tmp_path):
    (path := tmp_path / "lines.jsonl").write_text('{"text": "ab"}\n{"text": "cd"}\n')
    sample = first_windows(DataConfig(path=str(path), seq_len=4, mask_documents=masked), Tokenizer(), 256, 4)
    assert sample.tokens.tolist() == [list(b"ab\ncd")]
    assert sample.counted.tolist() == [[True, True, not masked, True]]
    assert np.diff(sample.documents).tolist() == [[0, 0, 1]] if masked else sample.documents is None


def test_raw_tokens_are_read_with_the_runs_dtype(tmp_path):
    np.arange(9, dtype=np.uint16).tofile(path := tmp_path / "tokens.bin")
    sample = first_windows(DataConfig(path=str(path), seq_len=4, dtype="uint16"), Tokenizer(), 256, 100)
    assert sample.tokens.tolist() == [[0, 1, 2, 3, 4], [4, 5, 6, 7, 8]]


def test_data_with_no_answer_within_reach_is_refused(chat_model, tmp_path, refusal):
    data = write_chats(tmp_path / "chats.jsonl")
    assert "nothing to score" in refusal("eval", chat_model, "--data", data, "--max-tokens", 4)
