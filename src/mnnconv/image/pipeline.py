"""Geometry, colour and normalisation as one call of the sampling kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mnnconv.errors import UsageError
from mnnconv.image import colours, geometry
from mnnconv.image.colours import FORMATS, subsampled
from mnnconv.kernels import _cpu, calls

_SOURCE, _RESULT = 1, 2  # the buffers of a run, after its scratch
_WIDEST_VECTOR = 16
_WORD = 4  # bytes that the kernel loads at once
_ONE_THREAD, _NO_SCRATCH = _cpu.Pool(1), np.zeros(1, np.uint8)


def transform(
    pixels: np.ndarray,
    *,
    source: str = "rgb",
    target: str | None = None,
    size: tuple[int, int] | None = None,
    crop: tuple[int, int, int, int] | None = None,
    warp: ArrayLike | None = None,
    filter: str = "bilinear",
    mean: float | Sequence[float] = 0.0,
    scale: float | Sequence[float] = 1.0,
    layout: str = "nchw",
    dtype: DTypeLike = np.float32,
) -> np.ndarray:
    """Crop, resize or warp uint8 `pixels`, convert their colours, and give `(pixel - mean) * scale` as a batch of one.

    `source` and `target` are "rgb", "bgr", "rgba", "bgra", "grey", "nv12" or "nv21"; the target is the source's
    format by default, and "rgb" for the last two. Those are [height * 3 / 2, width] arrays, also as results.
    `crop` is (left, top, width, height), and `size` the result's (height, width). `warp` is a 2x3 matrix that takes
    (x, y, 1) to the result, in place of resizing; what it does not cover is black. `filter` is "bilinear" or
    "nearest". `mean` and `scale` are one number, or one for each channel of the target. `layout` is "nchw" or
    "nhwc", and `dtype` float32 or uint8.
    """
    pixels = np.ascontiguousarray(pixels)
    if pixels.dtype != np.uint8:
        raise UsageError(f"pixels must be uint8, not {pixels.dtype}")
    source = _choice("source", source, FORMATS)
    spec = _Transform(
        shape=pixels.shape,
        source=source,
        target=_choice("target", target or ("rgb" if subsampled(source) else source), FORMATS),
        bilinear=_choice("filter", filter, ("bilinear", "nearest")) == "bilinear",
        planar=_choice("layout", layout, ("nchw", "nhwc")) == "nchw",
        dtype=_choice("dtype", np.dtype(dtype).type.__name__, ("float32", "uint8")),
        size=_numbers(size),
        crop=_numbers(crop),
        warp=_numbers(warp),
        mean=_numbers(mean),
        scale=_numbers(scale),
    )
    commands, shape = _compile(spec, calls.chosen_isa("image"))
    result = np.empty(shape, dtype)
    commands.run(_ONE_THREAD, [_NO_SCRATCH, pixels if pixels.size >= _WORD else np.resize(pixels, _WORD), result])
    return result


def _choice(option: str, value: str, choices: Collection[str]) -> str:
    chosen = str(value).lower().replace("gray", "grey")
    if chosen not in choices:
        raise UsageError(f"{option} must be one of {', '.join(choices)}, not {value!r}")
    return chosen


def _numbers(value: Any) -> tuple[Any, ...]:
    return () if value is None else tuple(np.ravel(value).tolist())


@dataclass(frozen=True)
class _Transform:
    """The arguments of `transform` in a form that can key a cache. An empty tuple is an absent option."""

    shape: tuple[int, ...]
    source: str
    target: str
    bilinear: bool
    planar: bool
    dtype: str
    size: tuple[int, ...]
    crop: tuple[int, ...]
    warp: tuple[float, ...]
    mean: tuple[float, ...]
    scale: tuple[float, ...]

    def frame(self) -> tuple[int, int, int]:
        """The source's height, width, and bytes from one pixel to the next."""
        pixel = 1 if subsampled(self.source) else len(FORMATS[self.source])
        rows, width, depth = (*self.shape, 1, 1)[:3]
        fits = len(self.shape) in (2, 3) and depth == pixel and 0 < math.prod(self.shape) < 2**31
        if not fits or (subsampled(self.source) and (rows % 3 or width % 2)):
            raise UsageError(f"an array of shape {list(self.shape)} is no {self.source} image")
        return rows * 2 // 3 if subsampled(self.source) else rows, width, pixel

    def box(self) -> geometry.Box:
        height, width, _ = self.frame()
        if not self.crop:
            return geometry.Box(0, 0, width, height)
        if len(self.crop) == 4 and all(isinstance(n, int) and n >= 0 for n in self.crop):
            box = geometry.Box(*self.crop)
            if 0 < box.width <= width - box.left and 0 < box.height <= height - box.top:
                return box
        raise UsageError(f"crop {self.crop} is not a (left, top, width, height) inside the {width}x{height} image")

    def positions(self, box: geometry.Box) -> geometry.Positions:
        size = self.size or (box.height, box.width)
        if len(size) != 2 or not all(isinstance(n, int) and n > 0 for n in size):
            raise UsageError(f"size must be a positive (height, width), not {size}")
        if not self.warp:
            return geometry.resized(box, size[0], size[1], self.bilinear)
        if len(self.warp) != 6:
            raise UsageError("warp must be a 2x3 matrix")
        return geometry.warped(box, size[0], size[1], self.bilinear, np.reshape(self.warp, (2, 3)))

    def normalized(self, mix: np.ndarray) -> np.ndarray:
        """The colour conversion `mix`, followed by the mean and the scale."""
        if not {len(self.mean), len(self.scale)} <= {1, len(mix)}:
            raise UsageError(f"mean and scale need one number each, or {len(mix)} for {self.target}")
        mix[:, 4] -= self.mean
        return mix * np.reshape(self.scale, (-1, 1))


