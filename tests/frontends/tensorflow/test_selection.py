"""Which tensors become inputs and outputs, under what names and with what shapes."""

import numpy as np
import pytest
import tensorflow as tf

import mnnconv
from mnnconv import passes
from mnnconv.errors import UnsupportedError, UsageError
from mnnconv.frontends.selection import Selection
from mnnconv.ir import F32, I32, U8, Type
from mnnconv.verification import sources
from tests.frontends.tensorflow.nets import check_selected, kinds, raw, v1
from tests.pipeline.test_remedies import follow
from tests.support import check_model, randn


def types(graph):
    return {x.name: x.type for x in graph.inputs}


def test_the_outputs_are_what_nothing_reads(flow):
    x = flow.floats(2, 4)
    with tf.control_dependencies([tf.Assert(tf.reduce_all(x < 9), ["too large"])]):
        y = tf.cond(x[0, 0] > 0, lambda: x, lambda: -x)
    tf.identity(tf.while_loop(lambda i, z: i < 3, lambda i, z: (i + 1, z * 2), (0, y))[1], "result")
    tf.math.top_k(x, 2, name="best")
    tf.identity(tf.constant(1.0), "unused/read")
    v1.placeholder(tf.string, name="labels")
    v1.summary.scalar("mean", x[0, 0])
    graph = flow.load()
    assert list(types(graph)) == ["x"]
    assert list(graph.outputs) == ["result", "best", "best:1"]


def test_names_survive(static):
    x = static.floats(2, 4)
    left, _ = tf.split(tf.nn.relu(x, "inner"), 2, 1, name="halves")
    tf.identity(tf.identity(left, "first"), "second")
    outputs = ["second", "first:0", "halves:1", "x", "inner"]
    expected = sources.run("TF", static.save(), static.feeds, outputs, Selection())
    check_model(static.path, static.feeds, expected, outputs=outputs)


def test_cutting_at_inner_tensors(static):
    x = static.given(np.zeros((2, 6), np.uint8))
    _, right = tf.split(tf.cast(x, tf.float32), 2, 1, name="halves")
    tf.identity(tf.tanh(right, "tanh") + tf.cast(tf.argmax(right, 1, tf.int32, "best"), tf.float32)[:, None], "y")
    assert types(static.load(inputs=["halves:1"], outputs=["y"])) == {"halves:1": Type(F32, (2, 3))}
    assert types(static.load(inputs=["best"])) == {"best": Type(I32, (2,)), "x": Type(U8, (2, 6))}
    feeds = {"halves:1": randn(2, 3)}
    expected = sources.run("TF", static.path, feeds, ["tanh"], Selection())
    check_selected(static.path, feeds, expected)
    assert static.load(inputs=["halves:1"], outputs=["tanh"], shapes={"halves:1": (5, 3)}).results[0].shape == (5, 3)


def test_cutting_off_what_cannot_be_converted(static):
    image = tf.io.decode_jpeg(v1.placeholder(tf.string, (), "file"), 3, name="decoded")
    tf.identity(tf.cast(image, tf.float32) / 255, "y")
    with pytest.raises(UnsupportedError, match=r"(?s)string tensors.*--inputName.*'file'.*DecodeJpeg"):
        static.load()
    assert types(static.load(inputs=["decoded"])) == {"decoded": Type(U8, (None, None, None))}


def test_an_input_pipeline_ends_in_inputs(static):
    data = tf.data.Dataset.from_tensors((np.zeros((1, 3), np.float32), np.zeros(1, np.int32)))
    x, _ = v1.data.make_initializable_iterator(data).get_next("batch")
    static.expect(-x)
    assert types(static.load()) == {"batch": Type(F32, (1, 3))}


def test_wrong_names(static):
    static.expect(tf.nn.relu(static.floats(2, 4), "features"))
    with pytest.raises(UsageError, match="no tensor 'featurs'; did you mean 'features'"):
        static.load(outputs=["featurs"])
    with pytest.raises(UsageError, match="no tensor 'features:1'"):
        static.load(outputs=["features:1"])
    with pytest.raises(UsageError, match="a shape was given for 'features', but the inputs are 'x'"):
        static.load(shapes={"features": (2, 4)})
    with pytest.raises(UsageError, match=r"'x' is \[2,4\], so it cannot be \[8\]"):
        static.load(shapes={"x": (8,)})


def test_a_tensor_inside_a_loop_is_no_output(static):
    v1.disable_control_flow_v2()
    try:
        tf.while_loop(lambda y: y < 9, lambda y: [tf.square(y, "inner")], [static.given(2.0)], name="loop")
    finally:
        v1.enable_control_flow_v2()
    with pytest.raises(UnsupportedError, match="inside a TF 1 loop"):
        static.load(outputs=["loop/inner"])


