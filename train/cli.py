"""The `fp8jax` command. A command imports JAX inside its body, so that `--help` and most mistakes answer at once."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from .errors import RunStopped, UserError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

ConfigArgument = Annotated[str, typer.Argument(help="A YAML file, or the name of a shipped config such as tiny.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="key=value pairs, such as precision.recipe=delayed.")]


@app.callback()
def commands() -> None:
    """FP8 training for JAX."""


@app.command()
def train(config: ConfigArgument, overrides: Overrides = None) -> None:
    """Train a model. The same command again resumes the run."""
    from .config_file import load_config
    from .hosts import joined

    settings = load_config(config, overrides or ())
    with joined(settings.distributed):
        from .loop import train as run

        run(settings)


# Commands that live in other modules, one line each: app.command()(module.function)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="fp8jax")
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except RunStopped as stop:
        print(stop, file=sys.stderr)
        sys.exit(stop.exit_status)
