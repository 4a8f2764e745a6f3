"""Values whose rank depends on a condition, such as PyTorch's `x.squeeze(1)` on an axis of unknown size.

The IR knows every rank, so such a value cannot leave an If. Instead the rest of the graph moves into both branches.
Mostly it is valid in only one: onnxruntime would fail in the other, so no run that gives an answer takes it.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from mnnconv.errors import UnsupportedError
from mnnconv.ir import BOOL, Const, ShapeError, Value, branch

log = logging.getLogger(__name__)

Arm = Callable[[], list[Any]]


class Fork(Exception):
    """Raised in place of results that differ in rank. Each arm gives them for one side, or forks again."""

    def __init__(self, condition: Value, then: Arm, otherwise: Arm) -> None:
        self.condition = condition
        self.arms = (then, otherwise)
        self.node = ""

    def refusal(self) -> str:
        return "the rank of a result depends on the inputs; if their sizes decide it, fix those with --inputShape"


class _Dead(Exception):
    def __init__(self, side: int, reason: str) -> None:
        self.side = side
        self.reason = reason


def choose(condition: Value, then: Arm, otherwise: Arm) -> list[Any]:
    """`ir.branch`, for arms that may not fit their inputs, or may give sequences or results of different ranks."""
    condition = condition.reshape().astype(BOOL)
    if isinstance(condition, Const):
        return then() if condition.array else otherwise()
    arms = (then, otherwise)
    forms: list[list[Any]] = []

    def trace(side: int) -> list[Value]:
        try:
            results = arms[side]()
        except ShapeError as error:
            raise _Dead(side, str(error)) from None
        except Fork:
            raise Fork(condition, then, otherwise) from None
        forms.append([_form(y) for y in results])
        if forms[0] != forms[-1]:
            raise Fork(condition, then, otherwise)
        return [x for y in results for x in (y if isinstance(y, list) else [y])]

    try:
        flat = iter(branch(condition, lambda: trace(0), lambda: trace(1)))
    except _Dead as dead:
        results = arms[1 - dead.side]()
        log.warning("one side of a condition cannot run, so the other is always taken: %s", dead.reason)
        return results
    return [[next(flat) for _ in form] if isinstance(form, list) else next(flat) for form in forms[0]]


def _form(result: Any) -> Any:
    """What both arms must agree on: a tensor's rank, or the ranks in a sequence."""
    if isinstance(result, list):
        return [_form(x) for x in result]
    if not isinstance(result, Value):
        raise UnsupportedError("a branch that gives an optional value, or a sequence of unknown length")
    return result.rank
