"""Short, seeded runs of both fuzzers, and the proof that they notice a fault. They fork, so each has a process."""

import re
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import pytest

import mnnconv
from fuzzing import corpus
from fuzzing.formats import FORMATS
from mnnconv import loader
from mnnconv.frontends.selection import Selection
from mnnconv.frontends.tensorflow.messages import MESSAGES
from tests.frontends.onnx.models import parse
from tests.frontends.tflite import nets
from tests.support import caffe, randn

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the fuzzers cap memory through /proc")

ONNX = """
g (float[n,3,6,6] x, int64[2] i) => (y) <int64[2] flat = {0, -1}, int64 trips = {2}> {
  c = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w)
  p = MaxPool<kernel_shape = [2, 2]>(c)
  r = Reshape(p, flat)
  t = Gather<axis = 1>(r, i)
  y = Loop<body = b (int64 k, bool go, v) => (on, s) { on = Identity(go) s = Softmax(v) }>(trips, "", t)
}"""
CAFFE = (
    caffe.layer("Convolution", "convolution_param { num_output: 4 kernel_size: 3 pad: 1 }", tops="c")
    + caffe.layer("Pooling", "pooling_param { pool: AVE kernel_size: 2 stride: 2 }", "c", "p")
    + caffe.layer("InnerProduct", "inner_product_param { num_output: 2 }", "p")
)


def _frozen_graph():
    def tensor(dtype, array):
        shape = {"dim": [{"size": size} for size in array.shape]}
        return {"value": {"tensor": {"dtype": dtype, "tensor_shape": shape, "tensor_content": array.tobytes()}}}

    image = {"dtype": {"type": "DT_FLOAT"}, "shape": {"shape": {"dim": [{"size": size} for size in (-1, 6, 6, 3)]}}}
    window = {"strides": {"list": {"i": [1, 2, 2, 1]}}, "padding": {"s": b"SAME"}}
    nodes = [
        {"name": "x", "op": "Placeholder", "attr": image},
        {"name": "w", "op": "Const", "attr": tensor("DT_FLOAT", randn(3, 3, 3, 4))},
        {"name": "c", "op": "Conv2D", "input": ["x", "w"], "attr": window},
        {"name": "axes", "op": "Const", "attr": tensor("DT_INT32", np.int32([1, 2]))},
        {"name": "y", "op": "Mean", "input": ["c", "axes"]},
    ]
    return MESSAGES["GraphDef"](node=nodes).SerializeToString(deterministic=True)


def _quantized_tflite():
    net, grid = nets.Net(), {"scale": 0.05, "zero": 3}
    x = nets.fed(nets.integers(1, 6, 6, 3, dtype=np.int8), **grid)
    w, bias = nets.T(nets.integers(4, 3, 3, 3, dtype=np.int8), scale=0.1), nets.T(nets.integers(4), scale=0.005)
    window = nets.options("Conv2D", strideW=2, strideH=2, dilationWFactor=1, dilationHFactor=1)
    y = net.op("CONV_2D", x, w, bias, opts=window, out=nets.T(type="int8", **grid))
    return net.gives(net.op("RESHAPE", y, [1, -1], out=nets.T(type="int8", **grid)))


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeds")
    onnx.save(parse(ONNX, w=randn(4, 3, 3, 3)), folder / "model.onnx")
    (folder / "model.pb").write_bytes(_frozen_graph())
    paths = [folder / "model.onnx", folder / "model.pb", _quantized_tflite().save(folder)]
    paths.append(caffe.write(folder, CAFFE, {"x": randn(1, 3, 4, 4)})[0])
    paths += [mnnconv.convert(path, f"{path}.mnn").path for path in paths]
    corpus.save([corpus.Seed.read(path, {}) for path in paths], folder / "seeds")
    return folder / "seeds"


def python(*arguments):
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=corpus.ROOT, capture_output=True, text=True)


def fuzz(*arguments):
    """How often each outcome came."""
    done = python("-m", "fuzzing", *arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = re.findall(r"(?m)^ +([\d,]+)  (.*)$", done.stdout)
    return Counter({kind: int(count.replace(",", "")) for count, kind in rows})


def test_a_seed_survives_being_taken_apart(seeds, tmp_path):
    for seed in corpus.load(seeds):
        files = {suffix: FORMATS[suffix].build(FORMATS[suffix].parse(data)) for suffix, data in seed.files.items()}
        rebuilt = corpus.Seed(seed.framework, files, {})
        first, second = (
            str(loader.load_graph(each.write(tmp_path), seed.framework, Selection())) for each in (seed, rebuilt)
        )
        assert first == second


def test_mutated_files_run_or_are_refused(seeds, tmp_path, tmp_path_factory, worker_id):
    """The sanitized kernels are those that the tests of the CPU backend use, so they are built once."""
    own = tmp_path_factory.getbasetemp()
    kernels = own if worker_id == "master" else own.parent
    counts = fuzz("files", "--count", 1250, "--seeds", seeds, "--faults", tmp_path, "--sanitize", "--kernels", kernels)
    assert counts.total() == 1250
    for framework in corpus.SUFFIXES.keys() - {"TORCH"}:  # its mutants are in tests/frontends/pytorch
        assert min(counts[f"{framework}: ran"], counts[f"{framework}: refused at conversion"]) >= 15


def test_random_graphs_agree_in_all_runtimes(tmp_path):
    counts = fuzz("graphs", "--count", 100, "--faults", tmp_path)
    assert min(counts["agreed"], counts["agreed, with dynamic sizes"]) >= 45


FAULTS = """
import itertools, os
from fuzzing import worker

def spin():
    while True: pass

worker.TIME_LIMIT = 0.1
cases = [os.abort, spin, lambda: sum(itertools.count()), lambda: bytearray(1 << 30), lambda: worker.Outcome("fine")]
for _, outcome in worker.outcomes(lambda number: cases[number](), range(len(cases))):
    print(outcome.kind.split(" in ")[0], bool(outcome.report))
"""


def test_the_worker_reports_each_kind_of_fault_and_goes_on():
    expected = ["crash True", "Hang True", "stuck True", "MemoryError True", "fine False"]
    assert python("-c", FAULTS).stdout.splitlines() == expected
