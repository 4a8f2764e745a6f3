"""When the loss of a smaller model is severe: the one rule for weight compression and for int8.

The loss is the relative L2 error of the worst part of the outputs, as `metrics.meter` measures it. Probabilities and
labels are judged by the logits behind them, whose error shows in every sample and not only in close calls.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from mnnconv.ir import F32, Value, ops
from mnnconv.quantize.report import OutputReport, Survival
from mnnconv.schema.int8.movement import REARRANGING

#: 10.5 dB. With this error in their logits, ImageNet classifiers change their answer for about one image in three.
SEVERE_ERROR = 0.3
#: A sigmoid makes a small error in a very negative logit a large one in the score. Beyond this, the output is lost.
LOST_ERROR = 0.5
#: A detector that finds this many objects is judged by them: the boxes of what it does not find may be anywhere.
ENOUGH_DETECTIONS = 10
# As for classifiers, one changed answer in three is severe.
_LEAST_SURVIVAL = 2 / 3

# A dense layer with this many outputs, at the end of a model, scores classes or tokens.
_MANY_CLASSES = 64
# A logit of this magnitude is a mask, and says nothing of the weights.
_MASKED = 1e4
_SIGMOID = ops.Unary("sigmoid")


def severe_loss(judged: Iterable[OutputReport], limit: float = SEVERE_ERROR) -> str:
    """What is wrong, if the loss is severe; otherwise empty. The reports are those of `judged_tensors`."""
    worst = max(judged, key=lambda report: report.rel_l2, default=None)
    if worst is None or worst.rel_l2 <= limit:
        return ""
    return f"severe loss: the error of {worst.subject} is {worst.rel_l2:.0%}, above {limit:.0%}"


def lost_output(outputs: Iterable[OutputReport]) -> str:
    """What is wrong, if an output or a part of one is lost, whatever the error of its logits; otherwise empty."""
    return severe_loss(outputs, LOST_ERROR)


def lost_detections(detections: Survival) -> str:
    """What is wrong, if too many detections vanish or appear; otherwise empty."""
    found, kept, added = detections.found, detections.kept, detections.added
    if kept >= _LEAST_SURVIVAL * max(found, kept + added):
        return ""
    return f"severe loss: {kept} of {found} detections survive, and {added} are new"


def judged_tensors(results: Mapping[str, Value]) -> dict[str, Value]:
    """The float tensors whose error decides, to be made outputs of the graph and measured.

    A result that is judged as it is keeps its name. For probabilities, labels and masks the scores behind them stand
    in, under a name such as "logits of y".
    """
    judged: dict[str, Value] = {}
    seen: set[Value] = set()
    for name, result in results.items():
        for y, kind, class_axis in _behind(result, seen):
            label = name if y is result and class_axis is None else f"{kind} of {name}"
            while label in judged or (label != name and label in results):
                label += "+"
            judged[label] = y if class_axis is None else _centred(y, class_axis)
    return judged


def has_sigmoid(result: Value) -> bool:
    """Whether a result holds scores from a sigmoid, whose logits can hide their loss."""
    return any(kind == "logits" and class_axis is None for _, kind, class_axis in _behind(result, set()))


def _behind(result: Value, seen: set[Value]) -> Iterator[tuple[Value, str, int | None]]:
    """Each tensor, what it is to `result`, and the axis of its classes if it has one."""
    pending: list[tuple[Value, str, int | None]] = [(result, "", None)]
    while pending:
        y, kind, class_axis = pending.pop()
        inner = _before_rearranging(y)
        if y in seen or y.fixed or isinstance(inner.op, ops.Shape):
            continue
        seen.add(y)
        if isinstance(inner.op, ops.Softmax | ops.ArgReduce):
            pending.append((inner.inputs[0], "logits", inner.op.axis))
        elif inner.op == _SIGMOID:
            pending.append((inner.inputs[0], "logits", None))
        elif y.dtype != F32 or _joins_probabilities(inner):
            pending += [(x, "values", None) for x in reversed(inner.inputs)]
        elif not kind and isinstance(inner.op, ops.Dense) and inner.dim(-1) >= _MANY_CLASSES:
            yield inner, "scores", inner.rank - 1
        else:
            yield y, kind, class_axis


def _centred(logits: Value, axis: int) -> Value:
    """Without the offset that a row of logits shares, which changes no answer and would hide the error."""
    unmasked = ops.Select()(ops.Binary("lt")(ops.Unary("abs")(logits), _MASKED), logits, 0.0)
    return unmasked - ops.Reduce("mean", (axis,), keepdims=True)(unmasked)


def _before_rearranging(y: Value) -> Value:
    while isinstance(y.op, REARRANGING):
        y = y.inputs[0]
    return y


def _joins_probabilities(y: Value) -> bool:
    """As a detector's head joins its scores to its boxes."""
    parts = map(_before_rearranging, y.inputs if isinstance(y.op, ops.Concat) else ())
    return any(part.op == _SIGMOID or isinstance(part.op, ops.Softmax) for part in parts)
