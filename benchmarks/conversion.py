"""Conversion time and peak memory beside stock MNN's converter, and how time grows with the node count."""

import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np

from benchmarks import engines, networks
from benchmarks.race import header, row

ROUNDS = 3


def ours(source, target):
    return [sys.executable, "-m", "mnnconv", "convert", str(source), "-o", str(target)]


def measure(command):
    """Seconds and peak MB of a whole process, start-up included."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def save_chain(nodes, path):
    from onnx import TensorProto, helper, numpy_helper, save

    kinds = [("Add", ["c"]), ("Tanh", []), ("Mul", ["c"]), ("Softmax", [])]
    steps = [helper.make_node(kinds[i % 4][0], [f"t{i}", *kinds[i % 4][1]], [f"t{i + 1}"]) for i in range(nodes)]
    ends = [[helper.make_tensor_value_info(f"t{i}", TensorProto.FLOAT, [1, 8])] for i in (0, nodes)]
    constant = numpy_helper.from_array(np.linspace(1, 2, 8, dtype=np.float32), "c")
    graph = helper.make_graph(steps, "chain", *ends, [constant])
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)


def main():
    names = ("resnet50", "bert_base", "mobilebert")
    # Exported elsewhere: a child's peak memory starts from its parent's.
    subprocess.run([sys.executable, "-m", "benchmarks.networks", *names], check=True, stdout=subprocess.DEVNULL)
    stock = f"Stock MNN {version('MNN')}, s"
    header(f"Median of {ROUNDS}", "Size, MB", "mnnconv, s", stock, "Our peak memory, MB", "Stock's, MB")
    with tempfile.TemporaryDirectory() as folder:
        target, chain = Path(folder) / "model.mnn", Path(folder) / "chain.onnx"
        for name in names:
            source = networks.path(name)
            commands = ours(source, target), engines.stock_converter(source, target)
            rounds = np.array([[measure(command) for command in commands] for _ in range(ROUNDS)])
            row(networks.TITLES[name], source.stat().st_size / 1e6, *np.median(rounds, 0).T.ravel().tolist())
        header("Nodes in a chain", "Time of one run, s")
        for nodes in (4, 5_000, 50_000):
            save_chain(nodes, chain)
            row(f"{nodes:,}", measure(ours(chain, target))[0])


if __name__ == "__main__":
    main()
