"""Files as TensorFlow's own converter writes them."""

import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2 as freeze

from mnnconv import passes
from mnnconv.frontends import tflite
from mnnconv.frontends.selection import Selection
from mnnconv.frontends.tflite.oracle import run
from mnnconv.ir import ops
from tests.support import check_model, randn

layers = tf.keras.layers


def check_function(function, signature, arrays, folder, tolerance=1e-4, **settings):
    concrete = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec(signature, name="x"))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([freeze(concrete, lower_control_flow=False)])
    vars(converter).update(settings)
    path = folder / "model.tflite"
    path.write_bytes(converter.convert())
    names = list(tflite.load(path, Selection()).outputs)
    feeds = [{"x": array} for array in arrays]
    check_model(path, feeds, [run(path, each, names, Selection()) for each in feeds], tolerance)


def keras_model(shape, *stack):
    tf.keras.utils.set_random_seed(0)
    return tf.keras.Sequential([layers.Input(batch_shape=shape), *stack])


def test_keras_recurrent_layers(tmp_path):
    shape = (2, 5, 3)
    model = keras_model(shape, layers.Bidirectional(layers.LSTM(4, return_sequences=True)), layers.GRU(3))
    check_function(model, shape, [randn(*shape)], tmp_path)
    graph = passes.optimize(tflite.load(tmp_path / "model.tflite", Selection()))
    kinds = [type(node.op) for node in graph.nodes if isinstance(node.op, ops.Recurrent | ops.Loop)]
    assert kinds == [ops.LSTM, ops.LSTM, ops.GRU]


def test_conditional_inside_a_loop(tmp_path):
    def settle(x):
        def step(x):
            return [tf.cond(tf.reduce_mean(x) > 0, lambda: x * 0.5 - 0.1, lambda: tf.tanh(x) * 0.5)]

        return tf.while_loop(lambda x: tf.reduce_max(tf.abs(x)) > 0.3, step, [x])[0]

    check_function(settle, (None, 3), [randn(2, 3) + 4, randn(4, 3) - 2], tmp_path)


@pytest.mark.filterwarnings("ignore:Statistics for quantized inputs")
@pytest.mark.parametrize("quantized", [False, True])
def test_small_detector(quantized, tmp_path):
    shape = (1, 16, 16, 3)
    model = keras_model(
        shape,
        layers.Conv2D(8, 3, strides=2, padding="same", activation="relu6"),
        layers.SeparableConv2D(8, 3, dilation_rate=2, padding="same", activation="hard_silu"),
        layers.UpSampling2D(),
        layers.Conv2D(6, 3, strides=4),
        layers.Reshape((-1, 6)),
    )

    def heads(x):
        y = model(x)
        return y[..., :4], tf.nn.softmax(y[..., 4:])

    samples = tf.lite.RepresentativeDataset(lambda: ([randn(*shape, seed=seed)] for seed in range(4)))
    settings = {"optimizations": [tf.lite.Optimize.DEFAULT], "representative_dataset": samples} if quantized else {}
    check_function(heads, shape, [randn(*shape)], tmp_path, 5e-2 if quantized else 1e-4, **settings)
