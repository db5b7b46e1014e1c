"""The start of a corpus as windows, for scoring and calibration. The rest is never read, however large it is."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..config import DataConfig
from ..console import warn
from ..data.corpus import TOKEN_SUFFIXES, find_files
from ..data.marks import Span
from ..data.stream import span_stream
from ..data.token_files import TokenFile, open_tokens, write_tokens
from ..data.tokenizer import Tokenizer
from ..data.windows import Corpus, Rows, Windows
from ..errors import UserError


class Sample(NamedTuple):
    """Windows of tokens, with the masks that training would give them."""

    tokens: np.ndarray  # [windows, length + 1]
    counted: np.ndarray  # [windows, length]: the targets that the loss counts
    documents: np.ndarray | None  # [windows, length]: an input attends only to inputs with the same number

    def batches(self, tokens: int = 2048) -> Iterator["Sample"]:
        size = max(1, tokens // self.counted.shape[1])
        for start in range(0, len(self.tokens), size):
            rows = slice(start, start + size)
            documents = None if self.documents is None else self.documents[rows]
            yield Sample(tokens=self.tokens[rows], counted=self.counted[rows], documents=documents)


def _first_spans(spans: Iterable[Span], tokens: int) -> Iterator[Span]:
    for span in spans:
        yield span
        if (tokens := tokens - len(span.tokens)) <= 0:
            return


def _token_files(data: DataConfig, tokenizer: Tokenizer, vocab_size: int, wanted: int, scratch: str) -> list[TokenFile]:
    """The first files, until they hold `wanted` tokens. Text and chats are tokenized into `scratch`."""
    files: list[TokenFile] = []
    for is_text, group in itertools.groupby(
        find_files(data.paths), lambda path: path.suffix.lower() not in TOKEN_SUFFIXES
    ):
        if is_text:
            texts, tokenized = list(group), Path(scratch, f"{len(files)}.npy")
            spans = span_stream(texts, tokenizer, data.text_field, batch_characters=1)
            write_tokens(
                _first_spans(spans, wanted - sum(file.count for file in files)), tokenizer, tokenized, texts[0]
            )
        for path in [tokenized] if is_text else group:
            if path.suffix.lower() != ".npy" and data.dtype is None:
                raise UserError(f"{path} is raw, so it does not say what it holds. Give text, or a .npy file.")
            files.append(open_tokens(path, data.dtype, vocab_size, tokenizer if tokenizer.path else None))
            if sum(file.count for file in files) >= wanted:
                return files
    return files


def _text_rows(corpus: Corpus, mask_documents: bool | None, length: int, wanted: int) -> tuple[Rows, bool]:
    """Windows that share one token with the next, so that every token but the first is a target once."""
    files = [file for file in corpus.files if file.count]
    heads = [Windows(corpus._replace(files=[file]), min(file.count, wanted), mask_documents) for file in files]
    columns = zip(*(head.read(np.array([0])) for head in heads), strict=True)
    joined = [np.concatenate(column, axis=1)[0, :wanted] for column in columns]
    length = min(length, len(joined[0]) - 1)
    rows = Rows(*(np.lib.stride_tricks.sliding_window_view(column, length + 1)[::length] for column in joined))
    return rows, heads[0].is_masked


def first_windows(data: DataConfig, tokenizer: Tokenizer, vocab_size: int, max_tokens: int) -> Sample:
    """About `max_tokens` of `data.path`. Chats are packed as in training. Short text gives one short window."""
    length, name = min(data.seq_len, max_tokens), ", ".join(data.paths)
    count = -(-max_tokens // length)
    with tempfile.TemporaryDirectory() as scratch:
        wanted = count * length + 1
        corpus = Corpus(name, _token_files(data, tokenizer, vocab_size, wanted, scratch), "", tokenizer.end_of_text)
        if sum(file.count for file in corpus.files) < 2:
            raise UserError(f"{name} holds fewer than two tokens. Give more text.")
        if any(file.is_chat for file in corpus.files):
            windows = Windows(corpus, length + 1, data.mask_documents)
            rows, is_masked = windows.read(np.arange(min(count, windows.count))), windows.is_masked
            if windows.cut_chats:
                warn(f"{windows.cut_chats:,} chat(s) are longer than --seq-len {length}, and are cut as in training.")
        else:
            rows, is_masked = _text_rows(corpus, data.mask_documents, length, wanted)
    if not (counted := rows.targets(is_masked)).any():
        raise UserError(f"The first {max_tokens:,} tokens of {name} hold nothing to score. Raise --max-tokens.")
    return Sample(tokens=rows.tokens.copy(), counted=counted, documents=rows.documents()[:, :-1] if is_masked else None)
