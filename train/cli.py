"""The `fp8jax` command. A command imports JAX inside its body, so that `--help` and most mistakes answer at once."""

import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from . import doctor, export, inference, plan, tune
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

    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses the two names together.
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.94")  # Its default leaves a quarter of a GPU unused.
    settings = load_config(config, overrides or ())
    with joined(settings.distributed):
        from .loop import train as run

        run(settings)


@app.command()
def compare(
    config: ConfigArgument,
    overrides: Overrides = None,
    recipes: Annotated[
        list[str] | None,
        typer.Option(
            "--recipes",
            "--recipe",
            help="With commas between. One may bring keys, as in current+optim.moments=fp8. Default: the config's.",
        ),
    ] = None,
    seeds: Annotated[str, typer.Option(help="How many seeds, from the config's on; or a list, as in 0,1,2.")] = "3",
    threshold: Annotated[str, typer.Option(help="The largest gap that passes, as in 1% or 0.01.")] = "1%",
    out: Annotated[str | None, typer.Option(help="The same as out_dir=. Default: runs/CONFIG-compare.")] = None,
) -> None:
    """Train BF16 and FP8 on the same data and seeds, and write a report. The exit status is 1 if they differ."""
    from .comparison import parse_seeds, parse_threshold, run_comparison
    from .config_file import load_config
    from .report import show_summary, write_report

    keys = [*(overrides or ()), *([f"out_dir={out}"] if out else [])]
    settings = load_config(config, keys, default_out_dir=f"runs/{Path(config).stem}-compare")
    chosen = [name for listed in recipes or [settings.precision.recipe] for name in listed.split(",") if name.strip()]
    folder = Path(settings.out_dir).expanduser()
    found = run_comparison(config, keys, chosen, parse_seeds(seeds, settings.seed), parse_threshold(threshold), folder)
    show_summary(found, write_report(found, folder))
    raise typer.Exit(0 if found.passed else 1)


@app.command()
def tokenize(
    paths: Annotated[list[str], typer.Argument(help="Text or JSON Lines files, folders or globs.")],
    out: Annotated[Path, typer.Option(help="The .npy file to write.")],
    tokenizer: Annotated[str, typer.Option(help="bytes, a tokenizer.json, its folder, or a hub name.")] = "bytes",
    text_field: Annotated[str, typer.Option(help="The field that holds the text in JSON Lines.")] = "text",
) -> None:
    """Stream text into a token file for data.path."""
    from .corpus import find_files
    from .token_files import check_destination, write_tokens
    from .tokenizer import load_tokenizer

    files, loaded = find_files(paths), load_tokenizer(tokenizer)
    check_destination(files, out)
    count = write_tokens(files, loaded, out, text_field)
    print(f"Wrote {count:,} tokens to {out}. They need model.vocab_size={loaded.vocab_size} or more.")


# Commands that live in other modules, one line each: app.command()(module.function)
app.command()(plan.plan)
app.command()(export.quantize)
app.command()(export.export)
app.command("eval")(inference.evaluate)
app.command()(inference.generate)
app.command()(tune.tune)
app.command()(doctor.doctor)


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # An ASCII terminal must not end a run.
    try:
        app(arguments, prog_name="fp8jax")
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:
        if error.filename is None:
            raise
        print(f"error: {error.filename}: {error.strerror}.", file=sys.stderr)
        sys.exit(UserError.exit_status)
    except RunStopped as stop:
        print(stop, file=sys.stderr)
        sys.exit(stop.exit_status)
