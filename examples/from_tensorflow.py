"""Convert a Keras file, and run it in the style of MNN's Interpreter. A SavedModel or a frozen graph goes the same way.

python examples/from_tensorflow.py FOLDER
"""

import sys
from pathlib import Path

import keras
import numpy as np

import mnnconv


def network():
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input((32, 32, 3), name="image"),
            keras.layers.Conv2D(8, 3, activation="relu", name="first"),
            keras.layers.Conv2D(8, 3, activation="relu", name="second"),
            keras.layers.GlobalAveragePooling2D(),
            keras.layers.Dense(4, name="scores"),
        ]
    )


def main(folder):
    model = network()
    folder.mkdir(parents=True, exist_ok=True)
    model.save(folder / "net.keras")

    mnnconv.convert(folder / "net.keras", folder / "net.mnn")
    interpreter = mnnconv.Interpreter(folder / "net.mnn")
    session = interpreter.create_session()
    image = np.random.default_rng(0).random((1, 32, 32, 3), "f4")  # N,H,W,C, as in Keras
    interpreter.get_session_input(session).copy_from(image)
    interpreter.run_session(session)
    error = np.abs(interpreter.get_session_output(session).numpy() - model(image).numpy()).max()
    print(f"The largest difference from Keras is {error:.1e}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
