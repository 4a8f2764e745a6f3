"""Functions of logits."""

from __future__ import annotations

from mnnconv.ir import Value, build, ops


def log_softmax(x: Value, axis: int = -1) -> Value:
    """Not log(softmax(x)), which is -inf wherever the softmax underflows."""
    shifted = x - build.reduce("max", x, [axis], keepdims=True)
    return shifted - ops.Unary("log")(build.reduce("sum", ops.Unary("exp")(shifted), [axis], keepdims=True))
