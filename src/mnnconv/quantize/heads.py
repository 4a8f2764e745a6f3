"""What a model's outputs are, by the ops that make them: embeddings, or the boxes and scores of a detector."""

from __future__ import annotations

from dataclasses import dataclass

from mnnconv.ir import F32, Graph, Value, ancestors, ops
from mnnconv.ir.ops.fixed_nms import FixedSizeNMS
from mnnconv.schema.int8.movement import REARRANGING

_PICKING = (*REARRANGING, ops.Slice, ops.Gather, ops.GatherElements, ops.GatherND)
_SELECTING = (ops.TopK, ops.NonMaxSuppression, FixedSizeNMS)
_SIGMOID = ops.Unary("sigmoid")
#: The numbers in a box.
BOX = 4


def is_embedding(y: Value) -> bool:
    """Whether `y` is normalised features, or is picked or pooled from them with no layer in between."""
    while isinstance(y.op, (*_PICKING, ops.Reduce)) or y.op in (ops.Binary("mul"), ops.Binary("div")):
        if isinstance(y.op, ops.Binary) and _is_norm_of(*y.inputs):
            return True
        y = max(y.inputs, key=_is_features) if isinstance(y.op, ops.Binary) else y.inputs[0]
    if y.op == ops.Unary("tanh") and isinstance(y.inputs[0].op, ops.Dense):  # BERT's pooler
        return is_embedding(y.inputs[0].inputs[0])
    return isinstance(y.op, ops.LayerNorm)


def _is_features(x: Value) -> bool:
    """As opposed to the mask or the constant that they are multiplied by."""
    return any(isinstance(node.op, ops.Dense | ops.Conv) and not node.output.fixed for node in ancestors([x]))


def _is_norm_of(x: Value, factor: Value) -> bool:
    """Whether `factor` comes from the root of a sum over `x`."""
    between = set(ancestors([factor])) - set(ancestors([x]))
    has_root = any(node.op in (ops.Unary("sqrt"), ops.Unary("rsqrt"), ops.Binary("pow")) for node in between)
    return has_root and any(x in node.inputs for node in between)


@dataclass(frozen=True)
class JoinedHead:
    """As in YOLO: along `axis`, one output holds each anchor's box and then `scores` probabilities."""

    output: str
    axis: int
    scores: int


@dataclass(frozen=True)
class SplitHead:
    """As in SSD and DETR: a box for each anchor or query in one output, and its classes' scores in another."""

    boxes: str
    scores: str
    are_logits: bool


@dataclass(frozen=True)
class SelectedHead:
    """After NMS or TopK: an output of boxes, and others with a score or a label for each."""

    boxes: str
    columns: tuple[str, ...]


@dataclass(frozen=True)
class TableHead:
    """After NMS or TopK: rows of (box, score, label), or of (label, score, box) with or without an image's number."""

    output: str


Head = JoinedHead | SplitHead | SelectedHead | TableHead


def detector_head(graph: Graph) -> Head | None:
    outputs = {name: y for name, y in graph.outputs.items() if y.rank and not y.fixed}
    floats = {name: y for name, y in outputs.items() if y.dtype == F32 and y.rank > 1}
    for name, y in floats.items():
        selected = any(isinstance(node.op, _SELECTING) for node in ancestors([y]))
        others = {other: z for other, z in outputs.items() if other != name}
        if y.shape[-1] == BOX:
            columns = tuple(other for other, z in others.items() if z.shape == y.shape[:-1])
            if selected and any(outputs[other].dtype == F32 for other in columns):
                return SelectedHead(name, columns)
            for other, z in others.items():
                if _scores_boxes(z, y):
                    return SplitHead(name, other, are_logits=not _is_probability(z))
        if selected and y.shape[-1] in (BOX + 2, BOX + 3) and not _scores_after_box(y):
            return TableHead(name)
        if y.rank <= 3 and (found := _scores_after_box(y)) and found[0] in y.shape:
            return JoinedHead(name, y.rank - 1 - y.shape[::-1].index(found[0]), found[1])
    return None


def _scores_boxes(scores: Value, boxes: Value) -> bool:
    """Four classes are told from a box by their softmax, or by being logits beside the sigmoid of a DETR's boxes."""
    if scores.dtype != F32 or scores.rank != 3 or scores.shape[:-1] != boxes.shape[:-1] or is_embedding(scores):
        return False
    if scores.shape[-1] != BOX:
        return not isinstance(boxes.op, ops.Softmax)
    return isinstance(scores.op, ops.Softmax) or (boxes.op == _SIGMOID and not _is_probability(scores))


def _is_probability(y: Value) -> bool:
    while isinstance(y.op, _PICKING):
        y = y.inputs[0]
    if isinstance(y.op, ops.Concat):
        return all(map(_is_probability, y.inputs))
    return isinstance(y.op, ops.Softmax) or y.op == _SIGMOID


def _scores_after_box(y: Value) -> tuple[int, int] | None:
    """If `y` is made of a concatenation of a box and probabilities: the length of that, and how many of those."""
    while isinstance(y.op, REARRANGING):
        y = y.inputs[0]
    if not isinstance(y.op, ops.Concat):
        return None
    end = BOX
    offset = 0
    for part in y.inputs:
        size = part.shape[y.op.axis] or 0
        if offset == end and _is_probability(part):
            end += size
        offset += size
    if end > BOX and y.shape[y.op.axis] == offset and not _is_probability(y):
        return offset, end - BOX
    return _scores_after_box(y.inputs[0])  # the levels of a pyramid
