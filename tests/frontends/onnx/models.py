"""Small ONNX models, and the check that one converts to what onnxruntime computes."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mnnconv.frontends.onnx import load
from mnnconv.frontends.selection import Selection
from tests.support import check_model

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

IR_VERSION = 10


class Fixed:
    """An array that is to be an initializer."""

    def __init__(self, array, dtype=None):
        self.array = np.asarray(array, dtype)


def integers(*shape, low=-9, high=9, dtype=np.int64, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, dtype, endpoint=True)


def parse(text, opset=18, **initializers):
    """A model in ONNX's text syntax. The domain "local" is for its functions."""
    imports = f'"" : {opset}, "com.microsoft" : 1, "local" : 1'
    model = onnx.parser.parse_model(f"<ir_version: {IR_VERSION}, opset_import: [{imports}]>\n{text}")
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in initializers.items())
    return model


def single(op, *inputs, opset=21, outputs=1, unknown=(), **attributes):
    """A model of one node, and its feeds. Arrays are inputs; numbers, lists and `Fixed` are initializers.

    The axes in `unknown` of the first input have no size.
    """
    names, feeds, declared, initializers = [], {}, [], []
    for i, x in enumerate(inputs):
        names.append("" if x is None else f"x{i}")
        if isinstance(x, np.ndarray):
            feeds[f"x{i}"] = x
            shape = [f"n{axis}" if i == 0 and axis in unknown else n for axis, n in enumerate(x.shape)]
            declared.append(helper.make_tensor_value_info(f"x{i}", helper.np_dtype_to_tensor_dtype(x.dtype), shape))
        elif x is not None:
            array = x.array if isinstance(x, Fixed) else np.asarray(x)
            initializers.append(
                numpy_helper.from_array(array.astype(np.float32) if array.dtype == float else array, f"x{i}")
            )
    results = [f"y{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
    domain, _, op = op.rpartition(".")
    node = helper.make_node(op, names, results, "node", domain=domain, **attributes)
    graph = helper.make_graph(
        [node], "g", declared, [helper.make_empty_tensor_value_info(y) for y in results if y], initializers
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=IR_VERSION, opset_imports=imports), feeds


@contextmanager
def saved(model):
    if isinstance(model, Path):
        yield model
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        onnx.save(model, path)
        yield path


def translated(model, **selection):
    with saved(model) as path:
        return load(path, Selection(**selection))


def reference(path, runs):
    """What onnxruntime computes for each dict of feeds, with no optimisation."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [y.name for y in session.get_outputs()]
    return [dict(zip(names, session.run(None, feeds), strict=True)) for feeds in runs]


def check(model, *runs, tolerance=1e-4, **options):
    """One conversion of a model, or of the file at a path, gives onnxruntime's results for each dict of feeds."""
    with saved(model) as path:
        return check_model(path, list(runs), reference(path, runs), tolerance, **options)


def check_op(op, *inputs, unknown=(), tolerance=1e-4, **settings):
    """Checks `single` with every size known, and again with the sizes of `unknown` left open."""
    for axes in {(), tuple(unknown)}:
        check(*single(op, *inputs, unknown=axes, **settings), tolerance=tolerance)
