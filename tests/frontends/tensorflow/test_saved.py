"""SavedModels and Keras files."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from mnnconv.errors import InvalidModelError, UnsupportedError, UsageError
from mnnconv.frontends.selection import Selection
from mnnconv.frontends.tensorflow import load
from mnnconv.verification import sources
from tests.frontends.tensorflow.nets import kinds, v1
from tests.support import assert_close, check_model, randn


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_keras_files_keep_their_layers_names(tmp_path, suffix):
    image, tokens = keras.Input((6, 6, 3), name="image"), keras.Input((4,), dtype="int32", name="tokens")
    seen = layers.Flatten()(layers.Dropout(0.5)(layers.Conv2D(4, 3, activation="relu")(image)))
    words = layers.LayerNormalization()(layers.Embedding(9, 6)(tokens))
    read = layers.GlobalAveragePooling1D(name="summary")(layers.MultiHeadAttention(2, 3)(words, words))
    model = keras.Model([image, tokens], [layers.Dense(3, name="scores")(layers.Concatenate()([seen, read])), read])
    model.save(path := tmp_path / f"model{suffix}")
    inputs = {"image": randn(2, 6, 6, 3), "tokens": np.int32([[1, 0, 8, 3], [2, 2, 5, 7]])}
    expected = dict(zip(["scores", "summary"], map(np.asarray, model(list(inputs.values()))), strict=True))
    check_model(path, inputs, expected)
    assert_close(sources.run("TF", path, inputs, ["scores"], Selection())["scores"], expected["scores"])


def test_a_sequential_model_cut_at_an_inner_tensor(tmp_path):
    model = keras.Sequential([keras.Input((3,), name="x"), layers.Dense(4, "tanh"), layers.Dense(2, name="y")])
    model.save(path := tmp_path / "model.keras")
    graph = load(path, Selection())
    assert ([x.name for x in graph.inputs], list(graph.outputs)) == (["x"], ["y"])
    inner = next(node.output.name for node in graph.nodes if node.name.endswith("Tanh"))
    inputs = {"x": randn(2, 3)}
    expected = sources.run("TF", path, inputs, [inner], Selection())
    assert_close(expected[inner], model.layers[0](inputs["x"]))
    check_model(path, inputs, expected, outputs=[inner])


def test_recurrent_layers(tmp_path):
    """As a SavedModel, with While, and frozen in TensorFlow's default way, which lowers that to TF 1's frames."""
    x = keras.Input((None, 3), name="x")
    y = layers.Bidirectional(layers.LSTM(4, return_sequences=True))(x)
    model = keras.Model(x, layers.GRU(5)(layers.SimpleRNN(4, return_sequences=True)(y)))
    inputs = [{"x": randn(2, 5, 3)}, {"x": randn(1, 3, 3)}]
    answers = [np.asarray(model(feeds["x"])) for feeds in inputs]
    model.export(tmp_path / "saved", verbose=False)
    check_model(tmp_path / "saved", inputs, [{"output_0": y} for y in answers])

    traced = tf.function(model, autograph=False).get_concrete_function(tf.TensorSpec(x.shape, name="x"))
    (tmp_path / "model.pb").write_bytes(
        convert_variables_to_constants_v2(traced).graph.as_graph_def().SerializeToString()
    )
    assert "ScatterND" not in kinds(load(tmp_path / "model.pb", Selection()))
    check_model(tmp_path / "model.pb", inputs, [{"Identity": y} for y in answers])


def test_padded_sequences(tmp_path):
    model = keras.Sequential([keras.Input((4,), dtype="int32", name="x"), layers.Embedding(5, 3, mask_zero=True)])
    model.add(layers.LSTM(2, name="y"))
    model.save(tmp_path / "model.keras")
    x = np.int32([[1, 4, 0, 0], [3, 2, 2, 1]])
    check_model(tmp_path / "model.keras", {"x": x}, {"y": np.asarray(model(x))})


class Scaler(tf.Module):
    def __init__(self):
        self.gain = tf.Variable([2.0, 3.0])

    @tf.function(input_signature=[tf.TensorSpec((None, 2), name="Signal"), tf.TensorSpec((), name="bias")])
    def scale(self, x, bias):
        return {"scaled": x * self.gain + bias, "largest": tf.argmax(x, 1)}

    @tf.function(input_signature=[tf.TensorSpec((2,))])
    def accumulate(self, x):
        return self.gain.assign_add(x)


def test_a_saved_model_goes_by_its_signature(tmp_path):
    module = Scaler()
    tf.saved_model.save(module, tmp_path, {"only": module.scale})
    inputs = {"Signal": randn(3, 2), "bias": np.array(0.5, np.float32)}
    expected = {"largest": inputs["Signal"].argmax(1), "scaled": inputs["Signal"] * [2, 3] + 0.5}
    check_model(tmp_path / "saved_model.pb", inputs, expected)
    assert_close(sources.run("TF", tmp_path, inputs, ["scaled"], Selection())["scaled"], expected["scaled"])
    graph = load(tmp_path, Selection(outputs=["largest"], shapes={"Signal": (7, 2)}))
    assert [(x.name, x.shape) for x in graph.inputs] == [("Signal", (7, 2))]


@pytest.mark.parametrize("resource", [False, True])
def test_a_saved_model_of_tf1(tmp_path, resource):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, (None, 2))
        y = x * v1.Variable([2.0, 3.0], use_resource=resource)
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "saved"), {"features": x}, {"scores": y})
    check_model(tmp_path / "saved", {"features": randn(3, 2)}, {"scores": randn(3, 2) * [2, 3]})


@pytest.mark.parametrize("resource", [False, True])
def test_a_saved_model_of_tf1_that_keeps_state_is_refused(tmp_path, resource):
    with tf.Graph().as_default(), v1.Session() as session:
        x, total = v1.placeholder(tf.float32, (2,)), v1.Variable([0.0, 0.0], use_resource=resource)
        following = total + x
        with tf.control_dependencies([v1.assign(total, following)]):
            y = tf.identity(following)
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "saved"), {"x": x}, {"y": y})
    with pytest.raises(UnsupportedError, match="changes a variable"):
        load(tmp_path / "saved", Selection())


def test_saved_models_that_have_no_one_answer(tmp_path):
    module = Scaler()
    tf.saved_model.save(module, tmp_path / "two", {"a": module.scale, "b": module.accumulate})
    with pytest.raises(UnsupportedError, match="--signature a or b"):
        load(tmp_path / "two", Selection())
    tf.saved_model.save(module, tmp_path / "stateful", module.accumulate)
    with pytest.raises(UnsupportedError, match="changes a variable"):
        load(tmp_path / "stateful", Selection())


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_python_code_in_a_file_is_not_run(tmp_path, suffix):
    keras.Sequential([keras.Input((2,)), layers.Lambda(lambda x: x * 2)]).save(path := tmp_path / f"model{suffix}")
    with pytest.raises(UnsupportedError, match="holds Python code"):
        load(path, Selection())


@pytest.mark.parametrize(
    ("name", "content"), [("model.h5", b"\x89HDF\r\n\x1a\n"), ("saved_model.pb", b"\x08\x01\x12\x7f")]
)
def test_damaged_files(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidModelError, match="TensorFlow could not load"):
        load(tmp_path / name, Selection())


def test_a_missing_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(UsageError, match=r"pip install .*tensorflow>="):
        load(tmp_path, Selection())
