from pathlib import Path
from typing import Annotated

import typer

from ..compare.comparison import parse_recipes, parse_seeds, parse_threshold, run_comparison
from ..config.load import load_config
from ..files import typed_path
from .options import ConfigName, Overrides

_RECIPES = "Comma-separated. A name may have keys, as in current+optim.moments=fp8. Default: the config's."


def compare(
    config: ConfigName,
    overrides: Overrides = None,
    recipes: Annotated[list[str] | None, typer.Option("--recipes", "--recipe", help=_RECIPES)] = None,
    seeds: Annotated[str, typer.Option(help="How many seeds, from the config's on; or a list, as in 0,1,2.")] = "3",
    threshold: Annotated[str, typer.Option(help="The largest gap that passes, as in 1% or 0.01.")] = "1%",
    out: Annotated[str | None, typer.Option(help="The same as out_dir=. Default: runs/CONFIG-compare.")] = None,
) -> None:
    """Train BF16 and FP8 on the same data and seeds, and write a report. The exit status is 1 if they differ."""
    from ..compare.report import show_summary, write_report

    keys = [*(overrides or ()), *([f"out_dir={out}"] if out else [])]
    settings = load_config(config, keys, default_out_dir=f"runs/{Path(config).stem}-compare")
    chosen = parse_recipes(recipes or [settings.precision.recipe])
    folder = typed_path(settings.out_dir, "out_dir")
    found = run_comparison(config, keys, chosen, parse_seeds(seeds, settings.seed), parse_threshold(threshold), folder)
    show_summary(found, write_report(found, folder))
    raise typer.Exit(0 if found.passed else 1)
