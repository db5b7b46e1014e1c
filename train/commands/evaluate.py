"""`fp8jax eval`: a model's loss under several recipes."""

import json
import math
from typing import Annotated

import typer

from ..config import choice
from ..console import say
from ..errors import UserError
from .options import ALL_RECIPES, Devices, Dtype, Model, RunTextField, SeqLen, TokenizerName

_DEFAULT_RECIPES = ("bf16", "current", "rowwise", "block")
_RECIPES = f"With commas between them, out of {', '.join(ALL_RECIPES)}. Default: {','.join(_DEFAULT_RECIPES)}; "
_RECIPES += "for an FP8 model, stored, which runs it as its files have it."


def evaluate(
    model: Model,
    data: Annotated[list[str], typer.Option(help="Text, chats or .npy tokens: a file, a folder or a glob.")],
    recipes: Annotated[list[str] | None, typer.Option("--recipes", "--recipe", help=_RECIPES)] = None,
    kv_cache: Annotated[str, typer.Option(help="bf16, or fp8 to round keys and values as that cache does.")] = "bf16",
    max_tokens: Annotated[int, typer.Option(min=1, help="How much of the data to read, from its start.")] = 20_480,
    seq_len: SeqLen = None,
    dtype: Dtype = "bf16",
    tokenizer: TokenizerName = None,
    text_field: RunTextField = None,
    devices: Devices = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object in place of the table.")] = False,
) -> None:
    """Measure loss and perplexity under several recipes, side by side."""
    named = [choice("--recipes", name, ALL_RECIPES) for listed in recipes or () for name in listed.split(",") if name]
    fp8_cache = choice("--kv-cache", kv_cache, ("bf16", "fp8")) == "fp8"
    dtype = choice("--dtype", dtype, ("bf16", "fp32"))
    from ..inference.forward import Forward
    from ..inference.pretrained import STORED, kernel_bytes, opened

    with opened(model, dtype, tokenizer) as source:
        chosen = list(dict.fromkeys(named or ([STORED] if source.layout else _DEFAULT_RECIPES)))
        chosen.sort(key=lambda recipe: recipe != "bf16")
        if STORED in chosen:
            source.block(0, STORED)  # A model that is not in FP8 is refused before any row is printed.
        sample, forward = source.windows(data, seq_len, max_tokens, text_field), Forward(source.config, fp8_cache)
        ends, tokens, length = source.ends, int(sample.counted.sum()), sample.counted.shape[1]
        if not as_json:
            say(f"The first {tokens:,} tokens that count, in sequences of {length}{', with an FP8 cache' * fp8_cache}.")
            if kept := source.kept_in_bf16:
                say(f"{len(kept)} of {len(source.layers())} layers stay in BF16 under every recipe.")
            say(f"{'recipe':<9}{'loss':>9}{'perplexity':>13}{'over bf16':>11}{'linear MB':>12}")
        rows: dict[str, dict[str, float | None]] = {}
        losses: dict[str, float] = {}
        for recipe in chosen:
            blocks = source.blocks(recipe, devices)
            loss, size = forward.loss(ends, blocks, sample), kernel_bytes(blocks)
            if not math.isfinite(loss):
                raise UserError(f"The loss of {model} under {recipe} is {loss}. Its activations overflow.")
            del blocks  # The device may have no room for two recipes' weights.
            perplexity = math.inf if loss > 700 else math.exp(loss)
            losses[recipe] = loss
            rows[recipe] = {"loss": loss, "perplexity": perplexity if loss <= 700 else None, "linear_bytes": size}
            gap = f"{loss - losses['bf16']:+.4f}" if "bf16" in rows and recipe != "bf16" else ""
            if not as_json:
                say(f"{recipe:<9}{loss:>9.4f}{perplexity:>13,.3f}{gap:>11}{size / 1e6:>12,.1f}")
        if as_json:
            print(json.dumps({"tokens": tokens, "seq_len": length, "recipes": rows}))
