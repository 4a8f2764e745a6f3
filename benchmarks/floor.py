"""Floors: the time that a network's products would take at this core's peak, and the speed of memory."""

import os
import subprocess
import tempfile
from pathlib import Path

from mnnconv import schema
from mnnconv.ir import Type, ops, specialize
from mnnconv.runtime.backend import flops


def peak_gflops():
    return _measured("peak.c")


def peak_bandwidth(threads):
    """GB/s that so many threads read from memory."""
    return _measured("bandwidth.c", str(threads))


def _measured(source, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        program, flags = Path(folder) / "peak", ["-O3", "-march=native", "-ffp-contract=fast", "-pthread"]
        subprocess.run(
            [os.environ.get("CC", "cc"), *flags, Path(__file__).with_name(source), "-o", program], check=True
        )
        return float(subprocess.run([program, *arguments], check=True, capture_output=True).stdout)


def product_flops(file, inputs):
    graph = schema.read(file).graph
    graph = specialize(graph, [Type(x.dtype, inputs[x.name].shape) for x in graph.inputs])
    products = ops.Conv | ops.ConvTranspose | ops.Dense | ops.MatMul
    return sum(flops(node) for node in graph.nodes if isinstance(node.op, products))
