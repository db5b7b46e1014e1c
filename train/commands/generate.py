"""`fp8jax generate`: continuing a prompt, or answering it as a chat."""

import math
import sys
from typing import Annotated

import typer

from ..config import choice
from ..errors import UserError
from .options import ALL_RECIPES, Devices, Dtype, Model, TokenizerName


def generate(
    model: Model,
    prompt: Annotated[str, typer.Option(help="The text to continue, or with --chat the user's message.")],
    chat: Annotated[bool, typer.Option("--chat", help="Apply the model's chat template, and print the reply.")] = False,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to add.")] = 64,
    temperature: Annotated[float, typer.Option(help="0 is greedy; above that, tokens are sampled.")] = 0.0,
    top_k: Annotated[int, typer.Option(min=0, help="Sample from this many of the likeliest tokens; 0 for all.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample from the likeliest tokens that add up to this share.")] = 1.0,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    recipe: Annotated[
        str | None, typer.Option(help="How weights are held; bf16 for no FP8. Default: as stored if FP8, else rowwise.")
    ] = None,
    kv_cache: Annotated[str, typer.Option(help="bf16, fp8, or none to read the text anew for each token.")] = "bf16",
    dtype: Dtype = "bf16",
    tokenizer: TokenizerName = None,
    devices: Devices = 1,
) -> None:
    """Continue a prompt, with the weights held in FP8."""
    recipe = recipe and choice("--recipe", recipe, ALL_RECIPES)
    kv_cache = choice("--kv-cache", kv_cache, ("bf16", "fp8", "none"))
    dtype = choice("--dtype", dtype, ("bf16", "fp32"))
    if not 0 <= temperature < math.inf or not 0 < top_p <= 1:
        raise UserError("--temperature must be 0 or more, and --top-p above 0 and at most 1.")
    if temperature == 0 and (top_k or top_p < 1):
        raise UserError("--top-k and --top-p shape sampling, which is off. Add --temperature, such as 0.8.")
    if prompt != prompt.encode(errors="replace").decode():
        raise UserError("The prompt is not UTF-8 text. Convert it, or set the terminal to UTF-8.")
    from ..data.chat import prompt_tokens
    from ..inference.decoding import Cached, Sampling, Uncached, continuation, encode_prompt, pieces_of_text
    from ..inference.forward import Forward
    from ..inference.pretrained import STORED, opened

    with opened(model, dtype, tokenizer) as source:
        if chat:
            tokens = prompt_tokens(source.tokenizer, [{"role": "user", "content": prompt}])
        else:
            tokens = encode_prompt(source.tokenizer, prompt)
        if not tokens:
            raise UserError("The prompt is empty. Give some text to continue.")
        source.check_length(len(tokens), f"The prompt has {len(tokens):,} tokens")
        count = min(max_tokens, source.context + 1 - len(tokens))
        blocks = source.blocks(recipe or (STORED if source.layout else "rowwise"), devices)
        reader = Uncached if kv_cache == "none" else Cached
        predict = reader(Forward(source.config, kv_cache == "fp8"), source.ends, blocks, len(tokens) + count - 1)
        sampling = Sampling(temperature, top_k, top_p, seed)
        new = continuation(predict, tokens, count, sampling, source.tokenizer.vocab_size, source.stop_tokens)
        print("" if chat else prompt, end="", flush=True)
        try:
            for text in pieces_of_text(source.tokenizer, [] if chat else tokens, new):
                print(text, end="", flush=True)
        except FloatingPointError as error:
            raise UserError(f"{error}. Check the model's weights, or try --dtype fp32.") from error
        finally:
            print(flush=True)
        if count < max_tokens:
            print(f"The context of {source.context} tokens left room for {count} new ones.", file=sys.stderr)
