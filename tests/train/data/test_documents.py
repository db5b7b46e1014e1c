import bz2
import gzip
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest

from fp8jax_train.data.documents import documents
from fp8jax_train.errors import UserError

TEXTS = [f"Document {index}, é 二.\n" * (1 + 9000 * (index == 7)) for index in range(300)]
LINES = "".join(json.dumps({"id": 1, "text": text}) + "\r\n" for text in TEXTS).encode("utf-8-sig")
PACK = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


def read(path, content=None):
    if content is not None:
        path.write_bytes(content)
    return ["".join(pieces) for pieces in documents(path, "text")]


@pytest.mark.parametrize("suffix", PACK)
def test_compressed_files_are_read_whole_or_refused(tmp_path, suffix):
    packed = PACK[suffix](LINES[:5000]) + PACK[suffix](LINES[5000:])  # as parallel compressors write it
    assert read(tmp_path / f"a.jsonl.{suffix}", packed) == read(tmp_path / f"a.json.{suffix.upper()}", packed) == TEXTS
    assert read(tmp_path / f"a.txt.{suffix}", PACK[suffix](TEXTS[7].encode())) == [TEXTS[7]]
    second = len(PACK[suffix](LINES[:5000]))
    for damaged in (packed[:-9], packed[:20], LINES, packed[:second] + b"?" + packed[second + 1 :]):
        with pytest.raises(UserError, match=rf"a\.jsonl\.{suffix} is cut off, damaged, or not"):
            read(tmp_path / f"a.jsonl.{suffix}", damaged)
    with pytest.raises(UserError, match=r"not UTF-8 text.*\n.*its format's suffix"):
        read(tmp_path / "a.jsonl", packed)


def test_xz_streams_may_have_padding_between_them(tmp_path):
    assert read(tmp_path / "a.jsonl.xz", PACK["xz"](LINES[:5000]) + bytes(4) + PACK["xz"](LINES[5000:])) == TEXTS


def test_parquet_gives_a_document_a_row(tmp_path):
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"id": range(300), "text": TEXTS}), path, row_group_size=70)
    assert read(path) == TEXTS
    with pytest.raises(UserError, match=r"not UTF-8 text.*\n.*\.parquet"):
        read(tmp_path / "a.pq", path.read_bytes())
    with pytest.raises(UserError, match="not a whole Parquet file"):
        read(path, path.read_bytes()[:-1])
    for columns, message in (({"body": ["a"]}, "Its fields are: body"), ({"text": ["a", None]}, "row 2: no text")):
        pyarrow.parquet.write_table(pyarrow.table(columns), path)
        with pytest.raises(UserError, match=message):
            read(path)


def test_json_lines_under_other_names(tmp_path, capsys):
    assert read(tmp_path / "a.jl", LINES) == read(tmp_path / "a.jsonlines", LINES) == TEXTS
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.zip", b"PK\x03\x04\x14\0", "unpack an archive"),
        ("a.tar.gz", gzip.compress(b"a".ljust(257, b"\0") + b"ustar\0"), "an archive"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.bin.gz", gzip.compress(b"ab"), "Unpack it first"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_text_is_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, content)
