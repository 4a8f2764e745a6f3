"""Models as onnxruntime's quantizer writes them, and the forms of scale that it does not."""

import numpy as np
import onnx
import pytest

from mnnconv.ir import Const, ops
from tests.frontends.onnx.models import Fixed, check, check_op, integers, parse, translated
from tests.support import randn

# A value that lands within rounding error of a step's edge may go to either side.
ONE_STEP = 5e-2

NETWORK = """g (float[n,3,8,8] x) => (float[n,5] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, w, bias)
    b = LeakyRelu <alpha = 0.1> (a)
    gate = Sigmoid(a)
    c = Mul(b, gate)
    d = Add(c, a)
    e = Concat <axis = 1> (d, b)
    f = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (e)
    h = AveragePool <kernel_shape = [2, 2]> (f)
    i = GlobalAveragePool(h)
    j = Flatten(i)
    k = Gemm <transB = 1> (j, dense, offset)
    l = MatMul(k, last)
    y = Softmax(l)
}"""


@pytest.fixture
def network(tmp_path):
    weights = {"w": (4, 3, 3, 3), "bias": (4,), "dense": (6, 8), "offset": (6,), "last": (6, 5)}
    onnx.save(parse(NETWORK, **{name: randn(*shape) / 4 for name, shape in weights.items()}), tmp_path / "float.onnx")
    return tmp_path / "float.onnx"


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize(("activations", "per_channel"), [("QUInt8", False), ("QInt8", True)])
def test_static_quantization(network, form, activations, per_channel):
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        rows = iter([{"x": randn(4, 3, 8, 8, seed=seed)} for seed in range(3)])

        def get_next(self):
            return next(self.rows, None)

    path = network.with_name("int8.onnx")
    kinds = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType[activations]}
    quantization.quantize_static(network, path, Samples(), per_channel=per_channel, reduce_range=True, **kinds)
    check(path, {"x": randn(2, 3, 8, 8)}, tolerance=ONE_STEP)
    (conv,) = (node for node in translated(path).nodes if isinstance(node.op, ops.Conv))
    assert all(isinstance(x.op, ops.Dequantize) for x in conv.inputs)
    assert isinstance(conv.inputs[1].inputs[0], Const)


def test_dynamic_quantization(network):
    from onnxruntime import quantization

    path = network.with_name("int8.onnx")
    quantization.quantize_dynamic(network, path, weight_type=quantization.QuantType.QUInt8)
    check(path, {"x": randn(2, 3, 8, 8)}, tolerance=ONE_STEP)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("lengths", [False, True])
def test_dynamically_quantized_lstm(tmp_path, per_channel, lengths):
    from onnxruntime import quantization

    text = f"""g (float[t,3,6] x {", int32[3] n" if lengths else ""}) => (float[t,2,3,4] y, float[2,3,4] h) {{
        y, h = LSTM <hidden_size = 4, direction = "bidirectional"> (x, w, r, b {", n" if lengths else ""})
    }}"""
    onnx.save(parse(text, w=randn(2, 16, 6) / 2, r=randn(2, 16, 4), b=randn(2, 32)), tmp_path / "float.onnx")
    settings = {"per_channel": per_channel, "reduce_range": True}  # without VNNI, onnxruntime's 8-bit sums saturate
    quantization.quantize_dynamic(tmp_path / "float.onnx", tmp_path / "int8.onnx", **settings)
    check(tmp_path / "int8.onnx", {"x": randn(5, 3, 6)} | ({"n": np.int32([4, 1, 2])} if lengths else {}))


@pytest.mark.parametrize("kind", ["int16", "uint16", "int4", "uint4"])
def test_other_widths_saturate_where_they_should(kind):
    text = """g (float[40] x) => (float[40] y) <float s = {0.25}> {
        q = QuantizeLinear(x, s, z)
        y = DequantizeLinear(q, s, z)
    }"""
    model = parse(text, 21)
    model.graph.initializer.append(onnx.helper.make_tensor("z", onnx.TensorProto.DataType.Value(kind.upper()), [], [3]))
    check(model, {"x": randn(40) * np.logspace(0, 5, 40, dtype=np.float32)})


def test_blocks():
    scales, zeros = Fixed(np.abs(randn(3, 3)) / 9), Fixed(integers(3, 3, dtype=np.int8))
    check_op("QuantizeLinear", randn(3, 10), scales, zeros, axis=1, block_size=4)
    check_op("DequantizeLinear", integers(3, 10, dtype=np.int8), scales, zeros, axis=1, block_size=4)


def test_products_with_quantized_weights():
    x, weights, scales = (
        randn(2, 3, 8),
        Fixed(integers(8, 24, low=-60, high=60, dtype=np.int8)),
        Fixed(np.abs(randn(24)) / 99),
    )
    check_op("com.microsoft.DynamicQuantizeMatMul", x, weights, scales, None, Fixed(randn(24)), tolerance=1e-3)
    q, zero = integers(2, 3, 8, low=0, high=255, dtype=np.uint8), Fixed(120, np.uint8)
    check_op("com.microsoft.MatMulIntegerToFloat", q, weights, 0.01, scales, zero)
    check_op("com.microsoft.QAttention", q, weights, Fixed(randn(24)), 0.01, 0.01, None, zero, num_heads=2)


@pytest.mark.parametrize(
    "zeros", [None, Fixed(integers(5, 2, low=0, high=255, dtype=np.uint8))], ids=["symmetric", "offset"]
)
def test_four_bit_weights(zeros):
    packed = Fixed(integers(5, 3, 8, low=0, high=255, dtype=np.uint8))
    check_op(
        "com.microsoft.MatMulNBits", randn(2, 40), packed, Fixed(randn(5, 3)), zeros, K=40, N=5, bits=4, block_size=16
    )
