"""The arguments that the commands for pretrained models share."""

from collections.abc import Sequence
from typing import Annotated

import typer

from ..errors import UserError

Model = Annotated[str, typer.Argument(help="The out_dir of a run, a Hugging Face folder, or a hub name.")]
TokenizerName = Annotated[
    str | None, typer.Option(help="In place of the model's own: bytes, a tokenizer.json, its folder, or a hub name.")
]
Dtype = Annotated[str, typer.Option(help="bf16 or fp32, for everything that is not in FP8.")]
SeqLen = Annotated[int | None, typer.Option(min=1, help="Tokens in a sequence. Default: a run's own, else 512.")]
TextField = Annotated[str, typer.Option(help="The field that holds the text in JSON Lines.")]

ALL_RECIPES = ("bf16", "current", "delayed", "rowwise", "block", "mxfp8", "stored")


def one_of(option: str, value: str, choices: Sequence[str]) -> str:
    name = value.strip().lower()
    name = {"bfloat16": "bf16", "float32": "fp32"}.get(name, name)
    if name not in choices:
        raise UserError(f"{option} cannot be {value!r}. Choose from: {', '.join(choices)}.")
    return name
