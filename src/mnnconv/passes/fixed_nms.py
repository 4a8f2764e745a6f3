"""Recognises non-maximum suppression with a fixed output size, so that the ops after it have static shapes."""

from __future__ import annotations

import numpy as np

from mnnconv.ir import Const, Node, Value, named, ops
from mnnconv.ir.ops.fixed_nms import FixedSizeNMS
from mnnconv.passes.driver import rule


@rule(ops.Gather)
def fuse_fixed_size_nms(node: Node) -> Value | None:
    """The reverse of `FixedSizeNMS.expand`: the first `count` of the kept positions followed by -1s."""
    match node.inputs:
        case [Value(op=ops.Concat(), inputs=[kept, Const(fill)]), Const(first)] if kept.rank == 1:
            if not (fill == -1).all() or not np.array_equal(first, np.arange(fill.size)):
                return None
        case _:
            return None
    match kept.op, kept.inputs:
        case ops.Gather(axis=1), [Value(node=Node(op=ops.NonMaxSuppression(), name=name)) as rows, Const(column)]:
            boxes, scores, *scalars = rows.inputs
            count, iou, least = (x.items[0] for x in scalars)
            known = None not in (iou, least, *boxes.shape, *scores.shape)
            if known and column == 2 and count == fill.size and scores.shape[:2] == (1, 1):
                with named(name):
                    return FixedSizeNMS(count, iou, least)(boxes.squeeze(0), scores.squeeze(0, 1))
    return None
