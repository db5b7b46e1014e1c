import itertools
import json

import jax
import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from fp8jax_train.cli import main
from fp8jax_train.data.cache import corpus_files, token_files
from fp8jax_train.data.dataset import Dataset
from fp8jax_train.data.tokenizer import load_tokenizer
from fp8jax_train.data.windows import Corpus
from fp8jax_train.errors import UserError
from fp8jax_train.parallel.mesh import make_mesh, one_device_mesh
from tests.train import small

TEXT = "Première ligne.\n\nSecond line, 二.\n" * 40


def files_of(tmp_path, path, *keys):
    config = small.config(f"data.path={path}", *keys)
    paths = corpus_files(config.data.paths, tmp_path / ".cache")
    return token_files(paths, config, load_tokenizer(config.data.tokenizer), tmp_path / ".cache"), config


def dataset_of(tmp_path, path, *keys):
    files, config = files_of(tmp_path, path, *keys)
    return Dataset([Corpus(str(path), files)], config)


def tokens_of(tmp_path, path, *keys):
    return np.concatenate([file.read(np.array([0]), file.count)[0] for file in files_of(tmp_path, path, *keys)[0]])


def text_of(tmp_path, path, *keys):
    return tokens_of(tmp_path, path, *keys).astype(np.uint8).tobytes().decode()


def counting(tmp_path, sizes, *keys):
    """A corpus whose every token is its own position."""
    for index, part in enumerate(np.split(np.arange(sum(sizes), dtype=np.uint32), np.cumsum(sizes)[:-1])):
        np.save(tmp_path / f"{index}.npy", part)
    return dataset_of(tmp_path, tmp_path, "model.vocab_size=100000", *keys)


def take(batches, count):
    taken = np.stack([np.asarray(batch.tokens) for batch in itertools.islice(batches, count)])
    batches.close()
    return taken


@pytest.mark.parametrize("saved", [TEXT, "\ufeff" + TEXT, TEXT.replace("\n", "\r\n")], ids=["clean", "bom", "crlf"])
def test_text_gives_its_bytes(tmp_path, saved):
    path = tmp_path / "mon [café] 1.txt"
    path.write_bytes(saved.encode())
    assert text_of(tmp_path, path) == TEXT


def test_json_lines_folders_and_globs(tmp_path):
    folder = tmp_path / "corpus"
    (folder / "deep").mkdir(parents=True)
    (folder / "a.txt").write_text("one")
    (folder / ".DS_Store").write_bytes(b"\xff")
    (folder / "deep" / "b.JSONL").write_bytes(b'\xef\xbb\xbf{"text": "two"}\r\n\r\n{"id": 1, "text": "thr\\u00e9e"}')
    assert text_of(tmp_path, folder) == text_of(tmp_path, folder / "**" / "*.*") == "one\ntwo\nthrée"


def test_an_escaped_nul_is_text(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "a\0b"}))
    assert text_of(tmp_path, tmp_path / "a.jsonl") == "a\0b"


def test_an_edited_text_is_tokenized_again(tmp_path):
    for text in ("before", "and after"):
        (tmp_path / "a.txt").write_text(text)
        assert text_of(tmp_path, tmp_path / "a.txt") == text


def test_npy_and_raw_files_give_the_same_tokens(tmp_path):
    tokens = np.arange(600, dtype=np.uint16)
    np.save(tmp_path / "a.npy", tokens.astype(">i8").reshape(20, 30))
    tokens.tofile(tmp_path / "a.bin")
    for name in ("a.npy", "a.bin"):
        found = tokens_of(tmp_path, tmp_path / name, "model.vocab_size=600", "data.dtype=uint16")
        np.testing.assert_array_equal(found, tokens)


