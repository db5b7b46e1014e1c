"""One token's pass through the layers of a few 8B blocks, with frozen FP8 weights and with BF16 ones."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

import fp8jax
from fp8jax._perf.timing import seconds_each

from . import sizes
from .harness import Result, gaussians
from .layers import Block

# One block's weights are already four times the L2 cache. Several make a call outlast its dispatch.
_BLOCKS = 8


def frozen_block(model: sizes.Llama, recipe: str) -> Block:
    block = Block(model, recipe=recipe, dtype=jnp.bfloat16, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    block = jax.device_put(block, jax.devices()[0])
    if recipe != "bf16":
        fp8jax.nnx.freeze(block)
    return block


def decode(small: bool) -> Iterator[Result]:
    model = sizes.TINY if small else sizes.LLAMA_8B

    def contender(recipe: str) -> Callable[[jax.Array], Any]:
        blocks = [frozen_block(model, recipe) for _ in range(1 if small else _BLOCKS)]
        graph = nnx.graphdef(blocks[0])

        @jax.jit
        def one_token(states: list[Any], x: jax.Array) -> Any:
            projections = []
            for state in states:
                qkv, x = nnx.merge(graph, state)(x, x)
                projections.append(qkv)
            return projections, x

        return functools.partial(one_token, [nnx.state(block) for block in blocks])

    def results() -> Iterator[Result]:
        contenders = {recipe: contender(recipe) for recipe in ("bf16", "current")}
        for batch in (1,) if small else (1, 16):
            (x,) = gaussians((batch, model.width))
            calls = {recipe: functools.partial(run, x) for recipe, run in contenders.items()}
            seconds = seconds_each(calls, rounds=1 if small else 5, round_seconds=0 if small else 0.1)
            yield f"decoding, batch of {batch}", {"seconds": seconds}

    return results()
