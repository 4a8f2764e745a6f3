"""The failures that mnnconv reports, each with the exit code of the commands."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

__all__ = ["CheckError", "InvalidModelError", "MnnconvError", "UnsupportedError", "UsageError"]


class MnnconvError(Exception):
    """Base of every failure that has a cause a user can act on."""

    exit_code = 1


class CheckError(MnnconvError):
    """A comparison, an accuracy target or a gate was not met. `report` has the figures, if any were measured."""

    exit_code = 1

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class UsageError(MnnconvError, ValueError):
    """An argument, a flag or an input array is wrong."""

    exit_code = 2


class InvalidModelError(MnnconvError):
    """A file cannot be read or written, or what it holds is not valid."""

    exit_code = 3


@dataclass(frozen=True)
class Problem:
    """One reason why a model is unsupported, and the node that has it."""

    reason: str
    node: str = ""


class UnsupportedError(MnnconvError):
    """The model is valid, but we cannot promise the source's answer for it. `problems` lists every reason."""

    exit_code = 4

    def __init__(self, problems: str | Iterable[Problem]) -> None:
        self.problems = (Problem(problems),) if isinstance(problems, str) else tuple(problems)
        super().__init__(self.problems)

    def __str__(self) -> str:
        nodes: dict[str, dict[str, None]] = {}
        for problem in self.problems:
            nodes.setdefault(problem.reason, {})[problem.node] = None
        lines = [reason + _where([name for name in names if name]) for reason, names in nodes.items()]
        return lines[0] if len(lines) == 1 else "\n  ".join([f"{len(lines)} things are not supported:", *lines])


def _where(names: list[str], shown: int = 5) -> str:
    if not names:
        return ""
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return f" (node{'s' if len(names) > 1 else ''} {', '.join(map(repr, names[:shown]))}{more})"


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f"; did you mean {close[0]!r}?" if close else ""
