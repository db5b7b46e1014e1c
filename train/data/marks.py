"""Where a token file's documents start, and which of its tokens the loss counts.

Marks are sorted little-endian int64s, each `position << 2 | flags`. A mark holds up to the next one.
"""

from typing import NamedTuple

import numpy as np

DTYPE = np.dtype("<i8")
_STARTS, _UNCOUNTED = 1, 2
_AT_ONCE = 2**24


class Span(NamedTuple):
    tokens: np.ndarray
    starts_document: bool = False
    counted: bool = True
    is_chat: bool = False

    def mark(self, position: int) -> bytes:
        flags = _STARTS * self.starts_document | _UNCOUNTED * (not self.counted)
        return (position << 2 | flags).to_bytes(DTYPE.itemsize, "little")


def flags_at(marks: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whether a document starts at each position, and whether its token counts."""
    holding = marks[np.searchsorted(marks, positions << 2 | 3, side="right") - 1]
    return (holding >> 2 == positions) & (holding & _STARTS > 0), holding & _UNCOUNTED == 0


def most_documents(marks: np.ndarray, length: int) -> int:
    """The most documents that any `length` neighbouring tokens can belong to."""
    most = 0
    for first in range(0, len(marks), _AT_ONCE):
        part = marks[first : first + _AT_ONCE + 2 * length]  # Each part reaches past the start of the next.
        starts = np.unique(part[part & _STARTS > 0] >> 2)
        most = max(most, int((np.searchsorted(starts, starts + length) - np.arange(len(starts))).max(initial=0)))
    return most + 1


def packed(marks: np.ndarray, count: int, length: int) -> tuple[np.ndarray, int]:
    """The [start, end) of windows that hold whole documents, and the number of documents longer than `length`.

    Such a document is cut into several windows. A window with no target that counts is left out.
    """
    edges = np.append(marks[marks & _STARTS > 0] >> 2, count)
    cuts = [0]
    while (start := cuts[-1]) < count:
        end = int(edges[np.searchsorted(edges, start + length, side="right") - 1])
        cuts.append(end if end > start else start + length)
    bounds = np.array([cuts[:-1], cuts[1:]]).T
    places = np.append(marks >> 2, count)
    counted_so_far = np.cumsum(np.append(0, np.diff(places) * (marks & _UNCOUNTED == 0)))
    before_targets, after = (np.interp(at, places, counted_so_far) for at in (bounds[:, 0] + 1, bounds[:, 1]))
    return bounds[after > before_targets], int((np.diff(edges) > length).sum())
