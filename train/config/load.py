"""Reading a config: YAML, then what `init_from` brings, then `key=value` overrides."""

from collections.abc import Sequence
from pathlib import Path

from ..console import say, warn
from ..errors import UserError
from ..files import typed_path
from ..hf.source import HuggingFaceSource
from ..models.families import family_of
from ..run.folder import RunFolder
from ..run.sources import open_source
from . import Config, architecture, check, flatten
from .parse import build, parse_override, read_file


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"  # wheel, checkout
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(name: str | Path, overrides: Sequence[str] = (), default_out_dir: str = "") -> Config:
    """The config in a YAML file, or a shipped one by name, with `key=value` overrides on top."""
    path = _find(str(name))
    stated = read_file(path)
    overridden = dict(parse_override(override) for override in overrides)
    config = build(stated | overridden)
    default = f"runs/{path.stem}-{config.precision.recipe}-seed{config.seed}"
    overridden["out_dir"] = config.out_dir = config.out_dir or default_out_dir or default
    folder = RunFolder(config.out_dir, config.checkpoint.dir)
    defaults = folder.defaults()  # A stored run keeps the defaults that it began with.
    config = build(defaults | stated | overridden)
    if not config.init_from:
        check(config)
        return config
    # A run that has a checkpoint needs nothing more of the model that it started from.
    settings = folder.inherited_settings(config.init_from)
    source = None if settings else open_source(config.init_from)
    settings = source.settings if source else settings
    before, config = flatten(config), build(defaults | stated | settings | overridden)
    if replaced := [key for key, value in flatten(config).items() if key in stated and value != before[key]]:
        say(f"{config.init_from} brings its own {', '.join(replaced)}.")
    if isinstance(source, HuggingFaceSource):
        source.check(config)
    check(config)
    if source:
        _warn_of_changes(config, build(settings))
    return config


def _warn_of_changes(config: Config, original: Config) -> None:
    was, now = (architecture(of) | {"model.head_dim": of.model.head_width} for of in (original, config))
    if changed := [f"{key}={now[key]} (not {was[key]})" for key in now if now[key] != was[key]]:
        tensors, kept = (family_of(of.model).tensor_shapes() for of in (original, config))
        dropped = [name for name in tensors if name not in kept]
        listed = f"\n{len(dropped)} of its tensors are dropped, from {dropped[0]} to {dropped[-1]}." if dropped else ""
        warn(f"The model differs from {config.init_from} by {', '.join(changed)}.{listed}")


def _find(name: str) -> Path:
    path, shipped = typed_path(name, "The config"), shipped_configs()
    if path.exists() and not path.is_dir():
        return path
    if name.lower() in shipped:
        return shipped[name.lower()]
    raise UserError(f"There is no config {name!r}. Give a YAML file, or one of: {', '.join(shipped)}.")
