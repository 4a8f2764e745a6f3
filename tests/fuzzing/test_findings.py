"""What the fuzzers found, one test for each kind."""

import itertools

import numpy as np
import onnx
import pytest

import mnnconv
from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.ir import F32, Graph, Type, Value, ops
from mnnconv.schema import codec
from mnnconv.schema import tables as t
from mnnconv.schema.transpose_guard import is_mistaken
from tests.frontends.onnx.models import Fixed, check, check_op, parse, saved, single, translated
from tests.frontends.tflite import nets
from tests.support import check_graph, randn


@pytest.mark.parametrize(
    ("op", "fields"),
    [
        ("MaxPool", {}),
        ("MaxPool", {"outputs": 2}),
        ("MaxPool", {"dilations": [1, 2], "kernel_shape": [4, 3]}),
        ("AveragePool", {}),
    ],
)
def test_a_pooling_window_may_be_larger_than_its_input(op, fields):
    fields = {"kernel_shape": [4, 5], "strides": [2, 3], "pads": [1, 1, 1, 1]} | fields
    check_op(op, randn(1, 3, 7, 2), unknown=(2, 3), **fields)


@pytest.mark.parametrize(
    ("op", "fields"),
    [("MaxPool", {"strides": [1, 2]}), ("AveragePool", {"strides": [1, 4], "count_include_pad": 1})],
)
def test_a_large_window_with_no_settled_result_is_unsupported(op, fields):
    with pytest.raises(UnsupportedError, match="larger than its input"):
        translated(single(op, randn(1, 3, 7, 2), kernel_shape=[1, 5], **fields)[0])


@pytest.mark.parametrize("height", ["2", "h"])
def test_space_to_depth_gives_one_row_to_a_packed_layer_in_stock(height):
    text = "g (float[1,3,%s,12] x) => (y) { d = SpaceToDepth<blocksize=2>(x) y = Conv(d, w) }"
    check(parse(text % height, w=randn(5, 12, 1, 1)), {"x": randn(1, 3, 2, 12)})


@pytest.mark.parametrize(
    ("op", "inputs", "fields"),
    [
        ("ScatterND", [randn(4, 3), [[0], [1]], randn(2, 2)], {}),
        ("ScatterElements", [randn(4, 3), [[0, 1]], randn(1, 3)], {}),
        ("NonMaxSuppression", [randn(1, 6, 5), randn(1, 1, 6), [3]], {}),
        ("NonMaxSuppression", [randn(1, 6, 4), randn(2, 1, 6), [3]], {}),
        ("Resize", [randn(1, 1, 0, 2), None, None, [1, 1, 2, 2]], {}),
        ("GridSample", [randn(1, 1, 0, 2), randn(1, 2, 2, 2)], {}),
        ("LeakyRelu", [randn(2)], {"alpha": onnx.GraphProto()}),
        ("Elu", [randn(2)], {"alpha": "1"}),
        ("MeanVarianceNormalization", [randn(2, 3, 4, 5)], {"axes": 0.5}),
    ],
)
def test_what_could_only_fail_in_a_run_is_invalid(op, inputs, fields):
    with pytest.raises(InvalidModelError):
        translated(single(op, *inputs, **fields)[0])


@pytest.mark.parametrize("stride", [1 << 20, 1 << 40])
@pytest.mark.parametrize(("op", "more"), [("MaxPool", []), ("Conv", [Fixed(randn(1, 1, 1, 1))])])
def test_a_stride_that_a_file_cannot_hold_is_unsupported(op, more, stride, tmp_path):
    model, _ = single(op, randn(1, 1, 3, 3), *more, kernel_shape=[1, 1], strides=[1, stride])
    with saved(model) as path, pytest.raises(UnsupportedError, match="stride"):
        mnnconv.convert(path, tmp_path / "model.mnn")


@pytest.mark.parametrize("table", [t.Axis(axis=1 << 32), t.Input(dims=[1 << 31])])
def test_a_parameter_beyond_int32_is_unsupported(table):
    with pytest.raises(UnsupportedError, match="does not fit in the file's int32"):
        codec.encode(table)


def test_a_tflite_union_with_a_type_but_no_table_is_invalid():
    net = nets.single("ABS", nets.x(2, scale=1))
    net.graph.tensors[0].quantization.detailsType = 2
    with pytest.raises(InvalidModelError, match="damaged"):
        net.load()


