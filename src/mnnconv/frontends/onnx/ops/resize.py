"""Resize and Upsample."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from mnnconv.frontends.onnx.ops.table import option, translates
from mnnconv.frontends.recipes.resizing import Method, Target, by_count, by_scale
from mnnconv.ir import F32, I32, Const, Value, as_value, build, normal_axis, ops
from mnnconv.ir import sizes as symbolic
from mnnconv.ir.types import require

_MODES: dict[str, Literal["nearest", "linear", "cubic"]] = {
    "nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic",
}  # fmt: skip
_ROUNDINGS: dict[str, ops.Rounding] = {
    "round_prefer_floor": "half_down", "round_prefer_ceil": "half_up", "floor": "floor", "ceil": "ceil",
}  # fmt: skip
_COORDINATES = {
    **{name: name for name in ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")},
    **{name: name for name in ("half_pixel_symmetric", "tf_crop_and_resize")},
    "tf_half_pixel_for_nn": "tf_half_pixel",
}


def _keeping_aspect(x: Value, targets: dict[int, Target], policy: str) -> dict[int, Target]:
    kinds: dict[str, ops.ReduceKind] = {"not_larger": "min", "not_smaller": "max"}
    kind = option("keep_aspect_ratio_policy", policy, kinds)
    scale = build.reduce(kind, build.stack([t.scale for t in targets.values()], 0))
    counts = {axis: (as_value(x.dim(axis)).astype(F32) * scale + 0.5).astype(I32) for axis in targets}
    return {axis: Target(count, scale, "both") for axis, count in counts.items()}


def _given(x: Value | None) -> Value | None:
    """Opsets 11 and 12 write an empty tensor for an input that is left out."""
    return None if x is None or x.type.size == 0 else x


@translates("Resize")
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Value:
    if opset < 11:
        method = Method(option("mode", mode, _MODES), "asymmetric", ceil_to_shrink=mode == "nearest")
        return _resized(method, x, _targets(x, range(x.rank), roi, None))  # the scales are the second input
    coordinates = option("coordinate_transformation_mode", coordinate_transformation_mode, _COORDINATES)
    kind, rounding = option("mode", mode, _MODES), option("nearest_mode", nearest_mode, _ROUNDINGS)
    method = Method(
        kind, coordinates, rounding, cubic_coeff_a, bool(antialias), bool(exclude_outside), extrapolation_value
    )
    axes, sizes = [normal_axis(axis, x.rank) for axis in axes or range(x.rank)], _given(sizes)
    targets = _targets(x, axes, _given(scales), sizes)
    if sizes is not None and keep_aspect_ratio_policy != "stretch":
        return method.apply(x, _keeping_aspect(x, targets, keep_aspect_ratio_policy))
    if coordinates == "tf_crop_and_resize" and roi is not None and roi.type.size != 0:
        return method.apply(x, _cropped(targets, build.elements(roi)))
    return _resized(method, x, targets)


def _targets(x: Value, axes: Sequence[int], scales: Value | None, sizes: Value | None) -> dict[int, Target]:
    wanted = sizes or scales
    if wanted is not None and wanted.shape == (None,):
        wanted = wanted.reshape(len(axes))
    numbers = [] if wanted is None else build.elements(wanted)
    require(len(numbers) == len(axes), "it needs a scale or a size for each axis")
    require(all(isinstance(n, Value) or 0 <= n < math.inf for n in numbers), f"cannot resize by {numbers}")
    return {axis: (by_count if sizes else by_scale)(x, axis, n) for axis, n in zip(axes, numbers, strict=True)}


def _cropped(targets: dict[int, Target], roi: Sequence[Any]) -> dict[int, Target]:
    regions = zip(targets.items(), roi[: len(targets)], roi[len(targets) :], strict=True)
    return {
        axis: Target(t.count, t.scale, t.given, (start, end))
        for (axis, t), start, end in regions
        if (*t.scale.items, start, end) != (1, 0, 1)
    }


def _resized(method: Method, x: Value, targets: dict[int, Target]) -> Value:
    """Leaves out the axes that are proven to keep their size."""
    changed = {axis: target for axis, target in targets.items() if not _keeps_size(x, axis, target)}
    return method.apply(x, changed) if changed else x


def _keeps_size(x: Value, axis: int, target: Target) -> bool:
    if target.given == "count" and symbolic.items(target.count) == (symbolic.dims(x)[axis],):
        return True
    return target.scale.items == (1,)


@translates("Upsample")
def upsample(x: Value, factors: Value | None = None, *, mode: str = "nearest", scales: Sequence[float] = ()) -> Value:
    method = Method(option("mode", mode, _MODES), "asymmetric")
    return _resized(method, x, _targets(x, range(x.rank), factors or Const(np.array(scales, F32)), None))
