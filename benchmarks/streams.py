"""Latency when no shape is seen twice, beside onnxruntime: `python -m benchmarks.streams [NAME...]`.

In each round every engine loads the model in a new process, runs it once, and then runs the stream once. So the
mean includes all planning but that of the first shape, which is shown with the loading.
"""

import argparse
import os
import statistics
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np

import mnnconv
from benchmarks import engines, networks
from benchmarks.race import header, in_new_process, paired_medians, row

SHARED = Path(os.environ.get("MNNCONV_SHARED", Path(__file__).parents[2] / "shared"))
PROMPT_TOKENS, NEW_TOKENS = 16, 128
TOLERANCE = 1e-3
MEASURES = ("Median", "Mean", "Loading and the first run")


def sentences():
    """6 to 66 tokens, in a random order."""
    for length in [5, *np.random.default_rng(0).permutation(range(6, 67))]:
        yield networks.inputs("minilm", length=int(length))


def photos():
    """20 sizes from 160 to 640 pixels a side."""
    rng = np.random.default_rng(0)
    sides = range(160, 641, 32)
    for height, width in rng.permutation([(height, width) for height in sides for width in sides])[:21]:
        yield {"input": rng.random((1, 3, height, width), np.float32) * 255}


def decoding():
    """A prompt and then one token at a time. Each step is sent the cache that the one before it gave."""
    feeds = networks.decoder_inputs(0, PROMPT_TOKENS)
    for past in range(PROMPT_TOKENS, PROMPT_TOKENS + NEW_TOKENS + 1):
        _, *cache = yield feeds
        feeds = networks.decoder_inputs(past, 1, cache)


STREAMS = {"minilm": sentences, "yunet": photos, "smollm2": decoding}


def source_of(name):
    return SHARED / "models/onnx/yunet_dynamic.onnx" if name == "yunet" else networks.path(name)


def converted(name, folder):
    return mnnconv.convert(source_of(name), folder / f"{name}.mnn").path


def timed_runs(name, run):
    """The seconds and the first output of each run of a stream."""
    stream, outputs = STREAMS[name](), None
    while True:
        try:
            feeds = stream.send(outputs)
        except StopIteration:
            return
        start = time.perf_counter()
        outputs = run(feeds)
        yield time.perf_counter() - start, outputs[0]


def run_stream(name, engine, path, threads):
    """The MEASURES in seconds, and the first output of each run."""
    engines.preload(engine)
    start = time.perf_counter()
    run = engine(path, threads)
    loading = time.perf_counter() - start
    (first, *later), outputs = zip(*timed_runs(name, run), strict=True)
    return (statistics.median(later), statistics.fmean(later), loading + first), outputs


def compare(name, file, threads, rounds):
    """The MEASURES in milliseconds, by engine. Each figure is the median of the rounds."""
    contenders = {"onnxruntime": (engines.onnxruntime, source_of(name)), "mnnconv": (engines.ours, file)}
    times, outputs = {engine: [] for engine in contenders}, {}
    for _ in range(rounds):
        for engine, contender in contenders.items():
            seconds, outputs[engine] = in_new_process(run_stream, name, *contender, threads)
            times[engine].append(seconds)
    for expected, actual in zip(*outputs.values(), strict=True):
        if actual.shape != expected.shape or np.linalg.norm(actual - expected) > TOLERANCE * np.linalg.norm(expected):
            raise SystemExit(f"the engines disagree on {name}, for an output of shape {expected.shape}")
    medians = [
        paired_medians({engine: [1000 * each[i] for each in times[engine]] for engine in times})
        for i in range(len(MEASURES))
    ]
    return {engine: [measure[engine] for measure in medians] for engine in times}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("streams", nargs="*", default=list(STREAMS), help=f"of {', '.join(STREAMS)}")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args(arguments)
    header("Stream", "", "mnnconv, ms", f"onnxruntime {version('onnxruntime')}, ms", "Speed-up")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.streams:
            times = compare(name, converted(name, Path(folder)), options.threads, options.rounds)
            for measure, ours, theirs in zip(MEASURES, times["mnnconv"], times["onnxruntime"], strict=True):
                row(networks.TITLES[name], measure, ours, theirs, theirs / ours)


if __name__ == "__main__":
    main()
