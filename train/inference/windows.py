"""The start of a corpus, for evaluation and calibration. The rest of it is never read, however large it is."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ..data.corpus import TOKEN_SUFFIXES, find_files
from ..data.stream import token_stream
from ..data.token_files import open_tokens
from ..data.tokenizer import Tokenizer
from ..errors import UserError


def _pieces(
    paths: Sequence[str], tokenizer: Tokenizer, vocab_size: int, wanted: int, text_field: str
) -> Iterator[np.ndarray]:
    """Documents are joined as the trainer joins them."""
    for is_text, files in itertools.groupby(find_files(paths), lambda path: path.suffix.lower() not in TOKEN_SUFFIXES):
        if is_text:
            yield from token_stream(list(files), tokenizer, text_field, batch_characters=1)
            continue
        for path in files:
            if path.suffix.lower() != ".npy":
                raise UserError(f"{path} is raw, so it does not say what it holds. Give text, or a .npy file.")
            file = open_tokens(path, None, vocab_size, tokenizer if tokenizer.path else None)
            yield from file.read(np.array([0]), min(file.count, wanted)) if file.count else ()


def first_windows(
    paths: Sequence[str], tokenizer: Tokenizer, vocab_size: int, length: int, max_tokens: int, text_field: str
) -> np.ndarray:
    """[count, length + 1] tokens, of which each but the first is a target once. Short data gives one short window."""
    length, count, pieces = min(length, max_tokens), 0, []
    wanted = -(-max_tokens // length) * length + 1
    for piece in _pieces(paths, tokenizer, vocab_size, wanted, text_field):
        pieces.append(piece.astype(np.int32))
        if (count := count + len(piece)) >= wanted:
            break
    if count < 2:
        raise UserError(f"{', '.join(paths)} holds fewer than two tokens. Give more text.")
    length = min(length, count - 1)
    return np.lib.stride_tricks.sliding_window_view(np.concatenate(pieces)[:wanted], length + 1)[::length].copy()
