"""Removing a unit must equal zeroing the weights that read it, and dropping zeroed channels must change nothing."""

import numpy as np
import pytest

import mnnconv
from mnnconv import schema
from mnnconv.ir import build, ops
from mnnconv.passes.channels.groups import Group, find_groups
from mnnconv.passes.channels.removal import parameters_of, remove
from mnnconv.passes.channels.tracing import Channels, weight_axes
from mnnconv.passes.channels.zeroed import drop_zeroed_channels
from mnnconv.quantize.pruning.selection import with_parameters
from tests.support import check_file, check_graph, randn
from tests.support.checks import assert_close
from tests.support.commands import mnnconv as command
from tests.support.commands import save_onnx
from tests.support.layers import attention, conv, dense, graph_of, noise, widths

SHAPE = (2, 3, 6, 6)
SIGMOID = ops.Unary("sigmoid")


def pool(x, kind="max", **options):
    return ops.Pool(kind=kind, window=(3, 3), strides=(1, 1), dilations=(1, 1), pads=((1, 1),) * 2, **options)(x)


def excite(x):
    return x * SIGMOID(conv(conv(build.reduce("mean", x, (2, 3), keepdims=True), 6, act=ops.RELU), x.shape[1]))


def upsample(x, groups=1):
    op = ops.ConvTranspose(strides=(2, 2), dilations=(1, 1), pads=((0, 0),) * 2, output_pads=(0, 0), groups=groups)
    return op(x, noise(x.shape[1], 12 // groups, 2, 2), noise(12))


def tokens(x):
    return x.reshape(0, x.shape[1], -1).transpose((0, 2, 1))


def heads_last(x):
    return attention(ops.LayerNorm(2, 1e-5)(tokens(x)), 4).transpose((0, 2, 1)).unsqueeze(3)


#: What stands between a layer of 8 channels and a last one, and the count of units in each group.
CASES = {
    "activation": (lambda x: ops.PRelu()(ops.ChannelAffine()(SIGMOID(x), noise(8), noise(8)), noise(8)), [8]),
    "residual": (lambda x: x + conv(conv(x, 6, 3, act=ops.RELU), 8), [8, 6]),
    "concatenation": (lambda x: pool(build.concat([x, conv(x, 5), x], 1)), [8, 5]),
    "split": (lambda x: x.slice(1, 0, 4) * SIGMOID(x.slice(1, -4)), [4]),
    "uneven split": (lambda x: build.concat([x.slice(1, 0, 3), conv(x.slice(1, 3), 4)], 1), [5, 3, 4]),
    "depthwise": (lambda x: conv(x, 16, 3, groups=8), [8]),
    "grouped": (lambda x: conv(x, 12, 3, groups=4), [4]),
    "group norm": (lambda x: ops.GroupNorm(4, 1e-5)(x), [4]),
    "instance norm": (lambda x: ops.GroupNorm(8, 1e-5)(x), [8]),
    "excitation": (excite, [8, 6]),
    "spatial gate": (lambda x: x * SIGMOID(conv(x, 1)), [8]),
    "transposed": (upsample, [8, 12]),
    "transposed groups": (lambda x: upsample(x, 4), [4]),
    "constant": (lambda x: build.pad(x * noise(8, 1, 1), [(0, 0), (0, 0), (1, 0), (0, 1)], fill=2.0), [8]),
    "resize": (lambda x: ops.Resize("linear", "half_pixel")(x, np.float32([2, 2])), [8]),
    "flattening": (lambda x: dense(pool(x).transpose((0, 2, 3, 1)).reshape(0, -1), 7).unsqueeze(2, 3), [8, 7]),
    "its own shape": (lambda x: ops.Reshape()(ops.Softmax(2)(x.reshape(0, 8, -1)), ops.Shape()(x)), [8]),
    "sizes as numbers": (lambda x: x / build.reduce("prod", ops.Shape()(x)).astype(np.float32) * 500, [8]),
    "heads": (heads_last, [4, 8]),
    "layer norm": (lambda x: ops.LayerNorm(1, 1e-5)(x), []),
    "softmax": (ops.Softmax(1), []),
    "response norm": (ops.LRN(3, 1.0, 0.5), []),
    "sum of channels": (lambda x: x - build.reduce("mean", x, [1], keepdims=True), []),
    "every other channel": (lambda x: x.slice(1, 0, None, 2), []),
    "padded channels": (lambda x: build.pad(x, [(0, 0), (1, 1)]), []),
    "pixel shuffle": (lambda x: x.reshape(0, 2, 2, 2, 6, 6).transpose((0, 1, 4, 2, 5, 3)).reshape(0, 2, 12, 12), []),
    "product over channels": (lambda x: ops.MatMul()(tokens(x), x.reshape(0, 8, -1)).unsqueeze(3), []),
}


@pytest.mark.parametrize("batch", [2, None])
@pytest.mark.parametrize("case", CASES)
def test_removing_units_equals_zeroing_the_weights_that_read_them(case, batch):
    between, sizes = CASES[case]
    graph = graph_of(lambda x: conv(between(conv(x, 8, 3)), 5), (batch, *SHAPE[1:]))
    channels = Channels(graph)
    groups = find_groups(channels)
    assert [len(group.units) for group in groups] == sizes
    removed = np.zeros(channels.unit_count, bool)
    for group in groups:
        removed[group.units[:-1:2]] = True
    zeroed = {}
    for layer in channels.readers():
        w, bias = map(np.copy, parameters_of(layer))
        np.moveaxis(w, weight_axes(layer)[1], 0)[removed[channels.units(layer.inputs[0])]] = 0
        zeroed[layer] = w, bias
    x, smaller = randn(*SHAPE), remove(channels, removed, {})
    (expected,) = with_parameters(graph, zeroed).eval([x])
    assert (sum(widths(smaller)) < sum(widths(graph))) == bool(sizes)
    assert_close(smaller.eval([x])[0], expected)
    if batch is None and sizes:
        check_graph(smaller, {"x": x}, {"y": expected})


def test_outputs_inputs_and_shared_weights_keep_their_channels():
    def model(x):
        shown, first = conv(x, 8), conv(x, 8)
        again = first.op(-x, *first.inputs[1:])
        return {"shown": shown, "y": conv(shown, 4) + conv(first, 4) + conv(again, 4) + conv(conv(x, 3) + x, 4)}

    assert not find_groups(Channels(graph_of(model, SHAPE)))


@pytest.mark.parametrize(
    ("units", "width", "multiple", "kept"),
    [
        (10, 1, 1, [8, 4]),
        (64, 1, 32, [32]),
        (70, 1, 32, range(64, 0, -8)),
        (130, 1, 1, range(128, 0, -16)),
        (3, 64, 1, [2, 1]),
    ],
)
def test_counts_suit_vector_kernels(units, width, multiple, kept):
    assert [units - n for n in Group(np.arange(units), (), width).removable(multiple)] == list(kept)


def no_filters(w, bias):
    w[3:8] = 0


def no_filters_or_bias(w, bias):
    w[3:8] = bias[3:8] = 0


def positive_constants(w, bias):
    w[3:8], bias[3:8] = 0, 1


def no_columns(w, bias):
    w[:, 4:8] = 0


ZEROED = {
    "constants join a bias": (lambda x: conv(pool(SIGMOID(conv(x, 12, edit=no_filters))), 5), [8, 5]),
    "padding hides zeros": (lambda x: conv(conv(x, 12, act=ops.RELU, edit=no_filters_or_bias), 5, 3), [8, 5]),
    "padding shows constants": (lambda x: conv(conv(x, 12, edit=positive_constants), 5, 3), [12, 5]),
    "so does an average": (
        lambda x: conv(pool(conv(x, 12, edit=positive_constants), "average", count_pads=True), 5),
        [12, 5],
    ),
    "and a constant that varies": (lambda x: conv(conv(x, 12, edit=no_filters) + noise(12, 6, 1), 5), [12, 5]),
    "no weight": (lambda x: conv(conv(x, 12), 5, 3, edit=no_columns), [8, 5]),
    "another reader": (lambda x: conv(h := conv(x, 12), 5, edit=no_columns) + conv(h, 5), [12, 5, 5]),
    "one side of a sum": (lambda x: conv(conv(x, 12, edit=no_filters) + conv(x, 12), 5), [12, 12, 5]),
    "both sides": (lambda x: conv(conv(x, 12, edit=no_filters) + conv(x, 12, edit=no_filters), 5), [8, 8, 5]),
    "depthwise": (lambda x: conv(conv(conv(x, 12, edit=no_filters_or_bias), 12, 3, groups=12), 5), [8, 8, 5]),
    "gated": (lambda x: conv(excite(conv(x, 12, edit=no_filters_or_bias)), 5, 3), [8, 6, 8, 5]),
    "a head": (lambda x: attention(tokens(x), 3, edit=no_columns), [24, 3]),
}


@pytest.mark.parametrize("case", ZEROED)
def test_zeroed_channels_go_only_where_that_is_exact(case):
    model, expected = ZEROED[case]
    graph, x = graph_of(model, SHAPE), randn(*SHAPE)
    smaller = drop_zeroed_channels(graph)
    assert widths(smaller) == expected
    assert_close(smaller.eval([x])[0], graph.eval([x])[0], 1e-6)


def test_conversion_drops_channels_whose_batch_norm_was_zeroed(tmp_path):
    text = """net (float[1,3,6,6] x) => (float[1,5,6,6] y) {
        conv = Conv(x, first)
        norm = BatchNormalization(conv, gamma, beta, beta, variance)
        hidden = Relu(norm)
        y = Conv(hidden, second)
    }"""
    weights = {"first": randn(16, 3, 1, 1), "second": randn(5, 16, 1, 1), "beta": randn(16)}
    gamma = np.float32(np.arange(16) % 2)
    source = save_onnx(tmp_path / "net.onnx", text, gamma=gamma, variance=gamma + 1, **weights)
    inputs, whole, small = {"x": randn(1, 3, 6, 6)}, tmp_path / "whole.mnn", tmp_path / "small.mnn"
    mnnconv.convert(source, whole, optimize_level=0)
    mnnconv.convert(source, small, verify=True)
    assert [widths(schema.read_graph(path)) for path in (whole, small)] == [[16, 5], [8, 5]]
    assert "hidden" not in schema.load(small).tensorName
    check_file(small, inputs, mnnconv.Session(whole).run(inputs))
    assert command("verify", small, "--against", source, "--layers").code == 0
