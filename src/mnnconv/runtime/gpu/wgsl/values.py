"""Values as WGSL expressions, and the statements that are written on the way to them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from mnnconv.runtime.gpu.wgsl.types import INT, Number, Type, UntranslatableError, number

_SUFFIXES = {"uint": "u", "half": "h", "float": "f"}


@dataclass(frozen=True, eq=False)
class Value:
    """`code` has no side effect. `known` is the value itself if it is a constant, with an element for each lane."""

    type: Type
    code: str
    known: np.ndarray | None = None

    @property
    def number(self) -> Number:
        return number(self.type)

    def __int__(self) -> int:
        if self.known is None:
            raise UntranslatableError("expected a constant")
        return int(self.known[0])


def constant(t: Number, lanes: Any) -> Value:
    with np.errstate(all="ignore"):
        known = np.full(t.lanes, np.asarray(lanes), t.dtype)
    return Value(t, _joined(t, [_literal(t.scalar, lane) for lane in known.tolist()]), known)


@lru_cache(1024)
def integer(n: int) -> Value:
    return constant(INT, n)


def _literal(scalar: str, x: float) -> str:
    if scalar == "bool":
        return str(x).lower()
    if not math.isfinite(x):
        return f"{Number(scalar)}({'not_a_number' if math.isnan(x) else '-infinity' if x < 0 else 'infinity'}())"
    if x == -(2**31) and scalar == "int":
        return f"i32({x})"
    text = f"{x!r}{_SUFFIXES.get(scalar, 'i')}"
    return f"({text})" if text.startswith("-") else text


def _joined(t: Number, codes: Sequence[str]) -> str:
    if t.lanes > 4:
        codes = [_joined(Number(t.scalar, 4), codes[i : i + 4]) for i in range(0, t.lanes, 4)]
    return codes[0] if t.lanes == 1 else f"{t}({', '.join(codes)})"


def vector(scalars: Sequence[Value]) -> Value:
    t = Number(scalars[0].number.scalar, len(scalars))
    known = [x.known[0] for x in scalars if x.known is not None]
    return constant(t, known) if len(known) == t.lanes else Value(t, _joined(t, [x.code for x in scalars]))


def lane(x: Value, index: int) -> Value:
    t = x.number
    if index >= t.lanes:
        raise UntranslatableError(f"{t} has no lane {index}")
    if x.known is not None:
        return constant(Number(t.scalar), x.known[index])
    if t.lanes == 1:
        return x
    part = f"[{index // 4}]" if t.lanes > 4 else ""
    return Value(Number(t.scalar), f"{x.code}{part}.{'xyzw'[index % 4]}")


class Writer:
    """Collects the statements of the block that is being translated."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._serial = itertools.count()

    def fresh(self, name: str) -> str:
        """A name that is neither reserved nor in use."""
        return f"{name.strip('_')}_{next(self._serial)}"

    def line(self, *lines: str) -> None:
        self._lines += lines

    @contextmanager
    def aside(self) -> Iterator[list[str]]:
        """Statements go to the list that this gives, for the caller to place."""
        outer, self._lines = self._lines, []
        try:
            yield self._lines
        finally:
            self._lines = outer

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        with self.aside() as lines:
            yield
        self.line(f"{head} {{", *(f"  {line}" for line in lines), "}")

    def let(self, x: Value, name: str = "t") -> Value:
        """`x` as it is now, whatever is assigned later."""
        if x.known is not None:
            return x
        name = self.fresh(name)
        self.line(f"let {name} = {x.code};")
        return Value(x.type, name)

    def reusable(self, x: Value) -> Value:
        """`x` in a form that costs nothing to repeat."""
        return x if x.code.isidentifier() else self.let(x)

    def lanes(self, x: Value) -> list[Value]:
        if x.number.lanes == 1:
            return [x]
        x = self.reusable(x)
        return [lane(x, i) for i in range(x.number.lanes)]

    def variable(self, t: Type, name: str, initial: Value | None = None) -> str:
        name = self.fresh(name)
        self.line(f"var {name}: {t}{f' = {initial.code}' if initial else ''};")
        return name
