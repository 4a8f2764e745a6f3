"""What pruning and sparse weights gain in stock MNN: `python -m benchmarks.pruning [CASE...]`.

A classifier is pruned on `images/calibration` of the shared data, and scored on `images/evaluation` against its
unpruned self. `sparse` zeroes the smallest weights of ResNet-50, singly or in blocks of four outputs, and only times
the result. Times are on one core: the files take turns, and the fastest run of each counts.
"""

import functools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import mnnconv
from benchmarks import networks
from benchmarks.quantization import IMAGES, Classifier
from benchmarks.race import header, row
from mnnconv import schema
from mnnconv.ir import ops, rewrite
from mnnconv.stock.client import Stock

#: The model, and the share of its FLOPs to keep.
PRUNED = {"resnet50": ("resnet50_pretrained", 0.8), "mobilenet": ("mobilenet", 0.9)}
#: How many outputs lose an input together, and the share of zeros.
SPARSE = ((1, 0.85), (1, 0.9), (4, 0.6), (4, 0.75), (4, 0.9))
TURNS, RUNS = 4, 3


def fastest(stock, paths, inputs):
    turns = [[min(stock.time(path, inputs, warmup=1, runs=RUNS).runs) for path in paths] for _ in range(TURNS)]
    return np.min(turns, 0)


def measure_pruning(case, folder, stock):
    name, flops = PRUNED[case]
    task, paths = Classifier(name), (folder / "whole.mnn", folder / "pruned.mnn")
    mnnconv.convert(task.source, paths[0])
    start = time.process_time()
    options = {"data": IMAGES / "calibration", "mean": task.mean, "std": task.std, "threads": 1}
    report = mnnconv.prune(*paths, flops=flops, **options)
    cpu = time.process_time() - start
    exact, pruned = (task.results(functools.partial(stock.run, path)) for path in paths)
    (image,) = schema.read_graph(paths[0]).inputs
    before, after = fastest(stock, paths, {image.name: np.ones(image.shape, np.float32)})
    size, scores = (
        f"{report.bytes_after / report.bytes_before:.2f}",
        (task.score(pruned, exact), task.float_score(exact)),
    )
    row(networks.TITLES[name], str(flops), size, *scores, before / after, f"{cpu:.0f}")


def thinned(graph, block, zeros):
    def thin(node):
        if not isinstance(node.op, ops.Conv):
            return None
        x, w, bias = node.inputs
        sizes = np.abs(w.array).reshape(w.shape[0] // block, block, *w.shape[1:]).sum(1)
        return node.op(x, w.array * (sizes > np.quantile(sizes, zeros)).repeat(block, 0), bias)

    return rewrite(graph, thin)


def measure_sparse(folder, stock):
    whole = mnnconv.convert(networks.path("resnet50_pretrained"), folder / "whole.mnn").path
    graph, paths = schema.read_graph(whole), [folder / f"{block}-{zeros}.mnn" for block, zeros in SPARSE]
    for path, form in zip(paths, SPARSE, strict=True):
        schema.write(thinned(graph, *form), path, source="ONNX", sparse=True)
    dense, *times = fastest(stock, [whole, *paths], networks.inputs("resnet50_pretrained"))
    header("Zeros", "Size", "Speed")
    for (block, zeros), path, seconds in zip(SPARSE, paths, times, strict=True):
        size = path.stat().st_size / whole.stat().st_size
        form = "singly" if block == 1 else f"in blocks of {block}"
        row(f"{zeros:.0%}, {form}", f"{size:.2f}", f"{dense / seconds:.1f}")


def main(cases):
    if pruned := [case for case in cases if case != "sparse"]:
        header("Model", "`--flops`", "Size", "Pruned", "Unpruned", "Speed in stock", "CPU, s")
    for case in pruned:
        with tempfile.TemporaryDirectory() as folder, Stock() as stock:
            measure_pruning(case, Path(folder), stock)
    if "sparse" in cases:
        with tempfile.TemporaryDirectory() as folder, Stock() as stock:
            measure_sparse(Path(folder), stock)


if __name__ == "__main__":
    main(sys.argv[1:] or [*PRUNED, "sparse"])
