"""The forms that avoid the faults of stock's GPU and NPU backends.

No wheel has those backends, so each test pins what the file holds, checks its numbers on the CPU, and reads it back.
"""

from dataclasses import replace

import numpy as np
import pytest

from mnnconv import schema
from mnnconv.ir import F32, I8, I32, U8, build, loop, ops
from mnnconv.schema.blobs import from_blob
from tests.schema.cases import check, ints
from tests.support import randn


def members(file, family):
    return sorted(op.main.opType for op in file.get(family, []))


def pool(kind, window, stride, pads, **options):
    pads = pads if isinstance(pads, str) else (pads, pads)
    return ops.Pool(kind=kind, window=(window,) * 2, strides=(stride,) * 2, dilations=(1, 1), pads=pads, **options)


def start_pads(op):
    return op.main.padY, op.main.padX


IMAGE = randn(2, 5, 10, 10) - 1


@pytest.mark.parametrize("unknown", [False, (2, 3)])
@pytest.mark.parametrize(("stride", "pads", "ceil"), [(1, (1, 1), False), (2, (1, 1), True), (2, (0, 2), False)])
def test_padding_that_an_average_counts_is_an_op(written, read_back, stride, pads, ceil, unknown):
    op = pool("average", 3, stride, pads, count_pads=True, ceil=ceil)
    (pooling,) = written(op, IMAGE, unknown=unknown)["Pooling"]
    assert (pooling.main.countType, start_pads(pooling)) == ("EXCLUDE_PADDING", (0, 0))
    check(op, IMAGE, unknown=unknown)
    assert read_back(op, IMAGE, unknown=unknown) == [op]


@pytest.mark.parametrize("unknown", [False, (2, 3)])
def test_an_average_without_padding_counts_no_overhang(written, unknown):
    op = pool("average", 3, 2, (0, 0), count_pads=True, ceil=True)
    assert [each.main.countType for each in written(op, IMAGE, unknown=unknown)["Pooling"]] == ["EXCLUDE_PADDING"]
    check(op, IMAGE, unknown=unknown)


@pytest.mark.parametrize(("kind", "unknown"), [("max", False), ("max", (2, 3)), ("average", False)])
def test_no_window_is_larger_than_its_input(written, read_back, kind, unknown):
    op, image = pool(kind, 7, 1, (3, 3)), IMAGE[:, :, :5, :6]
    file = written(op, image, unknown=unknown)
    assert [start_pads(pooling) for pooling in file["Pooling"]] == [(0, 0)]
    check(op, image, unknown=unknown)
    assert read_back(op, image, unknown=unknown) == [replace(op, allow_oversize=kind == "max" and bool(unknown))]


@pytest.mark.parametrize("unknown", [False, (2, 3)])
@pytest.mark.parametrize("kind", ["max", "average"])
def test_the_usual_pools_cost_no_copy(written, kind, unknown):
    assert "Padding" not in written(pool(kind, 3, 2, (1, 1)), IMAGE, unknown=unknown)


@pytest.mark.parametrize(("kind", "window"), [("max", 2), ("average", 2), ("max", 3)])
def test_same_pooling_of_an_unknown_size_has_explicit_padding(written, read_back, kind, window):
    op = pool(kind, window, 2, "same_upper")
    assert [pooling.main.padType for pooling in written(op, IMAGE, unknown=(2, 3))["Pooling"]] == ["CAFFE"]
    check(op, IMAGE[:, :, :9], unknown=(2, 3))
    assert [type(read) for read in read_back(op, IMAGE, unknown=(2, 3))] == [ops.Pool]


@pytest.mark.parametrize("op", [ops.Clip(-1, 1), ops.Clip(0, 1), ops.Clip(2.0**-23, 2.0**-20)])
def test_only_relu6_is_written_as_relu6(written, read_back, op):
    assert "ReLU6" not in written(op, IMAGE)
    assert "ReLU6" in written(ops.RELU6, IMAGE)
    check(op, IMAGE)
    assert read_back(op, IMAGE) == [op]


@pytest.mark.parametrize("shape", [(7,), (3, 7), (2, 5, 3, 3)])
def test_a_leaky_relu_is_a_prelu(written, read_back, shape):
    op, x = ops.LeakyRelu(0.25), randn(*shape)
    assert written(op, x).keys() == {"Input", "PReLU"}
    check(op, x)
    assert read_back(op, x) == [op]


