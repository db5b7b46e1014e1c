"""Paths as users type them, and files that are written whole or not at all."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from .errors import UserError

_ADDRESS = re.compile(r"\s*[A-Za-z][\w+.:-]*:/")  # One slash, because `Path` turns :// into :/.


def typed_path(typed: str | os.PathLike[str], what: str) -> Path:
    """The local path that a user means, with `~` expanded. `what` names the key or option in a refusal."""
    text = os.fspath(typed)
    try:
        is_path = b"\0" not in os.fsencode(text) and bool(text.strip())
    except UnicodeEncodeError:
        is_path = False
    if not is_path:
        raise UserError(f"{what} is {text[:200]!r}, which is not a path.")
    if _ADDRESS.match(text):
        raise UserError(f"{what} is the address {text[:200]}, but must be a path. Mount or copy the storage first.")
    expanded = os.path.expanduser(text)
    if expanded.startswith("~") and not os.path.lexists(expanded.partition("/")[0]):
        raise UserError(f"{what} is {text[:200]}, but there is no such user. For your own home, start it with ~/.")
    return Path(expanded)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A crash leaves the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)  # A failed write does not name its file.
        raise
    finally:
        partial.unlink(missing_ok=True)


def read_stored(path: Path, version: int, types: dict[str, type], fix: str) -> dict[str, Any]:
    """A small JSON file of ours, in the format `version` or an older one, with an entry of each of `types`."""
    try:
        with path.open("rb") as file:
            stored = json.loads(file.read(1 << 24))
        if type(stored["format"]) is int and stored["format"] > version:
            raise UserError(f"{path} has format {stored['format']}, and this fp8jax reads {version}. Upgrade fp8jax.")
        if not all(isinstance(stored[key], kind) for key, kind in {"format": int, **types}.items()):
            raise TypeError(path)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"{path} is damaged, or is not fp8jax's. {fix}") from error
    return stored
