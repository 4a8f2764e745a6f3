"""Shapes that change from run to run."""

import random

import pytest

from mnnconv import Session
from mnnconv.ir import F32, ops
from mnnconv.runtime.cpu import CpuBackend
from tests.runtime.cpu.test_streams import decoder
from tests.runtime.streams import check_stream, dynamic, image_shapes, network
from tests.runtime.test_state import CACHES, empty_caches, follow, saved
from tests.support import randn

pytest.importorskip("pyopencl")
from mnnconv.runtime.gpu import tuning
from mnnconv.runtime.gpu.opencl.compiler import Compiler


@pytest.mark.parametrize("seed", range(6))
def test_random_networks_on_random_shapes(backends, seed):
    channels = random.Random(seed).choice([3, 17, 8])
    graph = dynamic(lambda x: network(seed, x), (None, channels, None, None))
    feeds = [[randn(*shape)] for shape in image_shapes(seed, channels, 12, largest=14)]
    check_stream(graph, [backends(["desktop", "phone"][seed % 2]), CpuBackend()], feeds, 2e-4)


def test_new_lengths_are_neither_compiled_nor_tuned_again(backends, monkeypatch):
    def layer(x):
        q, k, v = (ops.Dense()(x, randn(16, 16, seed=i) / 4, randn(16)) for i in range(3))
        return ops.Attention(0.25, causal=True)(q, k, v)

    backend, work = backends("desktop"), []
    monkeypatch.setattr(backend.context, "tuning", "fast")
    monkeypatch.setattr(backend.context.choices, "_known", {})
    monkeypatch.setattr(backend.context.choices, "save", lambda: None)
    monkeypatch.setattr(tuning, "measure", lambda context, trials: work.append("tune") or [1] * len(trials))
    load = Compiler.load
    monkeypatch.setattr(Compiler, "load", lambda *arguments: work.append("compile") or load(*arguments))

    def lengths():
        yield from (20, 50)
        assert set(work) == {"tune", "compile"}
        work.clear()
        yield from range(21, 70, 3)

    executor = check_stream(dynamic(layer, (1, None, 16)), [backend], ([randn(1, n, 16)] for n in lengths()))
    assert (executor.plans_made, work) == (2, [])


def test_a_state_is_fed_back(tmp_path):
    inputs = {"x": (F32, (None, None, 32)), **dict.fromkeys(CACHES, (F32, (None, 2, None, 8)))}
    path = saved(tmp_path, decoder, inputs, ["y", *CACHES.values()])
    session = Session(path, "opencl", tuning="none", memory="buffer", state=CACHES)
    follow(path, session, CACHES, [{"x": randn(1, n, 32, seed=i)} for i, n in enumerate([4, 1, 1, 1])], empty_caches())
