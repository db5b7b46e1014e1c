"""A corpus as token files. A run keeps its tokenized text, and the digests of all files, in a cache folder."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from ..config import Config
from ..console import say, warn
from ..errors import UserError
from ..files import replacing
from .corpus import TOKEN_SUFFIXES, find_files, python_library
from .remote import is_remote, local_copy
from .stream import with_progress
from .token_files import TokenFile, open_tokens, write_tokens
from .tokenizer import Tokenizer

_CHECKED_AT_START = 1 << 28  # Tokens. Those past it are checked when a batch reads them.


def _stamp(path: Path) -> tuple[str, int, int, int]:
    """Changes whenever the file does. An edit can keep the size and the modification time, but not the change time."""
    stat = path.stat()
    return str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _tokenized(texts: Sequence[Path], tokenizer: Tokenizer, text_field: str, cache: Path) -> Path:
    files = sorted((name, hashlib.sha256(content).digest()) for name, content in tokenizer.files.items())
    date = tokenizer.date if any(b"strftime_now" in content for content in tokenizer.files.values()) else None
    if not (path := cache / f"{_key([_stamp(path) for path in texts], text_field, files, date)}.npy").exists():
        write_tokens(with_progress(texts, tokenizer, text_field), tokenizer, path, texts[0])
    return path


def corpus_files(patterns: Sequence[str], cache: Path) -> list[Path]:
    """The local files behind `patterns`, or the default corpus. Files in a bucket are copied into `cache`."""
    local = [str(local_copy(pattern, cache)) if is_remote(pattern) else pattern for pattern in patterns]
    return find_files(local) if local else python_library()


def token_files(paths: Sequence[Path], config: Config, tokenizer: Tokenizer, cache: Path) -> list[TokenFile]:
    """The text among `paths` is tokenized into one file in `cache`, unless that file is already there."""
    data, vocab_size = config.data, config.model.vocab_size
    if tokenizer.vocab_size > vocab_size and tokenizer.path is not None:
        raise UserError(
            f"The tokenizer {tokenizer.name} has {tokenizer.vocab_size} tokens, but model.vocab_size is {vocab_size}. "
            f"Set model.vocab_size={tokenizer.vocab_size}."
        )
    tokenized = [path for path in paths if path.suffix.lower() in TOKEN_SUFFIXES]
    texts = [path for path in paths if path.suffix.lower() not in TOKEN_SUFFIXES]
    if texts and tokenized:
        warn(f"The corpus has both tokens ({tokenized[0]}) and text ({texts[0]}), and both are used.")
    if texts:
        tokenized.append(_tokenized(texts, tokenizer, data.text_field, cache))
    expected = tokenizer if data.tokenizer or texts else None
    files = [open_tokens(path, data.dtype, vocab_size, expected) for path in tokenized]
    for file in files:
        file.check(_CHECKED_AT_START // len(files))
    return files


def corpus_digest(files: Sequence[TokenFile], cache: Path) -> str:
    """A digest of every token. A file is read for it once, and again only after it has changed."""
    notes = [cache / "digests" / _key(_stamp(file.path), file.dtype.str, file.vocab_size) for file in files]
    new = {note: file for note, file in zip(notes, files, strict=True) if not note.exists()}
    if (count := sum(file.count for file in new.values())) > 1e9:
        say(f"Reading {count:,} tokens once, so that a resume can tell whether they are the same.")
    for note, file in new.items():
        with replacing(note) as written:
            written.write(file.digest().encode())
    return _key(*(note.read_bytes() for note in notes))
