"""The values that a config key takes. Pydantic gives text its key's type, and checks its range."""

import dataclasses
import functools
import re
import reprlib
import typing
from collections.abc import Sequence
from decimal import Decimal
from types import NoneType, UnionType
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, Strict, StrictStr, TypeAdapter, ValidationError

from ..errors import UserError

FLOAT32_MAX, INT32_MAX = 3.4e38, 2**31 - 1
_TYPE_NAMES: dict[object, str] = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    list[str]: "a list, such as [a,b]",
    list[int]: "a list, such as [0,1]",
    list[float]: "a list of numbers, such as [70,30]",
}


def one_of(default: str | None, *choices: str) -> Any:
    return dataclasses.field(default=default, metadata={"choices": choices})


def within(default: float | None, low: float, high: float | None = None) -> Any:
    return dataclasses.field(default=default, metadata={"low": low, "high": high})


def canonical(name: object) -> str:
    """A name of a recipe, a dtype or the like, as configs store it."""
    text = str(name).strip().lower()
    return {"bfloat16": "bf16", "float32": "fp32"}.get(text, text)


def choice(key: str, value: object, choices: Sequence[str]) -> str:
    if (name := canonical(value)) not in choices:
        raise UserError(f"{key} cannot be {value!r:.80}. Choose from: {', '.join(choices)}.")
    return name


def types_of(declared: dataclasses.Field) -> tuple[Any, ...]:
    return typing.get_args(declared.type) if isinstance(declared.type, UnionType) else (declared.type,)


def _from_other_base(value: object) -> object:
    is_prefixed = isinstance(value, str) and re.fullmatch(r"(?i)[-+]?0[xob]\w{1,64}", value)
    return int(str(value), 0) if is_prefixed else value


def _as_float(exact: Decimal) -> float:
    if exact and not float(exact):
        raise ValueError("too small for a float")
    return float(exact)


def _annotation(kind: Any, low: float, high: float) -> Any:
    """Numbers are read as decimals, so that 1e3 is a whole number and 2⁵³ + 1 keeps its last digit."""
    if kind == list[float]:  # The check of a mixture names the source of any bad weight, even NaN.
        return Annotated[list[Annotated[float, BeforeValidator(_from_other_base)]], Strict()]
    if typing.get_origin(kind) is list:
        entry = _annotation(typing.get_args(kind)[0], low, high)
        return Annotated[list[entry], Strict()]  # type: ignore[valid-type]
    if kind is int:
        bounds = Field(ge=low, le=high, decimal_places=0)
        return Annotated[Decimal, bounds, BeforeValidator(_from_other_base), AfterValidator(int)]
    if kind is float:
        bounds = Field(ge=Decimal(str(low)), le=Decimal(str(high)))
        return Annotated[Decimal, bounds, BeforeValidator(_from_other_base), AfterValidator(_as_float)]
    return StrictStr if kind is str else kind


@functools.cache
def _adapter(kind: Any, low: float, high: float) -> TypeAdapter:
    return TypeAdapter(_annotation(kind, low, high))


def validated(key: str, declared: dataclasses.Field, value: object) -> Any:
    """`value`, which is text as it was typed or a value of a stored run, as the type that its key declares."""
    kinds = types_of(declared)
    if value is None and NoneType in kinds:
        return None
    shown = "empty" if value is None else repr(value[:80]) if isinstance(value, str) else reprlib.repr(value)[:80]
    entries = value if isinstance(value, list) else [value]
    if any(isinstance(entry, str) and ("${" in entry or entry == "???") for entry in entries):
        raise UserError(f"{key} is {shown}, but configs have no placeholders. Write the value itself.")
    lists = [kind for kind in kinds if typing.get_origin(kind) is list]
    kind = lists[0] if lists and isinstance(value, list) else kinds[0]
    largest = 2**63 - 1 if kind in (int, list[int]) else FLOAT32_MAX
    low, high = declared.metadata.get("low", -largest), declared.metadata.get("high") or largest
    try:
        typed = _adapter(kind, low, high).validate_python(entries if kind in lists else value)
    except (ValidationError, ArithmeticError) as error:
        fault = error.errors()[0]["type"] if isinstance(error, ValidationError) else None
        if fault == "greater_than_equal" and high == largest:
            raise UserError(f"{key} is {value!s:.80}, but must be at least {low}.") from error
        if fault in ("greater_than_equal", "less_than_equal"):
            raise UserError(f"{key} is {value!s:.80}, but must be between {low} and {high}.") from error
        wanted = " or ".join(_TYPE_NAMES[kind] for kind in kinds if kind is not NoneType)
        raise UserError(f"{key} must be {wanted}, not {shown}.") from error
    return choice(key, typed, declared.metadata["choices"]) if "choices" in declared.metadata else typed
