"""One corpus, cut into windows of tokens that do not overlap."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..errors import UserError
from .marks import flags_at, packed
from .token_files import TokenFile


class Corpus(NamedTuple):
    name: str
    files: Sequence[TokenFile]
    digest: str = ""
    end_of_text: int | None = None  # The token that ends a document, in a file that has no marks.


class Rows(NamedTuple):
    """Windows on the host. Each array is [rows, length]."""

    tokens: np.ndarray
    counted: np.ndarray
    starts_document: np.ndarray
    present: np.ndarray  # It is not padding.

    @staticmethod
    def empty(count: int, length: int) -> "Rows":
        return Rows(*(np.zeros((count, length), dtype) for dtype in (np.int32, bool, bool, bool)))

    def targets(self, is_masked: bool) -> np.ndarray:
        """[rows, length - 1]: the targets that the loss counts. Under masks, nothing predicts a document's start."""
        return (self.counted & ~self.starts_document if is_masked else self.counted)[:, 1:]

    def documents(self) -> np.ndarray:
        """Under masks, a token attends only to the tokens of its row that have the same number."""
        return self.starts_document.cumsum(axis=1, dtype=np.int32)


class Windows:
    """Text is cut every `length` tokens. Chats are packed whole, and the rest of their window is padding.

    `mask_documents` is the config's value: None keeps chats apart, and lets a text attend to the texts before it.
    """

    def __init__(self, corpus: Corpus, length: int, mask_documents: bool | None = None) -> None:
        self.corpus, self.length, self._masks_text = corpus, length, bool(mask_documents)
        files = corpus.files
        chats = {index: packed(file.marks, file.count, length) for index, file in enumerate(files) if file.is_chat}
        self._bounds = {index: bounds for index, (bounds, _) in chats.items()}
        self.has_chats, self.cut_chats = bool(chats), sum(cut for _, cut in chats.values())
        self.is_masked = self.has_chats if mask_documents is None else mask_documents
        counts = (len(self._bounds[at]) if file.is_chat else file.count // length for at, file in enumerate(files))
        self._first_windows, self._first_tokens = np.cumsum([0, *counts]), np.cumsum([0, *(f.count for f in files)])
        self.count, self.tokens = int(self._first_windows[-1]), int(self._first_tokens[-1])
        if mask_documents and corpus.end_of_text is None and (bare := [f for f in files if not f.mark_count]):
            raise UserError(
                f"data.mask_documents is set, but nothing says where the documents of {bare[0].path} end.\n"
                "Make the file with fp8jax tokenize, or name a data.tokenizer whose end token parts them."
            )

    def _owners(self, windows: np.ndarray) -> np.ndarray:
        """The index of the file that holds each window."""
        return np.searchsorted(self._first_windows, windows, side="right") - 1

    def span(self, window: int) -> tuple[int, int]:
        """The window's [start, end), in tokens from the start of the first file."""
        owner = int(self._owners(np.array(window)))
        local, first = window - int(self._first_windows[owner]), int(self._first_tokens[owner])
        start, end = self._bounds[owner][local] if owner in self._bounds else np.array([local, local + 1]) * self.length
        return first + int(start), first + int(end)

    def split_at(self, token: int) -> tuple[range, range]:
        """The windows that lie wholly before `token`, and those wholly from it on."""
        every = range(self.count)
        before = bisect.bisect_right(every, token, key=lambda window: self.span(window)[1])
        return every[:before], every[bisect.bisect_left(every, token, key=lambda window: self.span(window)[0]) :]

    def read(self, windows: np.ndarray) -> Rows:
        rows, owners = Rows.empty(len(windows), self.length), self._owners(windows)
        for owner in set(owners.tolist()):
            chosen = owners == owner
            for whole, part in zip(rows, self._read(owner, windows[chosen] - self._first_windows[owner]), strict=True):
                whole[chosen] = part
        return rows

    def _read(self, owner: int, windows: np.ndarray) -> tuple[np.ndarray | bool, ...]:
        file, places = self.corpus.files[owner], np.arange(self.length)
        if file.is_chat:
            starts, ends = self._bounds[owner][windows].T[:, :, None]
            size = min(self.length, file.count)
            first = np.minimum(starts, file.count - size)  # The last window's padding lies past the file's end.
            tokens = np.take_along_axis(file.read(first[:, 0], size), np.minimum(starts - first + places, size - 1), 1)
            starts_document, counted = flags_at(file.marks, starts + places)
            present = starts + places < ends
            return tokens, counted & present, starts_document, present
        tokens = file.read(windows * self.length, self.length)
        if not self._masks_text:
            return tokens, True, False, True
        if file.mark_count:
            return tokens, True, flags_at(file.marks, windows[:, None] * self.length + places)[0], True
        return tokens, True, np.pad(tokens[:, :-1] == self.corpus.end_of_text, [(0, 0), (1, 0)]), True
