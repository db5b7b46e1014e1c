"""The folder of an export. It appears whole or not at all, and no file is ever overwritten."""

import contextlib
import filecmp
import json
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..errors import UserError
from ..hf.location import MANIFEST

FORMAT = 1


def _taken(out: Path) -> UserError:
    return UserError(f"{out} is not empty, and holds something else than this export. Give --out a new folder.")


def _same_files(first: Path, second: Path) -> bool:
    names, others = ({path.relative_to(of) for path in of.rglob("*") if not path.is_dir()} for of in (first, second))
    return names == others and all(filecmp.cmp(first / name, second / name, shallow=False) for name in names)


def _check_destination(out: Path, identity: Mapping[str, object]) -> None:
    """Refuses before any work is done, where the manifest alone shows that `out` holds something else."""
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. Give --out a new folder.")
    if out.resolve() == Path.cwd() or out.is_mount():
        raise UserError(f"An export takes the place of its folder, so it cannot be {out}. Use {out / 'model'}.")
    if not out.exists() or not any(out.iterdir()):
        return
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if json.loads((out / MANIFEST).read_bytes())["export"] == identity:
            return
    raise _taken(out)


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Turns SIGTERM into an exception, so that the temporary folder is removed."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, before)
        yield


@contextlib.contextmanager
def exporting(out: Path, identity: Mapping[str, object], report: Mapping[str, object]) -> Iterator[Path]:
    """Gives an empty folder beside `out`, which becomes `out` once it is complete.

    The manifest gets `identity`, which names the model and the options, and `report` as it is by then. A command may
    be repeated: if `out` already holds exactly the new files, it stays as it is.
    """
    _check_destination(out, identity)
    target = out.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _unwinding_on_sigterm(), tempfile.TemporaryDirectory(".partial", ".fp8jax-", target.parent) as scratch:
            new = Path(scratch, "new")  # Unlike `scratch`, it gets the permissions of an ordinary folder.
            new.mkdir()
            yield new
            (new / MANIFEST).write_text(json.dumps({"format": FORMAT, "export": identity, **report}, indent=1) + "\n")
            if not target.exists() or not any(target.iterdir()):
                new.rename(target)
            elif not _same_files(new, target):
                raise _taken(out)
    except OSError as error:
        raise UserError(f"Could not write {out}: {error}. It is as it was before.") from error
