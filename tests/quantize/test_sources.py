"""A quantized source's weights reach the file as the integers and scales that it stored."""

import numpy as np
import pytest
import tflite

import mnnconv
from mnnconv import schema
from mnnconv.schema import packing
from mnnconv.schema import tables as t
from mnnconv.schema.int8 import op_selection
from tests.support import assert_close, manifest

BYTES = {tflite.TensorType.INT8: np.int8, tflite.TensorType.UINT8: np.uint8}


def stored(path):
    """For each constant of bytes, its steps from zero and the scale of each."""
    model = tflite.Model.GetRootAs(path.read_bytes())
    for tensor in map(model.Subgraphs(0).Tensors, range(model.Subgraphs(0).TensorsLength())):
        data, grid = model.Buffers(tensor.Buffer()), tensor.Quantization()
        if data.DataLength() and tensor.Type() in BYTES:
            integers = data.DataAsNumpy().view(BYTES[tensor.Type()]).reshape(tensor.ShapeAsNumpy())
            steps = np.moveaxis(integers, grid.QuantizedDimension(), -1).astype(int) - grid.ZeroPoint(0)
            yield np.broadcast_arrays(steps, grid.ScaleAsNumpy())


def layers_of(source, path):
    net = schema.load(mnnconv.convert(source, path).path)
    return [packing.unpack(op.main.quanParameter) for op in net.oplists if isinstance(op.main, t.Convolution2D)]


@pytest.mark.parametrize("entry", manifest("TFLITE", quantized=True))
def test_tflite_weights_are_kept(entry, tmp_path, monkeypatch):
    """Apart from one factor for a layer whose tensors are scaled to saturate on a GPU."""
    scaled = layers_of(entry["file"], tmp_path / "m.mnn")
    monkeypatch.setattr(op_selection, "scale_to_relu6", lambda graph: graph)
    layers = layers_of(entry["file"], tmp_path / "m.mnn")
    for a, b in zip(scaled, layers, strict=True):
        assert_close(a.floats() / np.abs(a.floats()).max(), b.floats() / np.abs(b.floats()).max(), 1e-5)
    sources = list(stored(entry["file"]))
    assert len(layers) == len(sources)
    # The file may double a channel's integers and halve its scale, and pad a layer with channels of zeros.
    written = [np.rint(layer.floats() / layer.scale[:, None]).astype(float) * layer.scale[:, None] for layer in layers]
    for steps, scale in sources:
        weights = steps * scale.astype(float)
        kept = scale > 1.1e-6  # stock's depthwise kernel cannot take less
        (layer,) = [layer for layer in written if layer.size >= steps.size and np.isin(weights[kept], layer).all()]
        if kept.all():
            np.testing.assert_array_equal(np.sort(layer[layer != 0]), np.sort(weights[weights != 0]))
