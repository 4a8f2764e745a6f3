"""The node tests that the onnx package generates: each passes in both runtimes, or is refused at conversion."""

import re
import warnings
from collections import Counter

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

import mnnconv
from mnnconv.errors import UnsupportedError
from tests.support import stock

ELEMENTS = {
    TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64, TensorProto.INT8, TensorProto.UINT8, TensorProto.BOOL,
}  # fmt: skip
REQUIRED_SHARE = 0.95
# The cases allow a relative error of 1e-3 and next to no absolute one, which sums that cancel cannot meet in float32.
ABSOLUTE = 1e-5


def _in_scope(case):
    graph = case.model.graph
    return (
        not re.search("_expanded|training|bernoulli|random", case.name)
        and not any(node.domain for node in graph.node)
        and all(value.type.tensor_type.elem_type in ELEMENTS for value in (*graph.input, *graph.output))
    )


def _cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return list(filter(_in_scope, collect_testcases(None)))


def _named(values, arrays):
    arrays = (numpy_helper.to_array(a) if isinstance(a, TensorProto) else np.asarray(a) for a in arrays)
    return dict(zip((value.name for value in values), arrays, strict=True))


def _compare(results, expected, case):
    assert list(results) == list(expected)
    for name, wanted in expected.items():
        assert results[name].shape == wanted.shape, f"{name} has shape {results[name].shape}, not {wanted.shape}"
        if wanted.dtype.kind == "f":
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(results[name], wanted, case.rtol, case.atol and max(case.atol, ABSOLUTE * scale))
        else:
            np.testing.assert_array_equal(results[name], wanted)


def _outcome(case, kept, folder):
    """Converts with all but the first `kept` inputs as constants: "passed", "refused", or what went wrong."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    inputs, expected = _named(model.graph.input, case.data_sets[0][0]), _named(model.graph.output, case.data_sets[0][1])
    model.graph.initializer.extend(numpy_helper.from_array(inputs.pop(name), name) for name in list(inputs)[kept:])
    onnx.save(model, folder / "model.onnx")
    where = "conversion"
    try:
        try:
            path = mnnconv.convert(folder / "model.onnx", folder / "model.mnn").path
        except UnsupportedError:
            return "refused"
        where = "our runtime"
        results = mnnconv.Session(path).run(inputs)
        _compare(results, expected, case)
        assert [y.dtype for y in results.values()] == [y.dtype for y in expected.values()]
        where = "stock MNN"
        _compare(stock().run(path, inputs, api="module"), expected, case)
    except Exception as error:
        return f"{case.name} with {kept} inputs, in {where}: {' '.join(repr(error).split())[:300]}"
    return "passed"


def tally(folder):
    """How many cases passed, were refused and went wrong, and what went wrong."""
    counts, faults = Counter(), []
    for case in _cases():
        count = len(case.model.graph.input)
        outcomes = [_outcome(case, kept, folder) for kept in sorted({count, min(count, 1)})]
        wrong = [outcome for outcome in outcomes if outcome not in ("passed", "refused")]
        counts["wrong" if wrong else "passed" if "passed" in outcomes else "refused"] += 1
        faults += wrong
    return counts, faults


def test_each_case_passes_or_is_refused(tmp_path):
    counts, faults = tally(tmp_path)
    assert not faults, "\n".join(faults)
    assert counts["passed"] >= REQUIRED_SHARE * counts.total()
