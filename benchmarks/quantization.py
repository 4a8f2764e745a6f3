"""Accuracy of quantized models in stock MNN and in our runtime: `python -m benchmarks.quantization [CASE...]`.

Classifiers are calibrated on `images/calibration` and scored on `images/evaluation` of the shared data, against their
float selves. MiniLM is calibrated and scored on different sentences of Python's language reference.

The cases `choices-NETWORK` change one default at a time. Defaults are chosen by them, so they never see the evaluation
images: they give the SQNR on the calibration samples that the command holds back.
"""

import functools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import mnnconv
from benchmarks import networks
from benchmarks.race import header, row
from mnnconv import image
from mnnconv.stock.client import Stock
from mnnconv.stock.settings import StockSettings

IMAGES = Path(os.environ.get("MNNCONV_SHARED", Path(__file__).parents[2] / "shared")) / "images"
IMAGENET = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)

#: The model, and the flags of `mnnconv quantize`.
CASES = {
    "mobilenet": ("mobilenet", ""),
    "mobilenet-95": ("mobilenet", "--min-agreement 0.95"),
    "resnet18": ("resnet18_pretrained", ""),
    "resnet50": ("resnet50_pretrained", ""),
    "minilm": ("minilm", ""),
}
CHOICES = (
    "", "--method=minmax", "--method=percentile", "--method=kl",
    "--equalize=0", "--bias-correction=0", "--compensate=0", "--spare=0",
)  # fmt: skip
#: The model, and flags that make it end in logits, whose noise shows in every sample.
CHOSEN_ON = {
    "choices-mobilenet": ("mobilenet", "--outputName MobilenetV1/Logits/SpatialSqueeze"),
    "choices-resnet18": ("resnet18_pretrained", ""),
}


class Classifier:
    def __init__(self, name):
        mobile = name == "mobilenet"
        self.source = IMAGES / "classifier/mobilenet_v1_0.25_224.tflite" if mobile else networks.path(name)
        self.mean, self.std = ((127.5,) * 3, (127.5,) * 3) if mobile else IMAGENET
        self.layout = "nhwc" if mobile else "nchw"
        self.files = sorted((IMAGES / "evaluation").glob("*.jpg"))
        self.labels = np.array([int(file.name[:3]) + mobile for file in self.files])

    def data(self, folder):
        mean, std = (",".join(map(str, numbers)) for numbers in (self.mean, self.std))
        return ["--data", IMAGES / "calibration", "--mean", mean, "--std", std]

    def results(self, run):
        options = {"mean": self.mean, "scale": 1 / np.array(self.std), "layout": self.layout}
        return np.concatenate([_only(run({"input": image.transform(image.read(f), **options)})) for f in self.files])

    def score(self, actual, exact):
        return f"agreement {np.mean(actual.argmax(1) == exact.argmax(1)):.2%}, {self.float_score(actual)}"

    def float_score(self, results):
        return f"top-1 {np.mean(results.argmax(1) == self.labels):.2%}"


class Encoder:
    def __init__(self, name):
        from pydoc_data.topics import topics

        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer

        self.source = networks.path(name)
        tokenizer = Tokenizer.from_file(hf_hub_download(networks.TEXT[name], "tokenizer.json"))
        tokenizer.no_padding()
        sentences = sorted(set(re.findall(r"[A-Z][a-z ,]{40,200}\.", " ".join(" ".join(topics.values()).split()))))
        ids = [np.array([tokenizer.encode(sentence).ids]) for sentence in sentences]
        samples = [{"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": 0 * x} for x in ids]
        self.calibration, self.evaluation = samples[::2][:100], samples[1::2][:100]

    def data(self, folder):
        for i, sample in enumerate(self.calibration):
            np.savez(folder / f"{i}.npz", **sample)
        return ["--data", folder]

    def results(self, run):
        embeddings = np.concatenate([_only(run(sample)).mean(1) for sample in self.evaluation])
        return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)

    def score(self, actual, exact):
        cosines = (actual * exact).sum(1)
        return f"cosine {cosines.mean():.4f}, least {cosines.min():.4f}"

    def float_score(self, results):
        """The sentences have no labels."""
        return ""


def _only(outputs):
    (array,) = outputs.values()
    return array


@functools.cache
def _task(name):
    """The model with its data, its float results, and the size of its float file."""
    task = Encoder(name) if name in networks.TEXT else Classifier(name)
    with tempfile.TemporaryDirectory() as folder:
        path = mnnconv.convert(task.source, Path(folder) / "float.mnn").path
        exact = task.results(mnnconv.Session(path).run)
        return task, exact, path.stat().st_size


def _command(arguments):
    """The JSON result of a command, its CPU seconds, and its peak memory in kB."""
    command = [sys.executable, "-m", "mnnconv", *map(str, arguments), "--json", "--quiet"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        result = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    if not result["passed"]:
        raise SystemExit(result.get("error") or result["failure"])
    return result, usage.ru_utime + usage.ru_stime, usage.ru_maxrss


def measure(case):
    name, flags = CASES[case]
    task, exact, float_size = _task(name)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.mnn"
        result, cpu, memory = _command(["quantize", *flags.split(), *task.data(Path(folder)), task.source, "-o", path])
        floats = sum(layer["mode"] == "float" for layer in result["layers"])
        with Stock(StockSettings(memory=result["stock_memory"])) as stock:
            runs = functools.partial(stock.run, path), mnnconv.Session(path).run
            scores = [task.score(task.results(run), exact) for run in runs]
        size, costs = f"{path.stat().st_size / float_size:.2f}", (f"{cpu:.0f}", f"{memory / 1e6:.1f}")
        row(title(name, flags), size, floats, *scores, task.float_score(exact), *costs)


def title(name, flags):
    return networks.TITLES[name] + (f", `{flags}`" if flags else "")


def compare_choices(case):
    name, flags = CHOSEN_ON[case]
    task = Classifier(name)
    header(networks.TITLES[name], "SQNR, dB")
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["quantize", task.source, "-o", Path(folder) / "model.mnn", *task.data(folder), *flags.split()]
        for choice in CHOICES:
            (output,) = _command([*arguments, *choice.split()])[0]["outputs"]
            row(f"`{choice}`" if choice else "Defaults", output["sqnr_db"])


def main(cases):
    if measured := [case for case in cases if case not in CHOSEN_ON]:
        header("Model", "Size", "Layers in float", "In stock", "In our runtime", "In float", "CPU, s", "Memory, GB")
    for case in measured:
        measure(case)
    for case in cases:
        if case in CHOSEN_ON:
            compare_choices(case)


if __name__ == "__main__":
    main(sys.argv[1:] or CASES)
