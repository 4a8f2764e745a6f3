import pytest

import mnnconv
from mnnconv import schema
from mnnconv.frontends.selection import Selection
from mnnconv.runtime.cpu import CpuBackend
from mnnconv.runtime.executor import Executor
from mnnconv.runtime.feeds import arrange
from mnnconv.verification import sources
from tests.support import assert_close, manifest, manifest_inputs

# Images are slow on PoCL, so the few models with more input than this run in buffers only.
LARGE_INPUT = 200_000
# These run on Vulkan and OpenGL in any run of the tests.
ON_EVERY_GPU = ("onnx_resnet8_qdq", "caffe_mtcnn_rnet")
MODELS = [
    pytest.param(*case.values, id=case.id, marks=pytest.mark.every_gpu) if case.id in ON_EVERY_GPU else case
    for case in manifest()
]


@pytest.mark.parametrize("entry", MODELS)
def test_real_models(entry, api, backends, tmp_path, pytestconfig):
    """Within the limits of `verify`. Usually against the CPU backend, which the frontends' tests hold to the source."""
    path, feeds, usual = entry["file"], manifest_inputs(entry), pytestconfig.getoption("--gpus") == "usual"
    if path.suffix != ".mnn":
        options = {"TF": {"inputs": list(feeds)}, "CAFFE": {"prototxt": entry.get("prototxt")}}
        chosen = options.get(entry["framework"], {}) | ({} if usual else {"outputs": entry["outputs"]})
        mnnconv.convert(path, path := tmp_path / "model.mnn", **chosen)
    graph = schema.read(path).graph
    inputs = arrange(graph.inputs, feeds)
    if usual:
        expected = dict(zip(graph.outputs, Executor(graph, [CpuBackend()]).run(inputs), strict=True))
    else:
        selection = Selection(prototxt=entry.get("prototxt"))
        expected = sources.run(entry["framework"], entry["file"], feeds, entry["outputs"], selection)
    kinds = ["desktop", "phone"] if sum(x.size for x in inputs) <= LARGE_INPUT else ["desktop"]
    if api != "opencl" and backends("phone").device.kind == "cpu":  # where barriers are slow
        kinds = ["phone"]
    for kind in kinds:
        timings = []
        results = Executor(graph, [backends(kind), CpuBackend()]).run(inputs, timings)
        for name, wanted in expected.items():
            actual = results[list(graph.outputs).index(name)]
            assert actual.dtype == wanted.dtype
            assert_close(actual, wanted, 5e-2 if entry["quantized"] else 1e-3, name)
        assert {step.backend for step in timings if step.op.startswith("Conv")} <= {api}
        assert api in {step.backend for step in timings}
