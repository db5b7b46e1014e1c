"""Causal grouped-query attention in FP8, with every cast, against cuDNN's in BF16."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import fp8jax
from train.models.layers.attention import cudnn_attention
from train.models.layers.packed_attention import packed_attention

from .harness import Contender, Result, Work, gaussians, kernel_backend, side_by_side

_TOKENS, _WIDTH = 32768, 128


def _both_passes(attend: Callable[..., Any], q: jax.Array, k: jax.Array, v: jax.Array, dy: jax.Array) -> Any:
    y, pull = jax.vjp(attend, q, k, v)
    return y, pull(jax.lax.optimization_barrier((y, dy))[1])


def attention(small: bool) -> Iterator[Result]:
    kernel_backend()
    options: dict[str, Any] = {"is_causal": True, "implementation": "xla" if small else "cudnn"}
    attends = {
        recipe: functools.partial(fp8jax.dot_product_attention, recipe=recipe, backend="mosaic", **options)
        for recipe in ("bf16", "current")
    }
    works = {}
    for length in (128,) if small else (4096, 16384):
        batch, heads, key_heads = (1, 1, 1) if small else (_TOKENS // length, 32, 8)
        shapes = [(batch, length, count, _WIDTH) for count in (heads, key_heads, key_heads, heads)]
        three, four = (functools.partial(lambda *shapes: tuple(gaussians(*shapes)), *shapes[:n]) for n in (3, 4))
        flops = 2 * batch * heads * length**2 * _WIDTH
        forward = {name: Contender(attend, three) for name, attend in attends.items()}
        both = {name: Contender(functools.partial(_both_passes, attend), four) for name, attend in attends.items()}
        works[f"attention, forward, {length} tokens"] = Work(forward, {"flops": flops})
        if not small:
            works[f"attention, both passes, {length} tokens"] = Work(both, {"flops": 3.5 * flops})
    if not small:
        works["documents, both passes"] = _documents()
    return side_by_side(works, small, 0.1)


def _documents() -> Work:
    """Two sequences of 4,096 tokens with 8 documents each: as the trainer may mask them, and with no mask at all."""
    documents: Any = np.tile(np.arange(4096, dtype=np.int32) // 550, (2, 1))
    options: dict[str, Any] = {"window": None, "scale": None}
    attends = {
        "packed": functools.partial(packed_attention, documents=documents, slots=16, **options),
        "bias": functools.partial(cudnn_attention, documents=documents, **options),
        "no mask": functools.partial(cudnn_attention, documents=None, **options),
    }

    def inputs() -> tuple:
        return tuple(gaussians(*[(2, 4096, heads, _WIDTH) for heads in (32, 8, 8, 32)]))

    return Work({name: Contender(functools.partial(_both_passes, of), inputs) for name, of in attends.items()}, {})