def packed(x):
    return ops.ChannelAffine()(x, randn(x.shape[1]), randn(x.shape[1]))


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("shape", [(2, 2, 3), (3, 2, 3), (1, 3, 4, 3), (2, 3, 4, 3), (2, 2, 1, 3), (2, 4, 2, 2)])
def test_stock_takes_no_transpose_for_a_change_of_layout(shape, known):
    outputs = {}
    x = Value(Type(F32, shape if known else (None, shape[1], *[None] * len(shape[2:]))), "x")
    for perm in itertools.permutations(range(len(shape))):
        outputs[f"after {perm}"] = packed(x).transpose(perm)
        if x.shape[perm[1]]:
            outputs[f"before {perm}"] = packed(x.transpose(perm))
    outputs["swapped view"] = packed(x).reshape(0, -1, shape[1]).transpose((0, 2, 1))
    outputs["swapped back"] = packed(x.reshape(0, 0, -1).transpose((0, 2, 1)).reshape(0, shape[1], -1))
    check_graph(Graph([x], outputs), {"x": randn(*shape)})


def pointwise(x):
    channels = x.shape[1]
    return ops.Conv(strides=(1, 1), dilations=(1, 1), pads=((0, 0), (0, 0)))(
        x, randn(channels, channels, 1, 1), randn(channels)
    )


REARRANGED = {
    "across an unknown batch": ((None, 4, 3, 2), lambda x: pointwise(x).reshape(-1, 1, 1, 4).transpose((1, 3, 0, 2))),
    "around a batch of one": (
        (None, 2, 3, 4),
        lambda x: pointwise(x.reshape(-1, 6, 2, 2).transpose((3, 1, 0, 2)).reshape(-1, 12, 2, 1)),
    ),
    "a batch as large as two axes": (
        (None, 8, 3, 2),
        lambda x: pointwise(x).reshape(-1, 2, 2, 2, 6).transpose((4, 2, 3, 0, 1)),
    ),
    "a slice across channels": (
        (1, 2, 2, 3),
        lambda x: pointwise(pointwise(x).reshape(3, 2, 2).slice(1, 0, 1).reshape(1, 2, 1, 3)),
    ),
    "twice, after": (
        (None, 4, 4, 4),
        lambda x: pointwise(x).reshape(-1, 2, 4).transpose((2, 0, 1)).reshape(-1, 32, 2).transpose((1, 0, 2)),
    ),
    "twice, before": (
        (1, 2, 8, 2),
        lambda x: pointwise(
            x.reshape(4, 2, 4).transpose((2, 0, 1)).reshape(8, 1, 2, 2).transpose((1, 2, 3, 0)).reshape(4, 2, 4, 1)
        ),
    ),
}


@pytest.mark.parametrize("case", REARRANGED)
def test_stock_merges_no_chain_of_rearrangements_wrongly(case):
    shape, function = REARRANGED[case]
    x = Value(Type(F32, shape), "x")
    for batch in shape[:1] if shape[0] else (1, 4):
        check_graph(Graph([x], {"y": function(x)}), {"x": randn(batch, *shape[1:])})


@pytest.mark.parametrize(
    ("view", "perm"),
    [
        ((None, 64, None, None), (0, 2, 3, 1)),
        ((None, 64, None), (0, 2, 1)),
        ((None, 64, None), (2, 0, 1)),
        ((None, 2, 32, None, None), (0, 2, 1, 3, 4)),
        ((None, 4, 16, None), (0, 1, 3, 2)),
    ],
)
def test_common_transposes_cost_no_extra_op(view, perm):
    assert not is_mistaken((None, 64, None, None), view, perm)


@pytest.mark.parametrize(("mode", "sizes"), [("linear", [1, 2, 2, 2, 3]), ("cubic", [1, 2, 1, 5])])
def test_a_resize_that_reads_each_cell_once_is_no_identity(mode, sizes):
    check_op("Resize", randn(1, 2, *[4] * (len(sizes) - 2)), None, None, sizes, mode=mode)


