"""Weights of fewer than 32 bits give onnxruntime's answer from a file of about the source's size."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.frontends.onnx.models import Fixed, check, integers, parse, single
from tests.support import randn

IDS = np.int64([[3, 199, -1], [0, 3, 77]])


def keeps_size(model, feeds, growth=1.0, tolerance=1e-5):
    """`growth` allows for an offset, which is a float in MNN, and for scales that the source holds in float16."""
    assert check(model, feeds, tolerance=tolerance).size <= growth * model.ByteSize() + 5000


def random_bytes(*shape, seed=0):
    return integers(*shape, low=0, high=255, dtype=np.uint8, seed=seed)


def scales(*shape):
    return np.abs(randn(*shape)) / 50 + np.float32(0.01)


def nibbles(name, kind, *shape):
    return helper.make_tensor(name, kind, shape, random_bytes(int(np.prod(shape)) // 2).tobytes(), raw=True)


@pytest.mark.parametrize(
    ("bits", "depth", "zeros"), [(4, 256, ""), (4, 200, "bytes"), (4, 256, "floats"), (8, 256, "")]
)
def test_matmul_n_bits(bits, depth, zeros):
    blocks = -(-depth // 32)
    points = {"": None, "bytes": Fixed(random_bytes(256, -(-blocks // 2))), "floats": Fixed(randn(256, blocks) + 8)}
    weights = Fixed(random_bytes(256, blocks, 4 * bits)), Fixed(scales(256, blocks)), points[zeros]
    sizes = {"K": depth, "N": 256, "bits": bits, "block_size": 32}
    model, feeds = single("com.microsoft.MatMulNBits", randn(2, 3, depth), *weights, unknown=(1,), **sizes)
    keeps_size(model, feeds, 1.2 if zeros == "bytes" else 1)


@pytest.mark.parametrize("kind", [TensorProto.INT4, TensorProto.UINT4])
@pytest.mark.parametrize(("attributes", "grid"), [("axis = 0, block_size = 32", (4, 256)), ("axis = 1", (256,))])
def test_four_bit_dequantize_linear(kind, attributes, grid):
    text = (
        f"g (float[3,128] x) => (float[3,256] y) {{ w = DequantizeLinear <{attributes}> (q, s, z)\n y = MatMul(x, w) }}"
    )
    model = parse(text, 21, s=scales(*grid))
    model.graph.initializer.extend([nibbles("q", kind, 128, 256), nibbles("z", kind, *grid)])
    keeps_size(model, {"x": randn(3, 128)}, 1.2)


@pytest.mark.parametrize("kind", [TensorProto.INT4, TensorProto.UINT4])
@pytest.mark.parametrize("zeros", ["", ", z"])
def test_gather_block_quantized(kind, zeros):
    node = f"y = com.microsoft.GatherBlockQuantized <block_size = 32> (q, ids, s{zeros})"
    model = parse(f"g (int64[2,3] ids) => (float[2,3,128] y) {{ {node} }}", 21, s=scales(200, 4))
    model.graph.initializer.extend([nibbles("q", kind, 200, 128), *([nibbles("z", kind, 200, 4)] if zeros else [])])
    keeps_size(model, {"ids": IDS}, 1.2)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("zeros", [False, True])
def test_gather_block_quantized_from_bytes(bits, zeros):
    points = Fixed(random_bytes(200, -(-3 * bits // 8), seed=1)) if zeros else None
    inputs = Fixed(random_bytes(200, 12 * bits)), IDS, Fixed(scales(200, 3)), points
    keeps_size(*single("com.microsoft.GatherBlockQuantized", *inputs, bits=bits, block_size=32), 1.2)


def test_a_table_of_bytes_that_is_dequantized_after_the_lookup():
    text = "g (int64[2,3] ids) => (float[2,3,128] y) { q = Gather(table, ids)\n y = DequantizeLinear(q, s, z) }"
    keeps_size(parse(text, table=random_bytes(200, 128), s=np.array(0.1, "f4"), z=np.array(9, "u1")), {"ids": IDS})


def test_float16_initializers():
    text = """g (int64[2,3] ids) => (float[2,3,128] y) {
        table = Cast <to = 1> (half_table)
        w = Cast <to = 1> (half_w)
        rows = Gather(table, ids)
        product = MatMul(rows, w)
        y = Mul(product, factor)
    }"""
    weights = {"half_table": randn(200, 128).astype("f2"), "half_w": randn(128, 128).astype("f2")}
    keeps_size(parse(text, factor=np.array(0.3, "f4"), **weights), {"ids": IDS})
