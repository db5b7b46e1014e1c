"""Finding the files that `data.path` names."""

import filecmp
import glob
import itertools
import os
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..console import warn
from ..errors import UserError
from ..files import typed_path

TOKEN_SUFFIXES = (".npy", ".bin")
SIDECAR_SUFFIX, MARKS_SUFFIX = ".npy.json", ".npy.marks"

# The files by which fp8jax's own folders are known: a run, a run that is still tokenizing, and a comparison.
_OUTPUTS = (("run.json", "config.yaml"), (".lock", "tokens"), ("report.json", "report.html"))


class MissingData(UserError):
    pass


def python_library() -> list[Path]:
    """The running Python's own documentation and source: real text that every machine has."""
    library = Path(sysconfig.get_path("stdlib"))
    return [*library.glob("pydoc_data/topics.py"), *sorted(library.glob("[a-z]*.py"))]


def _is_output(folder: Path) -> bool:
    return any(all((folder / name).exists() for name in names) for names in _OUTPUTS)


def _few(paths: Sequence[Path]) -> str:
    return ", ".join(map(str, paths[:3])) + (f" and {len(paths) - 3:,} more" if len(paths) > 3 else "")


class _Search:
    def __init__(self) -> None:
        self.skipped: dict[str, list[Path]] = {}

    def skip(self, path: Path, why: str) -> None:
        self.skipped.setdefault(why, []).append(path)

    def files(self, path: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
        if not path.exists():
            raise UserError(f"{path} is a link to {os.readlink(path)}, which is not there. Mend or remove the link.")
        if path.is_file():
            yield from [path] * (not path.name.endswith((SIDECAR_SUFFIX, MARKS_SUFFIX)))
        elif not path.is_dir():
            self.skip(path, "not a regular file")
        elif (real := path.resolve()) in above:
            self.skip(path, "a link to a folder above it")
        elif _is_output(path):
            self.skip(path, "the output of fp8jax")
        else:
            for entry in sorted(path.iterdir()):
                if entry.name.startswith("."):
                    self.skip(entry, "hidden")
                else:
                    yield from self.files(entry, above | {real})

    def matches(self, path: Path) -> Iterator[Path]:
        """A folder of fp8jax's is left out if a wildcard matched it, but read if the pattern names it."""
        named = len(list(itertools.takewhile(lambda part: glob.escape(part) == part, path.parts)))
        is_output: dict[Path, bool] = {}
        for match in sorted(map(Path, glob.glob(str(path), recursive=True))):
            folders = match.parents[: max(len(match.parts) - named - 1, 0)]
            is_output |= {folder: _is_output(folder) for folder in folders if folder not in is_output}
            if not any(is_output[folder] for folder in folders):
                yield match
        for folder in filter(is_output.__getitem__, is_output):
            self.skip(folder, "the output of fp8jax")


def find_files(patterns: Sequence[str]) -> list[Path]:
    """The files behind paths, folders and globs, each once, in a fixed order. What is left out is named."""
    found: dict[Path, Path] = {}
    search = _Search()
    for pattern in patterns:
        path = typed_path(pattern, "The data's path")
        matches = [path] if os.path.lexists(path) else list(search.matches(path))
        if not matches:
            raise MissingData(f"No file matches {pattern!r}. Give a file of text or tokens, a folder or a glob.")
        # A glob such as ** matches a folder and also its files.
        files = list(dict.fromkeys(file for match in matches for file in search.files(match)))
        if not any(file.stat().st_size for file in files):
            reasons = f", apart from what is {' or '.join(search.skipped)}" if search.skipped else ""
            raise MissingData(f"{pattern} is empty{reasons}. Give a file or folder that holds text or tokens.")
        for file in files:
            if (real := file.resolve()) in found:
                search.skip(file, "named twice, and used once")
            found[real] = file
    for why, paths in search.skipped.items():
        warn(f"Skipped ({why}): {_few(list(dict.fromkeys(paths)))}")
    return list(found.values())


def _shared(files: Sequence[Path], others: Sequence[Path]) -> list[Path]:
    """The `files` that are among `others`: by name, through a link, or as a copy."""
    by_size: dict[int, list[Path]] = {}
    for other in others:
        by_size.setdefault(other.stat().st_size, []).append(other)
    return [
        file
        for file in files
        if any(
            file.samefile(other) or filecmp.cmp(file, other, False) for other in by_size.get(file.stat().st_size, ())
        )
    ]


def separated(training: Sequence[list[Path]], validation: Sequence[list[Path]]) -> list[list[Path]]:
    """The training sets and then the validation sets, with no file on both sides unless that would empty a set.

    A shared file leaves training. It leaves validation instead where it is all that a training set has.
    """

    def without(files: list[Path], other_side: Sequence[list[Path]], side: str) -> list[Path]:
        shared = dict.fromkeys(_shared(files, list(itertools.chain(*other_side))))
        if not 0 < len(shared) < len(files):
            return files
        warn(f"Left out of {side} (in both data.path and data.val_path): {_few(list(shared))}")
        return [file for file in files if file not in shared]

    training = [without(files, validation, "training") for files in training]
    validation = [without(files, training, "validation") for files in validation]
    if both := _shared(list(itertools.chain(*validation)), list(itertools.chain(*training))):
        warn(f"The validation data {_few(both)} is also trained on, because data.path names nothing else beside it.")
    return [*training, *validation]