def test_a_transposed_convolution_of_an_empty_axis_gives_its_bias():
    op, bias = ops.ConvTranspose(strides=(2,), dilations=(1,), pads=((0, 0),), output_pads=(0,)), randn(2)
    assert op.eval(randn(1, 3, 0), randn(3, 2, 4), bias).tolist() == [[[b, b] for b in bias.tolist()]]


def test_a_function_body_that_onnx_cannot_build_is_invalid():
    with pytest.raises(InvalidModelError, match="do not fit the op"):
        translated(single("Unpack", np.array(3), opset=29, bits=5)[0])


@pytest.mark.filterwarnings("error")
def test_a_signalling_nan_among_the_weights_causes_no_warning(tmp_path):
    nan = np.array([0x7FA00000, 0], np.uint32).view(np.float32).reshape(2, 1, 1)
    with saved(
        parse("g (float[1,2,3,3] x) => (y) { c = Conv(x, w) y = Add(c, b) }", w=randn(2, 2, 1, 1), b=nan)
    ) as path:
        session = mnnconv.Session(mnnconv.convert(path, tmp_path / "model.mnn").path)
    assert np.isnan(session.run({"x": randn(1, 2, 3, 3)})["y"]).all((0, 2, 3)).tolist() == [True, False]


@pytest.mark.parametrize(("start", "suits_session"), [(0, True), (1, False)])
def test_a_slice_that_is_empty_at_a_batch_of_one_needs_the_module_api(start, suits_session):
    x = Value(Type(F32, (None, 2)), "x")
    written = check_graph(
        Graph([x], {"y": x * x, "z": ops.Reduce("sum", (0,))(x.slice(0, start, 3))}), {"x": randn(4, 2)}
    )
    assert suits_session == (not written.module_reasons)


def frozen_graph(path, *others):
    """A graph of the input "x", and nodes in protobuf's text form."""
    from google.protobuf import text_format
    from tensorflow.core.framework.graph_pb2 import GraphDef

    nodes = "".join(f"node {{ {text} }}" for text in (f'name: "x" {PLACEHOLDER}', *others))
    path.write_bytes(text_format.Parse(nodes, GraphDef()).SerializeToString())
    return path


PLACEHOLDER = """op: "Placeholder"
    attr { key: "dtype" value { type: DT_FLOAT } } attr { key: "shape" value { shape { dim { size: 3 } } } }"""


def test_a_placeholder_with_an_input_is_an_input(tmp_path):
    path = frozen_graph(tmp_path / "m.pb", f'name: "p" input: "x" {PLACEHOLDER}', 'name: "y" op: "Neg" input: "p"')
    session = mnnconv.Session(mnnconv.convert(path, tmp_path / "m.mnn").path)
    np.testing.assert_array_equal(session.run({"p": randn(3)})["y"], -randn(3))


def test_a_flag_that_is_a_list_is_invalid(tmp_path):
    axis = 'name: "axis" op: "Const" attr { key: "value" value { tensor { dtype: DT_INT32 int_val: 0 } } }'
    total = 'name: "y" op: "Sum" input: ["x", "axis"] attr { key: "keep_dims" value { list {} } }'
    with pytest.raises(InvalidModelError, match="keep_dims"):
        mnnconv.convert(frozen_graph(tmp_path / "m.pb", axis, total), tmp_path / "m.mnn")


def test_a_product_of_no_terms_is_zero(tmp_path):
    with saved(parse("g (float[2,N] a, float[0,3] b) => (y) { y = MatMul(a, b) }")) as path:
        session = mnnconv.Session(mnnconv.convert(path, tmp_path / "model.mnn").path)
    np.testing.assert_array_equal(session.run({"a": randn(2, 0), "b": randn(0, 3)})["y"], np.zeros((2, 3)))


def test_a_softmax_of_half_a_billion_rows_is_not_cut_into_pieces(tmp_path):
    with saved(parse("g (float[500000000,2] x) => (y) { y = Softmax(x) }")) as path:
        assert mnnconv.convert(path, tmp_path / "model.mnn").size < 2000


def test_pads_of_a_million_elements_are_invalid(tmp_path):
    model = parse("g (float[2] x, int64[1000000] pads) => (y) { y = Pad(x, pads) }")
    with saved(model) as path, pytest.raises(InvalidModelError, match="too large for a shape"):
        mnnconv.convert(path, tmp_path / "model.mnn")
