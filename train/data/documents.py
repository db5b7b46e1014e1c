"""The documents in text, JSON Lines and Parquet files: chats, and texts in pieces of a bounded size."""

import contextlib
import gzip
import io
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from ..errors import UserError
from .messages import CHAT_FIELDS, Chat, read_chat

PIECE = 1 << 16  # Characters.
MAX_LINE = 1 << 28  # Characters in a line of JSON Lines, which is parsed whole.
JSON_LINES = (".jsonl", ".ndjson", ".jsonlines", ".jl", ".ldjson")

_PARQUET_ROWS = 64  # That are in memory at once.
_UNDECODABLE = re.compile("[\ud800-\udfff]")  # Bytes that are not UTF-8 arrive as lone surrogates.
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")


def _unpacked(file: BinaryIO, suffix: str) -> Any:
    """Python's bz2 and lzma take a damaged stream after the first for the end of the file, so they are not used."""
    import pyarrow
    import xz

    if suffix == ".gz":
        return gzip.open(file)
    return (
        xz.open(file) if suffix == ".xz" else pyarrow.CompressedInputStream(file, "bz2" if suffix == ".bz2" else "zstd")
    )


@contextlib.contextmanager
def _open(path: Path) -> Iterator[TextIO]:
    suffix = path.suffix.lower()
    try:
        with path.open("rb") as file, _unpacked(file, suffix) if suffix in _COMPRESSED else file as content:
            yield io.TextIOWrapper(content, encoding="utf-8-sig", errors="surrogateescape")
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Each decompressor has classes of its own.
        if reason := getattr(error, "strerror", None):
            raise UserError(f"Cannot read {path}: {reason}.") from error
        raise UserError(f"{path} is cut off, damaged, or not a {path.suffix} file: {error}. Copy it again.") from error


def _check_text(text: str, path: Path, first_line: int) -> None:
    if first_line == 1 and text.startswith("version https://git-lfs."):
        raise UserError(f"{path} is a Git LFS pointer, not the data. Run git lfs pull.")
    undecodable = not text.isascii() and _UNDECODABLE.search(text)
    if (place := undecodable.start() if undecodable else text.find("\0")) >= 0:
        line = first_line + text.count("\n", 0, place)
        clue = "" if undecodable else " (it has a NUL byte, as UTF-16 and binary files do)"
        raise UserError(
            f"{path}, line {line}: this is not UTF-8 text{clue}.\n"
            "Convert it to UTF-8, unpack an archive, or give it its format's suffix, such as .gz or .parquet."
        )


def _text_pieces(path: Path) -> Iterator[str]:
    line = 1
    with _open(path) as file:
        while text := file.read(PIECE):
            _check_text(text, path, line)
            line += text.count("\n")
            yield text


def _no_text(place: str, text_field: str, fields: Iterable[str]) -> UserError:
    listed = ", ".join(fields)[:200].replace("\n", " ")
    return UserError(
        f"{place}: no text in the field {text_field!r}.{f' Its fields are: {listed}.' if listed else ''}\n"
        "Mend it, or name another field with data.text_field (--text-field for tokenize)."
    )


def _document(record: dict[str, object], text_field: str, place: str, fields: Iterable[str]) -> str | Chat:
    """The record's text. Failing that, and under the default `text_field`, its chat."""
    field = "messages" if text_field == "text" and record.get("text") is None else text_field
    if not isinstance(value := record.get(field), list | str):
        raise _no_text(place, text_field, fields)
    document = value if isinstance(value, str) and field != "messages" else read_chat(value, record, place)
    try:
        text = document if isinstance(document, str) else json.dumps(document, ensure_ascii=False)
    except (TypeError, RecursionError) as error:  # Such as a timestamp in Parquet.
        raise UserError(f"{place}: this chat holds a value that is no text ({error}). Save it as a string.") from error
    if _UNDECODABLE.search(text):
        raise UserError(f"{place}: this is not UTF-8 text: it escapes half of a surrogate pair.")
    return document


def _json_documents(path: Path, text_field: str) -> Iterator[str | Chat]:
    with _open(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise UserError(f"{path}, line {number}: over {MAX_LINE:,} characters. Give such a text its own .txt.")
            if line.isspace():
                continue
            _check_text(line, path, number)
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                problem = f"{error.msg} at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
                raise UserError(f"{path}, line {number}: broken JSON ({problem}). Each line is one object.") from error
            fields = record if isinstance(record, dict) else {}
            yield _document(fields, text_field, f"{path}, line {number}", fields)


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object in a column the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(entry) for key, entry in value.items() if entry is not None}
    return [_without_nulls(entry) for entry in value] if isinstance(value, list) else value


def _parquet_documents(path: Path, text_field: str) -> Iterator[str | Chat]:
    import pyarrow.parquet

    try:
        with path.open("rb") as file, pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
            columns = table.schema_arrow.names
            sources = [name for name in columns if name == text_field or (name, text_field) == ("messages", "text")]
            if not sources:
                raise _no_text(str(path), text_field, columns)
            batches = table.iter_batches(_PARQUET_ROWS, columns=[*sources, *{*CHAT_FIELDS}.intersection(columns)])
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))
            for number, row in enumerate(rows, 1):
                yield _document(_without_nulls(row), text_field, f"{path}, row {number}", columns)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is not a whole Parquet file: {str(error).splitlines()[0]}") from error


def _in_pieces(text: str) -> Iterator[str]:
    return (text[at : at + PIECE] for at in range(0, len(text), PIECE))


def documents(path: Path, text_field: str) -> Iterator[Iterable[str] | Chat]:
    """A text file is one document, and so is each line of JSON Lines and each row of Parquet."""
    is_compressed = path.suffix.lower() in _COMPRESSED
    suffix = (path.with_suffix("") if is_compressed else path).suffix.lower()
    if suffix == ".parquet" and not is_compressed:
        texts = _parquet_documents(path, text_field)
    elif suffix in JSON_LINES or (suffix == ".json" and is_compressed):  # As the shards of C4 and Dolma are named.
        texts = _json_documents(path, text_field)
    elif suffix == ".json":
        raise UserError(f"{path} would be read as plain text. Name it .jsonl if each line is an object, else .txt.")
    elif suffix in (".bin", ".npy", ".parquet"):
        raise UserError(f"{path} is compressed, but such a file is read in place. Unpack it first.")
    else:
        yield _text_pieces(path)
        return
    for text in texts:
        yield text if isinstance(text, Chat) else _in_pieces(text)
