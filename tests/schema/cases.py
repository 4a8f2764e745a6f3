"""Small graphs from functions, checked with their sizes known and unknown."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from mnnconv import schema
from mnnconv.ir import Graph, Type, Value
from tests.support import check_graph


def graph_of(function, *arrays, unknown=False):
    """`unknown` is True for every size, or the axes whose sizes are unknown."""

    def shape(array):
        return tuple(None if unknown is True or i in (unknown or ()) else n for i, n in enumerate(array.shape))

    inputs = [Value(Type(array.dtype, shape(array)), f"x{i}") for i, array in enumerate(arrays)]
    results = function(*inputs)
    results = [results] if isinstance(results, Value) else results
    return Graph(inputs, {f"y{i}": y for i, y in enumerate(results)})


def check(function, *arrays, unknown=True, **options):
    """The static graph and the dynamic one both compute their meaning, in stock and here."""
    arrays = [np.asarray(array) for array in arrays]
    for axes in {False: None, unknown: None}:
        written = check_graph(
            graph_of(function, *arrays, unknown=axes), {f"x{i}": array for i, array in enumerate(arrays)}, **options
        )
    return written


def round_trip(graph, source="ONNX", **options):
    """The types of the file's ops, and the names of the IR ops that it is read back as."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.mnn"
        schema.write(graph, path, source=source, **options)
        kinds = Counter(op.type for op in schema.load(path).oplists)
        return kinds, [type(node.op).__name__ for node in schema.read(path).graph.nodes]


def ints(*shape, low=-9, high=9, dtype=np.int32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).integers(low, high, shape, endpoint=True), dtype)
