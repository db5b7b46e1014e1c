"""Documents as one stream of tokens. A long text is encoded in pieces, and gets the tokens that it would get whole."""

import itertools
import operator
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..console import warn
from .chat import Range, render
from .documents import PIECE, documents
from .marks import Span
from .messages import Chat
from .tokenizer import Tokenizer

if TYPE_CHECKING:
    import tokenizers

BATCH_CHARACTERS = 1 << 20  # Enough to keep a tokenizer's threads busy.
FIRST_PROGRESS = 2.0  # Seconds.

_CONTEXT = 256  # Characters on each side of a cut.
_LONGEST_PIECE = 16 * PIECE
# Where tokenizers split their input, the likeliest first.
_BOUNDARIES = (re.compile(r"(?<=\S)(?= \S)|(?<=\S\n)(?=\S)"), re.compile(r"(?<=\S)(?=\s)|\b"))


class _Piece(NamedTuple):
    text: str
    skipped: int  # How many of its first tokens the piece before has already given.
    is_first: bool = False
    counted: Sequence[Range] | None = None  # In a chat, the characters that the loss counts.


def _tokens_before(tokenizer: Tokenizer, text: str, cut: int) -> int | None:
    """How many tokens the context before `cut` has, or None if the text after it would change them."""
    alone, joined = tokenizer.encode([text[cut - _CONTEXT : cut], text[cut - _CONTEXT : cut + _CONTEXT]])
    return len(alone) if np.array_equal(alone, joined[: len(alone)]) else None


def _find_cut(tokenizer: Tokenizer, text: str) -> tuple[int, int] | None:
    end = len(text) - _CONTEXT
    start = max(2 * _CONTEXT, end - 16 * _CONTEXT)
    places = [match.start() for boundary in _BOUNDARIES for match in list(boundary.finditer(text, start, end))[-8:]]
    anywhere = range(end - 64, end) if len(text) >= _LONGEST_PIECE else ()
    for cut in (*places, *anywhere):
        if (count := _tokens_before(tokenizer, text, cut)) is not None:
            if cut not in places:
                warn(f"A word of a million characters is cut at {text[cut : cut + 20]!r}. Tokens there may differ.")
            return cut, count
    return None


def _pieces(tokenizer: Tokenizer, document: Iterable[str]) -> Iterator[_Piece]:
    """Each piece starts with the end of the one before, so that no tokenizer takes it for the start of a text."""
    held, skipped = "", 0
    for text in document:
        held += text
        if tokenizer.backend is None:
            yield _Piece(held, 0)
            held = ""
        elif len(held) >= PIECE and (found := _find_cut(tokenizer, held)):
            yield _Piece(held[: found[0]], skipped)
            held, skipped = held[found[0] - _CONTEXT :], found[1]
    yield _Piece(held, skipped)


def _documents_in_pieces(files: Iterable[Path], tokenizer: Tokenizer, text_field: str) -> Iterator[Iterable[_Piece]]:
    left_out: dict[str, list] = {}  # For each kind of text: the first chat that lost it, and how many did.
    for document in (document for path in files for document in documents(path, text_field)):
        if not isinstance(document, Chat):
            yield _pieces(tokenizer, document)
            continue
        chat = render(document, tokenizer)
        for kind in chat.left_out:
            left_out.setdefault(kind, [document.place, 0])[1] += 1
        yield [_Piece(chat.text, 0, counted=chat.counted)]
    for kind, (place, count) in left_out.items():
        warn(f"The chat template of {tokenizer.name} leaves out {kind} in {count:,} chat(s), first at {place}.")


