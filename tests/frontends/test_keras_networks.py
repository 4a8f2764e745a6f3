"""Keras's image classifiers through both of TensorFlow's formats, compared at their logits."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tests.support import check_model

# The side of the image, and the range of its pixels.
NETWORKS = {
    "MobileNetV2": (64, -1, 1),
    "MobileNetV3Small": (64, 0, 255),
    "ResNet50": (64, -128, 128),
    "InceptionV3": (107, -1, 1),
    "EfficientNetB0": (64, 0, 255),
}


def pictures(count, side):
    """Detail at several scales. In white noise all images look alike, and batch norms magnify what little differs."""
    rng = np.random.default_rng(0)
    scales = [tf.image.resize(rng.random((count, cells, cells, 3)), (side, side)) for cells in (1, 3, 9, 27)]
    return np.mean(scales, 0)


def fitted(name, images):
    """With random weights, activations vanish unless each batch norm has the statistics of a real batch.

    Its offsets are random too: zeros would test nothing.
    """
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    options = {"weights": None, "input_shape": images.shape[1:], "classes": 20, "classifier_activation": None}
    model = getattr(keras.applications, name)(**options)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
            layer.beta.assign(np.random.default_rng(0).uniform(0, 1, layer.beta.shape))
    model(images, training=True)
    return model


@pytest.mark.parametrize("name", NETWORKS)
def test_network(name, tmp_path):
    side, low, high = NETWORKS[name]
    images = low + (high - low) * pictures(8, side)
    model = fitted(name, images)
    traced = tf.function(model, autograph=False).get_concrete_function(tf.TensorSpec((1, side, side, 3), name="image"))
    frozen = convert_variables_to_constants_v2(traced)
    image, (logits, other) = images[:1], np.asarray(model(images[:2]))[:, None]
    assert np.linalg.norm(logits - other) > 0.1 * np.linalg.norm(logits)

    (tmp_path / "model.pb").write_bytes(frozen.graph.as_graph_def().SerializeToString())
    check_model(tmp_path / "model.pb", {"image": image}, {"Identity": logits}, 1e-3)

    (tmp_path / "model.tflite").write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([frozen]).convert())
    check_model(tmp_path / "model.tflite", {"image": image}, {"Identity": logits}, 1e-3)

    if name == "MobileNetV3Small":
        model.save(tmp_path / "model.keras")
        check_model(tmp_path / "model.keras", {model.layers[0].name: image}, {model.output_names[0]: logits}, 1e-3)
        model.export(tmp_path / "saved", verbose=False)
        check_model(tmp_path / "saved", {model.input.name: image}, {"output_0": logits}, 1e-3)
