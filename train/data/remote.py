"""Data in a bucket. It is copied to the file system once, where batches can be read by memory mapping.

fsspec's file cache would not do: it renames files, but a file's suffix, its folder and the files beside it matter here.
"""

import contextlib
import hashlib
import posixpath
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import UserError
from .corpus import MARKS_SUFFIX, SIDECAR_SUFFIX, MissingData

SCHEMES = ("gs://", "s3://", "az://", "hf://")


def is_remote(address: str) -> bool:
    return address.startswith(SCHEMES)


@contextlib.contextmanager
def reaching(address: object) -> Iterator[None]:
    """Turns a storage client's error into a message that names `address`."""
    try:
        yield
    except Exception as error:  # Each storage client has classes of its own.
        if isinstance(error, UserError) or not is_remote(str(address)):
            raise
        raise UserError(f"Cannot use {address}: {(str(error).splitlines() or [repr(error)])[0]:.300}") from error


@contextlib.contextmanager
def _opened(address: str) -> Iterator[tuple[Any, str]]:
    import fsspec

    with reaching(address):
        yield fsspec.url_to_fs(address, skip_instance_cache=True)  # A shared client would repeat an old listing.


def _beside(name: str) -> list[str]:
    """The names of the two files that belong to a token file."""
    return [name.removesuffix(".npy") + suffix for suffix in (MARKS_SUFFIX, SIDECAR_SUFFIX) if name.endswith(".npy")]


def local_copy(address: str, cache: Path) -> Path:
    """A folder in `cache` with the files behind a file, a folder or a glob. Changed files get another folder."""
    with _opened(address) as (storage, pattern):
        names = {name for match in storage.glob(pattern) for name in storage.find(match) if not name.endswith("/")}
        if not names:
            raise MissingData(f"No file matches {address!r}. Give a file of text or tokens, a folder or a glob.")
        names |= set(filter(storage.exists, {other for name in names for other in _beside(name)} - names))
        found = {name: storage.info(name) for name in sorted(names)}
        marks = ("size", "generation", "ETag", "etag", "blob_id")  # The fields that change when a file does.
        versions = [(name, *(str(info.get(mark)) for mark in marks)) for name, info in found.items()]
        folder = cache / "remote" / hashlib.sha256(repr(versions).encode()).hexdigest()[:16]
        top = posixpath.commonpath([posixpath.dirname(name) for name in names])
        copies = {name: folder / posixpath.relpath(name, top) for name in found}
        if outside := [name for name in names if ".." in name.split("/")]:
            raise UserError(f"{address} holds {outside[0]:.200}, which no file can be named. Rename it.")
        if missing := [name for name, copy in copies.items() if not copy.exists()]:
            size = sum(found[name]["size"] for name in missing)
            print(f"Copying {size / 1e6:,.1f} MB from {address} to {folder}.", file=sys.stderr)
        for name in missing:
            copies[name].parent.mkdir(parents=True, exist_ok=True)
            storage.get_file(name, str(partial := folder.with_suffix(".partial")))
            partial.replace(copies[name])
    return folder


def check_free(address: str) -> None:
    with _opened(address) as (storage, name):
        if storage.exists(name):
            raise UserError(f"{address} is already there. Delete it, or name another file.")


def upload_tokens(path: Path, address: str) -> None:
    """The tokens go last, so that they are never there without their marks and description."""
    with _opened(address) as (storage, name):
        for source, target in zip([*_beside(str(path)), str(path)], [*_beside(name), name], strict=True):
            storage.put_file(source, target)