def _chat_spans(encoding: "tokenizers.Encoding", counted: Sequence[Range]) -> Iterator[Span]:
    """A token counts if it holds any of the assistant's text."""
    tokens, (starts, ends) = np.array(encoding.ids, np.uint32), np.array(encoding.offsets, np.int64).reshape(-1, 2).T
    starts = np.minimum(starts, ends - 1)  # Some tokenizers trim the offsets of a space until nothing is left.
    firsts, lasts = np.array([(start, end) for start, end in counted if start < end] + [(1 << 62, 1 << 62)]).T
    counts = firsts[np.searchsorted(lasts, starts, side="right")] < ends
    edges = [0, *(np.flatnonzero(np.diff(counts)) + 1).tolist(), len(tokens)] if len(tokens) else []
    for start, end in itertools.pairwise(edges):
        yield Span(tokens[start:end], starts_document=start == 0, counted=bool(counts[start]), is_chat=True)


def _batches(texts: Iterable[Iterable[_Piece]], characters: int) -> Iterator[list[_Piece]]:
    batch, size = [], 0
    for pieces in texts:
        for index, piece in enumerate(piece for piece in pieces if piece.text):
            batch.append(piece._replace(is_first=index == 0))
            if (size := size + len(piece.text) + 64) >= characters:
                yield batch
                batch, size = [], 0
    yield batch


def _with_spans(
    tokenizer: Tokenizer, batches: Iterator[list[_Piece]], ahead: bool
) -> Iterator[tuple[_Piece, list[Span]]]:
    """The tokenizer spreads a batch over every core. With `ahead`, this thread meanwhile reads the next."""

    def encode(batch: list[_Piece]) -> list[tuple[_Piece, list[Span]]]:
        if tokenizer.backend is None or all(piece.counted is None for piece in batch):
            every = tokenizer.encode([piece.text for piece in batch])
            return [(piece, [Span(tokens)]) for piece, tokens in zip(batch, every, strict=True)]
        encodings = tokenizer.backend.encode_batch([piece.text for piece in batch], add_special_tokens=False)
        return [
            (piece, [Span(np.array(of.ids, np.uint32))] if piece.counted is None else [*_chat_spans(of, piece.counted)])
            for piece, of in zip(batch, encodings, strict=True)
        ]

    with ThreadPoolExecutor(1) as pool:
        pending = []
        for batch in batches:
            pending.append(pool.submit(encode, batch))
            if len(pending) > ahead:
                yield from pending.pop(0).result()
        for last in pending:
            yield from last.result()


def span_stream(
    files: Iterable[Path], tokenizer: Tokenizer, text_field: str, batch_characters: int = BATCH_CHARACTERS
) -> Iterator[Span]:
    """Each document with the special tokens that its tokenizer adds, and the separator between two of them."""
    before, after, between = (np.array(ids, np.uint32) for ids in (tokenizer.begin, tokenizer.end, tokenizer.separator))
    batches, in_text = _batches(_documents_in_pieces(files, tokenizer, text_field), batch_characters), False
    for piece, spans in _with_spans(tokenizer, batches, ahead=batch_characters > 1):
        if piece.is_first and in_text:
            yield Span(np.concatenate([after, between]))
        in_text = piece.counted is None
        if not in_text:  # A chat's template writes all of its special tokens.
            yield from spans
        elif piece.is_first:
            yield Span(np.concatenate([before, spans[0].tokens]), starts_document=True)
        else:
            yield Span(spans[0].tokens[piece.skipped :])
    if in_text:
        yield Span(after)


def with_progress(files: Sequence[Path], tokenizer: Tokenizer, text_field: str) -> Iterator[Span]:
    """`span_stream`, with a line on stderr soon after the start and then twice a minute."""
    remaining, count, started, due = iter(files), 0, time.monotonic(), FIRST_PROGRESS
    for span in span_stream(remaining, tokenizer, text_field):
        yield span
        count += len(span.tokens)
        if (spent := time.monotonic() - started) > due:
            at, due = f"file {len(files) - operator.length_hint(remaining):,} of {len(files):,}", spent + 30
            print(f"Tokenizing {at}: {count:,} tokens so far, {count / spent:,.0f} a second", file=sys.stderr)