@functools.lru_cache(maxsize=32)
def _compile(spec: _Transform, isa: str) -> tuple[_cpu.Commands, tuple[int, ...]]:
    """The commands for a transform, and the shape of their result."""
    source_height, source_width, pixel_bytes = spec.frame()
    box = spec.box()
    positions = spec.positions(box)
    encoding, mix = colours.conversion(spec.source, spec.target)
    mix = spec.normalized(mix)
    height, width = positions.rows.shape[1], positions.columns.shape[1]
    black = (16 if subsampled(spec.target) else 0, 128, 128)  # as Y, U and V
    reading = {
        "source": _SOURCE,
        "bytes": max(math.prod(spec.shape), _WORD),
        "stride": source_width * pixel_bytes,
        "pixel": pixel_bytes,
        "chroma": source_height * source_width,
        "encoding": encoding,
        "border": black if encoding == "planes" else None,
        "left": box.left,
        "top": box.top,
        "right": box.left + box.width,
        "bottom": box.top + box.height,
    }
    call = functools.partial(_call, calls.load(f"image_{isa}")["sample"], reading, np.dtype(spec.dtype))
    if not subsampled(spec.target):
        shape = (1, len(mix), height, width) if spec.planar else (1, height, width, len(mix))
        return _cpu.Commands([call(positions, mix, spec.planar)]), shape
    if height % 2 or width % 2:
        raise UsageError(f"{spec.target} needs an even height and width")
    corners = positions._replace(columns=positions.columns[:, ::2], rows=positions.rows[:, ::2])
    luma = call(positions, mix[:1], planar=False)
    chroma = call(corners, mix[1:], planar=False, start=height * width)
    return _cpu.Commands([luma, chroma]), (height * 3 // 2, width)


def _call(
    kernel: calls.Kernel,
    reading: dict[str, Any],
    dtype: np.dtype,
    positions: geometry.Positions,
    mix: np.ndarray,
    planar: bool,
    start: int = 0,
) -> calls.Call:
    """Writes `mix`'s channels at `positions`, from element `start` of the result on."""
    height, width = positions.rows.shape[1], positions.columns.shape[1]
    columns, rows = (np.pad(table, [(0, 0), (0, _WIDEST_VECTOR)]).copy() for table in positions[:2])
    writing = {
        "column_x": columns[0],
        "column_y": columns[1],
        "row_x": rows[0],
        "row_y": rows[1],
        "precision": positions.precision,
        "channels": len(mix),
        "width": width,
        "mix": mix[:, :4].ravel().tolist(),
        "offset": mix[:, 4].tolist(),
        "levels" if dtype == np.uint8 else "floats": _RESULT,
        "channel_step": height * width if planar else 1,
        "pixel_step": 1 if planar else len(mix),
    }
    arguments, targets = kernel.encode(reading | writing)
    pointers = [(at, target, start * dtype.itemsize if target is _RESULT else 0) for at, target in targets]
    return calls.Call(kernel, arguments, pointers, items=height, tasks=1, scratch_offset=0, scratch_bytes=0)
