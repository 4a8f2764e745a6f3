"""Each fault is found in a file that has it, and none is found in the file that mnnconv writes for the same graph."""

import numpy as np
import pytest

from mnnconv import schema
from mnnconv.ir import build, loop, ops
from mnnconv.schema import gpu
from mnnconv.schema import tables as t
from mnnconv.schema.gpu import recurrence
from tests.schema.cases import graph_of, ints
from tests.support import randn
from tests.support.commands import mnnconv

IMAGE = randn(1, 4, 6, 6)


@pytest.fixture
def write(tmp_path, monkeypatch):
    """With `plain`, the file lacks the forms that avoid the faults, as those of other converters do."""

    def write_file(function, *arrays, plain=False, unknown=False):
        with monkeypatch.context() as patch:
            if plain:
                patch.setattr(recurrence, "MAX_APART", 1)
                patch.setattr(recurrence, "TOO_TALL", 1)
                patch.setattr(gpu, "safe_form", lambda node, out: None)
            schema.write(graph_of(function, *arrays, unknown=unknown), tmp_path / "model.mnn", source="ONNX")
        return tmp_path / "model.mnn"

    return write_file


@pytest.fixture
def wrong(inspect):
    """The (op, certain) pairs that are named, for each mode of the target."""

    def find(path, target, *flags):
        backends = inspect(path, "--target", target, *flags)["target"]["backends"]
        return [[(op["op"], op["certain"]) for op in backend["wrong"]] for backend in backends]

    return find


def pool(kind, window, stride, pads, **options):
    pads = pads if isinstance(pads, str) else (pads, pads)
    return ops.Pool(kind=kind, window=(window,) * 2, strides=(stride,) * 2, dilations=(1, 1), pads=pads, **options)


