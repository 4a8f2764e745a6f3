"""Layers without bottoms. Those that feed the net give values with no node, whose shapes the user may override."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.caffe.layers.table import Shape, layer
from mnnconv.frontends.caffe.net import DATA_LAYERS
from mnnconv.frontends.caffe.prototxt import field
from mnnconv.frontends.caffe.weights import Blobs
from mnnconv.frontends.recipes import random
from mnnconv.ir import F32, Const, Dim, Type, Value, build
from mnnconv.ir.limits import check_folded
from mnnconv.ir.types import require

log = logging.getLogger(__name__)


def _placeholder(dims: Sequence[Dim]) -> Value:
    return Value(Type(F32, tuple(n if n and n > 0 else None for n in dims)))


def _each(items: Sequence, tops: int, what: str) -> Sequence:
    require(len(items) in (1, tops), f"it has {len(items)} {what} for {tops} tops")
    return items if len(items) == tops else [items[0]] * tops


@layer("Input", reads=["input"])
def input_(*, tops: int, shape: Sequence[Shape] = (Shape((0, 0, 0, 0)),)) -> list[Value]:
    return [_placeholder(each.dim) for each in _each(shape, tops, "shapes")]


@layer(
    *DATA_LAYERS,
    reads=["data", "annotated_data", "hdf5_data", "image_data", "memory_data", "window_data", "transform"],
    # Where the samples come from, and how they are drawn and varied.
    ignores=[
        "source", "backend", "root_folder", "batch_size", "prefetch", "cache_images", "rand_skip", "shuffle", "mirror",
        "is_color", "force_color", "force_gray", "force_encoded_color", "fg_threshold", "bg_threshold", "fg_fraction",
        "context_pad", "crop_mode", "batch_sampler", "label_map_file", "anno_type", "distort_param", "expand_param",
        "noise_param", "emit_constraint",
    ],
)  # fmt: skip
def data(
    *,
    tops: int,
    channels: int = 0,
    height: int = 0,
    width: int = 0,
    new_height: int = 0,
    new_width: int = 0,
    crop_size: int = 0,
    resize_param: dict | None = None,
    scale: float = 1.0,
    mean_value: Sequence[float] = (),
    mean_file: str = "",
) -> list[Value]:
    """One sample as the data layer would hand it on, then its labels."""
    steps = [f"subtract the mean {mean_file or list(mean_value)}"] if mean_file or mean_value else []
    if scale != 1:
        steps.append(f"multiply by {scale:g}")
    if steps:
        log.warning("the data layer's transform is not part of the model: %s before feeding it", ", then ".join(steps))
    height = crop_size or field(resize_param or {}, "height", int) or new_height or height
    width = crop_size or field(resize_param or {}, "width", int) or new_width or width
    return [_placeholder((1, channels, height, width)), *(_placeholder((1,)) for _ in range(tops - 1))]


@layer("DummyData", reads=["dummy_data"])
def dummy_data(
    *,
    tops: int,
    fed: bool,
    data_filler: Sequence[dict] = ({},),
    shape: Sequence[Shape] = (),
    num: Sequence[int] = (),
    channels: Sequence[int] = (),
    height: Sequence[int] = (),
    width: Sequence[int] = (),
) -> list[Value]:
    """Constants or random numbers; but in a net with no other input it stands for one."""
    if not shape:
        sizes = (_each(each, tops, "sizes on an axis") for each in (num, channels, height, width))
        shape = [Shape(dims) for dims in zip(*sizes, strict=True)]
    shapes, fillers = _each(shape, tops, "shapes"), _each(data_filler, tops, "fillers")
    if fed:
        return [_placeholder(each.dim) for each in shapes]
    return [_filled(each.dim, filler) for each, filler in zip(shapes, fillers, strict=True)]


def _filled(dims: Sequence[int], filler: dict) -> Value:
    kind, shape = field(filler, "type", str, "constant"), build.vector(*dims)
    if kind == "uniform":
        return random.uniform(shape, field(filler, "min", float, 0.0), field(filler, "max", float, 1.0))
    if kind == "gaussian" and field(filler, "sparse", int, -1) < 0:
        return random.normal(shape, field(filler, "mean", float, 0.0), field(filler, "std", float, 1.0))
    if kind != "constant":
        raise UnsupportedError("only constant, uniform and dense gaussian fillers are supported")
    return build.full(dims, field(filler, "value", float, 0.0))


@layer("Parameter", reads=["parameter"])
def parameter(*, blobs: Blobs, shape: Shape) -> Value:
    return Const(blobs.take(*shape.dim))


@layer("ContinuationIndicator", reads=["continuation_indicator"])
def continuation_indicator(*, time_step: int, batch_size: int) -> Value:
    """The markers that tell a recurrent layer that every sequence starts at the first step."""
    check_folded(time_step)
    return build.full((time_step, batch_size), 1) * (np.arange(time_step) > 0).astype(F32)[:, None]
