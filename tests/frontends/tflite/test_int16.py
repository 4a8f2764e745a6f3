"""Sixteen-bit inputs and outputs, which a file holds as int32."""

import numpy as np
import pytest

import mnnconv
from mnnconv import schema
from mnnconv.data.inputs import Inputs
from tests.frontends.tflite.nets import SAME, T, check, fed, integers, litert, options, single
from tests.support import stock


def samples(*shape, seed=0, **fields):
    return fed(integers(*shape, low=-32768, high=32767, dtype=np.int16, seed=seed), **fields)


def result(scale):
    return T(type="int16", scale=scale)


WEIGHTS = T(integers(4, 3, 3, 2, low=-127, high=127, dtype=np.int8), scale=[0.002, 0.001, 0.003, 0.001])
BIAS = T(integers(4, dtype=np.int64) * 10**5, scale=np.float32([0.002, 0.001, 0.003, 0.001]) * 1e-4)
WINDOW = options("Conv2D", padding=SAME, strideW=1, strideH=1)
QUANTIZED = {
    "add": single(
        "ADD",
        samples(2, 9, scale=1e-4),
        samples(9, scale=3e-4),
        opts=options("Add", potScaleInt16=False),
        out=result(3e-4),
    ),
    "conv": single("CONV_2D", samples(1, 5, 5, 2, scale=1e-4), WEIGHTS, BIAS, opts=WINDOW, out=result(1e-4)),
    "leaky": single("LEAKY_RELU", samples(40, scale=2e-4), opts=options("LeakyRelu", alpha=0.2), out=result(1e-4)),
    "pad": single("PAD", samples(3, 4, scale=1e-3), [[1, 0], [0, 2]], out=result(1e-3)),
    "to int32": single("QUANTIZE", samples(30, scale=1e-3), out=T(type="int32", scale=1e-4)),
    "from int32": single("QUANTIZE", fed(integers(30, low=-(10**6), high=10**6), scale=1e-4), out=result(1e-3)),
}


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized_ops_are_within_a_step(name, tmp_path):
    net = QUANTIZED[name]
    path = mnnconv.convert(net.save(tmp_path), tmp_path / "m.mnn").path
    feeds = {name: array.astype(np.int32) for name, array in net.feeds.items()}
    ((name, expected),) = litert(net, net.feeds).items()
    for results in (mnnconv.Session(path).run(feeds), stock().run(path, feeds)):
        assert results[name].dtype == np.int32
        assert np.abs(results[name] - expected).max() <= 1


@pytest.mark.parametrize(
    "net",
    [
        single("CAST", samples(20), out="float32"),
        single("CAST", fed(integers(20, low=-(10**6), high=10**6)), out="int16"),
        single("CAST", fed(integers(20, low=-(10**6), high=10**6)), out="uint16"),
        single("MUL", samples(20), samples(20, seed=1), opts=options("Mul"), out="int16"),
    ],
)
def test_plain_integers_wrap(net):
    def widened(arrays):
        return {name: array.astype(np.int32) if array.itemsize == 2 else array for name, array in arrays.items()}

    expected = widened(litert(net, net.feeds))
    net.feeds = widened(net.feeds)
    check(net, expected=expected)


def test_verify_draws_from_the_whole_range(tmp_path):
    conversion = mnnconv.convert(QUANTIZED["conv"].save(tmp_path), tmp_path / "m.mnn", verify=True)
    (drawn,) = Inputs().make(schema.read(conversion.path).graph).values()
    assert -32768 <= drawn.min() < -20000
    assert 20000 < drawn.max() <= 32767
