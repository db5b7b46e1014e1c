"""The documents in text, JSON Lines and Parquet files: chats, and texts in pieces of a bounded size."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from ..console import warn
from ..errors import UserError
from .messages import CHAT_FIELDS, Chat, read_chat

PIECE = 1 << 16  # Characters.
MAX_LINE = 1 << 28  # Characters in a line of JSON Lines, which is parsed whole.
JSON_LINES = (".jsonl", ".ndjson", ".jsonlines", ".jl", ".ldjson")

_PARQUET_ROWS = 64  # That are in memory at once.
_UNDECODABLE = re.compile("[\ud800-\udfff]")  # Such bytes arrive as lone surrogates.
# How files start that are not text, for the message alone: the suffix decides how a file is read.
_SIGNATURES = {
    rb"\x1f\x8b": "gzip data. Add .gz to its name",
    rb"\x28\xb5\x2f\xfd": "zstd data. Add .zst to its name",
    rb"BZh[1-9]1AY&SY": "bzip2 data. Add .bz2 to its name",
    rb"\xfd7zXZ\0": "xz data. Add .xz to its name",
    rb"PAR1\x15": "a Parquet file. Its name must end in .parquet",
    rb"\x93NUMPY": "a NumPy file. Unpack it if it is compressed, and end its name in .npy",
    rb"PK\x03\x04|7z\xbc\xaf|\x04\x22\x4d\x18|.{257}ustar(\0|  \0)": "an archive. Unpack it first",
    rb"ARROW1\0|\xff\xff\xff\xff": "an Arrow file. Save it as Parquet or JSON Lines",
    rb"%PDF-\d": "a PDF. Extract its text first",
    rb"version https://git-lfs\.": "a Git LFS pointer, not the data. Run git lfs pull",
}


def _open_zstd(path: Path) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(path.open("rb"), "zstd")


_UNPACK: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_UNPACK |= {".zst": _open_zstd, ".zstd": _open_zstd}


def refuse_other_formats(path: Path, start: bytes) -> None:
    for signature, what in _SIGNATURES.items():
        if re.match(signature, start, re.DOTALL):
            raise UserError(f"{path} holds {what}.")


@contextlib.contextmanager
def _open(path: Path) -> Iterator[TextIO]:
    unpack = _UNPACK.get(path.suffix.lower())
    try:
        with io.BufferedReader(unpack(path) if unpack else io.FileIO(path), PIECE) as file:
            refuse_other_formats(path, file.peek())
            yield io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "strerror", None):
            raise UserError(f"Cannot read {path}: {error.strerror}.") from error  # type: ignore[union-attr]
        raise UserError(f"{path} is cut off, damaged, or not a {path.suffix} file: {error}. Copy it again.") from error


def _check_text(text: str, path: Path, first_line: int) -> None:
    undecodable = not text.isascii() and _UNDECODABLE.search(text)
    if (place := undecodable.start() if undecodable else text.find("\0")) >= 0:
        line = first_line + text.count("\n", 0, place)
        clue = "" if undecodable else " (it has a NUL byte, as UTF-16 and binary files do)"
        raise UserError(f"{path}, line {line}: this is not UTF-8 text{clue}. Convert it to UTF-8, or leave it out.")


def text_pieces(path: Path, text_field: str) -> Iterator[str]:
    line = 1
    with _open(path) as file:
        for index, text in enumerate(iter(lambda: file.read(PIECE), "")):
            _check_text(text, path, line)
            if index == 0 and re.match(rf'\s*\{{\s*(?=")[^\n]*?"({re.escape(text_field)}|messages)"\s*:', text[:4096]):
                warn(f"{path} looks like JSON Lines, but is read as plain text. If it is, end its name in .jsonl.")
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


def json_documents(path: Path, text_field: str) -> Iterator[str | Chat]:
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
    is_packed = path.suffix.lower() in _UNPACK
    suffix = (path.with_suffix("") if is_packed else path).suffix.lower()
    if suffix == ".parquet" and not is_packed:
        texts = _parquet_documents(path, text_field)
    elif suffix in JSON_LINES or (suffix == ".json" and is_packed):  # As the shards of C4 and Dolma are named.
        texts = json_documents(path, text_field)
    elif suffix == ".json":
        raise UserError(f"{path} would be read as plain text. Name it .jsonl if each line is an object, else .txt.")
    elif suffix in (".bin", ".npy", ".parquet"):
        raise UserError(f"{path} is compressed, but such a file is read in place. Unpack it first.")
    else:
        yield text_pieces(path, text_field)
        return
    for text in texts:
        yield text if isinstance(text, Chat) else _in_pieces(text)
