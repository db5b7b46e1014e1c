"""Choosing tokens one by one, with or without a key-value cache. Every shape is fixed before the first token."""

import codecs
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

import jax
import numpy as np
from jax.sharding import PartitionSpec

from ..data.tokenizer import Tokenizer
from ..models.cache import empty_cache
from ..models.decoder import Decoder
from ..models.layers.block import Block
from .forward import Forward, embed, logits, mesh_of, moved

_PREFILL_TOKENS = 512  # Attention holds scores for this many tokens of a prompt at a time.


@dataclasses.dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0

    def choose(self, scores: np.ndarray, rng: np.random.Generator) -> int:
        if self.temperature == 0:
            return int(scores.argmax())
        order = np.argsort(-scores, kind="stable")[: self.top_k or None]
        weights = np.exp((scores[order].astype(np.float64) - scores.max()) / self.temperature)
        kept = weights[: 1 + np.searchsorted(weights.cumsum(), self.top_p * weights.sum())]
        return int(order[rng.choice(len(kept), p=kept / kept.sum())])


@jax.jit
def _logits_at(ends: Decoder, x: jax.Array, position: jax.Array) -> jax.Array:
    return logits(ends, jax.lax.dynamic_slice_in_dim(jax.reshard(x, PartitionSpec()), position, 1, axis=1))


class Uncached:
    """Computes the whole text again for each token. It is the reference for `Cached`."""

    def __init__(self, forward: Forward, ends: Decoder, blocks: Sequence[Block], length: int) -> None:
        self.forward, self.ends, self.blocks, self.length = forward, ends, blocks, length

    def __call__(self, tokens: Sequence[int]) -> jax.Array:
        padded = np.pad(np.array(tokens, np.int32), (0, self.length - len(tokens)), mode="edge")
        return _logits_at(self.ends, self.forward.hidden(self.ends, self.blocks, padded[None]), len(tokens) - 1)


class Cached:
    """Keeps keys and values, so that each call computes only the tokens that are new."""

    def __init__(self, forward: Forward, ends: Decoder, blocks: Sequence[Block], length: int) -> None:
        self.forward, self.ends, self.blocks, self.seen = forward, ends, blocks, 0
        self.caches = [moved(empty_cache(forward.config, 1, length, forward.fp8_cache), mesh_of(x)) for x in blocks]

    def __call__(self, tokens: Sequence[int]) -> jax.Array:
        while self.seen < len(tokens):
            new = np.array([tokens[self.seen : self.seen + _PREFILL_TOKENS]], np.int32)
            x, start = embed(self.ends, new), np.int32(self.seen)
            for index, block in enumerate(self.blocks):
                sliding, cache = self.forward.config.slides(index), self.caches[index]
                with jax.set_mesh(mesh := mesh_of(block)):
                    x, self.caches[index] = self.forward.through_cached(block, moved(x, mesh), cache, start, sliding)
            self.seen += new.size
        return _logits_at(self.ends, moved(x, mesh_of(self.ends)), new.size - 1)


def continuation(
    predict: Callable[[Sequence[int]], jax.Array],
    prompt: Sequence[int],
    count: int,
    sampling: Sampling,
    vocab_size: int,
    stops: Collection[int] = (),
) -> Iterator[int]:
    """Up to `count` tokens below `vocab_size`: an embedding may have more rows than its tokenizer has tokens."""
    tokens, rng = list(prompt), np.random.default_rng(sampling.seed)
    for _ in range(count):
        scores = np.asarray(predict(tokens))[0, 0, :vocab_size]
        if not np.isfinite(scores).all():
            raise FloatingPointError(f"The logits after {len(tokens)} tokens are not finite")
        tokens.append(sampling.choose(scores, rng))
        if tokens[-1] in stops:
            return
        yield tokens[-1]


def encode_prompt(tokenizer: Tokenizer, text: str) -> list[int]:
    """The text's tokens, after those that begin a document in training. No end token follows them."""
    return [*tokenizer.begin, *tokenizer.encode([text])[0].tolist()]


def pieces_of_text(tokenizer: Tokenizer, prompt: Sequence[int], new: Iterator[int]) -> Iterator[str]:
    """The text that `new` adds to the prompt. A character that takes several tokens waits for its last one."""
    if (backend := tokenizer.backend) is None:
        yield from codecs.iterdecode((bytes([token]) for token in new), "utf-8", errors="replace")
        return
    from tokenizers.decoders import DecodeStream

    stream = DecodeStream(skip_special_tokens=True)
    for index, token in enumerate(itertools.chain(prompt, new)):
        try:
            text = stream.step(backend, token)
        except Exception:  # The library has no narrower class.
            # With byte fallback, a byte that is not UTF-8 changes text that has been shown, and the stream gives up.
            stream = DecodeStream(skip_special_tokens=True)
            stream.step(backend, token)  # A stream drops the leading space of its first token, so we feed this twice.
            text = "\N{REPLACEMENT CHARACTER}" + (stream.step(backend, token) or "")
        if text and index >= len(prompt):
            yield text
