"""Int8 beyond classifiers, in stock MNN: `python -m benchmarks.schemes [CASE...] [-- FLAGS OF QUANTIZE]`.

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
from benchmarks.quantization import IMAGENET, IMAGES, Classifier, Encoder, _command, title
from benchmarks.race import header, row
from mnnconv import image, schema
from mnnconv.quantize.detections import SurvivalMeter
from mnnconv.quantize.heads import detector_head
from mnnconv.stock.client import Stock
from mnnconv.stock.settings import StockSettings

FEW = "--samples 10"
#: The network, and the flags of `mnnconv quantize`. Random weights would fail the limit on a severe loss.
CASES = {
    **{name: (name, "") for name in ("dinov2", "detr")},
    **{name: (name, FEW) for name in ("minilm", "bert_base")},
    **{name: (name, f"{FEW} --min-sqnr=-50") for name in networks.RANDOM},
    "yolo-weights": ("yolo", f"{FEW} --scheme weights"),
}
PUBLISHED = (
    "dinov2", "detr", "minilm", "efficientnet_b0", "mobilenet_v2", "shufflenet_v2", "resnet50", "unet", "yolo",
    "yolo-weights",
)  # fmt: skip
ROUNDS, RUNS = 4, 4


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
    return ", ".join(f"{least[0] / seconds:.2f}" for seconds in least[1:])


def measure(case, more_flags):
    name, flags = CASES[case]
    path = networks.FOLDER / f"{name}.int8.mnn"
    with tempfile.TemporaryDirectory() as folder:
        data = (Encoder if name in networks.TEXT else Classifier)(name).data(Path(folder))
        result, cpu, _ = _command(["quantize", float_file(name), "-o", path, *data, *flags.split(), *more_flags])
    modes, memory, score = Counter(layer["mode"] for layer in result["layers"]), result["stock_memory"], ""
    if name in SCORES:
        with Stock(StockSettings(memory=memory)) as stock:
            results = (stock.run(path, inputs) for inputs in evaluation_inputs(name))
            score = SCORES[name](name, zip(float_results(name), results, strict=True))
    layers = ", ".join(f"{count} {mode}" for mode, count in modes.most_common())
    size = f"{result['int8_bytes'] / result['float_bytes']:.2f}"
    speed = speeds(name, path, list(dict.fromkeys(["normal", memory])))
    row(title(name, flags), layers, size, speed, score, f"{cpu:.0f}")


if __name__ == "__main__":
    arguments = [*sys.argv[1:], "--"]
    end = arguments.index("--")
    header("Model", "Layers", "Size", "Speed: normal memory, low", "Against float", "CPU, s")
    for chosen in arguments[:end] or PUBLISHED:
        measure(chosen, arguments[end + 1 : -1])
