"""The failures that mnnconv reports, each with the exit code of the commands."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

__all__ = ["CheckError", "InvalidModelError", "MnnconvError", "UnsupportedError", "UsageError"]

_SHOWN, _LONGEST_NAME = 3, 80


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
    """The model is valid, but we cannot promise the source's answer for it. `problems` lists every reason.

    `remedies` are sentences with the flags that get the model through, or a part of it.
    """

    exit_code = 4
    remedies: tuple[str, ...] = ()

    def __init__(self, problems: str | Iterable[Problem]) -> None:
        self.problems = (Problem(problems),) if isinstance(problems, str) else tuple(problems)
        super().__init__(self.problems)

    def __str__(self) -> str:
        """Every op, with a few of its reasons, and a few nodes for each of those."""
        nodes: dict[str, dict[str, None]] = {}
        for problem in self.problems:
            nodes.setdefault(problem.reason, {})[problem.node] = None
        by_op: dict[str, list[str]] = {}  # a reason starts with its op, and may go on with sizes or names
        for reason, names in nodes.items():
            op = re.split(r"[:(']|(?<= )\d", reason, maxsplit=1)[0]
            by_op.setdefault(op, []).append(reason + _where([name for name in names if name]))
        lines = []
        for alike in by_op.values():
            lines += alike[:_SHOWN]
            lines[-1] += f"; and {len(alike) - _SHOWN} more like it" if len(alike) > _SHOWN else ""
        if len(lines) == 1:
            return "; ".join([*lines, *self.remedies])
        remedies = [remedy[0].upper() + remedy[1:] for remedy in self.remedies]
        return "\n  ".join([f"{len(nodes)} things are not supported:", *lines, *remedies])


def _where(names: list[str]) -> str:
    if not names:
        return ""
    shown = [name if len(name) <= _LONGEST_NAME else f"...{name[-_LONGEST_NAME:]}" for name in names[:_SHOWN]]
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return f" (node{'s' if len(names) > 1 else ''} {', '.join(map(repr, shown))}{more})"


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=0.5)
    return f"; did you mean {close[0]!r}?" if close else ""
