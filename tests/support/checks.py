import itertools
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

import mnnconv
from fuzzing import float16
from tests.support import targets
from tests.support.targets import stock

BACKENDS = ("reference", "cpu")
# The x86 wheels of older releases divide with the processor's estimate of a reciprocal, which is off by up to this.
_RECIPROCAL_ERROR = 1.5 * 2**-12
_MAX_EMULATED_BYTES, _MAX_EMULATED_INPUTS = 1_000_000, 110_000


def assert_close(actual, expected, tolerance=1e-4, label=""):
    """Equal shapes; equal integers; floats within a relative L2 error, with NaNs and infinities in the same places."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, label
    if expected.dtype.kind != "f" and (tolerance <= 1e-3 or expected.dtype.itemsize > 1):
        np.testing.assert_array_equal(actual, expected, err_msg=label)
        return
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite], err_msg=label)
    error, size = np.linalg.norm(actual[finite] - expected[finite]), np.linalg.norm(expected[finite])
    assert error <= tolerance * size + 1e-7 * np.sqrt(expected.size), f"{label}: relative L2 {error / (size or 1):.3g}"


def assert_same_distribution(actual, expected, label=""):
    """Equal shapes, and a Kolmogorov distance that two samples of one distribution pass once in a billion times."""
    from mnnconv.verification.distributions import kolmogorov_distance

    assert actual.shape == expected.shape, label
    assert kolmogorov_distance(actual, expected) <= np.sqrt(np.log(2e9) / expected.size), label


def check_file(path, inputs, expected, tolerance=1e-4, backends=BACKENDS):
    """An `.mnn` file gives `expected` on our backends, and in stock on each active target through each API.

    `inputs` and `expected` are dicts, or lists of dicts to run the file several times.
    """
    from mnnconv import schema

    cases = [(inputs, expected)] if isinstance(inputs, dict) else list(zip(inputs, expected, strict=True))
    for backend in backends:
        session = mnnconv.Session(path, backend=backend)
        for feeds, wanted in cases:
            results = session.run(feeds)
            _compare(results, wanted, tolerance, backend)
            for name, array in wanted.items():
                dtype = np.asarray(array).dtype
                assert results[name].dtype == (np.float32 if dtype.kind == "f" else dtype), f"{backend}: {name}"
    model = schema.read(path)
    apis = ("module",) if model.module_reasons else ("module", "session")
    for (build, precision), api in itertools.product([(None, "high"), *targets.active], apis):
        if not targets.can_run(build, model) or (build in targets.CORES and _is_large(path, cases)):
            continue
        where = f"stock {api}, {build or 'installed'}, {precision}"
        for feeds, wanted in cases:
            results = stock(build, precision).run(path, feeds, api=api)
            if precision == "low":
                _compare_in_float16(model.graph, feeds, results, wanted, tolerance, where)
            elif build in targets.OLDER_RELEASES:
                _compare(results, wanted, max(tolerance, _RECIPROCAL_ERROR), where)
            else:
                _compare(results, wanted, tolerance, where)


def check_model(source, inputs, expected, /, tolerance=1e-4, backends=BACKENDS, **options):
    """Convert a source model with `options`, then `check_file`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.mnn"
        conversion = mnnconv.convert(source, path, **options)
        check_file(path, inputs, expected, tolerance, backends)
    return conversion


def check_graph(graph, inputs, expected=None, tolerance=1e-4, source="ONNX"):
    """Write a graph, then `check_file`. By default its NumPy meaning is what is expected."""
    from mnnconv import schema

    inputs = [inputs] if isinstance(inputs, dict) else inputs
    if expected is None:
        runs = (graph.eval([feeds[x.name] for x in graph.inputs]) for feeds in inputs)
        expected = [dict(zip(graph.outputs, results, strict=True)) for results in runs]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.mnn"
        written = schema.write(graph, path, source=source)
        check_file(path, inputs, [expected] if isinstance(expected, dict) else expected, tolerance)
    return written


def _is_large(path, cases):
    """Whether emulation would take minutes. The real models have a test of their own there."""
    elements = max(sum(map(np.size, feeds.values())) for feeds, _ in cases)
    return Path(path).stat().st_size > _MAX_EMULATED_BYTES or elements > _MAX_EMULATED_INPUTS


def _compare(results, expected, tolerance, where):
    assert list(results) == list(expected), f"{where}: output names"
    for name, array in expected.items():
        assert_close(results[name], array, tolerance, f"{where}: {name}")


def _compare_in_float16(graph, inputs, results, expected, tolerance, where):
    """What is not within the tolerance must be explained by float16's rounding or range."""
    assert list(results) == list(expected), f"{where}: output names"
    inexact = {name: array for name, array in expected.items() if not _is_close(results[name], array, tolerance)}
    with suppress(float16.OutOfRange):
        faults = float16.faults(graph, inputs, results, inexact)
        assert not faults, f"{where}: {faults}"


def _is_close(actual, expected, tolerance):
    try:
        assert_close(actual, expected, tolerance)
    except AssertionError:
        return False
    return True
