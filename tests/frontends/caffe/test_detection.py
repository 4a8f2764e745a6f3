import numpy as np
import pytest

import mnnconv
from mnnconv.frontends.caffe import oracle as opencv
from mnnconv.frontends.selection import Selection
from tests.support import assert_close, check_model, randn, stock
from tests.support.caffe import check, layer, write

BOXES, CLASSES = 3 * 4 * 4, 4
PRIORS = "prior_box_param { min_size: 12 max_size: 20 aspect_ratio: 2 variance: [0.1, 0.1, 0.2, 0.2] }"


def priors(parameters=PRIORS, top="priors"):
    return layer("Pooling", "pooling_param { kernel_size: 10 stride: 10 }", tops="cells") + layer(
        "PriorBox", parameters, "cells x", top
    )


@pytest.mark.parametrize(
    "parameters",
    [
        "min_size: 12 variance: 0.3",
        "min_size: [8, 16] max_size: [16, 30] aspect_ratio: [2, 0.5, 3] clip: true variance: [0.1, 0.1, 0.2, 0.2]",
        "min_size: 12 aspect_ratio: [1, 2] flip: false step: 7.5 offset: 0.25 variance: 0.1",
        "min_size: 12 step_h: 8 step_w: 9 variance: 0.1",
    ],
)
def test_prior_box(tmp_path, parameters):
    check(tmp_path, priors(f"prior_box_param {{ {parameters} }}", "y"), (1, 1, 30, 40))


def test_prior_box_with_its_own_image_size(tmp_path):
    text = layer("PriorBox", "prior_box_param { min_size: 10 img_h: 20 img_w: 40 }", "x x")
    check(tmp_path, text, (1, 1, 1, 1), lambda _: np.array([[[3 / 8, 1 / 4, 5 / 8, 3 / 4], [0.1] * 4]]))


def test_prior_box_follows_a_dynamic_image(tmp_path):
    model, _ = write(tmp_path, priors(top="y"), {"x": randn(1, 1, 30, 40)})
    inputs = [{"x": randn(1, 1, *size)} for size in [(30, 40), (50, 20)]]
    expected = [opencv.run(model, feeds, ["y"], Selection()) for feeds in inputs]
    check_model(model, inputs, expected, shapes={"x": (1, 1, None, None)})


def detector(parameters, images=1, shared=True):
    inputs = {
        "x": randn(images, 1, 30, 40),
        "loc": randn(images, BOXES * 4 * (1 if shared else CLASSES)),
        "conf": 1 / (1 + np.exp(-randn(images, BOXES * CLASSES, seed=1))),
    }
    block = f"detection_output_param {{ num_classes: {CLASSES} share_location: {shared} {parameters} }}"
    return priors() + layer("DetectionOutput", block, "loc conf priors"), inputs


USUAL = "code_type: CENTER_SIZE nms_param { nms_threshold: 0.45 top_k: 20 }"


@pytest.mark.parametrize(
    ("parameters", "images", "shared", "full"),
    [
        (f"{USUAL} keep_top_k: 10 confidence_threshold: 0.1", 1, True, True),
        (f"{USUAL} keep_top_k: 100 confidence_threshold: 0.7", 1, True, False),
        (f"{USUAL} keep_top_k: 30 confidence_threshold: 0.8", 3, True, False),
        (f"{USUAL} keep_top_k: 12 background_label_id: 2", 2, False, True),
        (f"{USUAL} keep_top_k: 12 background_label_id: 9 clip: true", 1, True, True),
        ("code_type: CORNER keep_top_k: 200 nms_param { nms_threshold: 0.2 }", 1, True, False),
    ],
)
def test_detection_output(tmp_path, parameters, images, shared, full):
    rows = check(tmp_path, *detector(parameters, images, shared))["y"][0, 0]
    assert rows[0, 2] > 0
    assert (rows[-1, 2] > 0) == full


def test_finding_nothing_gives_zeros(tmp_path):
    assert not check(tmp_path, *detector(f"{USUAL} keep_top_k: 5 confidence_threshold: 1"))["y"].any()


@pytest.mark.parametrize("least", [0.1, 0.8, 1])
def test_a_detector_runs_in_the_session_api(tmp_path, least):
    text, inputs = detector(f"{USUAL} keep_top_k: 30 confidence_threshold: {least}")
    model, _ = write(tmp_path, text, inputs)
    mnnconv.convert(model, tmp_path / "net.mnn")
    results = stock().run(tmp_path / "net.mnn", inputs, api="session")
    assert_close(results["y"], opencv.run(model, inputs, ["y"], Selection())["y"])


def test_of_equal_scores_the_earlier_box_wins(tmp_path):
    text = layer("DetectionOutput", "detection_output_param { num_classes: 2 keep_top_k: 1 }", "loc conf p")
    boxes = np.float32([0, 0, 0.5, 0.5]) + np.linspace(0, 0.01, 40, dtype=np.float32)[:, None]
    inputs = {"loc": np.zeros((1, 160), np.float32), "conf": np.ones((1, 80), np.float32)}
    inputs["p"] = np.stack([boxes, boxes]).reshape(1, 2, -1)
    check(tmp_path, text, inputs, lambda *_: np.array([[[[0, 1, 1, 0, 0, 0.5, 0.5]]]]))


TWO_PRIORS = np.float32([[[0, 0, 0.2, 0.4, 0.5, 0.5, 0.9, 0.7], [0.5] * 8]])


@pytest.mark.parametrize(("encoded", "size"), [(False, 1), (True, 0.5)])
def test_corner_size_coding_keeps_all_with_no_limit(tmp_path, encoded, size):
    parameters = f"num_classes: 2 code_type: CORNER_SIZE variance_encoded_in_target: {encoded}"
    text = layer("DetectionOutput", f"detection_output_param {{ {parameters} }}", "loc conf p")
    offsets = np.float32([[0, 0, size, size, size, 0, 0, 0]])
    inputs = {"loc": offsets, "conf": np.float32([[0, 0.6, 0, 0.8]]), "p": TWO_PRIORS}
    rows = [[0, 1, 0.8, 0.7, 0.5, 0.9, 0.7], [0, 1, 0.6, 0, 0, 0.3, 0.6]]
    check(tmp_path, text, inputs, lambda *_: np.array([[rows]]))


def test_refinedet_corrects_the_priors_and_drops_the_unlikely(tmp_path):
    parameters = "num_classes: 2 code_type: CENTER_SIZE keep_top_k: 2 confidence_threshold: 0.1 objectness_score: 0.3"
    text = layer("DetectionOutput", f"detection_output_param {{ {parameters} }}", "loc conf p arm_conf arm_loc")
    inputs = {
        "loc": np.float32([[0, 1, 0, 0] * 2]),
        "conf": np.float32([[0, 0.6, 0, 0.8]]),
        "p": TWO_PRIORS,
        "arm_conf": np.float32([[0.5, 0.5, 0.8, 0.2]]),
        "arm_loc": np.float32([[1, 0, 0, 0] * 2]),
    }
    check(tmp_path, text, inputs, lambda *_: np.array([[[[0, 1, 0.6, 0.1, 0.2, 0.3, 0.6], [0] * 7]]]))
