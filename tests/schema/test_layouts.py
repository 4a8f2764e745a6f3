"""Tags at the edges, runs of NC4HW4, and files that are resized after a first run."""

import numpy as np
import pytest

from mnnconv import schema
from mnnconv.ir import F32, I64, U8, Const, Graph, Type, Value, build, ops
from tests.schema.cases import check, graph_of, ints, round_trip
from tests.support import check_file, check_graph, randn


def conv(x, outputs=5, kernel=3, **options):
    op = ops.Conv(strides=(1, 1), dilations=(1, 1), pads="same_upper", **options)
    return op(x, randn(outputs, x.shape[1], kernel, kernel) / kernel, randn(outputs))


def test_a_network_stays_packed_from_end_to_end():
    def network(x):
        y = conv(x, act=ops.RELU)
        gate = ops.Unary("sigmoid")(conv(build.reduce("mean", y, [2, 3], keepdims=True), kernel=1))
        y = ops.RELU(ops.PRelu()(ops.ChannelAffine()(y * gate, randn(5), randn(5)), randn(5)) + y)
        y = build.concat([y.slice(1, 1, 4), build.pad(y, [(0, 0), (0, 2)]) * randn(7, 1, 1)], 1)
        return ops.Dense()(build.reduce("mean", conv(y), [2, 3]), randn(4, 5), randn(4))

    check(network, randn(2, 3, 6, 7), unknown=(0, 2, 3))
    kinds, _ = round_trip(graph_of(network, randn(2, 3, 6, 7)))
    assert (kinds["ConvertTensor"], kinds["ReLU"], kinds["Reshape"]) == (2, 0, 1)


@pytest.mark.parametrize("channels", [1, 3, 5, 9])
def test_the_spare_lanes_of_a_packed_tensor_harm_nothing(channels):
    def network(x):
        y = conv(x, channels)
        positive = ops.Unary("square")(y) + ops.Unary("abs")(conv(x, channels, 1))
        risky = [y / positive, ops.Binary("pow")(positive, -0.5), *(ops.Unary(k)(positive) for k in ("log", "rsqrt"))]
        return [conv(v, 8, kernel) for v in risky for kernel in (1, 3)]

    check(network, randn(1, 2, 12, 12), unknown=False, tolerance=1e-3)


@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 1), (2, 5, 1, 1), (1, 1, 3, 4), (2, 5, 3, 4), (4,), (5, 1, 1), (), (2, 2, 5, 3, 4)], ids=str
)
def test_packed_tensors_combine_with_plain_ones(shape):
    def mixed(x, other):
        y = conv(x)
        return [y - other, other - y, Const(randn(*shape)) / (y * y + 1.0), ops.Binary("gt")(y, other), ops.Shape()(y)]

    check(mixed, randn(2, 3, 3, 4), randn(*shape), unknown=(0,))


def test_moving_packed_tensors():
    def moved(x):
        y = conv(x, 11)
        pads = [build.pad(y, [(0, 0), (1, 0), (0, 2)], mode, 2.0) for mode in ("constant", "reflect", "edge")]
        cuts = [y.slice(axis, 1, None, step) for axis in range(4) for step in (1, 2)]
        joins = [build.concat([y, y * 2.0], axis) for axis in range(4)]
        return [*pads, *cuts, *joins, y.slice(1, 8), y.slice(3, 0, 1).squeeze(3), y.astype(I64)]

    check(moved, randn(2, 3, 4, 5), unknown=(0, 2, 3))


@pytest.mark.parametrize("dtype", [F32, U8], ids=str)
def test_tensorflow_images_are_tagged_and_converted_in_place_of_transposes(dtype, tmp_path):
    def network(x):
        return conv((x.astype(F32) * 0.5).transpose((0, 3, 1, 2))).transpose((0, 2, 3, 1))

    x = ints(2, 4, 5, 3, low=0, high=200).astype(dtype)
    check(network, x, unknown=(0, 1, 2), source="TF")
    check(lambda x: conv(x.transpose((0, 3, 1, 2)).astype(F32)), x, unknown=(0, 1, 2), source="TFLITE")
    kinds, raised = round_trip(graph_of(network, x), "TF")
    assert (kinds["ConvertTensor"], kinds["Permute"], raised[-3:]) == (2, 0, ["Transpose", "Conv", "Transpose"])
    schema.write(graph_of(network, x), tmp_path / "m.mnn", source="TF")
    assert schema.read(tmp_path / "m.mnn").formats == {"x0": "NHWC"}


