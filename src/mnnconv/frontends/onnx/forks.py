"""Values whose rank depends on a condition, such as PyTorch's `x.squeeze(1)` on an axis of unknown size.

The IR knows every rank, so such a value cannot leave an If. Instead the rest of the graph moves into both branches.
Usually it is valid in only one, and onnxruntime would fail in the other. Only the valid one is kept then, with an
assertion that the run takes it.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from mnnconv.errors import UnsupportedError
from mnnconv.ir import BOOL, Const, ShapeError, Value, branch, ops

log = logging.getLogger(__name__)

Arm = Callable[[], list[Any]]


class Fork(Exception):
    """Raised in place of results that differ in rank. Each arm gives them for one side, or forks again."""

    def __init__(self, condition: Value, then: Arm, otherwise: Arm) -> None:
        self.condition = condition.reshape().astype(BOOL)
        self.arms = (then, otherwise)
        self.node = ""

    def refusal(self) -> str:
        return "the rank of a result depends on the inputs; if their sizes decide it, fix those with --inputShape"


class _InvalidArm(Exception):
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
            raise _InvalidArm(side, str(error)) from None
        except Fork:
            raise Fork(condition, then, otherwise) from None
        forms.append([_form(y) for y in results])
        if forms[0] != forms[-1]:
            raise Fork(condition, then, otherwise)
        return [x for y in results for x in (y if isinstance(y, list) else [y])]

    try:
        flat = iter(branch(condition, lambda: trace(0), lambda: trace(1)))
    except _InvalidArm as invalid:
        results = arms[1 - invalid.side]()
        log.warning("one side of a condition cannot run, so inputs that take it are an error: %s", invalid.reason)
        return only_on_side(results, condition, 1 - invalid.side, "the inputs take a branch that cannot run")
    return [[next(flat) for _ in form] if isinstance(form, list) else next(flat) for form in forms[0]]


def only_on_side(results: list[Any], condition: Value, side: int, message: str) -> list[Any]:
    """The results of one arm, which fail with `message` in a run that takes the other. Side 0 is the true one.

    Constants stay constant, as later nodes may need them so, unless there is no other result to hold the assertion.
    """
    taken = condition if side == 0 else ops.Unary("not")(condition)
    all_constant = all(isinstance(y, Const) for y in results)

    def asserted(y: Any) -> Any:
        if isinstance(y, list):
            return [asserted(item) for item in y]
        if isinstance(y, Value) and (all_constant or not isinstance(y, Const)):
            return ops.Assert(message)(y, taken)
        return y

    return [asserted(y) for y in results]


def _form(result: Any) -> Any:
    """What both arms must agree on: a tensor's rank, or the ranks in a sequence."""
    if isinstance(result, list):
        return [_form(x) for x in result]
    if not isinstance(result, Value):
        raise UnsupportedError("a branch that gives an optional value, or a sequence of unknown length")
    return result.rank
