"""Embeddings and detectors are recognised by their ops, and a detector is judged by what it finds."""

import numpy as np
import pytest

from mnnconv.ir import build, ops
from mnnconv.quantize.detections import SurvivalMeter
from mnnconv.quantize.heads import JoinedHead, SelectedHead, SplitHead, TableHead, detector_head, is_embedding
from mnnconv.quantize.quantizer import quantize
from mnnconv.quantize.report import Survival
from mnnconv.quantize.settings import Quantization
from mnnconv.quantize.severity import lost_detections
from tests.quantize.test_quantizer import dense, graph_of, layer, modes
from tests.support import randn

SIGMOID, NORM = ops.Unary("sigmoid"), ops.LayerNorm(2, 1e-5)


def unit_length(x):
    return x / ops.Binary("max")(ops.Unary("sqrt")(ops.Reduce("sum", (2,), keepdims=True)(x * x)), 1e-12)


@pytest.mark.parametrize(
    ("head", "embeds"),
    [
        (NORM, True),
        (lambda x: build.take(NORM(x), 0, axis=1), True),
        (lambda x: build.reduce("sum", NORM(x) * randn(1, 5, 1), [1]) / 5.0, True),
        (lambda x: ops.Unary("tanh")(dense("pooler", NORM(x), 8)), True),
        (unit_length, True),
        (lambda x: dense("classes", NORM(x), 8) * 3.0, False),
        (lambda x: ops.Softmax(2)(NORM(x)), False),
        (lambda x: x * SIGMOID(x), False),
    ],
)
def test_embeddings(head, embeds):
    assert is_embedding(graph_of(lambda x: head(dense("a", x, 8)), (1, 5, 8)).outputs["y"]) == embeds


def yolo(x):
    """Each side of a box is the mean of a distribution over 4 lengths."""
    x = layer("neck", layer("stem", x), 16)
    bins = ops.Softmax(1)(layer("sides", x, 16, 1, act=None).reshape(1, 4, 4, 64))
    sides = layer("mean", bins, 1, 1, act=None, w=np.float32([1, 2, 3, 4]).reshape(1, 4, 1, 1), bias=[0])
    near, far = build.split(sides.reshape(1, 4, 64), 1, [2, 2])
    centres = 8 * np.indices((8, 8), np.float32).reshape(1, 2, 64) + 8
    scores = SIGMOID(layer("classes", x, 3, 1, act=None, bias=[0] * 3).reshape(1, 3, 64))
    return build.concat([(far - near) / 2.0 + centres, near + far, scores], 1)


def yolo_with_objectness(x):
    centres, sizes, scores = build.split(SIGMOID(dense("a", x, 8)), 2, [2, 2, 4])
    level = build.concat([centres * 8.0, sizes * sizes, scores], 2)
    return build.concat([level, level.slice(1, 0, 2)], 1)


def selected(x):
    scores, best = ops.TopK(axis=0).apply(SIGMOID(dense("a", x, 1)).reshape(-1), 3)
    return build.take(dense("b", x, 4).reshape(-1, 4), best), scores, best


def table(x):
    boxes, scores, labels = selected(x)
    return build.concat([boxes, scores.unsqueeze(1), labels.astype(scores.dtype).unsqueeze(1)], 1)


@pytest.mark.parametrize(
    ("model", "head"),
    [
        (yolo_with_objectness, JoinedHead("y", 2, 4)),
        (lambda x: {"a": dense("a", x, 7), "b": SIGMOID(dense("b", x, 4))}, SplitHead("b", "a", are_logits=True)),
        (lambda x: {"a": dense("a", x, 4), "b": ops.Softmax(2)(x)}, SplitHead("a", "b", are_logits=False)),
        (lambda x: dict(zip("abc", selected(x), strict=True)), SelectedHead("a", ("b", "c"))),
        (table, TableHead("y")),
        (lambda x: {"a": dense("a", x, 4), "b": SIGMOID(dense("b", x, 4))}, SplitHead("b", "a", are_logits=True)),
        (lambda x: {"tags": dense("a", x, 4), "states": NORM(x)}, None),
        (lambda x: dense("a", x, 4), None),
        (lambda x: ops.Softmax(2)(dense("a", x, 6)), None),
    ],
    ids=["yolov5", "detr", "ssd", "selected", "table", "four classes", "tagger", "four numbers", "classifier"],
)
def test_detector_heads(model, head):
    assert detector_head(graph_of(model, (1, 5, 8))) == head


# Anchors 0 and 1 show one object. Of three objects, one stays, one changes its class and one moves away.
CORNERS = np.float32([[0, 0, 10, 10], [0, 1, 10, 11], [20, 0, 30, 10], [40, 0, 50, 10], *[[60, 0, 70, 10]] * 7])
MOVED = CORNERS + np.float32([0, 0, 0, 8, *[0] * 7])[:, None]
SCORES, CHANGED = np.full((2, 11, 2), 0.01, np.float32)
SCORES[:4, 0] = 0.9, 0.8, 0.9, 0.9
CHANGED[[1, 2, 3], [0, 1, 0]] = 0.7


def centred(corners):
    return np.concatenate([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]], 1)


def columns(*parts):
    return np.column_stack(parts).astype(np.float32)[None]


@pytest.mark.parametrize(
    ("head", "outputs"),
    [
        (JoinedHead("y", 1, 2), lambda b, s: {"y": columns(centred(b), s).mT}),
        (JoinedHead("y", 2, 3), lambda b, s: {"y": columns(centred(b), s.max(1), s / s.max(1, keepdims=True))}),
        (SplitHead("b", "s", True), lambda b, s: {"b": centred(b)[None], "s": np.log(columns(s, 1 - s.sum(1))) + 5}),
        (SplitHead("b", "s", True), lambda b, s: {"b": centred(b)[None], "s": np.log(s / (1 - s))[None]}),
        (SplitHead("b", "s", False), lambda b, s: {"b": b[None], "s": columns(1 - s.sum(1), s)}),
        (SelectedHead("b", ("l", "s")), lambda b, s: {"b": b, "s": s.max(1), "l": s.argmax(1)}),
        (TableHead("y"), lambda b, s: {"y": columns(b, s.max(1), s.argmax(1))}),
        (TableHead("y"), lambda b, s: {"y": columns(np.zeros(11), s.argmax(1), s.max(1), b / 128)[None]}),
    ],
    ids=["yolov8", "yolov5", "detr", "sigmoid logits", "ssd", "selected", "yolov10", "caffe"],
)
def test_survival(head, outputs):
    meter = SurvivalMeter(head)
    meter.add(outputs(CORNERS, SCORES), outputs(MOVED, CHANGED))
    assert meter.report() == Survival(found=3, kept=1, added=2)
    assert "1 of 3 detections survive" in lost_detections(meter.report())


def test_a_detector_decodes_in_float_and_is_held_to_its_detections(tmp_path):
    np.save(data := tmp_path / "x.npy", randn(20, 4, 8, 8))
    graph = graph_of(yolo)
    assert detector_head(graph) == JoinedHead("y", 1, 3)
    report = quantize(graph, Quantization(data=data, threads=1), tmp_path).report
    assert modes(report) == {"stem": "int8", "neck": "int8", "sides": "weights", "classes": "weights"}
    assert report.detections.found > 20
    assert report.detections.share > 0.9
    assert report.outputs[0].agreement is None
    coarse = Quantization(data=data, threads=1, weight_limit=1, min_agreement=1)
    held = quantize(graph, coarse, tmp_path).report
    assert held.detections.share == 1
    assert "target" in [layer.reason for layer in held.layers]
