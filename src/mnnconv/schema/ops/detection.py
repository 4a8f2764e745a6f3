"""The detection layers that stock's converter writes. We write the same work as simpler ops, so these are only read."""

from __future__ import annotations

import math

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.ir import F32, ShapeError, Value, as_value, build, ops
from mnnconv.schema import tables as t
from mnnconv.schema.blobs import sized
from mnnconv.schema.rules import Rules, Site

rules = Rules()

_MAX_PRIORS_PER_CELL = 1024


def _listed(vector: np.ndarray | None) -> list[float]:
    return [] if vector is None else vector.tolist()


def _prior_sizes(table: t.PriorBox) -> np.ndarray:
    """The (width, height) of each box of a cell."""
    least, most, given = map(_listed, (table.minSizes, table.maxSizes, table.aspectRatios))
    if len(least) * (2 * len(given) + 2) > _MAX_PRIORS_PER_CELL or not least:
        raise ShapeError("it has no boxes, or too many")
    ratios = [1.0]
    for ratio in given:
        if all(abs(ratio - seen) >= 1e-6 for seen in ratios):
            ratios += [ratio, 1 / ratio] if table.flip else [ratio]
    sizes = []
    for i, side in enumerate(least):
        sizes += [(side, side), *([(math.sqrt(side * most[i]),) * 2] if most else [])]
        sizes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
    return np.array(sizes, F32)


@rules.raises("PriorBox")
def raise_prior_box(site: Site, feature: Value, image: Value | None = None) -> Value:
    table = site.table(t.PriorBox)
    site.gives = "NC4HW4"
    half, centres, extents = _prior_sizes(table) / 2, [], []
    for axis, size, step in ((3, table.imageWidth, table.stepWidth), (2, table.imageHeight, table.stepHeight)):
        extent = as_value(size if size > 0 or image is None else image.dim(axis)).astype(F32)
        stride = float(step) if step > 0 else extent / as_value(feature.dim(axis)).astype(F32)
        centres.append((build.arange(feature.dim(axis), F32) + float(table.offset)) * stride)
        extents.append(extent)
    xs, ys = centres[0].reshape(1, -1, 1, 1), centres[1].reshape(-1, 1, 1, 1)
    points = xs * np.array([1, 0, 1, 0], F32) + ys * np.array([0, 1, 0, 1], F32)
    boxes = ((points + np.concatenate([-half, half], 1)) / build.stack(extents * 2, 0)).reshape(-1, 4)
    boxes = ops.Clip(0.0, 1.0)(boxes) if table.clip else boxes
    return build.stack([boxes, ops.Broadcast()(sized(table.variances, 4), ops.Shape()(boxes))], 0).reshape(1, 2, -1, 1)


def _decoded(centres: Value, sizes: Value, offsets: Value) -> Value:
    """Corners, from boxes given as offsets of their centre and logarithms of their size."""
    centres = offsets.slice(1, 0, 2) * sizes + centres
    half = ops.Unary("exp")(offsets.slice(1, 2, 4)) * sizes * 0.5
    return build.concat([centres - half, centres + half], 1)


@rules.raises("DetectionOutput")
def raise_detection_output(site: Site, locations: Value, confidences: Value, priors: Value, *refining: Value) -> Value:
    """Rows of (label, score, corners), as many as are found. Class 0 is the background."""
    table = site.table(t.DetectionOutput)
    boxes, variances = (build.take(priors.reshape(2, -1, 4), i) for i in (0, 1))
    scores = confidences.reshape(-1, table.classCount).slice(1, 1)
    if refining:
        likely = ops.Binary("ge")(refining[0].reshape(-1, 2).slice(1, 1), float(table.objectnessScore))
        scores = ops.Select()(likely, scores, 0.0)
    for offsets in (*refining[1:2], locations):
        low, high = boxes.slice(1, 0, 2), boxes.slice(1, 2, 4)
        boxes = _decoded((low + high) * 0.5, high - low, offsets.reshape(-1, 4) * variances)
    thresholds = float(table.nmsThresholdold), float(table.confidenceThreshold)
    by_class = scores.transpose((1, 0)).unsqueeze(0)
    kept = ops.NonMaxSuppression()(boxes.unsqueeze(0), by_class, table.keepTopK, *thresholds)
    found = ops.GatherND()(by_class, kept)
    best, order = ops.TopK(0).apply(found, ops.Binary("min")(found.dim(0), table.keepTopK))
    kept = build.take(kept, order)
    labels = (kept.slice(1, 1, 2) + 1).astype(F32)
    return build.concat([labels, best.unsqueeze(1), build.take(boxes, build.take(kept, 2, 1))], 1).unsqueeze(0, 1)


@rules.raises("DetectionPostProcess")
def raise_detection_post_process(site: Site, encodings: Value, scores: Value, anchors: Value) -> list[Value]:
    """Boxes, classes, scores and their count. The rows past the count, which stock leaves unset, are zero."""
    table = site.table(t.DetectionPostProcessParam)
    if table.useRegularNMS or table.maxClassesPerDetection != 1:
        raise UnsupportedError("detection with suppression by class, or with several classes for a box")
    offsets = encodings.squeeze(0).slice(1, 0, 4) / sized(table.centerSizeEncoding, 4)
    boxes = _decoded(anchors.slice(1, 0, 2), anchors.slice(1, 2, 4), offsets)
    scores = scores.squeeze(0).slice(1, -table.numClasses)
    best, labels = build.reduce("max", scores, [1]), ops.ArgReduce(1)(scores).astype(F32)
    limits = table.maxDetections, float(table.iouThreshold), float(table.nmsScoreThreshold)
    kept = build.take(ops.NonMaxSuppression()(boxes.unsqueeze(0), best.unsqueeze(0, 1), *limits), 2, 1)
    count = kept.dim(0)
    rows = [build.pad(build.take(v, kept), [(0, table.maxDetections - count)]) for v in (boxes, labels, best)]
    return [*(v.reshape(1, table.maxDetections, *v.dims()[1:]) for v in rows), count.astype(F32).unsqueeze(0)]
