"""Random ops and dropout: TensorFlow's distributions in both runtimes, and its numbers on pinned noise."""

import numpy as np
import pytest
import tensorflow as tf

import mnnconv
from mnnconv import schema
from mnnconv.errors import UnsupportedError
from mnnconv.frontends.selection import Selection
from mnnconv.frontends.tensorflow import oracle
from mnnconv.schema.pinning import pinned_copy
from tests.frontends.tensorflow.nets import v1
from tests.support import assert_close, assert_same_distribution, randn, stock


def old_dropout(x, keep):
    return x / keep * tf.floor(keep + tf.random.uniform(tf.shape(x)))


def check_distributions(net, folder):
    path = mnnconv.convert(net.save(), folder / "m.mnn", outputs=net.outputs).path
    with v1.Session(graph=net.graph) as session:
        expected = session.run({y: f"{y}:0" for y in net.outputs}, {f"{x}:0": a for x, a in net.feeds.items()})
    for results in (mnnconv.Session(path).run(net.feeds), stock().run(path, net.feeds)):
        for name, array in expected.items():
            assert_same_distribution(results[name], array, name)
    with pinned_copy(path) as pinned:
        results = mnnconv.Session(pinned).run(net.feeds)
    for name, array in oracle.run(net.path, net.feeds, net.outputs, Selection()).items():
        assert_close(results[name], array, label=name)


def test_distributions(static, tmp_path):
    x = static.floats(200, 100, low=1)
    static.expect(
        tf.random.uniform(tf.shape(x), -1, 3, seed=1),
        tf.random.normal([20000], 2, 0.5),
        tf.random.truncated_normal([20000]),
        tf.random.uniform([20000], -2, 5, tf.int64),
        tf.random.categorical(static.floats(2, 4), 10000),
        tf.nn.dropout(x, 0.3),
        old_dropout(x, 0.6),
        tf.nn.experimental.stateless_dropout(x, 0.3, [1, 2]),
    )
    check_distributions(static, tmp_path)


def test_noise_in_a_loop(flow, tmp_path):
    """The sum of four draws has twice the deviation, and would have four times if they were the same."""
    x = flow.given(np.zeros(20000, np.float32))
    flow.expect(tf.while_loop(lambda i, y: i < 4, lambda i, y: (i + 1, y + tf.random.normal([20000])), [0, x])[1])
    check_distributions(flow, tmp_path)


def test_a_rate_that_is_an_input(static):
    x, rate, keep = static.floats(3, 4), static.given(0.0, name="rate"), static.given(1.0, name="keep_prob")
    training = static.given(False, name="training")
    static.expect(
        tf.nn.dropout(x, rate), old_dropout(x, keep), tf.cond(training, lambda: tf.nn.dropout(x, 0.5), lambda: x)
    )
    static.check()


def test_a_dropout_that_keeps_all_draws_nothing(static, tmp_path):
    x = static.floats(3, 4)
    static.expect(old_dropout(x, v1.placeholder(tf.float32, name="keep_prob")))
    path = mnnconv.convert(static.save(), tmp_path / "m.mnn", inputs=[x.op.name]).path
    assert not schema.read(path).graph.draws


def test_a_rate_without_a_shape_is_a_scalar(static):
    static.expect(tf.nn.dropout(static.floats(3, 4), rate=v1.placeholder(tf.float32, name="rate")))
    assert static.load().inputs[1].shape == ()


def test_numbers_that_a_seed_fixes_are_refused(static):
    static.expect(tf.matmul(static.floats(2, 3), tf.random.stateless_uniform([3, 3], [1, 2])))
    with pytest.raises(UnsupportedError, match="computes from its seed"):
        static.load()


def test_a_saved_model_with_noise_and_two_signatures(tmp_path):
    module, spec = tf.Module(), tf.TensorSpec([None, 4], name="x")
    module.w = tf.Variable(randn(4))
    mean = tf.function(lambda x: {"y": x * module.w}, autograph=False).get_concrete_function(spec)
    sample = tf.function(lambda x: {"y": x * module.w + tf.random.normal(tf.shape(x))}, autograph=False)
    tf.saved_model.save(module, tmp_path / "saved", {"mean": mean, "sample": sample.get_concrete_function(spec)})
    with pytest.raises(UnsupportedError, match="--signature mean or sample"):
        mnnconv.convert(tmp_path / "saved", tmp_path / "m.mnn")
    path = mnnconv.convert(tmp_path / "saved", tmp_path / "m.mnn", signature="sample").path
    feeds = {"x": randn(3, 4)}
    with pinned_copy(path) as pinned:
        expected = oracle.run(tmp_path / "saved", feeds, ["y"], Selection(signature="sample"))
        assert_close(mnnconv.Session(pinned).run(feeds)["y"], expected["y"])
