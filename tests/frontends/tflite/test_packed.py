"""Weights of fewer than 32 bits give a file of about the source's size."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import mnnconv
from tests.frontends.tflite.nets import Net, T, fed, integers, litert, options, single, x
from tests.frontends.tflite.test_storage import nibbles
from tests.support import check_model, randn

DENSE = options("FullyConnected")
SCALES = np.linspace(0.01, 0.02, 256, dtype=np.float32)


def keeps_size(net, folder, expected):
    source = net.save(folder)
    assert check_model(source, net.feeds, expected, 1e-5).size <= source.stat().st_size + 3000


def quantized(bits):
    """A tensor with a scale for each row, and the numbers that it stands for."""
    top = 2 ** (bits - 1) - 1
    values = integers(256, 128, low=-top, high=top, dtype=np.int8)
    tensor = T(nibbles(values) if bits == 4 else values, type=f"int{bits}", shape=values.shape, scale=SCALES)
    return tensor, values * SCALES[:, None]


def product(net, weights):
    """LiteRT's hybrid kernels round the activations too, so the expected result is computed from the weights."""
    (rows,) = net.feeds.values()
    return dict.fromkeys(net.load().outputs, rows @ weights.T.astype(np.float32))


@pytest.mark.parametrize("bits", [4, 8])
def test_hybrid_dense_layer(tmp_path, bits):
    tensor, weights = quantized(bits)
    net = single("FULLY_CONNECTED", x(3, 128), tensor, None, opts=DENSE)
    keeps_size(net, tmp_path, product(net, weights))


@pytest.mark.parametrize("bits", [4, 8])
def test_embedding_lookup(tmp_path, bits):
    net = single("EMBEDDING_LOOKUP", fed([5, 255, 0]), quantized(bits)[0])
    keeps_size(net, tmp_path, litert(net, net.feeds))


def test_blocks(tmp_path):
    values, scales = integers(256, 128, low=-8, high=7), (randn(256, 2) / 50).astype(np.float16)
    net = Net()
    w = net.add(T(nibbles(values), type="int4", shape=values.shape))
    details = schema.BlockwiseQuantizationT(scales=net.add(scales), zeroPoints=-1, blockSize=64)
    net.graph.tensors[w].quantization = schema.QuantizationParametersT(detailsType=2, details=details)
    net.gives(net.op("FULLY_CONNECTED", x(1, 128), w, None, opts=DENSE))
    keeps_size(net, tmp_path, product(net, values * np.repeat(scales, 64, 1)))


@pytest.mark.parametrize(
    "name", ["tflite/blazeface_fp16.tflite", "tflite/dtln_1_hybrid.tflite", "mnn/lpr_cls_fp16_v220.mnn"]
)
def test_real_models_converted_twice(shared, tmp_path, name):
    source = path = shared / "models" / name
    for target in "first.mnn", "second.mnn":
        path = mnnconv.convert(path, tmp_path / target, optimize_level=2).path
        assert path.stat().st_size < 1.1 * source.stat().st_size
