"""The FMA floor: the time that a network's products would take by the direct method, at this core's peak."""

import os
import subprocess
import tempfile
from pathlib import Path

from mnnconv import schema
from mnnconv.ir import Type, ops, specialize
from mnnconv.runtime.backend import flops


def peak_gflops():
    with tempfile.TemporaryDirectory() as folder:
        program, flags = Path(folder) / "peak", ["-O3", "-march=native", "-ffp-contract=fast"]
        subprocess.run(
            [os.environ.get("CC", "cc"), *flags, Path(__file__).with_name("peak.c"), "-o", program], check=True
        )
        return float(subprocess.run([program], check=True, capture_output=True).stdout)


def product_flops(file, inputs):
    graph = schema.read(file).graph
    graph = specialize(graph, [Type(x.dtype, inputs[x.name].shape) for x in graph.inputs])
    products = ops.Conv | ops.ConvTranspose | ops.Dense | ops.MatMul
    return sum(flops(node) for node in graph.nodes if isinstance(node.op, products))
