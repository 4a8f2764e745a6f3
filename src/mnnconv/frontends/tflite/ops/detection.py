"""Non-maximum suppression, and the box decoding that ends an SSD model."""

from __future__ import annotations

from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.frontends.recipes import lookups, suppression
from mnnconv.frontends.tflite.storage import folded
from mnnconv.frontends.tflite.table import translates
from mnnconv.ir import F32, Operand, Value, as_value, build, ops
from mnnconv.ir.types import require

_SCALES = ("y_scale", "x_scale", "h_scale", "w_scale")
_REQUIRED = ("max_detections", "num_classes", "nms_score_threshold", "nms_iou_threshold", *_SCALES)
_DEFAULTS = {"max_classes_per_detection": 1, "detections_per_class": 100, "use_regular_nms": False}
# Notes that TensorFlow's converter leaves for itself.
_NOTES = ("_output_quantized", "_support_output_type_float_in_quantized_op", "_output_types", "_output_shapes")


def _just_below(threshold: Operand) -> Value:
    """The next lower float, so that the IR's "score > threshold" acts as "score >= threshold"."""
    x = as_value(threshold).astype(F32)
    return x - (ops.Unary("abs")(x) * 2.0**-23 + 1e-30)


@translates("NON_MAX_SUPPRESSION_V4")
def suppress(boxes: Value, scores: Value, limit: Value, iou: Value, least: Value) -> tuple[Value, Value]:
    kept = suppression.select_boxes(boxes, scores, limit, _just_below(iou), least)
    return suppression.pad_to(kept, limit.reshape()), suppression.count_of(kept)


@translates("NON_MAX_SUPPRESSION_V5")
def suppress_with_scores(
    boxes: Value, scores: Value, limit: Value, iou: Value, least: Value, sigma: Value
) -> tuple[Value, Value, Value]:
    if sigma.items != (0,):
        raise UnsupportedError("soft suppression (a sigma other than 0) is not supported")
    kept, count = suppress(boxes, scores, limit, iou, least)
    return kept, _zeros_after(count, lookups.gather(scores, kept)), count


def _zeros_after(count: Value, x: Value) -> Value:
    real = ops.Binary("lt")(build.arange(x.dim(0)), count)
    return ops.Select()(real.unsqueeze(*range(1, x.rank)), x, 0.0)


def _options(custom: bytes) -> dict[str, Any]:
    """The numbers in a FlexBuffer map. Nothing nested is followed, since a damaged map could contain itself."""
    try:
        entries = flexbuffers.GetRoot(custom).AsMap
        require(len(entries) <= len(custom), "its options are damaged")
        refs = {entries.Keys[i].AsKey: entries.Values[i] for i in range(len(entries))}
        options = {key: ref.Value if ref.IsNumeric or ref.IsBool else None for key, ref in refs.items()}
    except Exception:  # the library's checks include bare assertions
        raise InvalidModelError("its options are damaged") from None
    unknown = options.keys() - {*_REQUIRED, *_DEFAULTS, *_NOTES}
    if unknown:
        raise UnsupportedError(f"option {min(unknown)!r} is not supported")
    options = _DEFAULTS | {key: value for key, value in options.items() if value is not None}
    for key in _REQUIRED:
        require(key in options, f"it lacks the option {key!r}")
    return options


@translates("TFLite_Detection_PostProcess")
def detection_post_process(encodings: Value, scores: Value, anchors: Value, *, custom: bytes) -> list[Value]:
    """Gives boxes, classes, scores and their number, all floats. Rows past that number are zeros."""
    options = _options(custom)
    classes, limit = int(options["num_classes"]), int(options["max_detections"])
    per_box = int(options["max_classes_per_detection"])
    require(encodings.rank == scores.rank == 3 and min(classes, limit, per_box) > 0, "bad boxes, scores or counts")
    require(scores.shape[2] in (classes, classes + 1, None), f"{scores.type} does not hold {classes} classes")
    boxes = _decoded(encodings.squeeze(0), folded(anchors), np.array([options[key] for key in _SCALES], F32))
    scores = scores.squeeze(0).slice(1, -classes)  # without the background, which comes first
    iou, least = float(options["nms_iou_threshold"]), _just_below(options["nms_score_threshold"])
    if options["use_regular_nms"]:
        boxes, scores, labels, count = suppression.best_of_classes(
            boxes.unsqueeze(1),
            scores,
            per_class=int(options["detections_per_class"]),
            total=limit,
            iou=iou,
            least=least,
        )
        rows = [build.pad(x, [(0, limit * (per_box - 1))]) for x in (boxes, labels.astype(F32), scores)]
    else:
        kept = suppression.select_boxes(boxes, build.reduce("max", scores, [1]), limit, iou, least)
        count = suppression.count_of(kept)
        rows = _best_classes(boxes, scores, suppression.pad_to(kept, limit), count, per_box)
    return [*(x.unsqueeze(0) for x in rows), count.astype(F32).unsqueeze(0)]


def _decoded(encodings: Value, anchors: Value, scales: np.ndarray) -> Value:
    """Corners, from anchors (y, x, height, width) and offsets relative to them. Keypoints may follow the offsets."""
    centres, sizes = anchors.slice(1, 0, 2), anchors.slice(1, 2, 4)
    centres = encodings.slice(1, 0, 2) * (sizes / scales[:2]) + centres
    halves = ops.Unary("exp")(encodings.slice(1, 2, 4) / scales[2:]) * (sizes * 0.5)
    return build.concat([centres - halves, centres + halves], 1)


def _best_classes(boxes: Value, scores: Value, kept: Value, count: Value, per_box: int) -> list[Value]:
    """`per_box` rows for each kept box, one for each of its best classes."""
    found = min(per_box, scores.shape[1] or per_box)
    best, labels = ops.TopK(1).apply(lookups.gather(scores, kept), found)
    boxes = ops.Tile()(lookups.gather(boxes, kept).unsqueeze(1), [1, found, 1])
    rows = [
        build.pad(_zeros_after(count, x), [(0, 0), (0, per_box - found)]) for x in (boxes, labels.astype(F32), best)
    ]
    return [x.reshape(-1, *x.dims()[2:]) for x in rows]
