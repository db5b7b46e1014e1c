"""The folder of checkpoints. Orbax renames a complete checkpoint on a file system, and marks it in a bucket."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

from etils import epath

from ._errors import CheckpointError, StorageError, cause

TRASH = "old.deleting"  # Orbax deletes in place, where a crash would leave half a checkpoint under a step's name.
_STEP = re.compile(r"0|[1-9][0-9]*")
_LEFTOVER = re.compile(r"(\d+|old)\.(orbax-checkpoint-tmp.*|deleting)")
_WRITTEN = {"weights", "scales", "optimizer", "data", "config", "extra", "format", "_CHECKPOINT_METADATA"}


class Folder:
    errors: tuple[type[Exception], ...] = (OSError, ValueError)  # TensorStore reports a full disk as a ValueError.

    def __init__(self, path: Any) -> None:
        self.path = path

    def steps(self) -> list[int]:
        try:  # `glob` would hide a failure, and a run with no checkpoints starts again from its first step.
            with os.scandir(self.path) as entries:
                return sorted(int(entry.name) for entry in entries if _STEP.fullmatch(entry.name) and entry.is_dir())
        except FileNotFoundError:
            return []
        except OSError as error:
            raise StorageError(f"Cannot read {self.path}: {cause(error)}.") from error

    def is_taken(self, step: int) -> bool:
        return os.path.lexists(self.path / str(step))

    def remove_leftovers(self) -> None:
        for path in self.path.glob("*"):
            if _LEFTOVER.fullmatch(path.name):
                shutil.rmtree(path, ignore_errors=True)


class Bucket(Folder):
    errors = (Exception,)  # The storage clients share no narrower class.

    def _numbered(self) -> dict[int, set[str]]:
        """The names in each step's folder."""
        # The client caches listings, and does not see what TensorStore and other hosts write.
        if file_system := getattr(self.path._backend, "fs", None):
            file_system(self.path).invalidate_cache()
        try:
            return {int(name): _names_in(self.path / name) for name in _names_in(self.path) if _STEP.fullmatch(name)}
        except Exception as error:
            raise StorageError(f"Cannot read {self.path}: {cause(error)}.") from error

    def steps(self) -> list[int]:
        return sorted(step for step, names in self._numbered().items() if "commit_success.txt" in names)

    def is_taken(self, step: int) -> bool:
        return not self._numbered().get(step, set()) <= _WRITTEN

    def remove_leftovers(self) -> None:
        for step, names in self._numbered().items():
            if names <= _WRITTEN:
                (self.path / str(step)).rmtree()


def _names_in(folder: epath.Path) -> set[str]:
    try:
        return {entry.name for entry in folder.iterdir()} - {""}
    except FileNotFoundError:
        return set()


def folder_at(directory: str | os.PathLike[str]) -> Folder:
    if (text := os.fspath(directory)).startswith("gs://"):
        return Bucket(epath.Path(text))
    if re.match(r"[A-Za-z][\w+.-]+:/", text):  # Path leaves one of a URL's two slashes.
        raise CheckpointError(f"{text} is a URL, and Orbax takes only gs://, as a string. Mount the storage instead.")
    return Folder(Path(text).expanduser().resolve())
