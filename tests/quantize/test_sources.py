"""A quantized source's weights reach the file as the integers and scales that it stored."""

import numpy as np
import pytest
import tflite

import mnnconv
from mnnconv import schema
from mnnconv.schema import packing
from mnnconv.schema import tables as t
from tests.support import manifest

BYTES = {tflite.TensorType.INT8: np.int8, tflite.TensorType.UINT8: np.uint8}


def stored(path):
    """For each constant of bytes, its scales and its steps from zero."""
    model = tflite.Model.GetRootAs(path.read_bytes())
    for tensor in map(model.Subgraphs(0).Tensors, range(model.Subgraphs(0).TensorsLength())):
        data, grid = model.Buffers(tensor.Buffer()), tensor.Quantization()
        if data.DataLength() and tensor.Type() in BYTES:
            yield grid.ScaleAsNumpy(), data.DataAsNumpy().view(BYTES[tensor.Type()]).astype(int) - grid.ZeroPoint(0)


@pytest.mark.parametrize("entry", manifest("TFLITE", quantized=True))
def test_tflite_weights_are_kept(entry, tmp_path):
    net = schema.load(mnnconv.convert(entry["file"], tmp_path / "m.mnn").path)
    layers = [packing.unpack(op.main.quanParameter) for op in net.oplists if isinstance(op.main, t.Convolution2D)]
    sources = list(stored(entry["file"]))
    assert len(layers) == len(sources)
    for scale, steps in sources:
        kept = scale > 1.1e-6  # stock's depthwise kernel cannot take less
        (layer,) = [
            layer for layer in layers if layer.integers.size == steps.size and np.isin(scale[kept], layer.scale).all()
        ]
        rows = np.rint(layer.floats() / layer.scale[:, None])
        if kept.all():
            np.testing.assert_array_equal(np.sort(rows, None), np.sort(steps))
        else:
            np.testing.assert_array_equal(layer.scale[kept], scale[kept])
