"""Whole networks against OpenCV reading the original files, with none of our code between."""

import cv2
import numpy as np
import pytest

from benchmarks import caffe_weights
from tests.support import check_model, manifest, manifest_inputs


def opencv(prototxt, model, inputs, layers):
    net = cv2.dnn.readNetFromCaffe(str(prototxt), str(model))
    for name, array in inputs.items():
        net.setInput(array, name)
    return dict(zip(layers, net.forward(layers), strict=True))


@pytest.mark.parametrize("entry", manifest("CAFFE"))
def test_real_model(entry):
    inputs = manifest_inputs(entry)
    expected = opencv(entry["prototxt"], entry["file"], inputs, entry["outputs"])
    check_model(entry["file"], inputs, expected, 1e-3, outputs=entry["outputs"])


@pytest.mark.parametrize(
    ("name", "size", "output"),
    [
        ("alexnet", 227, "prob"),
        ("googlenet", 224, "prob"),
        ("mobilenet_ssd", 300, "detection_out"),
        ("mobilenet_v1", 224, "prob"),
        ("resnet50", 224, "prob"),
        ("squeezenet_v1_1", 227, "prob"),
    ],
)
def test_classic_net_with_generated_weights(shared, tmp_path, name, size, output):
    prototxt, model = shared / "models" / "caffe-nets" / f"{name}.prototxt", tmp_path / "net.caffemodel"
    caffe_weights.write(prototxt, model)
    inputs = {"data": np.random.default_rng(1).uniform(-1, 1, (1, 3, size, size)).astype(np.float32)}
    expected = opencv(prototxt, model, inputs, [output])
    scores = expected[output][..., 2] if output == "detection_out" else expected[output]
    assert 1.5 * scores.min() < scores.max() < 0.99, "the activations vanished or exploded"
    check_model(model, inputs, expected, 1e-3, ["cpu"], prototxt=prototxt, shapes={"data": (1, 3, size, size)})
    model.unlink()
