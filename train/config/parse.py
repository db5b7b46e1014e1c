"""Config keys from YAML, from `key=value` and from a stored run. A value stays text until its key gives it a type."""

import difflib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import yaml

from ..errors import UserError
from . import Config, check, entries
from .values import types_of, validated

MAX_BYTES = 1_000_000

_KEYS = {key: declared for key, _, declared in entries(Config())}
_SECTIONS = {key.rpartition(".")[0] for key in _KEYS} - {""}
_YAML_ERRORS = (yaml.YAMLError, ValueError, OverflowError, RecursionError)


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text. YAML 1.1 would read 0100 as 64, 2024.10 as 2024.1 and `no` as false, whatever the key."""

    yaml_constructors: ClassVar = yaml.SafeLoader.yaml_constructors | {  # type: ignore[misc]
        f"tag:yaml.org,2002:{tag}": yaml.SafeLoader.construct_yaml_str
        for tag in ("int", "float", "bool", "timestamp", "value")
    }

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """PyYAML would take the last of two equal keys, and let merged mappings grow without bound."""
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                problem = f"duplicate key {key.value:.80}" if isinstance(key, yaml.ScalarNode) else "a key must be text"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        super().flatten_mapping(node)
        node.value = list({key.value: (key, value) for key, value in node.value}.values())


def read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise UserError(f"{path} is over 1 MB, too large for a config. Data goes in data.path=FILE.")
        text = content.decode("utf-8-sig")
        if not text.strip():
            raise ValueError("the file is empty. Start from a shipped config, such as tiny")
        values = yaml.load(text, _TextLoader)
        if not isinstance(values, dict | None):
            raise UserError(f"{path} must hold `key: value` lines, with a space after each colon.")
        stated: dict[str, Any] = {}
        for key, value in _dotted(values or {}):
            if key in stated:
                raise UserError(f"{path}: duplicate key {key:.80}, once with dots and once in its section.")
            stated[key] = value
    except RecursionError as error:
        raise UserError(f"{path} is too deeply nested for a config.") from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from error
    except (*_YAML_ERRORS, OSError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = str(getattr(error, "problem", None) or error).splitlines()[0]
        raise UserError(f"{path}{f', line {mark.line + 1}' if mark else ''}: {problem:.200}.") from error
    return stated


def _dotted(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each key with its value. It stops at the first unknown key, so YAML's aliases are never expanded in full."""
    for name, value in values.items():
        key = f"{prefix}{name}"
        if key in _KEYS:
            yield key, value
        elif isinstance(value, Mapping) and (value or key in _SECTIONS):
            yield from _dotted(value, f"{key}.")
        elif not (value is None and key in _SECTIONS):  # A section whose lines are all commented out is None.
            raise _unknown_key(key)


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals:
        raise UserError(f"{override[:80]!r} is not key=value. Write it as in steps=100, with no spaces around the =.")
    kinds = types_of(_KEYS[key]) if key in _KEYS else (str,)
    is_list = list[str] in kinds and text.startswith("[") and text.endswith("]")
    if str in kinds and text != "null" and not is_list:
        return key, text  # In a shell, a # or a quote that gets this far is part of the name.
    try:
        return key, yaml.load(text, _TextLoader)
    except _YAML_ERRORS as error:
        raise UserError(f"The value in {override[:80]!r} is not valid YAML. Write a list as [a,b].") from error


def _unknown_key(key: str) -> UserError:
    if key in _SECTIONS:
        example = next(known for known in _KEYS if known.startswith(f"{key}."))
        return UserError(f"{key} is a section, not a key. Set one of its keys, such as {example}.")
    # Only the last names are compared: a shared section would make any two keys look alike.
    section, _, name = re.sub(r"[- ]", "_", key[:80].lower()).strip("_").rpartition(".")
    names = {known: known.rpartition(".")[2] for known in _KEYS}
    alike = difflib.get_close_matches(name, set(names.values()), n=1, cutoff=0.78)
    close = [known for known in _KEYS if names[known] in alike]
    close = close or [known for known in _KEYS if len(name) > 3 and name in names[known].split("_")]
    close = [known for known in close if known.startswith(f"{section}.")] or close
    hint = f"Did you mean {' or '.join(close)}?" if close else "docs/config.md lists the keys."
    return UserError(f"Unknown config key {key[:80]!r}. {hint}")


def build(values: Mapping[str, Any]) -> Config:
    config = Config()
    places = {key: (section, declared.name) for key, section, declared in entries(config)}
    for key, value in values.items():
        if key not in places:
            raise _unknown_key(key)
        setattr(*places[key], validated(key, _KEYS[key], value))
    return config


def config_from_dict(values: Mapping[str, Any]) -> Config:
    """A config from nested or dotted keys, such as the one that a checkpoint holds."""
    config = build(dict(_dotted(values)))
    check(config)
    return config
