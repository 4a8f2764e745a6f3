"""SSD's layers. Boxes are (left, top, right, bottom), as fractions of the image."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.caffe.layers.geometry import check_image, fixed_sizes
from mnnconv.frontends.caffe.layers.table import layer
from mnnconv.frontends.recipes.regions import LOWEST
from mnnconv.frontends.recipes.suppression import EMPTY_SCORE
from mnnconv.ir import F32, I32, Const, Value, as_value, build, constant, ops
from mnnconv.ir.limits import check_folded
from mnnconv.ir.ops.fixed_nms import FixedSizeNMS
from mnnconv.ir.types import require

_gather_rows = ops.Gather(0, negative=False)


@layer("PriorBox", reads=["prior_box"])
def prior_box(
    features: Value,
    image: Value | None = None,
    *,
    min_size: Sequence[float],
    max_size: Sequence[float] = (),
    aspect_ratio: Sequence[float] = (),
    flip: bool = True,
    clip: bool = False,
    variance: Sequence[float] = (0.1,),
    img_size: int = 0,
    img_h: int = 0,
    img_w: int = 0,
    step: float = 0.0,
    step_h: float = 0.0,
    step_w: float = 0.0,
    offset: float = 0.5,
) -> Value:
    """[1, 2, 4 * boxes]: the boxes around each cell of `features`, then their variances."""
    check_image(features)
    require(len(variance) in (1, 4), "it needs 1 variance or 4")
    extent = [img_w or img_size, img_h or img_size]
    if not all(extent):
        require(image and image.rank == 4, "it needs the image as its second bottom, or an img_size")
        reference = image or features
        extent = [reference.dim(3), reference.dim(2)]
    width, height = (as_value(size).astype(F32) for size in extent)

    def centres(axis: int, spacing: float, size: Value) -> Value:
        count = features.dim(axis)
        return (build.arange(count, F32) + offset) * (spacing or size / as_value(count).astype(F32))

    xs, ys = (
        centres(3, step_w or step, width).reshape(-1, 1, 1),
        centres(2, step_h or step, height).reshape(-1, 1, 1, 1),
    )
    halves = np.array(_prior_sizes(min_size, max_size, aspect_ratio, flip), F32) / 2
    horizontal = np.array([1, 0, 1, 0], F32)
    boxes = xs * horizontal + ys * (1 - horizontal) + np.concatenate([-halves, halves], axis=1)
    boxes = (boxes / build.stack([width, height] * 2, 0)).reshape(-1, 4)
    variances = ops.Broadcast()(np.array(variance, F32), build.vector(boxes.dim(0), 4))
    y = build.stack([ops.Clip(0.0, 1.0)(boxes) if clip else boxes, variances], 0).reshape(1, 2, -1)
    return Const(constant(y)) if y.fixed else y


def _prior_sizes(
    least: Sequence[float], most: Sequence[float], aspects: Sequence[float], flip: bool
) -> list[tuple[float, float]]:
    """(width, height) in pixels: for each least size its square, the larger square, then the other ratios."""
    require(len(most) in (0, len(least)), "it needs a max_size for each min_size, or none")
    require(min(*least, *most, *aspects, 1) > 0, "its sizes and ratios must be positive")
    ratios = [1.0]
    for aspect in aspects:
        if all(abs(aspect - known) >= 1e-6 for known in ratios):
            ratios += [aspect, 1 / aspect] if flip else [aspect]
    sizes = []
    for i, size in enumerate(least):
        squares = [size, math.sqrt(size * most[i])] if most else [size]
        sizes += [(side, side) for side in squares] + [(size * r**0.5, size / r**0.5) for r in ratios[1:]]
    return sizes


class Coding(enum.Enum):
    CORNER = 1
    CENTER_SIZE = 2
    CORNER_SIZE = 3


@dataclass(frozen=True)
class Suppression:
    nms_threshold: float = 0.3
    top_k: int = -1
    eta: float = 1.0


@layer(
    "DetectionOutput",
    reads=["detection_output"],
    ignores=["save_output_param", "save_file", "visualize", "visualize_threshold"],
)
def detection_output(
    locations: Value,
    confidences: Value,
    priors: Value,
    *anchors: Value,
    num_classes: int,
    share_location: bool = True,
    background_label_id: int = 0,
    nms_param: Suppression | None = None,
    code_type: Coding = Coding.CORNER,
    variance_encoded_in_target: bool = False,
    keep_top_k: int = -1,
    confidence_threshold: float = LOWEST,
    clip: bool = False,
    objectness_score: float = 0.01,
) -> Value:
    """[1, 1, images * keep_top_k, 7]: rows of (image, label, score, box) by image, best first, then zeros.

    That is OpenCV's form of the top. Caffe has the same rows, grouped by label and with no zeros after them.
    RefineDet adds two bottoms: each prior's objectness, and a first correction to it. One further bottom is the image,
    which Caffe only draws on.
    """
    require(num_classes <= 1 << 20, f"there cannot be {num_classes} classes")
    labels = [label for label in range(num_classes) if label != background_label_id]
    require(labels and keep_top_k, "it can keep no detection")
    require(len(anchors) <= 2, "it has too many bottoms")
    (images,) = fixed_sizes(locations, 0)
    boxes, variances = build.split(priors.slice(0, 0, 1).reshape(2, 1, -1, 4), 0, [1, 1])
    (count,) = fixed_sizes(boxes, 2)
    prior_variances = None if variance_encoded_in_target else variances
    scores = confidences.reshape(images, count, num_classes)
    if len(anchors) == 2:
        boxes = _decode(anchors[1].reshape(images, 1, count, 4), boxes, prior_variances, code_type)
        objectness = anchors[0].reshape(images, count, 2).slice(2, 1)
        scores = scores * ops.Binary("ge")(objectness, objectness_score).astype(F32)
    offsets = locations.reshape(images, count, 1 if share_location else num_classes, 4).transpose((0, 2, 1, 3))
    boxes = _decode(offsets if share_location else build.take(offsets, labels, 1), boxes, prior_variances, code_type)
    scores = build.take(scores.transpose((0, 2, 1)), labels, 1)
    table = _suppress(
        ops.Clip(0.0, 1.0)(boxes) if clip else boxes,
        scores,
        labels,
        nms_param or Suppression(),
        confidence_threshold,
        keep_top_k,
    )
    return _best(table, keep_top_k).unsqueeze(0, 1)


def _decode(offsets: Value, priors: Value, variances: Value | None, coding: Coding) -> Value:
    offsets = offsets * variances if variances else offsets
    if coding is Coding.CORNER:
        return priors + offsets
    low, high = build.split(priors, 3, [2, 2])
    sizes = high - low
    if coding is Coding.CORNER_SIZE:
        return priors + offsets * build.concat([sizes, sizes], 3)
    shift, growth = build.split(offsets, 3, [2, 2])
    centres, halves = shift * sizes + (low + high) * 0.5, ops.Unary("exp")(growth) * (sizes * 0.5)
    return build.concat([centres - halves, centres + halves], 3)


def _suppress(boxes: Value, scores: Value, labels: Sequence[int], nms: Suppression, least: float, keep: int) -> Value:
    """From boxes [images, 1 or labels, n, 4] and scores [images, labels, n], the rows [images, slots, 7] that survive.

    Every label has the same number of slots, best first, and an empty slot scores `EMPTY_SCORE`. No size depends on the
    data, and each suppression is of one class, since stock's Session API can run only that.
    """
    if nms.eta != 1:
        raise UnsupportedError("adaptive suppression (an eta below 1) is not supported")
    images, classes, count = scores.type.sizes
    require(0 <= nms.nms_threshold <= 1, "nms_threshold must be from 0 to 1")
    require(nms.top_k, "top_k cannot be 0")
    top = count if nms.top_k < 0 else min(nms.top_k, count)
    slots = top if keep < 0 else min(keep, top)
    check_folded(images * classes * count)
    scores, places = ops.TopK(2).apply(scores, top)
    places = places + count * np.arange(math.prod(boxes.type.sizes[:2]), dtype=I32).reshape(images, -1, 1)
    boxes = _gather_rows(boxes.reshape(-1, 4), places.reshape(-1, top))
    low, high = build.split(boxes, 2, [2, 2])
    valid_boxes = build.concat([low, ops.Binary("max")(low, high)], 2)  # a box that is inside out overlaps nothing
    # Ranks stand in for the scores, so that equal scores keep their order.
    ranks = ops.Binary("gt")(scores, least).astype(F32).reshape(-1, top) * np.arange(top, 0, -1, dtype=F32)
    suppress = FixedSizeNMS(slots, nms.nms_threshold, 0.0)
    kept = [suppress(_gather_rows(valid_boxes, i), _gather_rows(ranks, i)) for i in range(images * classes)]
    chosen = build.stack(kept, 0)
    places = ops.Binary("max")(chosen, 0) + top * np.arange(len(kept), dtype=I32)[:, None]
    scores = ops.Select()(ops.Binary("ge")(chosen, 0), _gather_rows(scores.reshape(-1), places), EMPTY_SCORE)
    images_and_labels = np.array([[(image, label)] * slots for image in range(images) for label in labels], F32)
    rows = build.concat([Const(images_and_labels), scores.unsqueeze(2), _gather_rows(boxes.reshape(-1, 4), places)], 2)
    return rows.reshape(images, -1, 7)


def _best(table: Value, keep: int) -> Value:
    """Each image's `keep` best rows, with the empty ones turned to zeros and moved to the very end."""
    images, slots, _ = table.type.sizes
    count = slots if keep < 0 else min(keep, slots)
    scores, places = ops.TopK(1).apply(build.take(table, 2, axis=2), count)
    filled = ops.Binary("gt")(scores, EMPTY_SCORE).reshape(-1)
    places = (places + slots * np.arange(images, dtype=I32)[:, None]).reshape(-1)
    places = ops.Select()(filled, places, images * slots)
    if images > 1:
        _, order = ops.TopK(0).apply(filled.astype(F32) * np.arange(images * count, 0, -1, dtype=F32), images * count)
        places = _gather_rows(places, order)
    rows = _gather_rows(build.pad(table.reshape(-1, 7), [(0, 1)]), places)
    return build.pad(rows, [(0, images * max(keep - count, 0))])