@pytest.mark.parametrize(
    ("name", "content", "keys", "message"),
    [
        ("a.txt", None, (), "No file matches"),
        ("a.txt", b"", (), "is empty"),
        ("a.txt", b"\xef\xbb\xbf", (), "holds no text"),
        ("a.txt", b"fine\n" * 20_000 + b"caf\xe9\n", (), r"a\.txt, line 20001: this is not UTF-8"),
        ("a.txt", "wide".encode("utf-16-le"), (), "line 1: this is not UTF-8"),
        ("a.txt", b"short", (), r"a\.txt is too short: its 5 tokens"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": oops}\n', (), r"a\.jsonl, line 3: broken JSON .* column 10"),
        ("a.jsonl", b'{"body": "a"}\n', (), "line 1: no text in the field 'text'. Its fields are: body"),
        ("a.jsonl", b'{"text": "\\ud800"}\n', (), "line 1: this is not UTF-8"),
        ("a.json", b"[]", (), r"\.jsonl"),
        ("a.bin", b"\0\0", (), "data.dtype=uint16"),
        ("a.bin", b"\0\0\0", ("data.dtype=uint16",), "not a whole number"),
        ("a.bin", b"\1\0\2\0\0\1", ("data.dtype=uint16",), r"a\.bin, position 2: token 256 is outside"),
        ("a.bin", b"\xff\xff", ("data.dtype=int16",), "position 0: token -1"),
        ("a.npy", b"not numpy", (), r"not a whole \.npy"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_names_the_file_and_the_place(tmp_path, name, content, keys, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        dataset_of(tmp_path, tmp_path / name, *keys)


@given(sizes=st.lists(st.integers(300, 1500), min_size=1, max_size=3), seed=st.integers(0, 9))
def test_an_epoch_and_validation_share_no_token(tmp_path_factory, sizes, seed):
    dataset, mesh = counting(tmp_path_factory.mktemp("corpus"), sizes, f"seed={seed}"), one_device_mesh()
    count, (held_out,) = dataset.sources[0].epoch, dataset.validation(mesh).values()
    epoch = take(dataset.training(mesh), -(-count // 8)).reshape(-1, 17)[:count]
    windows = np.concatenate([epoch, *(batch.tokens for batch in held_out)])
    assert (np.diff(windows) == 1).all()
    assert len(np.unique(windows)) == windows.size == sum(size // 17 * 17 for size in sizes)


def test_batches_are_shuffled_by_seed_and_resume_on_any_mesh(tmp_path):
    dataset, mesh = counting(tmp_path, [2000]), one_device_mesh()
    batches = take(dataset.training(mesh), 40)
    assert (np.diff(batches[0, :, 0]) < 0).any()
    assert not np.array_equal(batches[:13], batches[13:26])
    wide = make_mesh(small.config("mesh.data=2", "mesh.tensor=2"), jax.devices("cpu"))
    np.testing.assert_array_equal(take(dataset.training(wide, done=25), 15), batches[25:])
    assert not np.array_equal(take(counting(tmp_path, [2000], "seed=1").training(mesh), 1), batches[:1])


def test_a_bad_token_past_the_first_check_is_named_when_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("fp8jax_train.data.cache._CHECKED_AT_START", 0)
    np.save(tmp_path / "a.npy", np.where(np.arange(400) == 100, 999, 0))
    dataset = dataset_of(tmp_path, tmp_path / "a.npy")
    with pytest.raises(UserError, match="position 100: token 999"):
        take(dataset.training(one_device_mesh()), 2)


def test_a_batch_of_one(tmp_path):
    dataset, mesh = counting(tmp_path, [2000], "data.batch_size=1"), one_device_mesh()
    np.testing.assert_array_equal(take(dataset.training(mesh, done=2), 1), take(dataset.training(mesh), 3)[2:])


@pytest.fixture
def words(tmp_path):
    vocabulary = {"?": 0, "<end>": 1, "to": 2, "be": 3, "or": 4, "not": 300}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    (folder := tmp_path / "words").mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "<end>"}}))
    return folder


def run_tokenize(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["tokenize", *map(str, arguments)])
    return stop.value.code


def test_tokenize_streams_documents_and_cuts_no_word(tmp_path, words):
    (tmp_path / "a.txt").write_text("to be or not\n" * 12_000)
    (tmp_path / "b.jsonl").write_text('{"body": "be"}\n')
    out = tmp_path / "out" / "tokens.npy"
    arguments = (tmp_path / "a.txt", tmp_path / "b.jsonl", "--out", out, "--tokenizer", words, "--text-field", "body")
    assert run_tokenize(*arguments) == 0
    expected = [2, 3, 4, 300] * 12_000 + [1, 3]
    assert np.load(out).tolist() == tokens_of(tmp_path, out.parent, "model.vocab_size=301").tolist() == expected
    assert run_tokenize(*arguments) == 2  # It overwrites nothing.
    with pytest.raises(UserError, match="made with the tokenizer"):
        files_of(tmp_path, out, "model.vocab_size=301", "data.tokenizer=bytes")
    with pytest.raises(UserError, match=r"model\.vocab_size=301"):
        files_of(tmp_path, out, f"data.tokenizer={words}")


def test_a_failed_tokenize_leaves_nothing(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{')
    assert run_tokenize(tmp_path / "a.jsonl", "--out", tmp_path / "out" / "tokens.npy") == 2
    assert not list((tmp_path / "out").iterdir())
