"""Non-maximum suppression."""

from __future__ import annotations

import math

from mnnconv.ir import Const, Value, build, ops
from mnnconv.schema.ops.arithmetic import saturated
from mnnconv.schema.rules import Rules, Site, Target

rules = Rules()


@rules.lowers(ops.NonMaxSuppression)
def lower_nms(op: ops.NonMaxSuppression, out: Target, boxes: Value, scores: Value, limit: Value, *rest: Value) -> Value:
    return out("NonMaxSuppressionV2", None, boxes, scores, ops.Binary("max")(saturated("min", limit), 0), *rest)


@rules.raises("NonMaxSuppressionV2")
def raise_nms(site: Site, boxes: Value, scores: Value, *given: Value) -> Value:
    scalars = [x.reshape() for x in (*given, *[Const(0.0), Const(-math.inf)][len(given) - 1 :])]
    if scores.rank > 1:
        return ops.NonMaxSuppression()(boxes, scores, *scalars)
    return build.take(ops.NonMaxSuppression()(boxes.unsqueeze(0), scores.unsqueeze(0, 1), *scalars), 2, axis=1)
