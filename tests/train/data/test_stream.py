import json
import random

import numpy as np
import pytest

from fp8jax_train.data.stream import PIECE, span_stream
from fp8jax_train.data.tokenizer import Tokenizer, load_tokenizer

MARK = "\u2581"
MERGES = [(MARK, "a"), ("a", "b"), ("b", "b"), ("\n", "\n"), (MARK, MARK), ("b", MARK), ("1", "1"), ("11", "1")]
VOCABULARY = ["<s>", "</s>", "?", MARK, "\n", " ", ".", "a", "b", "1", *map("".join, MERGES)]
STYLES = {
    "mistral": {"pre_tokenizer": {"type": "Metaspace", "replacement": MARK, "prepend_scheme": "first", "split": False}},
    "llama2": {
        "normalizer": {
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": MARK},
                {"type": "Replace", "pattern": {"String": " "}, "content": MARK},
            ],
        }
    },
    "split": {
        "pre_tokenizer": {
            "type": "Split",
            "pattern": {"Regex": r"\d{1,3}| ?[ab]+|\s+"},
            "behavior": "Isolated",
            "invert": False,
        }
    },
}


def tokenizer_in(folder, style="mistral", template=(), **files):
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    vocab = {token: index for index, token in enumerate(VOCABULARY)}
    definition = {"version": "1.0", "model": {"type": "BPE", "vocab": vocab, "merges": MERGES, "unk_token": "?"}}
    definition["added_tokens"] = [{"id": vocab[token], "content": token, **plain} for token in VOCABULARY[:2]]
    if template:
        parts = [{"Sequence" if part == "A" else "SpecialToken": {"id": part, "type_id": 0}} for part in template]
        special = {token: {"id": token, "ids": [vocab[token]], "tokens": [token]} for token in VOCABULARY[:2]}
        pair = [*parts, {"Sequence": {"id": "B", "type_id": 1}}]
        processor = {"type": "TemplateProcessing", "single": parts, "pair": pair, "special_tokens": special}
        definition["post_processor"] = processor
    for name, content in {"tokenizer": definition | STYLES[style], **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return load_tokenizer(str(folder))


def streamed(folder, tokenizer, *texts):
    (folder / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return np.concatenate([span.tokens for span in span_stream([folder / "a.jsonl"], tokenizer, "text")]).tolist()


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("gaps", [[" ", "  ", "\n", "\n\n", "</s>"], [" "], ["."]], ids=["prose", "line", "no_spaces"])
def test_a_long_document_gets_the_tokens_that_it_gets_whole(tmp_path, monkeypatch, style, gaps):
    tokenizer, choose = tokenizer_in(tmp_path, style, ("<s>", "A")), random.Random(0).choice
    text = "".join(choose(["a", "ab", "bbb", "1111", "abba"]) + choose(gaps) for _ in range(PIECE))
    (tmp_path / "a.txt").write_text(text)
    lengths, encode = [], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, texts: lengths.extend(map(len, texts)) or encode(self, texts))
    whole = list(tokenizer.backend.encode(text, add_special_tokens=True).ids)
    assert (
        np.concatenate([span.tokens for span in span_stream([tmp_path / "a.txt"], tokenizer, "text")]).tolist() == whole
    )
    assert streamed(tmp_path, tokenizer, text) == whole
    assert max(lengths) < 2 * PIECE < len(text)


@pytest.mark.parametrize(
    ("template", "files", "expected"),
    [
        ((), {"config": {"eos_token_id": 1}}, "_a </s> _a"),
        ((), {"generation_config": {"eos_token_id": [1, 0]}, "tokenizer_config": {}}, "_a </s> _a"),
        ((), {"special_tokens_map": {"eos_token": "</s>"}}, "_a </s> _a"),
        ((), {}, "_a \n _a"),
        (("<s>", "A"), {"tokenizer_config": {"eos_token": "</s>"}}, "<s> _a </s> <s> _a"),
        (("A", "</s>"), {"tokenizer_config": {"eos_token": "</s>"}}, "_a </s> _a </s>"),
    ],
)
def test_what_goes_around_a_document(tmp_path, template, files, expected):
    tokens = streamed(tmp_path, tokenizer_in(tmp_path, template=template, **files), "a", "", "a")
    assert [VOCABULARY[token] for token in tokens] == expected.replace("_", MARK).split(" ")
