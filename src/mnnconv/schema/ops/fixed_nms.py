"""Suppression of a fixed size, in the one form that both of stock's APIs run."""

from __future__ import annotations

from mnnconv.ir import I32, Type, Value
from mnnconv.ir.ops.fixed_nms import FixedSizeNMS
from mnnconv.schema.rules import Native, Rules, Target

rules = Rules()


@rules.lowers(FixedSizeNMS)
def lower_fixed_size_nms(op: FixedSizeNMS, out: Target, boxes: Value, scores: Value) -> Value:
    """The Module API gives just the kept positions and the Session API adds -1s, so after filling they agree."""
    native = Native("NonMaxSuppressionV2", None, (Type(I32, (None,)),))
    return op.filled(native(boxes, scores, op.count, op.iou, op.least))