def deconvolution(x, groups=1, dilation=2):
    op = ops.ConvTranspose(
        strides=(2, 2), dilations=(dilation, 1), pads=((0, 0), (0, 0)), output_pads=(0, 0), groups=groups
    )
    return op(x, randn(4, 4 // groups, 2, 2), randn(4))


def lstm(x, state=0, output=0):
    states = [build.full([1, x.dim(1), 3], state)] * 2
    return ops.LSTM().apply(x, randn(1, 12, 4), randn(1, 12, 3), randn(1, 12), *states)[output]


def two_way_rnn(x):
    return ops.RNN().apply(x, randn(2, 3, 4), randn(2, 3, 3), randn(2, 3), randn(2, 1, 3))[0]


def scaled_norm(x):
    return ops.LayerNorm(1, 1e-5)(x, randn(7), randn(7))


POOLING = [("Pooling", True)]
AVOIDED = {
    "counted padding": ("vulkan", pool("average", 3, 1, (1, 1), count_pads=True), [IMAGE], [POOLING, []]),
    "counted overhang": ("vulkan", pool("average", 3, 2, (1, 1), count_pads=True, ceil=True), [IMAGE], [POOLING] * 2),
    "large window": ("metal", pool("max", 7, 1, (3, 3)), [IMAGE], [POOLING]),
    "leaky relu": ("nnapi", ops.LeakyRelu(0.1), [IMAGE], [[("ReLU", True)]]),
    "leaky relu on qnn": ("qnn", ops.LeakyRelu(0.1), [IMAGE], [[("ReLU", True)]]),
    "small bound": ("opencl", ops.Clip(1e-7, 1), [IMAGE], [[("ReLU6", True)]] * 2),
    "fmod": ("opencl", ops.Binary("fmod"), [IMAGE, IMAGE], [[("BinaryOp MOD", False)]] * 2),
    "integer fmod": ("metal", ops.Binary("fmod"), [ints(4), ints(4)], [[("BinaryOp FLOORMOD", False)]]),
    "floordiv": ("vulkan", lambda x: x // 3, [ints(4)], [[], [("BinaryOp FLOORDIV", True)]]),
    "power": ("vulkan", lambda x: ops.Binary("pow")(x, 5.0), [IMAGE], [[("BinaryOp POW", False)]] * 2),
    "any": ("opencl", ops.Reduce("max", (1,)), [randn(2, 3) > 0], [[("Reduction MAXIMUM", False)]] * 2),
    "fourth of five axes": ("opencl", ops.Softmax(3), [randn(2, 1, 3, 20, 2)], [[("Softmax", True)], []]),
    "table of bytes": (
        "vulkan",
        lambda ids: ops.Gather(0)(ints(9, 8, dtype=np.int8), ids),
        [ints(2)],
        [[("GatherV2", False)], []],
    ),
    "dropped axis": ("opencl", ops.Reduce("mean", (1,)), [randn(2, 3, 4)], [[("Reduction MEAN", True)], []]),
    "late axis": ("opencl", ops.Reduce("sum", (4,), True), [randn(2, 2, 2, 2, 2)], [[("Reduction SUM", True)], []]),
    "late norm": ("opencl", ops.LayerNorm(4, 1e-5), [randn(2, 2, 2, 2, 4)], [[("LayerNorm", True)], []]),
    "scaled norm": ("opencl", scaled_norm, [randn(3, 7)], [[("LayerNorm", True)], []]),
    "reversed sum": ("opencl", ops.CumSum(1, reverse=True), [IMAGE], [[("CumSum", True)]] * 2),
    "least integer": ("opencl", ops.Reduce("min", (1,)), [ints(2, 3)], [[("Reduction MINIMUM", False)]] * 2),
    "short sum": ("vulkan", ops.CumSum(0), [randn(2, 3)], [[("CumSum", False)]] * 2),
    "first integer": ("opencl", ops.ArgReduce(1), [ints(2, 4)], [[], [("ArgMax", False)]]),
    "three channels": (
        "vulkan",
        lambda x: ops.ChannelAffine(1)(x, randn(3), randn(3)),
        [randn(1, 3, 4, 4)],
        [[("Scale", True)], []],
    ),
    "dilation": ("opencl", deconvolution, [IMAGE], [[("Deconvolution", True)]] * 2),
    "batch": ("opencl", lstm, [randn(5, 2, 4)], [[("LSTM", True)]] * 2),
    "states": ("opencl", lambda x: lstm(x, state=1), [randn(5, 2, 4)], [[("LSTM", True)]] * 2),
    "last cell": ("opencl", lambda x: lstm(x, output=2), [randn(5, 1, 4)], [[("LSTM", True)], []]),
    "backward": ("opencl", two_way_rnn, [randn(5, 1, 4)], [[("RNN", True)]] * 2),
}


@pytest.mark.parametrize(("target", "function", "arrays", "expected"), AVOIDED.values(), ids=AVOIDED)
def test_a_fault_that_our_files_avoid(write, wrong, target, function, arrays, expected):
    assert wrong(write(function, *arrays, plain=True), target) == expected
    assert not any(wrong(write(function, *arrays), target))


def convolution(x):
    return ops.Conv(strides=(2, 2), dilations=(1, 1), pads="same_upper")(x, randn(4, 4, 3, 3), randn(4))


def resize(x):
    return ops.Resize("linear", "half_pixel")(x, [12, 12])


REMAINING = {
    "logarithm": ("vulkan", ops.Unary("log"), [IMAGE], [[("UnaryOp LOG", False)]] * 2),
    "rows": ("opencl", lambda x: ops.TopK(1).apply(x, 600)[0], [randn(65, 2000)], [[("TopKV2", False)]] * 2),
    "heats": ("vulkan", lambda x: ops.TopK(1).apply(x, 50), [randn(65, 2500)], [[], []]),
    "ties": ("opencl", ops.ArgReduce(1), [randn(2, 4)], [[], [("ArgMax", False)]]),
    "states": ("opencl", lambda x: lstm(x, state=1), [randn(5, 65, 4)], [[], [("LSTM", True)]]),
    "constant first": ("coreml", lambda x: 1.0 - x, [IMAGE], [[("BinaryOp SUB", True)]]),
    "end padding": ("coreml", convolution, [IMAGE], [[("Convolution", True)]]),
    "zeros in a maximum": ("coreml", pool("max", 3, 1, (1, 1)), [IMAGE], [[("Pooling", False)]]),
    "rms": ("coreml", ops.LayerNorm(3, 1e-5, rms=True), [IMAGE], [[("LayerNorm", True)]]),
    "half pixels": ("coreml", resize, [IMAGE], [[("Interp", True)]]),
    "half pixels on nnapi": ("nnapi", resize, [IMAGE], [[]]),
    "fused relu": ("qnn", lambda x, y: ops.RELU(x + y), [IMAGE, IMAGE], [[("BinaryOp ADD", True)]]),
    "excluded padding": ("qnn", pool("average", 3, 1, (1, 1)), [IMAGE], [POOLING]),
    "mirror": ("qnn", lambda x: build.pad(x, [(0, 0), (0, 0), (1, 1)], "reflect"), [IMAGE], [[("Padding", True)]]),
}  # fmt: skip


@pytest.mark.parametrize(("target", "function", "arrays", "expected"), REMAINING.values(), ids=REMAINING)
def test_a_fault_that_remains_is_named(write, wrong, target, function, arrays, expected):
    assert wrong(write(function, *arrays), target) == expected


def test_a_given_shape_settles_a_possible_fault(write, wrong):
    path = write(pool("max", 3, 2, "same_upper"), IMAGE, plain=True, unknown=(2, 3))
    assert wrong(path, "metal") == [[("Pooling", False)]]
    assert wrong(path, "metal", "--inputShape", "x0:1,4,7,7") == [POOLING]
    assert wrong(path, "metal", "--inputShape", "x0:1,4,8,8") == [[]]
    assert wrong(path, "nnapi", "--inputShape", "x0:1,4,8,8") == [POOLING]


def test_a_loop_that_reads_its_iteration_number(write, wrong):
    path = write(lambda x: loop(4, True, [x], lambda i, y: (True, [y + i.astype(np.float32)], [])), IMAGE)
    assert wrong(path, "opencl") == [[], []]
    net = schema.load(path)
    (body,) = net.subgraphs
    next(op for op in body.nodes if op.type == "Cast").inputIndexes = [body.inputs[0]]
    schema.save(net, path)
    assert wrong(path, "opencl") == [[("While", False)]] * 2


def test_a_cubic_interp(write, wrong):
    net = schema.load(path := write(resize, IMAGE))
    next(op.main for op in net.oplists if isinstance(op.main, t.Interp)).resizeType = 3
    schema.save(net, path)
    assert wrong(path, "vulkan") == [[("Interp", True)]] * 2


def test_a_batch_in_a_depthwise_transposed_convolution(write, wrong):
    assert wrong(write(lambda x: deconvolution(x, 4, 1), randn(2, 4, 3, 3)), "vulkan") == [[], []]
    net = schema.load(path := write(lambda x: deconvolution(x, 4, 1), randn(1, 4, 3, 3)))
    net.oplists[0].main.dims = [2, 4, 3, 3]
    schema.save(net, path)
    assert wrong(path, "vulkan") == [[("DeconvolutionDepthwise", True)], []]


def test_the_text_and_the_page_name_it(write, tmp_path):
    path = write(ops.Clip(-1, 1), IMAGE, plain=True)
    out = mnnconv("inspect", path, "--target", "nnapi", "--html", tmp_path / "page.html").out
    page = (tmp_path / "page.html").read_text()
    for text in ("1 op would be computed wrongly", "clips to 0 and 6", "from its source alone"):
        assert text in out
        assert text in page


def test_qnn_cannot_load_an_op_that_only_decomposition_computes(write, inspect):
    found = inspect(write(lambda x: ops.Tile()(x, [1, 2, 1, 1]), IMAGE), "--target", "qnn")
    assert [(x["op"], x["fatal"]) for x in found["target"]["backends"][0]["fallbacks"]] == [("Tile", True)]


@pytest.mark.parametrize(("op", "name"), [(ops.Softmax(1), "Softmax"), (ops.Reduce("max", (1,)), "Reduction MAXIMUM")])
def test_more_rows_than_vulkan_can_start(op, name, write, wrong):
    x = randn(1, 2, 256, 256)
    images, buffers = wrong(write(op, x, plain=True), "vulkan")
    assert (images[-1], buffers) == ((name, False), [])
    assert wrong(write(op, x), "vulkan") == [[], []]


@pytest.mark.parametrize(("height", "found"), [(256, []), (257, [("Deconvolution", False)])])
def test_a_transposed_convolution_of_a_large_image(height, found, write, wrong):
    assert wrong(write(lambda x: deconvolution(x, dilation=1), randn(1, 4, height, 256)), "vulkan") == [found, []]
