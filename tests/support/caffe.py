"""Small Caffe models written from text."""

import contextlib

import cv2
import numpy as np

from benchmarks import caffe_weights
from mnnconv.frontends.caffe import oracle as opencv
from mnnconv.frontends.oracles import SourceError
from mnnconv.frontends.selection import Selection
from tests.support import assert_close, check_model, randn


def layer(kind, parameters="", bottoms="x", tops="y", name=None):
    wires = [f'{side}: "{blob}"' for side, blobs in (("bottom", bottoms), ("top", tops)) for blob in blobs.split()]
    return f'layer {{ name: "{name or tops.split()[0]}" type: "{kind}" {" ".join(wires)} {parameters} }}\n'


def write(folder, text, inputs, weights=None):
    """The .caffemodel of the layers in `text` behind `inputs`, and its weights, which are drawn if not given."""
    heads = (f'input: "{name}" input_shape {{ dim: {list(x.shape)} }}\n' for name, x in inputs.items())
    (folder / "net.prototxt").write_text("".join(heads) + text)
    if weights is None:
        weights = caffe_weights.draw(folder / "net.prototxt", inputs=inputs)
    caffe_weights.save(weights, folder / "net.caffemodel")
    return folder / "net.caffemodel", weights


def check(folder, text, inputs, definition=None, outputs=("y",), weights=None):
    """Both runtimes give OpenCV's answer, or that of `definition(*inputs, *the blobs of layer y)`.

    `inputs` is a dict of arrays, or the shape of a random x.
    """
    inputs = inputs if isinstance(inputs, dict) else {"x": randn(*inputs)}
    model, weights = write(folder, text, inputs, weights)
    if definition is None:
        expected = opencv.run(model, inputs, outputs, Selection())
    else:
        results = definition(*inputs.values(), *weights.get("y", ()))
        results = results if isinstance(results, tuple | list) else [results]
        expected = {name: np.asarray(y, np.float32) for name, y in zip(outputs, results, strict=True)}
        with contextlib.suppress(cv2.error, SourceError):  # `verify` may decline, but must not contradict Caffe
            for name, array in opencv.run(model, inputs, outputs, Selection()).items():
                assert_close(array, expected[name], label="OpenCV")
    check_model(model, inputs, expected)
    return expected
