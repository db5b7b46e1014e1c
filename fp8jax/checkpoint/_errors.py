"""Why a checkpoint could not be read or written: its files are damaged, or the storage failed."""

import errno
import http.client
import json
import os
import re

# TensorStore raises every error as a ValueError, with a status in front and details in brackets behind.
_DAMAGE_STATUSES = ("NOT_FOUND", "DATA_LOSS", "FAILED_PRECONDITION", "OUT_OF_RANGE")
_DETAIL = re.compile(r"\[(os_error|http_response|curl)_code='(\d+)'\]")
_MISSING = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)


class CheckpointError(ValueError):
    """There is no checkpoint to restore, or it does not fit, or it could not be written."""


class StorageError(CheckpointError):
    """The file system or the bucket failed or refused. That says nothing about the checkpoint's files."""


class Damaged(Exception):
    """The storage answered, and a file was missing or wrong."""


def _root(error: BaseException) -> BaseException:
    """Orbax wraps some of TensorStore's errors in a bare Exception."""
    while type(error) is Exception and (inner := error.__cause__ or error.__context__):
        error = inner
    return error


def is_damage(error: BaseException) -> bool:
    """Whether `error` proves that a file is missing or wrong. An error of an unknown kind proves nothing."""
    error = _root(error)
    if isinstance(error, OSError):
        return isinstance(error, FileNotFoundError) or error.errno in _MISSING
    if (detail := _DETAIL.search(str(error))) is not None:
        return detail[1] == "os_error" and int(detail[2]) in _MISSING
    is_bad_json = isinstance(error, json.JSONDecodeError | UnicodeDecodeError | KeyError)
    return is_bad_json or isinstance(error, Damaged) or str(error).startswith(_DAMAGE_STATUSES)


def cause(error: BaseException) -> str:
    """The cause in a few words, such as "No space left on device"."""
    error = _root(error)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    kind, code = detail.groups() if (detail := _DETAIL.search(str(error))) else (None, "")
    if kind == "os_error":
        return os.strerror(int(code))
    if kind == "http_response":
        return f"HTTP {code}, {http.client.responses.get(int(code), 'an unknown status')}"
    text = (str(error).splitlines() or [type(error).__name__])[0].split(" [")[0].rstrip(".")
    # TensorStore lists what it was doing first, and what went wrong last.
    return text if len(text) <= 200 else f"...{text[-200:]}"
