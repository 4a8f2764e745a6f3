"""Quantized graphs in the form that the quantizer and the frontends give them."""

import numpy as np

from mnnconv import schema
from mnnconv.ir import Const, ops
from tests.support.data import randn
from tests.support.targets import OLDER_RELEASES, can_run, stock

#: (build, precision): cores with no dot product, with sdot and with i8mm, of which the first has no float16.
INT8_TARGETS = (
    ("cortex-a53", "high"),
    ("neoverse-n1", "high"),
    ("neoverse-n1", "low"),
    ("max", "high"),
    ("max", "low"),
    *((release, "high") for release in OLDER_RELEASES),
)


def results_on_targets(path, inputs):
    """(build, precision, outputs) for each int8 target, apart from releases that the file says it cannot run in."""
    model = schema.read(path)
    for build, precision in INT8_TARGETS:
        if can_run(build, model):
            yield build, precision, stock(build, precision).run(path, inputs)


def rounded(x, scale, zero=0, dtype=np.int8):
    parameters = Const(np.float32(scale)), Const(dtype(zero))
    return ops.Dequantize()(ops.Quantize()(x, *parameters), *parameters)


def weights(*shape, seed=0):
    """Int8 weights with a scale for each channel, which keep the variance of their input."""
    w = randn(*shape, seed=seed).reshape(shape[0], -1)
    scale = np.abs(w).max(1) / 127
    integers = np.rint(w / scale[:, None]).astype(np.int8).reshape(shape)
    return ops.Dequantize(0)(integers, scale / np.float32(w.shape[1] ** 0.5), np.zeros(shape[0], np.int8))


def conv(x, outputs, kernel=3, *, groups=1, stride=1, act=None, pads=None, w=None, seed=0):
    count = x.rank - 2
    pads = pads or ((kernel // 2,) * 2,) * count
    op = ops.Conv(strides=(stride,) * count, dilations=(1,) * count, pads=pads, groups=groups, act=act)
    w = w or weights(outputs, x.shape[1] // groups, *[kernel] * count, seed=seed)
    return op(x, w, randn(outputs, seed=seed) / 4)


def int8_ops(path):
    """The types of the ops in a file whose inputs and outputs are all annotated."""
    net = schema.load(path)
    annotated = {entry.index for entry in net.extraTensorDescribe}
    return [op.type for op in net.oplists if op.inputIndexes and {*op.inputIndexes, *op.outputIndexes} <= annotated]
