"""The folder of an export: it appears whole or not at all, and replaces nothing but the same export."""

import contextlib
import json
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import UserError

FORMAT = 1
MANIFEST = "fp8jax.json"


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.lstat().st_size for path in sorted(folder.iterdir()) if path.name != MANIFEST}


def check_destination(out: Path, identity: dict[str, Any]) -> None:
    """`identity` tells exports apart: the model that they come from, and the options."""
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. Give --out a new folder.")
    if out.resolve() == Path.cwd() or out.is_mount():
        raise UserError(f"An export takes the place of its folder, so it cannot be {out}. Use {out / 'model'}.")
    if not out.exists() or not any(out.iterdir()):
        return
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((out / MANIFEST).read_bytes())
        if (manifest["format"], manifest["export"], manifest["files"]) == (FORMAT, identity, _sizes(out)):
            return
    raise UserError(f"{out} is not empty, and holds something else than this export. Give --out a new folder.")


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, before)
        yield


@contextlib.contextmanager
def exporting(out: Path, identity: dict[str, Any], report: dict[str, Any]) -> Iterator[Path]:
    """Gives an empty folder beside `out`, which becomes `out` once it is complete."""
    target = out.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _unwinding_on_sigterm(), tempfile.TemporaryDirectory(".partial", ".fp8jax-", target.parent) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            new.mkdir()
            yield new
            manifest = {"format": FORMAT, "export": identity, "files": _sizes(new), **report}
            (new / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
            check_destination(out, identity)  # Again, because writing can take an hour.
            try:
                if target.exists():
                    target.rename(old)
                new.rename(target)
            finally:
                if old.exists() and not target.exists():
                    old.rename(target)
    except OSError as error:
        raise UserError(f"Could not write {out}: {error}. It is as it was before.") from error
