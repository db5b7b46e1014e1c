import json
import subprocess
import sys

import pytest
import tokenizers

from fp8jax_train.data.tokenizer import load_tokenizer
from fp8jax_train.errors import UserError

LETTERS = {letter: index for index, letter in enumerate("ab▁Ġ")}
FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
DEFINITION = {"version": "1.0", "added_tokens": [], "model": {"type": "BPE", "vocab": LETTERS, "merges": []}}


def folder_with(folder, files):
    for name, content in ({"tokenizer.json": DEFINITION} | files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return folder


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"eos_token": "<end>", "added_tokens_decoder": {"4": {"content": "<end>", **FLAGS}}}},
        {"tokenizer_config.json": "\ufeff" + json.dumps({"eos_token": {"content": "<end>"}})},
        {"special_tokens_map.json": {"eos_token": "<end>"}, "config.json": {"model_type": "llama", "eos_token_id": 0}},
        {"added_tokens.json": {"<end>": 4}, "config.json": {"model_type": "qwen2", "eos_token_id": [4, 0]}},
        {"tokenizer_config.json": {"eos_token": "<end>", "tokenizer_class": "TokenizersBackend"}},
        {"tokenizer_config.json": {"eos_token": "<end>", "auto_map": {"AutoTokenizer": ["own.Own", None]}}},
    ],
    ids=["decoder", "bom", "special_tokens_map", "added_tokens", "transformers_5", "own_code"],
)
def test_a_token_that_only_another_file_declares_is_one_token_in_a_copy_too(tmp_path, files):
    original = load_tokenizer(str(folder_with(tmp_path / "original", files)))
    original.copy_to(tmp_path / "copy")
    for tokenizer in (original, load_tokenizer(str(tmp_path / "copy"))):
        assert (tokenizer.encode(["a<end>b"])[0].tolist(), tokenizer.end_of_text) == ([0, 4, 1], 4)
        assert (tokenizer.digest, tokenizer.files) == (original.digest, original.files)


def test_a_copy_has_every_file_and_none_of_an_earlier_tokenizer(tmp_path):
    files = {"tokenizer.model": "binary", "additional_chat_templates/tool_use.jinja": "{{ tools }}"}
    copy = folder_with(tmp_path / "copy", {"chat_template.jinja": "old", "notes.txt": "mine"})
    load_tokenizer(str(folder_with(tmp_path / "new", files))).copy_to(copy)
    names = {path.relative_to(copy).as_posix() for path in copy.rglob("*.*")}
    assert names == {*files, "tokenizer.json", "tokenizer_config.json", "notes.txt"}


def test_a_definition_may_have_any_name_and_never_truncates(tmp_path):
    made = tokenizers.Tokenizer.from_str(json.dumps(DEFINITION))
    made.enable_truncation(2)
    made.enable_padding(length=9, pad_token="a")
    made.save(str(tmp_path / "mine.json"))
    assert load_tokenizer(str(tmp_path / "mine.json")).encode(["abab"])[0].tolist() == [0, 1, 0, 1]
    with pytest.raises(UserError, match=r"Cannot load the tokenizer .*tokenizer\.json"):
        load_tokenizer(str(tmp_path))


WORDS = {"type": "Split", "pattern": {"Regex": {"pattern": r" ?\w+", "syntax": "fancy_regex"}}}
SPACES = {"type": "Metaspace", "replacement": "▁", "prepend": "always", "whitespace_match": "any_unicode"}


@pytest.mark.parametrize(
    ("parts", "tokens"),
    [
        ({"pre_tokenizer": WORDS, "model": DEFINITION["model"] | {"byte_level": True}}, [0, 3, 1]),
        ({"piece_normalizer": SPACES}, [2, 0, 2, 1]),
    ],
    ids=["byte_level", "metaspace"],
)
def test_a_definition_that_tokenizers_1_saved_is_converted_and_keeps_its_digest(tmp_path, parts, tokens):
    template = {"type": "TemplateProcessing", "single": [{"ids": [4], "type_id": 0}, {"seq": "A", "type_id": 0}]}
    added = [{"id": 4, "content": "<s>", "control": False, **FLAGS}]
    saved = DEFINITION | {"version": "2.0", "role_to_token": None, "added_tokens": added, "post_processor": template}
    original = load_tokenizer(str(folder_with(tmp_path / "original", {"tokenizer.json": saved | parts})))
    assert (original.begin, original.encode(["a b"])[0].tolist()) == ((4,), tokens)
    original.copy_to(tmp_path / "copy")
    assert load_tokenizer(str(tmp_path / "copy")).digest == original.digest


def test_bytes_need_no_transformers(tmp_path):
    (tmp_path / "a.txt").write_text("text")
    script = "import sys; from fp8jax_train.commands.tokenize import tokenize; tokenize(['a.txt'], 'a.npy'); "
    subprocess.run(
        [sys.executable, "-c", script + "assert 'transformers' not in sys.modules"], cwd=tmp_path, check=True
    )
    assert (tmp_path / "a.npy").exists()