def test_shapes_can_be_fixed(static):
    static.dynamic = True
    static.expect(-static.floats(2, 5, 3))
    assert static.load().inputs[0].shape == (None, None, 3)
    assert static.load(batch=4).inputs[0].shape == (4, None, 3)
    assert static.load(shapes={"x:0": (1, 2, 3)}).inputs[0].shape == (1, 2, 3)


def test_a_placeholder_without_a_shape(static):
    image, rows, unknown = (v1.placeholder(tf.float32, name=name) for name in ("image", "rows", "unknown"))
    static.expect(
        tf.nn.conv2d(image / 255, static.weights(1, 1, 3, 2), 1, "SAME"), raw.MatMul(a=rows, b=static.weights(2, 2))
    )
    assert [x.shape for x in static.load().inputs] == [(None, None, None, 3), (None, None)]
    static.expect(-unknown)
    with pytest.raises(UnsupportedError, match="--inputShape unknown:"):
        static.load()
    assert static.load(shapes={"unknown": (7,)}).inputs[2].shape == (7,)


def test_a_default_stands_unless_the_input_is_named(static):
    static.expect(static.floats(3) * v1.placeholder_with_default([2.0], [None], "gain"))
    assert list(types(static.load())) == ["x"]
    assert types(static.load(inputs=["x", "gain"]))["gain"] == Type(F32, (None,))
    assert types(static.load(shapes={"gain": (3,)}))["gain"] == Type(F32, (3,))
    static.check()


def test_a_default_does_not_hide_the_only_input(static):
    static.expect(-v1.placeholder_with_default(tf.zeros((1, 3)), [None, 3], "x"))
    assert types(static.load()) == {"x": Type(F32, (None, 3))}


def test_training_switches(flow, caplog):
    x, training, keep = (
        flow.floats(2, 3, 3, 4),
        flow.given(False, name="is_training"),
        flow.given(1.0, name="keep_prob"),
    )
    vectors = [flow.weights(4, low=0.1) for _ in range(4)]
    normalized = tf.cond(
        training,
        lambda: v1.nn.fused_batch_norm(x, *vectors[:2])[0],
        lambda: v1.nn.fused_batch_norm(x, *vectors, is_training=False)[0],
    )
    flow.expect(normalized / keep * tf.floor(keep + tf.random.uniform(tf.shape(x))))
    flow.check({training: True})
    assert "'is_training' looks like a training switch" in caplog.text

    assert kinds(passes.optimize(flow.load(inputs=["x"]))) == ["ChannelAffine"]
    assert "'is_training' is not among the named inputs, so it is fixed at False" in caplog.text
    feeds = {"x": flow.feeds["x"]}
    expected = sources.run("TF", flow.path, feeds, flow.outputs, Selection(inputs=["x"]))
    check_selected(flow.path, feeds, expected)


def test_ops_that_pass_a_tensor_on(static):
    x = static.floats(3)
    x = raw.Print(input=raw.Snapshot(input=tf.stop_gradient(x)), data=["text"], first_n=0)
    x = raw.DeepCopy(x=raw.PreventGradient(input=tf.guarantee_const(tf.debugging.check_numerics(x, "bad"))))
    static.expect(tf.identity_n([x, tf.constant("unused")])[0] + 1)
    assert kinds(static.load()) == ["Binary"]
    static.check()


@pytest.mark.parametrize("compute", [lambda x: tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), tf.nn.relu])
def test_an_old_placeholder_without_a_shape_asks_for_one(static, compute):
    """Before version 22, an unknown shape was written as a scalar's."""
    static.expect(compute(v1.placeholder(tf.float32, name="image")))
    graph = static.graph.as_graph_def()
    graph.versions.producer, graph.node[0].attr["shape"].shape.unknown_rank = 21, False
    static.path.write_bytes(graph.SerializeToString())
    with pytest.raises(UnsupportedError, match="use --inputShape image:SIZES"):
        mnnconv.convert(static.path, static.path.with_suffix(".mnn"))
    converted = mnnconv.convert(static.path, static.path.with_suffix(".mnn"), shapes={"image": (1, 4, 4, 2)})
    assert mnnconv.Session(converted.path).inputs["image"].shape == (1, 4, 4, 2)


def test_a_refusal_says_where_to_cut(static, tmp_path):
    image = tf.io.decode_png(v1.placeholder(tf.string, (), "file"), 3, name="pixels")
    scores = tf.nn.softmax(tf.reduce_mean(tf.cast(image, tf.float32), [0, 1]), name="scores")
    static.expect(tf.strings.as_string(scores))
    assert follow(static.save(), tmp_path) == "--inputName pixels --outputName scores"


def test_a_refusal_says_which_sizes_to_fix(static, tmp_path):
    static.expect(tf.squeeze(v1.placeholder(tf.float32, (None, 1, 4), "x")))
    assert follow(static.save(), tmp_path) == "--inputShape x:1,1,4"
