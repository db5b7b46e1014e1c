"""`fp8jax eval` and `fp8jax generate`."""

import json
import math
import sys
from typing import Annotated, Any

import typer

from .console import say
from .errors import UserError
from .hf.options import ALL_RECIPES, Dtype, Model, SeqLen, TextField, TokenizerName, one_of

_DEFAULT_RECIPES = ("bf16", "current", "rowwise", "block")


def evaluate(
    model: Model,
    data: Annotated[list[str], typer.Option(help="Text, JSON Lines or .npy tokens: a file, a folder or a glob.")],
    recipes: Annotated[
        list[str] | None,
        typer.Option(
            "--recipes",
            "--recipe",
            help=f"With commas between them, out of {', '.join(ALL_RECIPES)}. "
            f"Default: {','.join(_DEFAULT_RECIPES)}; for an FP8 model, stored, which runs it as its files have it.",
        ),
    ] = None,
    kv_cache: Annotated[str, typer.Option(help="wide, or fp8 to round keys and values as that cache does.")] = "wide",
    max_tokens: Annotated[int, typer.Option(min=1, help="How much of the data to read, from its start.")] = 20_480,
    seq_len: SeqLen = None,
    dtype: Dtype = "bf16",
    tokenizer: TokenizerName = None,
    text_field: TextField = "text",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object in place of the table.")] = False,
) -> None:
    """Measure loss and perplexity under several recipes, side by side."""
    named = [one_of("--recipes", name, ALL_RECIPES) for listed in recipes or () for name in listed.split(",") if name]
    fp8_cache = one_of("--kv-cache", kv_cache, ("wide", "fp8")) == "fp8"
    dtype = one_of("--dtype", dtype, ("bf16", "fp32"))
    from .hf.forward import Forward
    from .hf.pretrained import STORED, kernel_bytes, opened

    with opened(model, dtype, tokenizer) as source:
        chosen = list(dict.fromkeys(named or ([STORED] if source.layout else _DEFAULT_RECIPES)))
        chosen.sort(key=lambda recipe: recipe != "bf16")
        if STORED in chosen:
            source.block(0, STORED)
        windows, forward = source.windows(data, seq_len, max_tokens, text_field), Forward(source.config, fp8_cache)
        ends, tokens, length = source.ends, windows[:, 1:].size, windows.shape[1] - 1
        if not as_json:
            say(f"The first {tokens:,} tokens, in sequences of {length}{', with an FP8 cache' * fp8_cache}.")
            say(f"{'recipe':<9}{'loss':>9}{'perplexity':>13}{'over bf16':>11}{'linear MB':>12}")
        rows: dict[str, dict[str, Any]] = {}
        for recipe in chosen:
            blocks = source.blocks(recipe)
            loss, size = forward.loss(ends, blocks, windows), kernel_bytes(blocks)
            del blocks  # The device may have no room for two recipes' weights.
            perplexity = math.inf if loss > 700 else math.exp(loss)
            rows[recipe] = {"loss": loss, "perplexity": perplexity, "linear_bytes": size}
            gap = f"{loss - rows['bf16']['loss']:+.4f}" if "bf16" in rows and recipe != "bf16" else ""
            if not as_json:
                say(f"{recipe:<9}{loss:>9.4f}{perplexity:>13,.3f}{gap:>11}{size / 1e6:>12,.1f}")
        if as_json:
            print(json.dumps({"tokens": tokens, "seq_len": length, "recipes": rows}))


def generate(
    model: Model,
    prompt: Annotated[str, typer.Option(help="The text to continue.")],
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to add.")] = 64,
    temperature: Annotated[float, typer.Option(help="0 is greedy; above that, tokens are sampled.")] = 0.0,
    top_k: Annotated[int, typer.Option(min=0, help="Sample from this many of the likeliest tokens; 0 for all.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample from the likeliest tokens that add up to this share.")] = 1.0,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    recipe: Annotated[
        str | None, typer.Option(help="How weights are held; bf16 for no FP8. Default: as stored if FP8, else rowwise.")
    ] = None,
    kv_cache: Annotated[str, typer.Option(help="wide, fp8, or none to read the text anew for each token.")] = "wide",
    dtype: Dtype = "bf16",
    tokenizer: TokenizerName = None,
) -> None:
    """Continue a prompt, with the weights held in FP8."""
    recipe = recipe and one_of("--recipe", recipe, ALL_RECIPES)
    kv_cache = one_of("--kv-cache", kv_cache, ("wide", "fp8", "none"))
    dtype = one_of("--dtype", dtype, ("bf16", "fp32"))
    if not 0 <= temperature < math.inf or not 0 < top_p <= 1:
        raise UserError("--temperature must be 0 or more, and --top-p above 0 and at most 1.")
    if temperature == 0 and (top_k or top_p < 1):
        raise UserError("--top-k and --top-p shape sampling, which is off. Add --temperature, such as 0.8.")
    if prompt != prompt.encode(errors="replace").decode():
        raise UserError("The prompt is not UTF-8 text. Convert it, or set the terminal to UTF-8.")
    from .hf.decoding import Cached, Sampling, Uncached, continuation, encode_prompt, pieces_of_text
    from .hf.forward import Forward
    from .hf.pretrained import STORED, opened

    with opened(model, dtype, tokenizer) as source:
        if not (tokens := encode_prompt(source.tokenizer, prompt)):
            raise UserError("The prompt is empty. Give some text to continue.")
        source.check_length(len(tokens), f"The prompt has {len(tokens):,} tokens")
        count = min(max_tokens, source.context + 1 - len(tokens))
        blocks = source.blocks(recipe or (STORED if source.layout else "rowwise"))
        reader = Uncached if kv_cache == "none" else Cached
        predict = reader(Forward(source.config, kv_cache == "fp8"), source.ends, blocks, len(tokens) + count - 1)
        end = source.special_tokens["eos_token_id"]
        stops = [*(end if isinstance(end, list) else [end]), source.tokenizer.end_of_text]
        sampling = Sampling(temperature, top_k, top_p, seed)
        new = continuation(predict, tokens, count, sampling, source.tokenizer.vocab_size, stops)
        print(prompt, end="", flush=True)
        try:
            for text in pieces_of_text(source.tokenizer, tokens, new):
                print(text, end="", flush=True)
        except FloatingPointError as error:
            raise UserError(f"{error}. Check the model's weights, or try --dtype fp32.") from error
        finally:
            print(flush=True)
        if count < max_tokens:
            print(f"The context of {source.context} tokens left room for {count} new ones.", file=sys.stderr)