@pytest.mark.parametrize("exponent", [2.0, 3.0, 4.0, 7.0, -2.0, -3.0])
def test_a_whole_power_has_no_negative_base(written, exponent):
    def power(x):
        return ops.Binary("pow")(x, exponent)

    x = randn(3, 5)
    for op in written(power, x).get("BinaryOp", []):
        assert op.main.opType != "POW" or op.sources[0].main.opType == "MAXIMUM"
    check(power, x, unknown=False)


def test_a_power_is_read_as_one(read_back):
    assert read_back(lambda x: ops.Binary("pow")(x, 7.0), randn(3, 5)) == [ops.Binary("pow")]


@pytest.mark.parametrize("kind", ["fmod", "mod"])
def test_the_remainder_of_floats_is_taken_of_magnitudes(written, read_back, kind):
    a, b = randn(4, 5) * 3, randn(4, 5, seed=1)
    (mod,) = (op for op in written(ops.Binary(kind), a, b)["BinaryOp"] if op.main.opType == "MOD")
    assert [source.main.opType for source in mod.sources] == ["MAXIMUM", "MAXIMUM"]
    check(ops.Binary(kind), a, b, unknown=False)
    assert read_back(ops.Binary(kind), a, b) == [ops.Binary(kind)]


def test_the_remainder_of_integers_needs_no_floormod(written, read_back):
    op, a, b = ops.Binary("fmod"), np.int32([7, -7, 7, -7, -6, -(2**31)]), np.int32([2, 2, -2, -2, 3, 3])
    assert "FLOORMOD" not in members(written(op, a, b), "BinaryOp")
    check(op, a, b)
    assert read_back(op, a, b) == [op]


@pytest.mark.parametrize("kind", ["mod", "fmod"])
@pytest.mark.parametrize("divisor", [1, 3, 1000])
def test_no_remainder_by_a_positive_number_is_taken_of_a_negative_one(written, read_back, kind, divisor):
    def rest(x):
        return ops.Binary(kind)(x, divisor)

    x = np.int32([7, -7, 6, -6, 0, -1, -1000, -1001, 123456, -123456])
    (mod,) = (op for op in written(rest, x)["BinaryOp"] if op.main.opType == "MOD")
    assert mod.sources[0].type == "Select"
    check(rest, x)
    assert read_back(lambda x: x % divisor, x) == [ops.Binary("mod")]


def test_the_remainders_of_the_extreme_integers():
    check(lambda x: (x % 3, x % (2**31 - 1)), np.int32([-(2**31), 1 - 2**31, 2**31 - 1, -1]))


