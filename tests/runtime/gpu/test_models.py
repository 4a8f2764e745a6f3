import pytest

import mnnconv
from mnnconv import schema
from mnnconv.runtime.cpu import CpuBackend
from mnnconv.runtime.executor import Executor
from mnnconv.runtime.feeds import arrange
from tests.support import assert_close, manifest, manifest_inputs

# Images are slow on PoCL, so the few models with more input than this run in buffers only.
LARGE_INPUT = 200_000


@pytest.mark.parametrize("entry", manifest())
def test_real_models(entry, backends, tmp_path):
    """Against the CPU backend, which the frontends' tests hold to the source, within the limits of `verify`."""
    path, feeds = entry["file"], manifest_inputs(entry)
    if path.suffix != ".mnn":
        options = {"TF": {"inputs": list(feeds)}, "CAFFE": {"prototxt": entry.get("prototxt")}}
        mnnconv.convert(path, path := tmp_path / "model.mnn", **options.get(entry["framework"].upper(), {}))
    graph = schema.read(path).graph
    inputs = arrange(graph.inputs, feeds)
    expected = Executor(graph, [CpuBackend()]).run(inputs)
    for kind in ("desktop",) if sum(x.size for x in inputs) > LARGE_INPUT else ("desktop", "phone"):
        timings = []
        results = Executor(graph, [backends(kind), CpuBackend()]).run(inputs, timings)
        for name, actual, wanted in zip(graph.outputs, results, expected, strict=True):
            assert actual.dtype == wanted.dtype
            assert_close(actual, wanted, 5e-2 if entry["quantized"] else 1e-3, name)
        assert {step.backend for step in timings if step.op.startswith("Conv")} <= {"opencl"}
        assert "opencl" in {step.backend for step in timings}
