"""Non-maximum suppression."""

from __future__ import annotations

import math

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.recipes import lookups, suppression
from mnnconv.frontends.tensorflow.table import number, translates
from mnnconv.ir import F32, Const, Value, build, loop, ops


@translates("NonMaxSuppression")
def suppress_by_attribute(boxes: Value, scores: Value, limit: Value, *, iou_threshold: float = 0.5) -> Value:
    return suppression.select_boxes(boxes, scores, limit, iou_threshold)


@translates("NonMaxSuppressionV2", "NonMaxSuppressionV3")
def suppress(boxes: Value, scores: Value, limit: Value, iou: Value, least: Value | None = None) -> Value:
    return suppression.select_boxes(boxes, scores, limit, iou, least or -math.inf)


@translates("NonMaxSuppressionV4")
def suppress_and_count(
    boxes: Value, scores: Value, limit: Value, iou: Value, least: Value, *, pad_to_max_output_size: bool = False
) -> tuple[Value, Value]:
    kept = suppress(boxes, scores, limit, iou, least)
    return suppression.pad_to(kept, limit) if pad_to_max_output_size else kept, suppression.count_of(kept)


@translates("NonMaxSuppressionV5")
def suppress_with_scores(
    boxes: Value,
    scores: Value,
    limit: Value,
    iou: Value,
    least: Value,
    sigma: Value,
    *,
    pad_to_max_output_size: bool = False,
) -> list[Value]:
    if number(sigma, "soft_nms_sigma") != 0:
        raise UnsupportedError("soft suppression (soft_nms_sigma above 0)")
    kept = suppress(boxes, scores, limit, iou, least)
    results = [kept, lookups.gather(scores, kept)]
    return [
        *(suppression.pad_to(x, limit) if pad_to_max_output_size else x for x in results),
        suppression.count_of(kept),
    ]


@translates("CombinedNonMaxSuppression")
def suppress_in_classes(
    boxes: Value,
    scores: Value,
    per_class: Value,
    total: Value,
    iou: Value,
    least: Value,
    *,
    pad_per_class: bool = False,
    clip_boxes: bool = True,
) -> list[Value]:
    """Boxes are [batch, n, 1 or classes, 4] and scores [batch, n, classes]."""
    if pad_per_class:
        total = ops.Binary("min")(total, per_class * scores.dim(2))

    def of_image(i: Value) -> list[Value]:
        found, best, classes, count = suppression.best_of_classes(
            lookups.gather(boxes, i), lookups.gather(scores, i), per_class=per_class, total=total, iou=iou, least=least
        )
        return [ops.Clip(0, 1)(found) if clip_boxes else found, best, classes.astype(F32), count]

    batch = boxes.dim(0)
    if isinstance(batch, Value):
        return list(loop(batch, True, [], lambda i: (True, [], of_image(i))))
    return [build.stack(parts, 0) for parts in zip(*(of_image(Const(i)) for i in range(batch)), strict=True)]
