"""The `fp8jax` command. A command imports Flax and Orbax in its body, so that `--help` answers quickly."""

import io
import sys
from collections.abc import Sequence

import typer

from .commands import compare, doctor, evaluate, export, generate, plan, tokenize, train, tune
from .console import hide_repeated_errors
from .errors import RunStopped, as_user_error

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.info.help = "FP8 training for JAX."
app.command()(train.train)
app.command()(compare.compare)
app.command()(tokenize.tokenize)
app.command()(plan.plan)
app.command()(export.quantize)
app.command()(export.export)
app.command("eval")(evaluate.evaluate)
app.command()(generate.generate)
app.command()(tune.tune)
app.command()(doctor.doctor)


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # An ASCII terminal must not end a run.
    hide_repeated_errors()
    try:
        app(arguments, prog_name="fp8jax")
    except RunStopped as stop:
        print(stop, file=sys.stderr)
        sys.exit(stop.exit_status)
    except Exception as error:
        if (mistake := as_user_error(error)) is None:
            raise
        print(f"error: {mistake}", file=sys.stderr)
        sys.exit(mistake.exit_status)
