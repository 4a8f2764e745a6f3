"""Ops that resample an image, or move its cells."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.recipes import lookups, nhwc
from mnnconv.frontends.tensorflow.ops.layers import Layout
from mnnconv.frontends.tensorflow.table import choose, numbers, translates
from mnnconv.ir import F32, I32, Const, Value, as_value, build, ops
from mnnconv.ir.limits import check_folded
from mnnconv.ir.types import require


@translates("ResizeBilinear")
def resize_bilinear(x: Value, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Value:
    return nhwc.resize(x, size, "linear", align_corners=align_corners, half_pixel_centers=half_pixel_centers)


@translates("ResizeNearestNeighbor")
def resize_nearest(x: Value, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Value:
    return nhwc.resize(x, size, "nearest", align_corners=align_corners, half_pixel_centers=half_pixel_centers)


def _resample(x: Value, size: Value, weights: Callable[[int, int, int], np.ndarray]) -> Value:
    """Along each axis, the product with a matrix [old size, new size] that `weights(axis, old, new)` gives."""
    require(x.rank == 4 and size.shape == (2,), "resizing needs an image and two sizes")
    y = x.astype(F32).transpose((0, 3, 1, 2))
    for axis, (old, new) in enumerate(zip(x.shape[1:3], size.items, strict=True)):
        if old is None or new is None:
            raise UnsupportedError("image sizes that are known only at run time; fix them with --inputShape")
        require(old * new > 0, f"cannot resize {old} cells to {new}")
        check_folded(old * new)
        matrix = Const(weights(axis, old, new))
        y = ops.MatMul()(y, matrix) if axis else ops.MatMul(transpose_a=True)(matrix, y)
    return y.transpose((0, 2, 3, 1))


def _ratio(old: int, new: int, align_corners: bool) -> np.float32:
    return F32.type(old - 1) / F32.type(new - 1) if align_corners and new > 1 else F32.type(old) / F32.type(new)


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    near, far = ((a + 2) * distance - (a + 3)) * distance**2 + 1, ((distance - 5) * distance + 8) * distance * a - 4 * a
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _normalized(weights: np.ndarray) -> np.ndarray:
    totals = weights.sum(0)
    return weights / np.where(totals == 0, 1, totals)


@translates("ResizeBicubic")
def resize_bicubic(x: Value, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Value:
    """TensorFlow reads its weights from a table of 1024 steps.

    With half-pixel centres it uses Keys's kernel and leaves out the cells beyond the border; without, it repeats them.
    """

    def weights(axis: int, old: int, new: int) -> np.ndarray:
        shift = F32.type(0.5 if half_pixel_centers else 0.0)
        at = (np.arange(new, dtype=F32) + shift) * _ratio(old, new, align_corners) - shift
        at = np.floor(at) + np.rint((at - np.floor(at)) * 1024).astype(np.float64) / 1024
        cells = np.arange(-2, old + 3)
        taps = _cubic(np.abs(cells[:, None] - at), -0.5 if half_pixel_centers else -0.75)
        if half_pixel_centers:
            return _normalized(taps[2:-3])
        return np.add.reduceat(taps, [0, *range(3, old + 2)])

    return _resample(x, size, weights)


@translates("ResizeArea")
def resize_area(x: Value, size: Value, *, align_corners: bool = False) -> Value:
    """Each result is the mean over the span that it covers. The last cell reaches beyond the border."""

    def weights(axis: int, old: int, new: int) -> np.ndarray:
        ratio = float(_ratio(old, new, align_corners))
        starts, cells = np.arange(new) * ratio, np.arange(old)[:, None]
        ends = np.where(cells == old - 1, np.inf, cells + 1)
        return np.maximum(np.minimum(ends, starts + ratio) - np.maximum(cells, starts), 0) / ratio

    return _resample(x, size, weights)


def _lanczos(radius: int, distance: np.ndarray) -> np.ndarray:
    return np.where(distance > radius, 0, np.sinc(distance) * np.sinc(distance / radius))


def _mitchell(d: np.ndarray) -> np.ndarray:
    near, far = (7 / 6 * d - 2) * d * d + 8 / 9, ((-7 / 18 * d + 2) * d - 10 / 3) * d + 16 / 9
    return np.where(d < 1, near, np.where(d < 2, far, 0))


_KERNELS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    **{f"lanczos{radius}": functools.partial(_lanczos, radius) for radius in (1, 3, 5)},
    "gaussian": lambda d: np.where(d >= 1.5, 0, np.exp(-2 * d * d)),
    "box": lambda d: np.where(d < 0.5, 1, np.where(d == 0.5, 0.5, 0)),
    "triangle": lambda d: np.maximum(1 - d, 0),
    "keyscubic": lambda d: _cubic(d, -0.5),
    "mitchellcubic": _mitchell,
}


@translates("ScaleAndTranslate")
def scale_and_translate(
    x: Value, size: Value, scale: Value, translation: Value, *, kernel_type: str = "lanczos3", antialias: bool = True
) -> Value:
    """What `tf.image.resize` writes for its other methods, and for antialiasing, which widens the kernel."""
    kernel = choose(_KERNELS, kernel_type, "kernel_type")
    scales, shifts = numbers(scale, "the scale"), numbers(translation, "the translation")

    def weights(axis: int, old: int, new: int) -> np.ndarray:
        step = F32.type(1 / scales[axis])
        at = (np.arange(new, dtype=F32) + 0.5) * step - step * F32.type(shifts[axis])
        distance = np.abs(np.arange(old, dtype=F32)[:, None] + 0.5 - at) * (1 / max(step, 1) if antialias else 1)
        return _normalized(kernel(distance) * ((at >= 0) & (at <= old)))

    return _resample(x, size, weights)


def _windows(
    x: Value, kernel: Sequence[int], strides: Sequence[int], rates: Sequence[int], padding: str, fill: float
) -> list[Value]:
    """For each cell of the kernel, row by row, what it meets at every position of the window."""
    layout = Layout("NHWC")
    steps, rates = layout.strides(strides), layout.spatial(rates, "a rate") or ()
    same = choose({"SAME": True, "VALID": False}, padding, "padding")
    require(x.rank == 4 and min(*kernel, *steps, *rates) > 0 and math.prod(kernel) <= 1 << 16, "bad windows")
    widths, cuts = [], []
    for size, k, step, rate in zip(x.dims()[1:3], kernel, steps, rates, strict=True):
        extent = (k - 1) * rate + 1
        last = (size - (1 if same else extent)) // step * step  # where the last window starts
        total: Any = ops.Binary("max")(last + extent - size, 0) if same else 0
        widths.append((total // 2, total - total // 2))
        cuts.append([(cell * rate, last + (cell * rate + 1)) for cell in range(k)])
    padded = build.pad(x, [(0, 0), *widths], fill=fill)
    bounds = (zip(*cell, strict=True) for cell in itertools.product(*cuts))
    return [ops.Slice((1, 2), steps)(padded, build.vector(*starts), build.vector(*ends)) for starts, ends in bounds]


@translates("ExtractImagePatches")
def patches(x: Value, *, ksizes: Sequence[int], strides: Sequence[int], rates: Sequence[int], padding: str) -> Value:
    kernel = Layout("NHWC").spatial(ksizes, "a window") or ()
    block = kernel[0]
    tiles = tuple(ksizes) == tuple(strides) == (1, block, block, 1) and set(rates) == {1}
    if tiles and all(size and size % block == 0 for size in x.shape[1:3]):  # the patches of a vision transformer
        return nhwc.space_to_depth(x, block)
    return build.concat(_windows(x, kernel, strides, rates, padding, 0), 3)


@translates("Dilation2D")
def dilate(x: Value, w: Value, *, strides: Sequence[int], rates: Sequence[int], padding: str) -> Value:
    """Greyscale dilation: a depthwise convolution with max for sum and plus for times."""
    height, width, channels = w.type.sizes
    lowest = float(np.finfo(F32).min) if x.dtype == F32 else np.iinfo(x.dtype).min // 2
    taps = w.reshape(height * width, channels)
    windows = _windows(x, (height, width), strides, rates, padding, lowest)
    return functools.reduce(ops.Binary("max"), (seen + build.take(taps, i) for i, seen in enumerate(windows)))


@translates("CropAndResize")
def crop_and_resize(
    x: Value, boxes: Value, images: Value, size: Value, *, method: str = "bilinear", extrapolation_value: float = 0
) -> Value:
    """Boxes are (top, left, bottom, right), from 0 at the first cell to 1 at the last."""
    linear = choose({"bilinear": True, "nearest": False}, method, "method")
    require(x.rank == 4 and boxes.rank == 2, "cropping needs images and a list of boxes")
    _, height, width, channels = x.dims()
    pixels = x.astype(F32).reshape(-1, channels)
    rows = _Samples(boxes.slice(1, 0, 1), boxes.slice(1, 2, 3), height, build.take(size, 0), spread=2)
    columns = _Samples(boxes.slice(1, 1, 2), boxes.slice(1, 3, 4), width, build.take(size, 1), spread=1)
    first_rows = (images * height).unsqueeze(1, 2)

    def along(row: Value) -> Value:
        start = (first_rows + row) * width
        return columns.sample(lambda column: lookups.gather(pixels, start + column), linear)

    inside = ops.Binary("and")(rows.inside, columns.inside).unsqueeze(3)
    return ops.Select()(inside, rows.sample(along, linear), extrapolation_value)


class _Samples:
    """Evenly spaced places along one axis of each box, as [boxes, rows, columns] with a size of 1 at `spread`."""

    def __init__(self, start: Value, end: Value, size: int | Value, count: Value, *, spread: int) -> None:
        last = as_value(size - 1).astype(F32)
        step = (end - start) * last / ops.Binary("max")(count - 1, 1).astype(F32)
        first = ops.Select()(ops.Binary("gt")(count, 1), start, (start + end) * 0.5) * last
        at = (first + build.arange(count, F32) * step).unsqueeze(spread)
        self.inside = ops.Binary("and")(ops.Binary("ge")(at, 0), ops.Binary("le")(at, last))
        self._at = ops.Binary("min")(ops.RELU(at), last)

    def sample(self, read: Callable[[Value], Value], linear: bool) -> Value:
        if not linear:
            return read(ops.Unary("floor")(self._at + 0.5).astype(I32))
        below = ops.Unary("floor")(self._at)
        low, high = read(below.astype(I32)), read(ops.Unary("ceil")(self._at).astype(I32))
        return low + (high - low) * (self._at - below).unsqueeze(3)


@translates("AdjustContrastv2")
def adjust_contrast(x: Value, factor: Value) -> Value:
    mean = build.reduce("mean", x, [-3, -2], keepdims=True)
    return (x - mean) * factor + mean


@translates("DepthToSpace")
def depth_to_space(x: Value, *, block_size: int, data_format: str = "NHWC") -> Value:
    layout = Layout(data_format)
    return layout.leave(nhwc.depth_to_space(layout.enter(x), block_size))


@translates("SpaceToDepth")
def space_to_depth(x: Value, *, block_size: int, data_format: str = "NHWC") -> Value:
    layout = Layout(data_format)
    return layout.leave(nhwc.space_to_depth(layout.enter(x), block_size))


translates("SpaceToBatchND")(nhwc.space_to_batch)
translates("BatchToSpaceND")(nhwc.batch_to_space)


@translates("SpaceToBatch")
def space_to_batch(x: Value, paddings: Value, *, block_size: int) -> Value:
    return nhwc.space_to_batch(x, Const([block_size] * 2), paddings)


@translates("BatchToSpace")
def batch_to_space(x: Value, crops: Value, *, block_size: int) -> Value:
    return nhwc.batch_to_space(x, Const([block_size] * 2), crops)
