import pytest

from mnnconv.ir import BOOL, branch, build, ops
from mnnconv.ir.names import source_of
from tests.passes.helpers import kinds, nhwc_conv, optimized, tensor, weights
from tests.support import check_graph, randn


def excite(y):
    gate = ops.MatMul()(build.reduce("mean", y, (1, 2)), weights(4, 4))
    return y * ops.Unary("sigmoid")(gate).reshape(-1, 1, 1, 4)


BETWEEN = {
    "broadcast": lambda y: ops.Unary("tanh")(y * weights(4) + weights(y.shape[2], 1)),
    "residual": lambda y: y + nhwc_conv(y),
    "split": lambda y: build.concat(build.split(y, 3, [1, 3])[::-1], 3),
    "pad": lambda y: build.pad(y, [(0, 0), (1, 1), (0, 1), (0, 2)], "reflect"),
    "excite": excite,
    "shape": lambda y: y / build.take(ops.Shape()(y), 1).astype("float32"),
    "repeat": lambda y: ops.Tile()(y.unsqueeze(2), [1, 1, 2, 1, 1]).reshape(0, y.dim(1) * 2, y.dim(2), 4),
}


def transposes(graph):
    return sum(isinstance(node.op, ops.Transpose) for node in graph.all_nodes())


@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("shape", [(1, 6, 5, 3), (None, None, 5, 3)])
def test_transposes_stay_only_at_the_edges(between, shape):
    x = tensor(*shape)
    graph = optimized(x, nhwc_conv(BETWEEN[between](nhwc_conv(x))))
    assert transposes(graph) == 2
    check_graph(graph, {"x": randn(1, 6, 5, 3)})


def test_a_channel_shuffle_keeps_one_transpose():
    x = tensor(None, None, None, 3)
    y = nhwc_conv(x, 6)
    y = y.reshape(0, 0, 0, 2, 3).transpose((0, 1, 2, 4, 3)).reshape(0, 0, 0, 6)
    assert transposes(optimized(x, nhwc_conv(y))) == 3


def test_flatten_before_a_dense_layer_permutes_the_weights():
    x = tensor(None, 3, 2, 3)
    y = ops.MatMul()(nhwc_conv(x).reshape(-1, 24), weights(24, 5))
    assert kinds(optimized(x, y)) == ["Transpose", "Conv", "Reshape", "Dense"]


def test_a_transpose_is_not_multiplied_by_a_split_but_the_bias_still_folds():
    x = tensor(1, 3, 2, 3)
    graph = optimized(x, *(part.reshape(-1) for part in build.split(nhwc_conv(x) + weights(4), 3, [2, 2])))
    assert transposes(graph) == 2
    assert not {"add", "ChannelAffine"} & set(kinds(graph))


def test_subgraphs_are_settled():
    x, flag = tensor(1, 4, 5, 4), tensor(dtype=BOOL, name="flag")
    (y,) = branch(flag, lambda: [nhwc_conv(ops.RELU(nhwc_conv(x)))], lambda: [x])
    assert transposes(optimized([x, flag], y)) == 2


def test_a_transposed_tensor_says_so_in_its_name():
    x = tensor(1, 4, 5, 3)
    y = ops.RELU(nhwc_conv(x))
    y.name = "relu"
    graph = optimized(x, nhwc_conv(y))
    assert source_of(graph.nodes[1].output.name) == ("relu", (0, 3, 1, 2))
    assert source_of("odd@1,1") == ("odd@1,1", None)
