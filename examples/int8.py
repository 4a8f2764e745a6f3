"""Train a small classifier, quantize it to int8 with an accuracy target, and compare the two on new images.

python examples/int8.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import train_shapes

import mnnconv


def main(folder):
    train_shapes.main(folder)  # writes shapes.onnx and samples.npy

    mnnconv.convert(folder / "shapes.onnx", folder / "float.mnn")
    report = mnnconv.quantize_model(
        folder / "float.mnn", folder / "int8.mnn", data=folder / "samples.npy", min_agreement=0.9
    )
    print(f"The file shrank from {report.float_bytes:,} to {report.int8_bytes:,} bytes")

    images, labels = train_shapes.draw(200, np.random.default_rng(1))
    for name in "float.mnn", "int8.mnn":
        probabilities = mnnconv.Session(folder / name).run({"image": images})["probabilities"]
        print(f"{name} is right on {np.mean(probabilities.argmax(1) == labels):.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