def test_floor_division_by_a_constant_needs_no_floordiv(written, read_back):
    x = np.int32([7, -7, 6, -6, 0, -1, -(2**31), 2**31 - 1])
    assert "FLOORDIV" not in members(written(lambda x: x // 3, x), "BinaryOp")
    assert members(written(lambda x: ops.Shape()(x) // 3, x, unknown=True), "BinaryOp") == ["FLOORDIV"]
    check(lambda x: x // 3, x)
    assert read_back(lambda x: x // 3, x) == [ops.Binary("floordiv")]


@pytest.mark.parametrize("unknown", [False, (0,)])
def test_a_layer_norm_has_few_leading_axes(written, read_back, unknown):
    op, x = ops.LayerNorm(4, 2.0**-16), randn(2, 3, 2, 4, 7)
    (norm,) = written(op, x, unknown=unknown)["LayerNorm"]
    assert norm.sources[0].sources[0].main.dims == [-1, 7]
    check(op, x, unknown=unknown)
    assert read_back(op, x, unknown=unknown) == [op]


@pytest.mark.parametrize(("shape", "axis", "row"), [((7,), 0, 7), ((3, 7), 0, 21), ((2, 3, 7), 1, 21)])
def test_a_layer_norm_across_the_batch_or_the_channels_works_on_rows(written, read_back, shape, axis, row):
    op, x = ops.LayerNorm(axis, 2.0**-16), randn(*shape)

    def norm(x):
        return op(x, randn(*shape[axis:], seed=1), randn(*shape[axis:], seed=2))

    assert written(norm, x)["LayerNorm"][0].sources[0].sources[0].main.dims == [-1, row]
    check(norm, x, unknown=range(axis))
    assert read_back(norm, x) == [op]


@pytest.mark.parametrize("unknown", [False, (0,)])
@pytest.mark.parametrize(("shape", "axis"), [((2, 3, 7), 1), ((2, 3, 4, 5), 0), ((2, 3, 4, 5, 2), 3), ((2,) * 5, 4)])
def test_a_reduction_keeps_the_axes_of_an_image(written, read_back, shape, axis, unknown):
    op, x = ops.Reduce("sum", (axis,)), randn(*shape)
    (reduction,) = written(op, x, unknown=unknown)["Reduction"]
    assert (reduction.main.keepDims, reduction.main.dim) == (True, [axis if axis < 3 else 1])
    check(op, x, unknown=unknown)
    assert read_back(op, x, unknown=unknown) == [op]


@pytest.mark.parametrize(("stride", "kind"), [(1, "Convolution"), (2, "Deconvolution")])
@pytest.mark.parametrize(("groups", "per_group", "suffix"), [(1, 3, ""), (2, 3, ""), (4, 1, "Depthwise")])
def test_no_transposed_convolution_is_dilated(written, stride, kind, groups, per_group, suffix):
    geometry = {"strides": (stride, 1), "dilations": (2, 3), "pads": ((1, 0), (2, 3)), "output_pads": (1, 0)}

    def layer(x):
        op = ops.ConvTranspose(groups=groups, act=ops.RELU, **geometry)
        return op(x, randn(4, per_group, 3, 2), randn(groups * per_group))

    x = randn(2, 4, 5, 6)
    assert {op.main.common.dilateX for op in written(layer, x)[kind + suffix]} == {3 if stride == 1 else 1}
    check(layer, x, unknown=(0, 2, 3))


@pytest.mark.parametrize("exclusive", [False, True])
def test_a_running_sum_goes_forwards(written, read_back, exclusive):
    op, x = ops.CumSum(1, exclusive, reverse=True), randn(2, 5, 3)
    assert [cumsum.main.reverse for cumsum in written(op, x)["CumSum"]] == [False]
    check(op, x)
    assert read_back(op, x) == [op]


def test_a_product_of_integers_keeps_the_axes_of_an_image(written, read_back):
    op, a, b = ops.Binary("mul"), ints(3, 4), ints(3, 4, seed=1)
    assert [reduction.main.keepDims for reduction in written(op, a, b)["Reduction"]] == [True]
    check(op, a, b)
    assert read_back(op, a, b) == [op]


def test_cubic_resizing_is_not_left_to_interp(written):
    assert "Interp" not in written(lambda x: ops.Resize("cubic", "align_corners")(x, [15, 15]), IMAGE)


def top(axis, k):
    return lambda x: ops.TopK(axis).apply(x, k)


@pytest.mark.parametrize(("shape", "axis"), [((1500,), 0), ((1, 1500), 1), ((1, 1500, 1), 1)])
def test_many_of_a_long_row_are_picked_from_a_packed_tensor(written, shape, axis):
    x = ints(*shape, low=0, high=400).astype(F32)
    packed = [op for op in written(top(axis, 20), x)["TopKV2"] if op.sources[0].type == "ConvertTensor"]
    assert [op.sources[0].main.dest for op in packed] == ["NC4HW4"] * 2  # the values, and the keys of their positions
    assert "ConvertTensor" not in written(top(axis, 8), x)
    check(top(axis, 20), x, unknown=(axis,))


@pytest.mark.parametrize(("shape", "axis"), [((3, 1500), 1), ((1500, 2), 0), ((3, 1100, 4), 1)])
def test_each_of_a_few_long_rows_is_packed(written, read_back, shape, axis):
    x = ints(*shape, low=0, high=400).astype(F32)
    packed = [op for op in written(top(axis, 20), x)["TopKV2"] if op.sources[0].type == "ConvertTensor"]
    assert [op.sources[0].main.dest for op in packed] == ["NC4HW4"] * 2 * (x.size // shape[axis])
    check(top(axis, 20), x, unknown=(axis,))
    assert {type(op) for op in read_back(top(axis, 20), x)} <= {ops.TopK, ops.Transpose, ops.Reshape}


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(
    ("shape", "axis", "k", "unknown"),
    [
        ((2, 8400), 1, 300, (0,)),
        ((3, 4096), 1, 512, (0,)),
        ((65, 1025), 1, 9, False),
        ((2, 3, 2048), 2, 20, (0,)),
        ((2, 1500, 3), 1, 20, (0,)),
    ],
)
def test_many_long_rows_are_ranked_in_heats(written, read_back, shape, axis, k, unknown, largest):
    def best(x):
        return ops.TopK(axis, largest).apply(x, k)

    x = ints(*shape, low=-200, high=200).astype(F32)
    assert len(written(best, x, unknown=unknown)["TopKV2"]) >= 6
    check(best, x, unknown=unknown)
    read = read_back(best, x, unknown=unknown)
    assert {type(op) for op in read} <= {ops.TopK, ops.Transpose, ops.Reshape}
    assert {op.largest for op in read if isinstance(op, ops.TopK)} == {largest}


def test_rows_of_integers_are_packed_whatever_k_is(written):
    def best(x, k):
        return ops.TopK(1).apply(x, k)[0]

    arrays = ints(2, 12), np.array(5, I32)
    assert [op.sources[0].type for op in written(best, *arrays)["TopKV2"]] == ["ConvertTensor"] * 2
    check(best, *arrays, unknown=False)


def test_integer_keys_are_joined_by_bit_operations(written):
    sorts = written(top(1, 5), randn(3, 40))["TopKV2"]
    keys = [op.sources[0].main.opType for op in sorts if op.sources[0].type == "BinaryOp"]
    assert keys == ["BITWISE_OR"] * 2


@pytest.mark.parametrize("unknown", [False, (0,)])
def test_the_last_axis_is_ranked_in_a_matrix(written, read_back, unknown):
    x = randn(2, 3, 12)
    assert {from_blob(op.sources[2].main).item() for op in written(top(2, 5), x, unknown=unknown)["TopKV2"]} == {1}
    check(top(2, 5), x, unknown=unknown)
    assert set(read_back(top(2, 5), x, unknown=unknown)) == {ops.TopK(2)}


def test_the_axis_of_element_wise_indexing_is_computed(written, read_back):
    def both(x, indices):
        return ops.ScatterElements(1)(x, indices, ops.GatherElements(1)(x, indices))

    arrays = randn(3, 5), ints(3, 2, low=0, high=4)
    file = written(both, *arrays)
    assert [file[kind][0].sources[-1].type for kind in ("GatherElements", "ScatterElements")] == ["Identity"] * 2
    assert read_back(both, *arrays) == [ops.GatherElements(1), ops.ScatterElements(1)]


def test_a_loop_carries_its_own_counter(written, tmp_path):
    def total(x):
        return loop(4, True, [build.take(x, 0)], lambda i, sum_: (True, [sum_ + build.take(x, i)], []))

    x = randn(4, 3)
    written(total, x)
    (body,) = schema.load(tmp_path / "model.mnn").subgraphs
    assert not any(body.inputs[0] in op.inputIndexes for op in body.nodes)
    (read,) = (node.op for node in schema.read(tmp_path / "model.mnn").graph.nodes if isinstance(node.op, ops.Loop))
    assert read.body.use_counts()[read.body.inputs[0]]
    check(total, x, unknown=False)


@pytest.mark.parametrize("shape", [(4,), (4, 3), (4, 2, 3)])
def test_a_loop_stacks_what_only_the_cpu_computes(written, tmp_path, shape):
    def rows(x):
        return loop(4, True, [], lambda i, *_: (True, [], [build.take(x, i) * 2.0, i * 3]))

    x = randn(*shape)
    written(rows, x)
    (body,) = schema.load(tmp_path / "model.mnn").subgraphs
    floats, integers = (next(op for op in body.nodes if index in op.outputIndexes) for index in body.outputs[-2:])
    assert (floats.type, integers.main.opType) == ("MatrixBandPart", "LEFTSHIFT")
    nodes = schema.read(tmp_path / "model.mnn").graph.all_nodes()
    assert not any(isinstance(node.op, ops.Select) and node.output.dtype == F32 for node in nodes)
    check(rows, x, unknown=range(1, x.ndim))


def test_no_constant_is_empty(written, read_back):
    def nothing(x):
        return x.slice(0, 0, 0), -x

    x = randn(3, 4)
    assert all(from_blob(op.main).size for op in written(nothing, x)["Const"])
    check(nothing, x, unknown=False)
    assert read_back(nothing, x) == [ops.Unary("neg")]


@pytest.mark.parametrize(
    ("op", "shape", "pieces"),
    [
        (ops.Softmax(1), (1, 2, 256, 256), 2),
        (ops.Softmax(1), (2, 2, 256, 256), 4),
        (ops.Softmax(1), (65535, 2), 1),
        (ops.Reduce("max", (3,)), (1, 300, 300, 2), 2),
        (ops.Reduce("sum", (0, 1)), (2, 2, 70000), 2),
        (ops.Reduce("mean", (1,), keepdims=True), (1, 3, 70000), 2),
    ],
)
def test_no_softmax_or_reduction_has_more_rows_than_vulkan_can_start(op, shape, pieces, written, read_back):
    x = randn(*shape)
    assert len(written(op, x)["Softmax" if isinstance(op, ops.Softmax) else "Reduction"]) == pieces
    assert read_back(op, x) == [op]
    check(op, x, unknown=(0,))


def test_slices_in_another_order_are_not_read_as_the_whole():
    check(lambda x: build.concat([ops.Softmax(1)(x.slice(0, *ends)) for ends in ((2, 4), (0, 2))], 0), randn(4, 3))


@pytest.mark.parametrize("plane", [(3, 5), (5,)], ids=str)
@pytest.mark.parametrize("channels", [1, 3, 4, 6])
def test_a_scale_has_whole_fours_of_channels(channels, plane, written, read_back):
    def scale(x):
        return ops.ChannelAffine(1)(x, randn(channels), randn(channels) + 1)

    x = randn(2, channels, *plane)
    assert [op.main.scaleData.size for op in written(scale, x).get("Scale", [])] == [4] * (channels == 4)
    assert channels == 1 or read_back(scale, x) == [ops.ChannelAffine(1)]
    assert ("Scale" in written(scale, x, unknown=True)) == (channels == 4)
    check(scale, x)


@pytest.mark.parametrize(("batch", "unknown", "inputs"), [(1, False, 1), (1, (0,), 3), (2, False, 3)])
def test_a_batch_in_a_depthwise_transposed_convolution_has_fed_weights(batch, unknown, inputs, written):
    def layer(x):
        geometry = {"strides": (2, 2), "dilations": (1, 1), "pads": ((1, 1), (0, 1)), "output_pads": (0, 0)}
        return ops.ConvTranspose(groups=6, act=ops.RELU, **geometry)(x, randn(6, 1, 3, 4), randn(6))

    x = randn(batch, 6, 4, 5)
    assert [len(op.sources) for op in written(layer, x, unknown=unknown)["DeconvolutionDepthwise"]] == [inputs]
    check(layer, x, unknown=unknown)


@pytest.mark.parametrize("dtype", [F32, I32])
@pytest.mark.parametrize("op", [ops.CumSum(1), ops.CumSum(1, exclusive=True), ops.CumSum(1, reverse=True)], ids=str)
def test_no_running_sum_has_two_entries(op, dtype, written, read_back):
    x = ints(3, 2, 4).astype(dtype)
    assert "Padding" not in written(op, ints(3, 5, 4).astype(dtype))
    for unknown in (False, (1,)):
        assert "Padding" in written(op, x, unknown=unknown)
        assert read_back(op, x, unknown=unknown) == [op]
    check(op, x)
    check(op, x[:, :1])


EXTREME_ROWS = np.int32(
    [
        [-(2**31), 2**31 - 1, 0, -1],
        [2**24 + 1, 2**24 + 3, 2**24, 2**24 + 2],
        [-(2**30) - 1, -(2**30) - 2049, -(2**30), -(2**30) - 2],
        [2047, 2048, 4095, 4096],
        [-(2**31), -(2**31), -(2**31) + 1, -(2**31)],
    ]
)


@pytest.mark.parametrize("kind", ["max", "min"])
@pytest.mark.parametrize(("axes", "keepdims"), [((1,), False), ((0,), True), ((0, 1), False)])
def test_the_extreme_of_integers_is_found_among_floats(kind, axes, keepdims, written, read_back):
    op = ops.Reduce(kind, axes, keepdims)
    assert [reduction.sources[0].main.dstT for reduction in written(op, EXTREME_ROWS)["Reduction"]] == ["DT_FLOAT"] * 3
    assert {type(read) for read in read_back(op, EXTREME_ROWS)} <= {ops.Reduce, ops.Squeeze}
    check(op, EXTREME_ROWS)
    check(op, ints(6, 50, low=-(2**23), high=2**23))


@pytest.mark.parametrize(("bound", "digits"), [(2048, 1), (2049, 2), (2**22, 2), (2**22 + 1, 3)])
@pytest.mark.parametrize("kind", ["max", "min"])
def test_integers_of_a_known_range_take_fewer_digits(kind, bound, digits, written):
    def extreme(x):
        return ops.Reduce(kind, (1,))(ops.Binary("max")(ops.Binary("min")(x, bound), -bound))

    x = np.int32([[bound, bound - 1], [-bound, 1 - bound], [bound, -bound]])
    assert len(written(extreme, x)["Reduction"]) == digits
    check(extreme, x)


@pytest.mark.parametrize("kind", ["max", "min"])
@pytest.mark.parametrize("length", [9, 3000])
def test_the_first_extreme_of_integers_and_flags_needs_no_argmax(kind, length, written):
    def positions(x):
        op = ops.ArgReduce(1, kind)
        return op(x), op(ops.Binary("gt")(x, 0)), op(ops.Binary("gt")(x, 0).astype(F32))

    x = ints(4, length, low=-1, high=2)
    x[0, :-3] = 1
    assert not {"ArgMax", "ArgMin"} & written(positions, x).keys()
    check(positions, x)


def test_a_row_of_integers_is_sorted_in_a_packed_tensor(written):
    x = ints(12)
    assert "ConvertTensor" in [op.sources[0].type for op in written(top(0, 3), x)["TopKV2"]]
    check(top(0, 3), x)


@pytest.mark.parametrize("kind", ["max", "min"])
@pytest.mark.parametrize("axes", [(1,), (0, 1)])
def test_any_and_all_are_counted(kind, axes, written):
    x = np.array([[True, True], [True, False], [False, False]])
    assert {op.main.operation for op in written(ops.Reduce(kind, axes), x)["Reduction"]} == {"SUM"}
    check(ops.Reduce(kind, axes), x)
    check(ops.Reduce(kind, axes), x[:1])


def test_a_softmax_along_the_fourth_of_five_axes_works_on_rows(written):
    x = randn(2, 1, 3, 4, 2)
    assert [op.main.axis for op in written(ops.Softmax(3), x)["Softmax"]] == [1]
    check(ops.Softmax(3), x)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("row", [(8,), (5,), (3, 2), (1,)], ids=str)
def test_a_table_of_bytes_is_held_in_words(dtype, row, written, read_back):
    def lookup(ids):
        return ops.Gather(0)(ints(40, *row, low=0, high=255).astype(dtype), ids)

    ids = ints(2, 7, low=-40, high=39)
    (op,) = written(lookup, ids)["GatherV2"]
    assert from_blob(op.sources[0].main).dtype == np.int32
    assert not any(isinstance(op, ops.Binary) for op in read_back(lookup, ids, unknown=True))
    check(lookup, ids)
    check(lookup, ids[0, 0])


LANES = {
    "negative power": (lambda x: ops.Binary("pow")(x, -0.5), False),
    "root as a power": (lambda x: ops.Binary("pow")(x, 0.5), False),
    "root": (ops.Unary("sqrt"), False),
    "logarithm": (ops.Unary("log"), False),
    "quotient": (lambda x: 1.0 / x, False),
    "divisor by channel": (lambda x: x / randn(x.shape[1], 1, 1), False),
    "one divisor": (lambda x: x / 3.0, True),
    "tanh": (ops.Unary("tanh"), True),
}


@pytest.mark.parametrize("channels", [5, 8])
@pytest.mark.parametrize(("function", "is_finite"), LANES.values(), ids=LANES)
def test_no_op_makes_spare_lanes_infinite(channels, function, is_finite, written):
    def between_layers(x):
        layer = ops.Conv(strides=(1, 1), dilations=(1, 1), pads="same_upper")
        y = layer(x, randn(channels, 4, 1, 1) / 9, np.full(channels, 5, F32)) - 1.0
        return layer(function(y), randn(4, channels, 3, 3), randn(4))

    x = randn(1, 4, 3, 3)
    last = written(between_layers, x)["Convolution"][-1]
    assert (last.sources[0].type != "ConvertTensor") == (is_finite or channels == 8)
    check(between_layers, x, unknown=False)


@pytest.mark.parametrize(("dtype", "masks"), [(U8, ["BITWISE_AND"]), (I8, ["LEFTSHIFT", "RIGHTSHIFT"])], ids=str)
def test_integers_wrap_before_they_are_cast_to_bytes(written, dtype, masks):
    x = ints(3, 7, low=-1000, high=1000)
    assert members(written(ops.Cast(dtype), x), "BinaryOp") == masks
    check(ops.Cast(dtype), x)
    assert "BinaryOp" not in written(ops.Cast(dtype), x.astype(F32))
    assert set(members(written(lambda x: (x % 100).astype(dtype), x), "BinaryOp")) == {"LESS", "MOD", "SUB"}
