"""What merging cells gains on a GRU network that arrives as small nodes, unrolled or in a loop."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import engines
from benchmarks.race import header, race, row
from mnnconv import passes, schema
from mnnconv.ir import F32, Const, Graph, Type, Value, build, loop, ops


def network(steps, features, width, looped):
    """A keyword spotter in TensorFlow 1's spelling: a GRU, a dense layer and a softmax."""
    rng = np.random.default_rng(0)
    sigmoid, tanh = ops.Unary("sigmoid"), ops.Unary("tanh")

    def layer(inputs, outputs):
        w, bias = Const(rng.standard_normal((inputs, outputs)) / np.sqrt(inputs)), Const(rng.standard_normal(outputs))
        return lambda *parts: ops.MatMul()(build.concat(parts, 1), w) + bias

    gates, candidate = layer(features + width, 2 * width), layer(features + width, width)
    x = Value(Type(F32, (steps, 1, features)), "x")

    def cell(t, h):
        frame = ops.Gather(0, negative=False)(x, t)
        reset, update = build.split(sigmoid(gates(frame, h)), 1, [width, width])
        return update * h + (1 - update) * tanh(candidate(frame, reset * h))

    h = build.full((1, width), 0.0)
    if looped:
        (h,) = loop(steps, True, [h], lambda t, h: (True, [cell(t, h)], []))
    else:
        for t in range(steps):
            h = cell(t, h)
    return Graph([x], {"y": ops.Softmax(1)(layer(width, 12)(h))})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--features", type=int, default=10)
    parser.add_argument("--width", type=int, default=154)
    parser.add_argument("--seconds", type=float, default=2.0)
    options = parser.parse_args()
    inputs = {"x": np.random.default_rng(1).standard_normal((options.steps, 1, options.features), np.float32)}
    header("Cells", "Runtime", "Nodes", "Merged nodes", "Apart, ms", "Merged, ms", "Speed-up")
    for form in ("In a loop", "Unrolled"):
        source = network(options.steps, options.features, options.width, looped=form == "In a loop")
        graphs = [passes.optimize(source, level=level) for level in (0, 1)]
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder) / f"level{level}.mnn" for level in (0, 1)]
            for graph, file in zip(graphs, files, strict=True):
                schema.write(graph, file, source="ONNX")
            for name, engine in {"mnnconv": engines.ours, "stock MNN": engines.stock}.items():
                apart, merged = race({f: (engine, f, 1) for f in files}, inputs, seconds=options.seconds).values()
                row(form, name, *(len(list(graph.all_nodes())) for graph in graphs), apart, merged, apart / merged)


if __name__ == "__main__":
    main()