@pytest.mark.parametrize("shape", [(3,), (2, 3), (2, 3, 4), (2, 3, 4, 5), (2, 3, 1, 4, 5)], ids=str)
def test_other_tensorflow_edges_keep_their_order(shape):
    check(lambda x: [x, x + 1.0, ops.Softmax(0)(x), ops.Binary("gt")(x, 0.0)], randn(*shape), source="TF")
    for unknown in (False, True):
        assert round_trip(graph_of(ops.Softmax(len(shape) - 1), randn(*shape), unknown=unknown), "TF")[1] == ["Softmax"]


def test_an_input_can_be_packed(tmp_path):
    x = randn(1, 3, 4, 5)
    graph = graph_of(lambda x: [conv(x), x.reshape(-1)], x)
    schema.write(graph, tmp_path / "m.mnn", source="CAFFE", packed_inputs=["x0"])
    assert schema.read(tmp_path / "m.mnn").formats == {"x0": "NC4HW4"}
    check_file(tmp_path / "m.mnn", {"x0": x}, dict(zip(graph.outputs, graph.eval([x]), strict=True)))


def test_outputs_that_are_inputs_constants_or_each_other():
    x, unused = Value(Type(I64, (2,)), "x"), Value(Type(F32, (1,)), "unused")
    y = x + 1
    graph = Graph([unused, x], {"b": y, "a": y, "x": x, "copy": x, "fixed": Const(randn(2)), "flag": Const(True)})
    written = check_graph(graph, {"unused": randn(1), "x": np.array([3, 4])})
    assert written.module_reasons == ("an input that is also an output (op 'x')",)
    del graph.outputs["x"]
    assert not check_graph(graph, {"unused": randn(1), "x": np.array([3, 4])}).module_reasons


RESIZED = {
    "matmul": (
        lambda a, b: ops.MatMul()(a, b),
        [((1, 1, 2, 3), (1, 1, 3, 2)), ((2, 1, 3, 4), (1, 5, 4, 2)), ((2, 3, 1, 4), (2, 3, 4, 5))],
    ),
    "binary": (
        lambda a, b: [a - b, ops.Binary("gt")(a, b), ops.RELU(a + b)],
        [((1, 1), (1, 1)), ((2, 3), (2, 3)), ((2, 1), (1, 3)), ((1, 3), (4, 3)), ((3, 3), (1, 1))],
    ),
    "movement": (
        lambda a, b: [
            a.transpose((2, 0, 1)),
            ops.Broadcast()(a, ops.Shape()(b)),
            build.concat([a, a], 1),
            a.slice(2, 1),
            ops.Tile()(a, [1, 2, 1]),
        ],
        [((1, 1, 2), (1,)), ((2, 1, 4), (4,)), ((2, 3, 2), (2,)), ((1, 5, 3), (1,))],
    ),
    "gathers": (
        lambda a, b: [op(a, (b * 0.0).astype(I64) - 1) for op in (ops.Gather(0), ops.Gather(1), ops.GatherElements(1))],
        [((1, 1), (1, 1)), ((3, 4), (3, 2)), ((5, 2), (2, 6)), ((2, 2), (1, 1))],
    ),
    "rows": (
        lambda a, b: [
            ops.GatherND()(a, (b * 0.0).astype(I64).reshape(-1, 1) - 1),
            ops.CumSum(0)(a),
            ops.Softmax(0)(a),
            ops.LayerNorm(1, 1e-3)(a),
        ],
        [((1, 1), (1,)), ((3, 4), (5,)), ((2, 20), (2,))],
    ),
}


@pytest.mark.parametrize("name", RESIZED)
def test_one_loaded_file_at_several_sizes(name):
    function, shapes = RESIZED[name]
    feeds = [{f"x{i}": randn(*shape, seed=i) for i, shape in enumerate(pair)} for pair in shapes]
    check_graph(graph_of(function, *feeds[0].values(), unknown=True), feeds)


def test_batch_axes_of_unknown_size_come_back_as_one_product():
    assert round_trip(graph_of(ops.MatMul(), randn(2, 3, 4, 5), randn(2, 3, 5, 4), unknown=True))[1] == ["MatMul"]
