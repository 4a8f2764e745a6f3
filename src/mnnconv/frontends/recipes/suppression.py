"""TensorFlow's forms of non-maximum suppression."""

from __future__ import annotations

import numpy as np

from mnnconv.ir import I32, Operand, Value, as_value, build, ops
from mnnconv.ir.types import require

#: The score of a slot that holds no box. Stock's TopK on Vulkan loses values below -1e38.
EMPTY_SCORE = -1e37


def _scalars(limit: Operand, iou: Operand, least: Operand) -> list[Value]:
    return [as_value(limit).astype(I32).reshape(), as_value(iou).reshape(), as_value(least).reshape()]


def select_boxes(boxes: Value, scores: Value, limit: Operand, iou: Operand, least: Operand = -np.inf) -> Value:
    """The positions of the kept boxes among boxes [n,4] with scores [n], best first."""
    rows = ops.NonMaxSuppression()(boxes.unsqueeze(0), scores.unsqueeze(0, 1), *_scalars(limit, iou, least))
    return build.take(rows, 2, axis=1)


def count_of(x: Value) -> Value:
    """The length of the first axis, as an int32 scalar."""
    return as_value(x.dim(0))


def pad_to(x: Value, length: int | Value) -> Value:
    """`x` followed by zeros along its first axis, with `length` entries in all."""
    rest = x.dims()[1:]
    padded = build.concat([x, build.full([length, *rest], 0, x.dtype)], 0).slice(0, 0, length)
    return padded.reshape(length, *rest)  # which makes a known length part of the type


def best_of_classes(
    boxes: Value, scores: Value, *, per_class: Operand, total: int | Value, iou: Operand, least: Operand
) -> tuple[Value, Value, Value, Value]:
    """Suppresses within each class, then keeps the `total` best detections of one image.

    Boxes are [n, 1 or C, 4] and scores [n, C]. Gives boxes [total,4], scores and int32 classes, each filled up
    with zeros, and the number of real ones.
    """
    require(boxes.rank == 3 and scores.rank == 2, "bad boxes or scores")
    if boxes.shape[1] is None:
        boxes = ops.Broadcast()(boxes, build.vector(1, scores.dim(1), 1))
    shared = boxes.shape[1] == 1  # otherwise each class passes for an image of its own
    boxes, scores = boxes.transpose((1, 0, 2)), scores.transpose((1, 0)).unsqueeze(0 if shared else 1)
    rows = ops.NonMaxSuppression()(boxes, scores, *_scalars(per_class, iou, least))
    count = ops.Binary("min")(count_of(rows), total)
    # Fillers keep every tensor from here on at a known size, even when nothing was found.
    found = build.concat([ops.GatherND()(scores, rows), build.full([total], EMPTY_SCORE)], 0)
    best, order = ops.TopK(0).apply(found, total)
    rows = build.take(build.concat([rows, build.full([total, 3], 0, I32)], 0), order)
    real = ops.Binary("lt")(build.arange(total), count)
    chosen = ops.GatherND()(boxes, build.take(rows, [0, 2], axis=1))
    classes = build.take(rows, 1 if shared else 0, axis=1)
    return ops.Select()(real.unsqueeze(1), chosen, 0.0), ops.Select()(real, best, 0.0), classes, count
