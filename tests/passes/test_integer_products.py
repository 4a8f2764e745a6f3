"""MatMulInteger and ConvInteger, whose sums float16 cannot hold, give onnxruntime's answer at low precision too."""

import numpy as np
import onnx
import pytest

import mnnconv
from mnnconv import schema
from mnnconv.ir import I32, ops
from tests.frontends.onnx.models import parse, reference
from tests.passes.helpers import kinds, optimized, tensor, weights
from tests.support import assert_close, check_file, randn, stock

SCALED = """q, scale, zero = DynamicQuantizeLinear(x)
    sums = {product}
    floats = Cast <to = 1> (sums)
    both = Mul(scale, w_scale)
    y = Mul(floats, both)"""
FORMS = {
    "dense": ((5, 768), (768, 24), SCALED.format(product="MatMulInteger(q, w, zero, w_zero)")),
    "vector": ((768,), (768, 24), SCALED.format(product="MatMulInteger(q, w, zero, w_zero)")),
    "integer bias": (
        (2, 5, 768),
        (768, 24),
        SCALED.replace("sums = {product}", "part = MatMulInteger(q, w, zero, w_zero)\n sums = Add(part, bias)"),
    ),
    "convolution": ((1, 64, 9, 9), (24, 64, 3, 3), SCALED.format(product="ConvInteger(q, w, zero, w_zero)")),
    "depthwise": ((1, 8, 9, 9), (8, 1, 3, 3), SCALED.format(product="ConvInteger <group = 8> (q, w, zero, w_zero)")),
    "two activations": (
        (2, 6, 256),
        (1,),
        """q, scale, zero = DynamicQuantizeLinear(x)
        turned = Transpose <perm = [0, 2, 1]> (q)
        sums = MatMulInteger(q, turned, zero, zero)
        floats = Cast <to = 1> (sums)
        both = Mul(scale, scale)
        y = Mul(floats, both)""",
    ),
}


def converted(tmp_path, text, inputs, **constants):
    """The file, and onnxruntime's results."""
    source = tmp_path / "model.onnx"
    onnx.save(parse(text, **{name: np.asarray(array) for name, array in constants.items()}), source)
    return mnnconv.convert(source, tmp_path / "model.mnn").path, reference(source, [inputs])[0]


def random_bytes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize("form", FORMS)
def test_dynamic_quantization(form, tmp_path):
    shape, weight_shape, body = FORMS[form]
    inputs = {"x": randn(*shape) / 10}
    constants = {"w": random_bytes(*weight_shape), "w_zero": np.uint8(120), "w_scale": np.float32(2e-4)}
    constants["bias"] = np.arange(24, dtype=np.int32) * 9999
    text = f"g (float{list(shape)} x) => (float[] y) {{ {body} }}"
    path, expected = converted(tmp_path, text, inputs, **{k: v for k, v in constants.items() if k in body})
    check_file(path, inputs, expected, 1e-5)
    assert_close(stock("neoverse-n1", "low").run(path, inputs)["y"], expected["y"], 1e-2)
    assert not any(node.op == ops.Cast(I32) for node in schema.read(path).graph.nodes[-4:])


@pytest.mark.parametrize(
    ("op", "shape", "weight_shape"),
    [("MatMulInteger", (5, 300), (300, 24)), ("ConvInteger <strides = [2, 2]>", (1, 32, 12, 12), (32, 32, 3, 3))],
)
@pytest.mark.parametrize("zero", [0, 200])
def test_sums_as_outputs_are_exact_in_float32_and_near_in_float16(op, shape, weight_shape, zero, tmp_path):
    inputs = {"x": random_bytes(*shape)}
    text = f"g (uint8{list(shape)} x) => (int32[] y) {{ y = {op}(x, w, zero) }}"
    path, expected = converted(tmp_path, text, inputs, w=random_bytes(*weight_shape), zero=np.uint8(zero))
    check_file(path, inputs, expected)
    assert np.abs(expected["y"]).max() > 1e6
    assert_close(stock("neoverse-n1", "low").run(path, inputs)["y"].astype(float), expected["y"].astype(float), 1e-2)


def test_a_rounded_product_of_other_floats_keeps_its_rounding():
    x = tensor(3, 8)
    y = ops.Unary("round")(ops.MatMul()(x, weights(8, 4))).astype(I32).astype(np.float32)
    assert "round" in kinds(optimized(x, y))
