"""Figures as people read them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping


def _scaled(value: float, prefixes: Iterable[str]) -> str:
    """Three significant digits."""
    *smaller, largest = prefixes
    for prefix in smaller:
        if value < 999.5:
            return f"{value:.3g}{prefix}"
        value /= 1000
    return f"{value:.3g}{largest}" if value < 999.5 else f"{value:.0f}{largest}"


def size(count: float | None) -> str:
    return "?" if count is None else _scaled(count, (" B", " kB", " MB", " GB"))


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e6, (" us", " ms", " s"))


def count(number: float | None) -> str:
    return "?" if number is None else _scaled(number, ("", " k", " M", " G", " T"))


def error(figure: float | None) -> str:
    if figure is None:
        return "-"
    return f"{figure:.1e}" if figure else "0"


def shape(dims: Iterable[int | None] | None) -> str:
    return "-" if dims is None else f"[{','.join('?' if dim is None else str(dim) for dim in dims)}]"


def shapes(named: Mapping[str, Iterable[int | None]]) -> str:
    return ", ".join(f"{name} {shape(dims)}" for name, dims in named.items()) or "none"


def plural(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
