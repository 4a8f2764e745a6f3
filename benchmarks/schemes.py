"""Int8 beyond classifiers, in stock MNN: `python -m benchmarks.schemes [NETWORK...] [-- FLAGS OF QUANTIZE]`.

Each network is quantized with the calibration images of the shared data. Its file is timed beside the float one, in
each memory mode that it can use. DINOv2 and DETR are also scored against their float selves on every fourth evaluation
image, in the mode that the file asks for. Float files and their results are kept beside the networks.
"""

import pickle
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import mnnconv
from benchmarks import networks
from benchmarks.quantization import IMAGENET, IMAGES, Classifier, Encoder, _command
from mnnconv import image, schema
from mnnconv.quantize.detections import SurvivalMeter
from mnnconv.quantize.heads import detector_head
from mnnconv.stock.client import Stock
from mnnconv.stock.settings import StockSettings

NETWORKS = ("dinov2", "detr", *networks.RANDOM, "minilm", "bert_base")
ROUNDS, RUNS = 2, 3


def float_file(name):
    path = networks.FOLDER / f"{name}.float.mnn"
    return path if path.exists() else mnnconv.convert(networks.path(name), path).path


def evaluation_inputs(name):
    side, (mean, std) = networks.SIDES.get(name, 224), IMAGENET
    for file in sorted((IMAGES / "evaluation").glob("*.jpg"))[::4]:
        yield {"input": image.transform(image.read(file), size=(side, side), mean=mean, scale=1 / np.array(std))}


def float_results(name):
    cache = networks.FOLDER / f"{name}.float.pickle"
    if not cache.exists():
        cache.write_bytes(pickle.dumps(list(map(mnnconv.Session(float_file(name)).run, evaluation_inputs(name)))))
    return pickle.loads(cache.read_bytes())


def cosines(name, pairs):
    """Of each token's embedding. The first token's stands for the image."""
    exact, actual = (np.concatenate([outputs["output"] for outputs in side]) for side in zip(*pairs, strict=True))
    found = np.vecdot(exact, actual) / np.linalg.norm(exact, axis=2) / np.linalg.norm(actual, axis=2)
    return f"cosine {found.mean():.4f}; of the class token {found[:, 0].mean():.4f}, least {found[:, 0].min():.4f}"


def survival(name, pairs):
    meter = SurvivalMeter(detector_head(schema.read_graph(float_file(name))))
    for exact, actual in pairs:
        meter.add(exact, actual)
    found = meter.report()
    return f"{found.kept} of {found.found} detections survive ({found.share:.1%}), and {found.added} are new"


SCORES = {"dinov2": cosines, "detr": survival}


def speeds(name, path, modes):
    """Float's time over the file's, by the least processor time of runs that take turns."""
    runs = [(float_file(name), "normal"), *((path, mode) for mode in modes)]
    least = np.full(len(runs), np.inf)
    for i, (file, mode) in list(enumerate(runs)) * ROUNDS:
        with Stock(StockSettings(memory=mode)) as stock:
            least[i] = min(least[i], *stock.time(file, networks.inputs(name), warmup=0, runs=RUNS).processor)
    return ", ".join(
        f"{least[0] / seconds:.2f} in {mode} memory" for mode, seconds in zip(modes, least[1:], strict=True)
    )


def measure(name, flags):
    path = networks.FOLDER / f"{name}.int8.mnn"
    with tempfile.TemporaryDirectory() as folder:
        data = (Encoder if name in networks.TEXT else Classifier)(name).data(Path(folder))
        result, seconds, cpu, _ = _command(["quantize", float_file(name), "-o", path, *data, *flags])
    modes, memory = Counter(layer["mode"] for layer in result["layers"]), result["stock_memory"]
    print(f"{name}: size {result['int8_bytes'] / result['float_bytes']:.3f}, {dict(modes)}", end=", ")
    print(f"{seconds:.0f} s ({cpu:.0f} s of CPU)", flush=True)
    print(f"  speed over float: {speeds(name, path, sorted({memory, 'normal'}))}", flush=True)
    if name in SCORES:
        with Stock(StockSettings(memory=memory)) as stock:
            results = (stock.run(path, inputs) for inputs in evaluation_inputs(name))
            print(f"  {SCORES[name](name, zip(float_results(name), results, strict=True))}", flush=True)


if __name__ == "__main__":
    arguments = [*sys.argv[1:], "--"]
    end = arguments.index("--")
    for chosen in arguments[:end] or NETWORKS:
        measure(chosen, arguments[end + 1 : -1])
