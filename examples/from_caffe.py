"""Convert a Caffe model, and feed it a picture as Caffe models expect one: BGR, less a mean.

python examples/from_caffe.py FOLDER
"""

import sys
from pathlib import Path

import cv2
import numpy as np

import mnnconv

PROTOTXT = """
input: "data"
input_shape { dim: [1, 3, 32, 32] }
layer { name: "conv" type: "Convolution" bottom: "data" top: "conv"
        convolution_param { num_output: 4 kernel_size: 3 bias_term: false } }
layer { name: "relu" type: "ReLU" bottom: "conv" top: "conv" }
layer { name: "pool" type: "Pooling" bottom: "conv" top: "pool" pooling_param { pool: AVE global_pooling: true } }
"""
MEAN = (104, 117, 123)


def caffemodel(name, weights):
    """What Caffe would save for one layer: NetParameter.layer, with its name and a blob of a shape and data."""

    def varint(n):
        return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)

    def field(number, content):
        return varint(number << 3 | 2) + varint(len(content)) + content

    blob = field(7, field(1, b"".join(map(varint, weights.shape)))) + field(5, weights.astype("<f4").tobytes())
    return field(100, field(1, name.encode()) + field(7, blob))


def main(folder):
    rng = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "net.prototxt").write_text(PROTOTXT)
    (folder / "net.caffemodel").write_bytes(caffemodel("conv", rng.normal(0, 0.002, (4, 3, 3, 3))))

    mnnconv.convert(folder / "net.caffemodel", folder / "net.mnn")  # the prototxt beside it is found
    picture = rng.integers(256, size=(96, 128, 3), dtype=np.uint8)  # or mnnconv.image.read("photo.jpg")
    data = mnnconv.image.transform(picture, target="bgr", size=(32, 32), mean=MEAN)
    result = mnnconv.Session(folder / "net.mnn").run({"data": data})["pool"]

    source = cv2.dnn.readNetFromCaffe(str(folder / "net.prototxt"), str(folder / "net.caffemodel"))
    source.setInput(data)
    print(f"The largest difference from OpenCV is {np.abs(result - source.forward()).max():.1e}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
