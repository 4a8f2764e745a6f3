"""What fusing Conv + BatchNorm + Scale + ReLU gains on a Caffe network, in our runtime and in stock MNN."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import mnnconv
from benchmarks import caffe_weights, engines
from benchmarks.race import header, race, row
from mnnconv import schema


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prototxt", type=Path, help="such as MobileNet V1's; weights are generated")
    prototxt = parser.parse_args().prototxt
    with tempfile.TemporaryDirectory() as name:
        weights = Path(name) / "weights.caffemodel"
        caffe_weights.write(prototxt, weights)
        files = [Path(name) / f"level{level}.mnn" for level in (0, 1)]
        for level, file in enumerate(files):
            mnnconv.convert(weights, file, prototxt=prototxt, optimize_level=level)
        graphs = [schema.read(file).graph for file in files]
        inputs = {x.name: np.random.default_rng(0).standard_normal(x.shape, np.float32) for x in graphs[0].inputs}
        runtimes = {"mnnconv": engines.ours, "stock MNN": engines.stock}
        times = race({(name, file): (engine, file, 1) for name, engine in runtimes.items() for file in files}, inputs)
    header("Runtime", "Nodes", "Fused nodes", "Time saved")
    for name in runtimes:
        unfused, fused = (times[name, file] for file in files)
        row(name, *(len(graph.nodes) for graph in graphs), f"{1 - fused / unfused:.0%}")


if __name__ == "__main__":
    main()
