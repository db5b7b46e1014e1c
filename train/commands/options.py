"""The arguments that commands share."""

from typing import Annotated

import typer

from ..config.precision import RECIPES

ConfigName = Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped config such as tiny.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="key=value pairs, such as precision.recipe=delayed.")]
Model = Annotated[str, typer.Argument(help="The out_dir of a run, a Hugging Face folder, or a hub name.")]
TokenizerName = Annotated[
    str | None, typer.Option(help="In place of the model's own: bytes, a tokenizer.json, its folder, or a hub name.")
]
Dtype = Annotated[str, typer.Option(help="bf16 or fp32, for everything that is not in FP8.")]
Devices = Annotated[int, typer.Option(min=1, help="Divide the blocks among so many of this machine's devices.")]
SeqLen = Annotated[int | None, typer.Option(min=1, help="Tokens in a sequence. Default: a run's own, else 512.")]
TextField = Annotated[str, typer.Option(help="The field that holds the text in JSON Lines.")]
RunTextField = Annotated[str | None, typer.Option(help="The field with the text or the chat. Default: a run's own.")]

ALL_RECIPES = (*RECIPES, "stored")
