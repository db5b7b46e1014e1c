"""The values of a config.json. It records which keys were read, so that a warning can name the others."""

from collections.abc import Mapping
from typing import Any

from ...errors import UserError


class HfConfig:
    def __init__(self, values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None, prefix: str = "") -> None:
        self._values, self._defaults, self._prefix = values, defaults or {}, prefix
        self._read: set[str] = set()
        self._sections: list[HfConfig] = []

    def __bool__(self) -> bool:
        return bool(self._values)

    def ignore(self, *keys: str) -> None:
        self._read.update(keys)

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        value = self._values.get(key, self._defaults.get(key))
        return default if value is None else value

    def refusal(self, key: str, wanted: str) -> UserError:
        return UserError(f"{self._prefix}{key} is {str(self.get(key))[:80]!r}, but must be {wanted}.")

    def number(self, key: str, kind: type = int, default: Any = None) -> Any:
        if (value := self.get(key, default)) is None:
            raise UserError(f"{self._prefix}{key} is missing.")
        if type(value) not in (int, float) or not 0 < value < 2**63 or (kind is int and value != int(value)):
            raise self.refusal(key, f"a positive {'whole ' * (kind is int)}number")
        return kind(value)

    def count(self, key: str) -> int:
        """A whole number that may be 0 or null."""
        return self.number(key) if self.get(key) else 0

    def optional(self, key: str, kind: type = int) -> Any:
        return None if self.get(key) is None else self.number(key, kind)

    def flag(self, key: str) -> bool:
        if self.get(key) not in (None, False, True):
            raise self.refusal(key, "true or false")
        return bool(self.get(key))

    def only(self, key: str, *allowed: Any) -> None:
        """Refuses a key that is set to anything but the `allowed` values."""
        if (value := self.get(key)) not in (None, *allowed):
            raise UserError(f"{self._prefix}{key}={value!r:.80} is not supported, only {allowed[0]!r}.")

    def section(self, key: str, over: "HfConfig | None" = None) -> "HfConfig":
        """The nested object under `key`. `over` supplies the keys that the object lacks."""
        if not isinstance(values := self.get(key) or {}, dict):
            raise self.refusal(key, "a JSON object, or null")
        if over is not None:
            values = {name: over.get(name) for name in over._values} | values
        self._sections.append(section := HfConfig(values, prefix=f"{self._prefix}{key}."))
        return section

    def unused(self) -> list[str]:
        """The keys that are set, and that were never read."""
        own = [self._prefix + key for key, value in self._values.items() if value and key not in self._read]
        return own + [key for section in self._sections for key in section.unused()]
