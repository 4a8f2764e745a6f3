"""The results of tuning: for each problem, the name of the fastest option."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from mnnconv.runtime.gpu import sources
from mnnconv.runtime.gpu.cache import Cache

Option = TypeVar("Option")
# The first option is the default. Another must be this many times as fast, so that noise does not unseat it.
MARGIN = 1.03


class Choices:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._entry = f"choices-{sources.version()}.bin"
        self._known = self._stored()
        self._unsaved = False

    def best(self, key: str, options: Sequence[Option], measure: Callable[[], Sequence[float]]) -> Option:
        """A name that is not among `options` counts as unknown, so a file can only ever pick a valid one."""
        names = list(map(str, options))
        if self._known.get(key) not in names:
            default, *others = measure()
            seconds = [default / MARGIN, *others]
            if math.isinf(min(seconds)):  # the device ran none of them
                return options[0]
            self._known[key], self._unsaved = names[seconds.index(min(seconds))], True
        return options[names.index(self._known[key])]

    def save(self) -> None:
        """Keeps what other processes have added since this one started."""
        if self._unsaved:
            self._known, self._unsaved = self._stored() | self._known, False
            self._cache.write(self._entry, json.dumps(self._known, indent=0, sort_keys=True).encode())

    def _stored(self) -> dict[str, str]:
        with suppress(ValueError):
            if isinstance(stored := json.loads(self._cache.read(self._entry) or b"{}"), dict):
                return stored
        return {}
