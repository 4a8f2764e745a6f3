"""Resizing: the IR's op where it can say the same, else a weighted gather along each axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from mnnconv.frontends.recipes.axes import along
from mnnconv.ir import F32, I32, I64, Const, Value, as_value, build, inverse, ops
from mnnconv.ir.ops import Binary, Select, Unary
from mnnconv.ir.ops.sampling import nearest_cells


@dataclass(frozen=True)
class Target:
    """What one axis is resized to. `count` and `scale` are scalars, which fold to constants where they can."""

    count: Value
    scale: Value
    given: Literal["count", "scale", "both"]
    region: tuple[Any, Any] = (0.0, 1.0)


@dataclass(frozen=True)
class Method:
    mode: Literal["nearest", "linear", "cubic"]
    coordinates: Any
    rounding: ops.Rounding = "floor"
    cubic_a: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    outside: float = 0.0
    ceil_to_shrink: bool = False  # the rounding of ONNX's opset 10

    def apply(self, x: Value, targets: dict[int, Target]) -> Value:
        wide_integers = x.dtype in (I32, I64) and self.mode == "nearest"  # float32 would round them
        joint = {} if wide_integers else self._joint(targets)
        y = x if wide_integers else x.astype(F32)
        for axis, target in targets.items():
            if axis not in joint:
                y = self._axis(y, axis, target)
        if joint:
            y = self._whole(y, joint)
        if x.dtype != F32 and self.mode == "cubic":
            y = ops.Clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)(y)
        rounds = self.mode == "cubic" or self.antialias
        return (Unary("round")(y) if rounds and x.dtype != F32 else y).astype(x.dtype)

    def _joint(self, targets: dict[int, Target]) -> dict[int, Target]:
        """The axes that one op of the IR resizes. It is fast on two, so of more the batch and the channels go alone."""
        joint = dict(targets)
        for axis in (0, 1):
            if len(joint) > 2:
                joint.pop(axis, None)
        return joint if self._is_plain(list(joint.values())) else {}

    def _is_plain(self, targets: Sequence[Target]) -> bool:
        enlarges = all(isinstance(t.scale, Const) and t.scale.array >= 1 for t in targets)
        widens = self.antialias and self.mode != "nearest" and not (enlarges and self.mode == "linear")
        renormalises = self.exclude_outside and self.mode == "cubic"
        alike = {t.given for t in targets} in ({"count"}, {"scale"})
        # These two would move the cells of an axis that keeps its size, or round some axes one way and some the other.
        shifts = self.coordinates == "tf_half_pixel" and (self.mode, self.rounding) != ("nearest", "floor")
        special = widens or renormalises or shifts or (self.ceil_to_shrink and not enlarges)
        return self.coordinates in get_args(ops.Coordinates) and alike and not special

    def _whole(self, x: Value, targets: dict[int, Target]) -> Value:
        """The IR's op keeps the first two axes, so others that keep their size are put there."""
        op = ops.Resize(self.mode, self.coordinates, self.rounding, self.cubic_a)
        by_count = next(iter(targets.values())).given == "count"
        added = max(2 - (x.rank - len(targets)), 0)
        x, targets = x.unsqueeze(*range(added)), {axis + added: t for axis, t in targets.items()}
        front = [axis for axis in range(x.rank) if axis not in targets][:2]
        perm = [*front, *(axis for axis in range(x.rank) if axis not in front)]
        kept = {axis: Target(as_value(x.dim(axis)), Const(1.0), "both") for axis in perm[2:]}
        wanted = [t.count if by_count else t.scale for t in (kept | targets).values()]
        return op(x.transpose(perm), build.stack(wanted, 0)).transpose(inverse(perm)).squeeze(*range(added))

    def _axis(self, x: Value, axis: int, target: Target) -> Value:
        size = as_value(x.dim(axis)).astype(F32)
        at = self._positions(size, target)
        gather = ops.Gather(axis, negative=False)
        if self.mode == "nearest":
            y = gather(x, _inside(self._nearest(at, target.scale), size))
        else:
            cells, weights = self._taps(at.unsqueeze(1), size, target.scale)
            y = build.reduce("sum", gather(x, cells) * weights.unsqueeze(*range(2, x.rank - axis + 1)), [axis + 1])
        if self.coordinates != "tf_crop_and_resize":
            return y
        return Select()(along(_within(at, size), axis, x.rank), y, self.outside)

    def _nearest(self, at: Value, scale: Value) -> Value:
        if self.ceil_to_shrink:
            return Select()(Binary("lt")(scale, 1), Unary("ceil")(at), Unary("floor")(at))
        return nearest_cells(at, self.rounding)

    def _positions(self, size: Value, target: Target) -> Value:
        cells, count, scale = build.arange(target.count, F32), target.count.astype(F32), target.scale
        several, gaps = Binary("gt")(count, 1), Binary("max")(count - 1, 1)
        centred = (cells + 0.5) / scale - 0.5
        match self.coordinates:
            case "asymmetric":
                return cells / scale
            case "align_corners":
                return cells * (size - 1) / gaps
            case "tf_half_pixel":  # onnxruntime leaves an axis of scale 1 as it is
                return Select()(Binary("eq")(scale, 1), cells, (cells + 0.5) / scale)
            case "pytorch_half_pixel":
                return Select()(several, centred, 0)
            case "half_pixel_symmetric":
                return centred + size / 2 * (1 - count / (scale * size))
            case "tf_crop_and_resize":
                start, end = target.region
                spread = start * (size - 1) + cells * (end - start) * (size - 1) / gaps
                return Select()(several, spread, 0.5 * (start + end) * (size - 1))
        return centred

    def _taps(self, at: Value, size: Value, scale: Value) -> tuple[Value, Value]:
        """The cells and weights [outputs, taps]. Antialiasing widens the filter by the factor of reduction."""
        squeeze = Binary("min")(scale, 1) if self.antialias else Const(1.0)
        reach = Unary("ceil")((1 if self.mode == "linear" else 2) / squeeze)
        cells = Unary("floor")(at) + ops.Range()(1 - reach, reach + 1, 1.0)
        distance = Unary("abs")(cells - at) * squeeze
        weights = ops.RELU(1 - distance) if self.mode == "linear" else cubic_weights(distance, self.cubic_a)
        if self.exclude_outside:
            weights = Select()(_within(cells, size), weights, 0)
        total = Binary("max")(build.reduce("sum", weights, [1], keepdims=True), 1e-30)
        return _inside(cells, size), weights / total


def cubic_weights(d: Value, a: float) -> Value:
    """Keys' kernel at the distances `d`."""
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a
    return Select()(Binary("le")(d, 1), near, Select()(Binary("lt")(d, 2), far, 0))


def _inside(cells: Value, size: Value) -> Value:
    return Binary("min")(Binary("max")(cells, 0), size - 1).astype(I32)


def _within(cells: Value, size: Value) -> Value:
    return Binary("and")(Binary("ge")(cells, 0), Binary("le")(cells, size - 1))


def by_scale(x: Value, axis: int, scale: Any) -> Target:
    return Target((as_value(x.dim(axis)).astype(F32) * scale).astype(I32), as_value(scale), "scale")


def by_count(x: Value, axis: int, count: Any) -> Target:
    count = as_value(count).astype(I32)
    return Target(count, count.astype(F32) / as_value(x.dim(axis)).astype(F32), "count")
