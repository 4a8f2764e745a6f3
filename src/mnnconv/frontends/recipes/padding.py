"""Padding by amounts that may be negative."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mnnconv.ir import Operand, Value, build, ops
from mnnconv.ir.ops import Binary


def pad_or_crop(x: Value, amounts: dict[int, tuple[Any, Any]], mode: ops.PadMode, fill: Operand) -> Value:
    """A negative width crops. It may cut into a constant border, but other borders repeat only what it leaves."""
    widths: list[Sequence[Any]] = [(0, 0)] * x.rank
    cuts = {}
    for axis, (before, after) in amounts.items():
        widths[axis], cuts[axis] = (_positive(before), _positive(after)), (_positive(-before), _positive(-after))
    if mode == "constant":
        return _cropped(build.pad(x, widths, fill=fill), cuts)
    return build.pad(_cropped(x, cuts), widths, mode)


def _cropped(x: Value, cuts: dict[int, tuple[Any, Any]]) -> Value:
    for axis, (before, after) in cuts.items():
        x = x.slice(axis, before, x.dim(axis) - after if isinstance(after, Value) else -after or None)
    return x


def _positive(n: Any) -> Any:
    return Binary("max")(n, 0) if isinstance(n, Value) else max(n, 0)
