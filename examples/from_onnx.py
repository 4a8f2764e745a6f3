"""Convert an ONNX model with open sizes, run it at two of them, and read an inner tensor.

python examples/from_onnx.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import mnnconv

NETWORK = """<ir_version: 8, opset_import: ["" : 17]>
net (float[N,3,H,W] image) => (float[N,8,1,1] embedding) {
    conv = Conv <pads = [1,1,1,1]> (image, weights)
    features = Relu(conv)
    embedding = GlobalAveragePool(features)
}"""


def main(folder):
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(NETWORK)
    model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal((8, 3, 3, 3), "f4"), "weights"))
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "net.onnx")

    mnnconv.convert(folder / "net.onnx", folder / "net.mnn")
    session, source = mnnconv.Session(folder / "net.mnn"), onnxruntime.InferenceSession(folder / "net.onnx")
    for side in 32, 48:
        inputs = {"image": rng.random((1, 3, side, side), "f4")}
        error = np.abs(session.run(inputs)["embedding"] - source.run(None, inputs)[0]).max()
        print(f"At {side}x{side}, the largest difference from onnxruntime is {error:.1e}")
    print("The inner tensor 'features' is", session.run(inputs, outputs=["features"])["features"].shape)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
