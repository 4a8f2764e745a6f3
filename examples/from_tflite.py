"""Convert and verify a TFLite model. Then change one of its weights, and let `verify --layers` find the layer.

python examples/from_tflite.py FOLDER
"""

import subprocess
import sys
from pathlib import Path

import tensorflow as tf
from from_tensorflow import network


def mnnconv(*arguments):
    return subprocess.run([sys.executable, "-m", "mnnconv", *arguments], check=False).returncode


def save(model, path):
    path.write_bytes(tf.lite.TFLiteConverter.from_keras_model(model).convert())


def main(folder):
    model, source, target = network(), folder / "net.tflite", folder / "net.mnn"
    folder.mkdir(parents=True, exist_ok=True)
    save(model, source)
    print("Exit code", mnnconv("convert", source, "-o", target, "--verify"))

    weights, bias = model.get_layer("second").get_weights()
    weights[1, 1, 0, 0] += 0.5
    model.get_layer("second").set_weights([weights, bias])
    save(model, source)
    print("Exit code", mnnconv("verify", target, "--against", source, "--layers"))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
