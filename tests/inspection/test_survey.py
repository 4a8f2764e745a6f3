import numpy as np
import pytest

from mnnconv import convert
from tests.support import randn
from tests.support.commands import mnnconv, save_dense

RESIDUAL = """net (float[N,8,10,10] x) => (float[N,8,10,10] y) {
    a = Conv <pads = [1,1,1,1]> (x, w)
    b = Conv <pads = [1,1,1,1]> (a, w2)
    y = Mul(b, x)
}"""


def test_work_and_memory_are_counted_for_one_sample_or_the_given_batch(build, inspect):
    path = build(RESIDUAL, w=randn(8, 8, 3, 3) / 72, w2=randn(8, 8, 3, 3, seed=1) / 72)  # far from overflow in float16
    flops, alive = 2 * (2 * 800 * 72) + 800, 3 * 800 * 4
    found = inspect(path)
    assert (found["flops"], found["activation_bytes"], found["one_sample"]) == (flops, alive, True)
    assert found["inputs"][0]["shape"] == [None, 8, 10, 10]
    assert found["op_types"]["Conv"] == {"count": 2, "parameters": 2 * (576 + 8), "flops": flops - 800}
    assert "FLOPs at batch 1" in mnnconv("inspect", path).out
    found = inspect(path, "--inputShape", "3,8,10,10")
    assert (found["flops"], found["activation_bytes"], found["one_sample"]) == (3 * flops, 3 * alive, False)


@pytest.mark.parametrize(
    ("flags", "form"), [([], "float32"), (["--fp16"], "float16"), (["--weightQuantBits", "4"], "4-bit")]
)
def test_the_form_of_the_weights(tmp_path, inspect, flags, form):
    assert mnnconv("convert", save_dense(tmp_path / "net.onnx"), "-o", tmp_path / "net.mnn", *flags).code == 0
    found = inspect(tmp_path / "net.mnn")
    assert found["quantization"] == {"weights": {form: 1}, "int8_tensors": 0}
    assert found["parameters"] == 64 * 32 + 32


def test_int8_is_a_type_of_the_layers_and_no_layer_itself(shared, tmp_path, inspect):
    found = inspect(convert(shared / "models/onnx/resnet8_qdq.onnx", tmp_path / "net.mnn").path, "--target", "metal")
    assert found["quantization"]["int8_tensors"] > 0
    assert {op["dtype"] for op in found["ops"] if op["op"] == "Conv"} == {"int8"}
    assert not {"Quantize", "Dequantize"} & found["op_types"].keys()
    assert "int8" in [advice["topic"] for advice in found["advice"]]


def test_the_integer_ops_of_old_files_leave_a_gpu(shared, inspect):
    found = inspect(shared / "models/mnn/ultraface_slim_int8_2019.mnn", "--target", "metal")
    assert "ConvInt8" in [fallback["op"] for fallback in found["target"]["backends"][0]["fallbacks"]]
    assert "int8" not in topics(found)


def test_layouts_are_the_tags_of_the_file(shared, inspect):
    found = inspect(shared / "models/mnn/ultraface_slim_2019.mnn")
    assert [x["format"] for x in found["inputs"]] == ["NC4HW4"]
    assert len([y for y in found["outputs"] if y["format"] in ("NCHW", "NC4HW4")]) == 2


def topics(found):
    return {advice["topic"]: advice["layers"] for advice in found["advice"]}


def test_advice_on_design(build, inspect):
    text = """net (float[1,3,32,32] x) => (float[1,5,20,20] y) {
        stem = Conv(x, w)
        a = Relu(stem)
        wide = Conv(a, w2)
        b = Relu(wide)
        y = Conv(b, w3)
    }"""
    path = build(text, w=randn(8, 3, 7, 7), w2=randn(8, 8, 7, 7), w3=randn(5, 8, 1, 1))
    names = [op["name"] for op in inspect(path)["ops"] if op["op"] == "Conv"]
    assert topics(inspect(path, "--target", "opencl")) == {"large kernels": [names[1]], "channels": [names[2]]}
    assert topics(inspect(path)) == {}


def test_advice_on_many_layout_ops(build, inspect):
    steps = " ".join(f"t{i} = Sin(s{i}) s{i + 1} = Concat <axis = 0> (t{i}, s{i})" for i in range(10))
    path = build(f"net (float[1] s0) => (float[1024] s10) {{ {steps} }}")
    assert "layout ops" in topics(inspect(path, "--target", "metal"))


def test_overflow_is_found_inside_the_model_and_only_on_data_that_causes_it(build, inspect, tmp_path):
    path = build("net (float[4] x) => (float[4] y) { big = Exp(x) y = Sin(big) }")
    assert topics(inspect(path, "--range", "0,11")) == {}
    np.save(tmp_path / "x.npy", np.float32([0, 12, -np.inf, 1]))
    found = inspect(path, "--input", tmp_path / "x.npy")
    (name,) = topics(found)["float16 overflow"]
    assert name == found["ops"][0]["name"]
    assert found["peaks"][name] == pytest.approx(np.exp(12))


def test_overflow_is_found_in_a_loop(build, inspect):
    text = """net (float[2] x, int64 n) => (float[2] y) {
        go = Constant <value = bool {1}> ()
        grown = Loop(n, go, x) <body = step (int64 i, bool c, float[2] v) => (bool d, float[2] w) {
            d = Identity(c)
            w = Exp(v)
        }>
        y = Sin(grown)
    }"""
    path = build(text)
    assert topics(inspect(path, "--range", "x:1", "--range", "n:2")) == {}
    assert "float16 overflow" in topics(inspect(path, "--range", "x:1", "--range", "n:3"))


def test_a_constant_that_overflows_needs_no_data(build, inspect):
    path = build("net (float[4] x) => (float[4] y) { y = Add(x, mask) }", mask=np.float32([0, 0, -1e9, -1e9]))
    assert list(topics(inspect(path, "--target", "vulkan"))) == ["float16 constants"]
