"""Sizes, scales and conditions that only a run can tell give the source's answer, or an error that names the node."""

import numpy as np
import pytest

import mnnconv
from mnnconv.errors import UsageError
from mnnconv.ir import ops
from mnnconv.stock.client import Stock, StockError
from tests.frontends.onnx.models import check, integers, parse, saved, single, translated
from tests.frontends.onnx.test_control import squeezing
from tests.support import check_file, randn, stock

MIDDLE_AXIS = """g (float[1,2,1] x, int64[1] t) => (float[1,?,1] y) <int64[1] one = {1}> {
    sizes = Concat <axis = 0> (one, t, one)
    y = Resize <mode = "nearest"> (x, , , sizes)
}"""
PAIR = np.float32([1, 2]).reshape(1, 2, 1)


def test_resize_of_the_middle_axis(tmp_path):
    with saved(parse(MIDDLE_AXIS)) as source:
        path = mnnconv.convert(source, tmp_path / "m.mnn").path
    check_file(path, {"x": PAIR, "t": np.int64([4])}, {"y": np.float32([1, 1, 2, 2]).reshape(1, 4, 1)})


@pytest.mark.parametrize(
    ("mode", "targets"),
    [
        ("nearest", [(2, 3, 8, 5), (4, 3, 4, 5), (2, 7, 4, 5), (1, 6, 2, 9), (4, 6, 2, 5)]),
        ("linear", [(2, 3, 8, 7), (2, 6, 2, 5), (2, 3, 4, 5)]),
    ],
)
def test_resize_with_every_size_or_scale_as_an_input(mode, targets):
    x = randn(2, 3, 4, 5)
    model, _ = single("Resize", x, None, None, np.int64(targets[0]), mode=mode)
    check(model, *({"x0": x, "x3": np.int64(sizes)} for sizes in targets))
    model, _ = single("Resize", x, None, np.ones(4, np.float32), mode=mode, unknown=(0, 1))
    check(model, *({"x0": x, "x2": np.float32(np.divide(sizes, x.shape))} for sizes in targets))


@pytest.mark.parametrize("rounding", ["round_prefer_ceil", "round_prefer_floor"])
@pytest.mark.parametrize("counts", ["[1, 1, 1, 8]", "[1, 1, 1, 38]", None])
def test_a_tie_that_float32_misses_is_a_tie(rounding, counts):
    """From 7 cells to 8, the position 3.5 comes out as 3.4999998; to 38, as 3.5000002."""
    sizes = f"sizes = Constant <value_ints = {counts}> ()" if counts else "sizes = Identity(given)"
    model = parse(f"""g (float[1,1,1,7] x, int64[4] given) => (float[?,?,?,?] y, int64[4] same) {{
        {sizes}
        y = Resize <mode = "nearest", coordinate_transformation_mode = "asymmetric", nearest_mode = "{rounding}">
            (x, , , sizes)
        same = Identity(given)
    }}""")
    check(model, *({"x": randn(1, 1, 1, 7), "given": np.int64([1, 1, 1, n])} for n in (8, 38)))


@pytest.mark.parametrize("reader", ["Transpose <perm = [0, 2, 1]> (u)", "Concat <axis = 0> (u, u)"])
def test_a_tensor_that_shrinks_to_one_element_keeps_it(reader):
    """As the ids of a language model do after its prompt."""
    text = f"g (float[1,n] x) => (float[?,?,?] y) {{ e = Exp(x) u = Unsqueeze(e, first) y = {reader} }}"
    check(parse(text, first=np.int64([0])), *({"x": randn(1, n)} for n in (3, 1)))


def test_channels_that_only_a_run_makes_divisible():
    text = """g (float[1,7,2,2] x, int64[1] end) => (float[1,?,4,4] y) {
        part = Slice(x, start, end, axis)
        y = DepthToSpace <blocksize = 2> (part)
    }"""
    check(parse(text, start=np.int64([0]), axis=np.int64([1])), {"x": randn(1, 7, 2, 2), "end": np.int64([4])})


