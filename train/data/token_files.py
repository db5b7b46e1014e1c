"""Token files: writing them, and reading windows of them in memory that does not grow with the file."""

import dataclasses
import functools
import hashlib
import json
import mmap
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..errors import UserError
from ..files import read_stored, replacing
from .corpus import MARKS_SUFFIX, SIDECAR_SUFFIX, TOKEN_SUFFIXES
from .marks import DTYPE as MARK
from .marks import Span
from .tokenizer import Tokenizer

FORMAT = 1
_SCAN_TOKENS = 1 << 22


def _sidecar(path: Path) -> Path:
    return path.with_suffix(SIDECAR_SUFFIX)


def _write_header(file: BinaryIO, dtype: np.dtype, count: int) -> None:
    file.seek(0)  # NumPy pads the header so that a length of any size fits in the same bytes.
    np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": (count,)})


def check_destination(files: Sequence[Path], out: Path) -> None:
    if out.suffix != ".npy":
        raise UserError(f"--out must name a .npy file, as in --out {Path('' if out.suffix else out, 'tokens.npy')}.")
    if os.path.lexists(out):
        raise UserError(f"{out} is already there. Delete it, or name another file.")
    if tokenized := [path for path in files if path.suffix.lower() in TOKEN_SUFFIXES]:
        raise UserError(f"{tokenized[0]} already holds tokens. Leave it out: data.path takes it as it is.")


def write_tokens(stream: Iterable[Span], tokenizer: Tokenizer, out: Path, source: Path) -> int:
    """Writes `stream` to the .npy file `out`, and returns the count of tokens. `source` is for a message."""
    dtype, count, is_counted = np.min_scalar_type(tokenizer.vocab_size - 1), 0, None
    description: dict[str, Any] = {"format": FORMAT, "tokenizer": tokenizer.name, "digest": tokenizer.digest}
    with replacing(out) as file:
        _write_header(file, dtype, count)
        with replacing(out.with_suffix(MARKS_SUFFIX)) as marks:
            for span in (span for span in stream if len(span.tokens)):
                if span.starts_document or span.counted != is_counted:
                    marks.write(span.mark(count))
                is_counted = span.counted
                if span.is_chat:
                    description["chat"] = True
                file.write(span.tokens.astype(dtype).tobytes())
                count += len(span.tokens)
            if not count:
                raise UserError(f"{source} holds no text. Give a file that does.")
            description |= {"tokens": count, "vocab_size": tokenizer.vocab_size, "marks": marks.tell() // MARK.itemsize}
        _write_header(file, dtype, count)
        with replacing(_sidecar(out)) as sidecar:
            sidecar.write(json.dumps(description).encode())
    return count


@dataclasses.dataclass(frozen=True)
class TokenFile:
    path: Path
    dtype: np.dtype
    offset: int
    count: int
    vocab_size: int
    mark_count: int = 0
    is_chat: bool = False

    @functools.cached_property
    def marks(self) -> np.ndarray:
        path = self.path.with_suffix(MARKS_SUFFIX)
        marks = np.memmap(path, MARK, "r") if path.stat().st_size == self.mark_count * MARK.itemsize else None
        if marks is None or marks[0] >> 2 or marks[-1] >> 2 >= self.count or (np.diff(marks[: 1 << 20] >> 2) < 1).any():
            raise UserError(f"{path} is damaged, or belongs to other tokens. Copy it again, or tokenize again.")
        return np.asarray(marks)

    def read(self, starts: np.ndarray, length: int) -> np.ndarray:
        """[len(starts), length] tokens. The file is mapped only for this call, so that its pages leave the process."""
        with open(self.path, "rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size < self.offset + self.count * self.dtype.itemsize:
                raise UserError(f"{self.path} has become shorter during the run. Put it back, and resume.")
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        every_window = (self.count - length + 1, length)
        windows = np.ndarray(every_window, self.dtype, mapped, self.offset, (self.dtype.itemsize,) * 2)[starts]
        if windows.min() < 0 or windows.max() >= self.vocab_size:
            row, column = np.argwhere((windows < 0) | (windows >= self.vocab_size))[0]
            raise UserError(
                f"{self.path}, position {starts[row] + column}: token {windows[row, column]} is outside the "
                f"vocabulary of {self.vocab_size}.\nCheck model.vocab_size, and data.dtype if the file is raw."
            )
        return windows

    def digest(self) -> str:
        """A digest of every token, whatever dtype the file has, and of the marks of chats."""
        digest, dtype = hashlib.sha256(), np.min_scalar_type(self.vocab_size - 1).newbyteorder("<")
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, self.count, _SCAN_TOKENS):
                tokens = np.fromfile(file, self.dtype, min(_SCAN_TOKENS, self.count - start))
                digest.update(tokens.astype(dtype, copy=False).data)
        digest.update(self.marks.data if self.is_chat else b"")
        return digest.hexdigest()[:32]

    def check(self, limit: int) -> None:
        for start in range(0, min(self.count, limit), _SCAN_TOKENS):
            self.read(np.array([start]), min(_SCAN_TOKENS, self.count - start))


def _read_sidecar(path: Path, tokenizer: Tokenizer | None) -> tuple[int, bool]:
    """How many marks lie beside the file, and whether it holds chats. Text can do without its marks."""
    if not _sidecar(path).exists():
        return 0, False
    made = read_stored(_sidecar(path), FORMAT, {"digest": str, "tokenizer": str}, "Delete it, or tokenize again.")
    if tokenizer is not None and made["digest"] != tokenizer.digest:
        name = made["tokenizer"]
        raise UserError(f"{path} was made with the tokenizer {name!r:.200}, not {tokenizer.name}. Use one for both.")
    count, is_chat, marks = made.get("marks"), made.get("chat") is True, path.with_suffix(MARKS_SUFFIX)
    count = count if type(count) is int and count > 0 and marks.exists() else 0
    if is_chat and not count:
        raise UserError(f"{path} holds chats, but {marks.name}, which says what the assistant wrote, is not beside it.")
    return count, is_chat


def open_tokens(path: Path, dtype: str | None, vocab_size: int, tokenizer: Tokenizer | None = None) -> TokenFile:
    """A .npy file, or a raw one of `dtype`. With `tokenizer`, a file known to come from another is refused."""
    if path.suffix.lower() != ".npy":
        with path.open("rb") as file:
            if file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX:
                raise UserError(f"{path} holds a NumPy file. End its name in .npy.")
        if dtype is None:
            raise UserError(f"{path} is raw, so it does not say what it holds. State it, as in data.dtype=uint16.")
        count, left_over = divmod(path.stat().st_size, np.dtype(dtype).itemsize)
        if left_over:
            raise UserError(f"{path} is not a whole number of {dtype} tokens. Check data.dtype, and the file's end.")
        return TokenFile(path, np.dtype(dtype), 0, count, vocab_size)
    marks = _read_sidecar(path, tokenizer)
    try:
        array = np.lib.format.open_memmap(path, "r")
    except Exception as error:  # NumPy reads the header as Python, and lets the errors of that parser through.
        reason = (str(error).splitlines() or [type(error).__name__])[0]
        raise UserError(f"{path} is not a whole .npy file of numbers: {reason:.200}") from error
    if array.dtype.kind not in "iu":
        raise UserError(f"{path} holds {array.dtype}, but tokens are integers. Save it with an integer dtype.")
    if not array.flags.c_contiguous:
        raise UserError(f"{path} is stored by columns. Save numpy.ascontiguousarray(tokens) instead.")
    return TokenFile(path, array.dtype, array.offset, array.size, vocab_size, *marks)
