"""The terminal. Messages go out as plain text, so that a path or a layer name is never read as markup."""

import logging
import sys

from rich.console import Console

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str) -> None:
    console.print(message)


def hide_repeated_errors() -> None:
    """Keeps the storage libraries from logging tracebacks of the errors that they also raise, which we then report.

    After one failed save, Orbax logs the error from each of its threads, and each of TensorStore's unfinished writes
    complains that Orbax has closed its event loop. Some of that comes as late as the interpreter's exit.
    """
    logging.basicConfig(format="%(message)s", handlers=[logging.lastResort or logging.StreamHandler()])
    for handler in logging.root.handlers:
        handler.addFilter(_is_news)
    if sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = _report_unraisable


def _is_news(record: logging.LogRecord) -> bool:
    return not (record.exc_info and record.name.partition(".")[0] in ("absl", "asyncio", "fsspec", "gcsfs"))


def _report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def warn(message: str) -> None:
    """On stderr, so that the JSON of a command stays JSON."""
    print(f"warning: {message}", file=sys.stderr)
