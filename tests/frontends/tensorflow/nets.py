"""Graphs of many small cases, each compared with TensorFlow."""

import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

import mnnconv
from mnnconv.frontends import tensorflow as frontend
from mnnconv.frontends.selection import Selection
from tests import support

v1, raw = tf.compat.v1, tf.raw_ops


class Net:
    """A graph under construction. If it is `dynamic`, its inputs declare no size but that of their last axis."""

    def __init__(self, folder, dynamic=False):
        self.path = folder / "model.pb"
        self.dynamic = dynamic
        self.graph = tf.Graph()
        self.feeds = {}
        self.outputs = []
        self._rng = np.random.default_rng(0)

    def weights(self, *shape, low=-1.0, high=1.0):
        return self._rng.uniform(low, high, shape).astype(np.float32)

    def given(self, values, dtype=None, shape=None, name="x"):
        """An input whose shape is known, but whose values are not."""
        array = np.asarray(values, dtype)
        if dtype is None and not isinstance(values, np.ndarray):
            array = array.astype({"f": np.float32, "i": np.int32, "b": bool}[array.dtype.kind])
        x = v1.placeholder(array.dtype, array.shape if shape is None else shape, name)
        self.feeds[x.op.name] = array
        return x

    def tensor(self, array):
        open_shape = [*[None] * (array.ndim - 1), *array.shape[-1:]]
        return self.given(array, shape=open_shape if self.dynamic else None)

    def floats(self, *shape, low=-2.0, high=2.0):
        return self.tensor(self.weights(*shape, low=low, high=high))

    def ints(self, *shape, low=-9, high=10, dtype=np.int32):
        return self.tensor(np.asarray(self._rng.integers(low, high, shape), dtype))

    def bools(self, *shape):
        return self.tensor(np.asarray(self._rng.random(shape) < 0.5))

    def expect(self, *results):
        """Make outputs of these, named after their ops so that a failure says which."""
        for y in tf.nest.flatten(results):
            self.outputs.append(tf.identity(y, f"{y.op.type}_out{len(self.outputs)}").op.name)

    def save(self):
        self.path.write_bytes(self.graph.as_graph_def().SerializeToString())
        return self.path

    def load(self, **selection):
        return frontend.load(self.save(), Selection(**{"outputs": self.outputs} | selection))

    def check(self, *changes, tolerance=1e-4):
        """Run with the inputs as they were given, then with each of `changes`, a dict from inputs to other values."""
        names = [x.name for x in self.load().inputs]
        runs = [{x.op.name: np.asarray(v, x.dtype.as_numpy_dtype) for x, v in change.items()} for change in changes]
        inputs = [{name: (self.feeds | run)[name] for name in names} for run in [{}, *runs]]
        config = v1.ConfigProto()
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        with v1.Session(graph=self.graph, config=config) as session:
            fetches = {name: f"{name}:0" for name in self.outputs}
            results = [session.run(fetches, {f"{k}:0": v for k, v in (self.feeds | run).items()}) for run in inputs]
        expected = [{name: np.asarray(result[name]) for name in self.outputs} for result in results]
        return support.check_model(self.path, inputs, expected, tolerance, outputs=self.outputs)


def check_selected(source, feeds, expected, tolerance=1e-4):
    """`check_model`, with exactly the tensors of `feeds` and `expected` named as the inputs and the outputs."""
    with tempfile.TemporaryDirectory() as folder:
        converted = mnnconv.convert(source, Path(folder) / "model.mnn", inputs=list(feeds), outputs=list(expected))
        support.check_file(converted.path, feeds, expected, tolerance)


def kinds(graph):
    """The names of the op classes in a graph of the IR, those of its subgraphs included."""
    return [type(node.op).__name__ for node in graph.all_nodes()]
