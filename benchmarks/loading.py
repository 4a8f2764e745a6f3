"""Time and memory from a loaded library to a first result, beside LiteRT; and a Keras export beside a PyTorch one."""

import statistics
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np

from benchmarks import engines, networks
from benchmarks.race import header, in_new_process, race, resident_megabytes, row
from mnnconv.files import writing

ROUNDS = 15
FROZEN, TFLITE = (networks.FOLDER / f"mobilenet_v2_keras.{suffix}" for suffix in ("pb", "tflite"))
MEASURES = ("Loading, ms", "To the first result, ms", "Added memory, MB")
IMAGE = np.random.default_rng(0).standard_normal((1, 224, 224, 3), np.float32)


def export():
    """Keras's MobileNetV2 as a frozen graph and as TFLite."""
    import keras
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    model = keras.applications.MobileNetV2(weights=None, classifier_activation=None)
    for layer in model.layers:
        layer.momentum = 0  # one pass in training mode then fits the batch-norm statistics
    model(np.concatenate([IMAGE, -IMAGE]), training=True)
    function = tf.function(model).get_concrete_function(tf.TensorSpec(IMAGE.shape, name="input"))
    frozen = convert_variables_to_constants_v2(function)
    with writing(FROZEN) as file:
        file.write(frozen.graph.as_graph_def().SerializeToString())
    with writing(TFLITE) as file:
        file.write(tf.lite.TFLiteConverter.from_concrete_functions([frozen]).convert())


def convert(folder):
    import mnnconv

    mnnconv.convert(FROZEN, folder / "keras.mnn")
    mnnconv.convert(networks.path("mobilenet_v2"), folder / "onnx.mnn")


def load(engine, path):
    """The MEASURES. Engines put off work until the first run, so loading is the time to its end, less a later run."""
    engines.preload(engine)
    before, start = resident_megabytes(), time.perf_counter()
    run = engine(path, 1)
    run({"input": IMAGE})
    first = time.perf_counter()
    run({"input": IMAGE})
    later = time.perf_counter() - first
    return 1000 * (first - start - later), 1000 * (first - start), resident_megabytes() - before


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if not TFLITE.exists():
            in_new_process(export)
        in_new_process(convert, folder)
        contenders = [(engines.ours, folder / "keras.mnn"), (engines.litert, TFLITE)]
        rounds = [[in_new_process(load, *contender) for contender in contenders] for _ in range(ROUNDS)]
        images = {"keras": IMAGE, "onnx": IMAGE.transpose(0, 3, 1, 2).copy()}
        exports = {name: (engines.ours, folder / f"{name}.mnn", 1) for name in images}
        times = race(exports, lambda name: {"input": images[name]}, tolerance=None)
    header("One thread, medians", "mnnconv", f"LiteRT {version('ai-edge-litert')}", "Ratio")
    for i, measure in enumerate(MEASURES):
        ours, theirs = (statistics.median(results[j][i] for results in rounds) for j in (0, 1))
        row(measure, ours, theirs, ours / theirs)
    print(f"\nOnce loaded, it takes {times['keras'] / times['onnx']:.2f} of the time of the same network from ONNX.")


if __name__ == "__main__":
    main()
