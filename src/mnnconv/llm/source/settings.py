"""A JSON object of a Hugging Face folder, which remembers the keys that nothing has asked for."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from mnnconv.errors import InvalidModelError
from mnnconv.llm.folder import read_json


class Settings:
    """A key that is absent takes its value from `defaults`. One that is null is None."""

    def __init__(self, values: Any, where: str, defaults: Mapping[str, Any] | None = None) -> None:
        if not isinstance(values, dict):
            raise InvalidModelError(f"{where} is not a JSON object")
        self.where = where
        self.defaults = dict(defaults or {})
        self._values = values
        self._unread = dict.fromkeys(values)

    @staticmethod
    def read(path: Path, *, required: bool = True) -> Settings:
        return Settings(read_json(path) if required or path.exists() else {}, path.name)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, default: Any = None) -> Any:
        self._unread.pop(key, None)
        return self._values.get(key, self.defaults.get(key, default))

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key)
        return self._positive(key, default if value is None else value, int, "a positive integer")

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key)
        return float(self._positive(key, default if value is None else value, int | float, "a positive number"))

    def optional(self, key: str) -> float | None:
        return None if self.get(key) is None else self.number(key)

    def listed(self, key: str, length: int) -> list[Any] | None:
        value = self.get(key)
        if value is not None and not (isinstance(value, list) and len(value) == length):
            raise InvalidModelError(f"{self.where}: {key} must be a list of {length}")
        return value

    def skip(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._unread.pop(key, None)

    def unread(self) -> dict[str, Any]:
        """Without those that are null, false, zero or empty, which turn nothing on."""
        return {key: self._values[key] for key in self._unread if self._values[key]}

    def _positive(self, key: str, value: Any, kind: Any, what: str) -> Any:
        if value is None:
            raise InvalidModelError(f"{self.where} has no {key}")
        if isinstance(value, bool) or not isinstance(value, kind) or not 0 < value < math.inf:
            raise InvalidModelError(f"{self.where}: {key} must be {what}, not {value!r}")
        return value