def test_resize_to_the_shape_of_another_input_suits_the_session_api():
    model = parse("""g (float[n,c,w] x, float[N,C,W] like) => (float[N,C,W] y) {
        sizes = Shape(like)
        y = Resize <mode = "nearest"> (x, , , sizes)
    }""")
    runs = ({"x": randn(2, 4, 3), "like": randn(*shape)} for shape in [(2, 4, 6), (4, 2, 3), (1, 8, 5)])
    assert not check(model, *runs).module_reasons


def test_a_batch_that_is_proven_equal_costs_nothing():
    text = """g (float[n,3,h,w] x) => (float[n,3,h,w] y) {
        small = Conv <strides = [2, 2]> (x, w)
        sizes = Shape(x)
        y = Resize <mode = "linear"> (small, , , sizes)
    }"""
    y = translated(parse(text, w=randn(3, 3, 1, 1))).outputs["y"]
    assert isinstance(y.op, ops.Resize)
    assert isinstance(y.inputs[0].op, ops.Conv)


def test_nearest_resize_keeps_every_bit_of_an_integer():
    x = integers(1, 1, 2, 3, low=2**30, high=2**31 - 1, dtype=np.int32)
    check(*single("Resize", x, None, [1.0, 1.0, 2.0, 2.0]))


def test_resize_in_a_file_that_stock_wrote(tmp_path):
    with saved(parse(MIDDLE_AXIS)) as source:
        Stock().tool("mnnconvert", ["-f", "ONNX", "--modelFile", source, "--MNNModel", tmp_path / "m.mnn"])
    session = mnnconv.Session(tmp_path / "m.mnn")
    for size, expected in [(4, [1, 1, 2, 2]), (2, [1, 2]), (6, [1, 1, 1, 2, 2, 2])]:
        assert session.run({"x": PAIR, "t": [size]})["y"].tolist() == [[[n] for n in expected]]


def test_backward_slice_to_the_largest_int32_is_open():
    model, feeds = single("Slice", randn(5), np.int64([3]), np.int64([2**31 - 1]), [0], [-1])
    check(model, feeds, feeds | {"x2": np.int64([1])})


UNEVEN = """g (bool c, float[2,3] x) => (float[2,3] y) {
    [choice] y = If(c) <
        then_branch = t () => (float[] a) { a = Neg(x) },
        else_branch = f () => (float[] b) { b = %s }>
}"""


@pytest.mark.parametrize("other", ["ReduceSum <keepdims = 0> (x)", "MatMul(x, x)"], ids=["other rank", "invalid"])
def test_a_branch_that_was_not_kept_fails(other, tmp_path):
    x = randn(2, 3)
    with saved(parse(UNEVEN % other)) as source:
        path = mnnconv.convert(source, tmp_path / "m.mnn").path
    again = mnnconv.convert(path, tmp_path / "again.mnn", optimize_level=2).path
    for each in (path, again):
        check_file(each, {"c": np.array(True), "x": x}, {"y": -x})
        with pytest.raises(UsageError, match=r"node 'choice[#\d]*': the.* (declared one|cannot run)"):
            mnnconv.Session(each).run({"c": False, "x": x})
        with pytest.raises(StockError):
            stock().run(each, {"c": np.array(False), "x": x})


@pytest.mark.parametrize("api", ["module", "session"])
def test_a_size_that_changes_the_rank_of_an_output_fails(api, tmp_path):
    with saved(squeezing("y = Relu(s)", "float[2,3,n]")) as source:
        path = mnnconv.convert(source, tmp_path / "m.mnn").path
    x = randn(2, 3, 4)
    assert np.array_equal(stock().run(path, {"x": x}, api=api)["y"], x.clip(0))
    with pytest.raises(StockError):
        stock().run(path, {"x": x[..., :1]}, api=api)
    with pytest.raises(UsageError, match=r"node 's[#\d]*': these inputs give an output another rank"):
        mnnconv.Session(path).run({"x": x[..., :1]})
