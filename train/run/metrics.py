"""What a run writes as it goes: metrics.jsonl, events.jsonl and TensorBoard."""

import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..files import replacing

SUPERSEDED = ".superseded.jsonl"


def json_line(row: dict[str, Any]) -> str:
    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(entry) for key, entry in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value  # JSON has no NaN.

    return json.dumps(finite(row)) + "\n"


def _row(line: bytes) -> dict[str, Any] | None:
    """None for a line that the trainer did not write, or that a crash left torn."""
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    is_ours = isinstance(row, dict) and type(row.get("step")) is int and ("loss" in row or "event" in row)
    return row if is_ours else None


def _lines(path: Path) -> Iterator[bytes]:
    if path.exists():
        with path.open("rb") as file:
            yield from file


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [row for row in map(_row, _lines(path)) if row]


def _cut_after(path: Path, step: float) -> None:
    """Moves the rows past `step`, and a torn last line, to a file beside it. Every other line stays."""

    def stays(line: bytes) -> bool:
        return row["step"] <= step if (row := _row(line)) else line.endswith(b"\n")

    if all(stays(line) and line.endswith(b"\n") for line in _lines(path)):
        path.touch()
        return
    with replacing(path) as kept, path.with_suffix(SUPERSEDED).open("ab") as moved:
        for line in _lines(path):
            (kept if stays(line) else moved).write(line.removesuffix(b"\n") + b"\n")


def scalars(row: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in row.items():
        if isinstance(value, dict):
            yield from scalars(value, f"{prefix}{key}/")
        elif isinstance(value, int | float) and math.isfinite(value) and key != "step":
            yield prefix + key, value


class RunLog:
    """With no folder it writes nothing. Only the first process has a folder."""

    def __init__(self, folder: Path | None, tensorboard: bool) -> None:
        self._folder, self._wants_board = folder, tensorboard
        self._board: Any = None

    def rewind(self, step: int) -> None:
        """Starts, or starts again, after `step`. Later metrics move aside, so that each step stands once."""
        if self._folder is None:
            return
        _cut_after(self._folder / "metrics.jsonl", step)
        _cut_after(self._folder / "events.jsonl", math.inf)
        if self._wants_board:
            from tensorboardX.event_file_writer import EventsWriter
            from tensorboardX.proto.event_pb2 import SessionLog

            self.close()
            (folder := self._folder.resolve() / "tensorboard").mkdir(exist_ok=True)
            # SummaryWriter writes in a thread, which a full disk would end. The run would then wait for it for ever.
            # The suffix keeps apart two files that are made in the same second.
            self._board = EventsWriter(str(folder / "events"), f".{len(list(folder.glob('*'))):04}")
            self._to_board(step + 1, session_log=SessionLog(status=SessionLog.START))  # It hides the later steps.

    def _to_board(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._board.write_event(Event(wall_time=time.time(), step=step, **content))
        self._board.flush()

    def _append(self, name: str, row: dict[str, Any]) -> None:
        if self._folder is not None:
            with (self._folder / name).open("a", encoding="utf-8") as file:
                file.write(json_line(row))

    def metrics(self, row: dict[str, Any]) -> None:
        self._append("metrics.jsonl", row)
        if self._board is not None:
            from tensorboardX.proto.summary_pb2 import Summary

            # One event for the whole row: a large model has thousands of health figures.
            summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in scalars(row)])
            self._to_board(row["step"], summary=summary)

    def event(self, row: dict[str, Any]) -> None:
        self._append("events.jsonl", row)

    def close(self) -> None:
        if self._board is not None:
            self._board.close()
            self._board = None
