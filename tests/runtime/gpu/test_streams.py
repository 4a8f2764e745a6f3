"""Shapes that change from run to run."""

import random

import numpy as np
import pytest

from mnnconv import Session
from mnnconv.ir import F32, build, ops
from mnnconv.runtime.cpu import CpuBackend
from tests.runtime.cpu.test_streams import decoder
from tests.runtime.streams import check_stream, dynamic, image_shapes, network
from tests.runtime.test_state import CACHES, empty_caches, follow, saved
from tests.support import randn

pytest.importorskip("pyopencl")
from mnnconv.runtime.gpu import tuning
from mnnconv.runtime.gpu.backend import GpuBackend
from mnnconv.runtime.gpu.opencl.compiler import Compiler


@pytest.mark.parametrize("seed", range(6))
def test_random_networks_on_random_shapes(backends, seed):
    channels = random.Random(seed).choice([3, 17, 8])
    graph = dynamic(lambda x: network(seed, x), (None, channels, None, None))
    feeds = [[randn(*shape)] for shape in image_shapes(seed, channels, 12, largest=14)]
    check_stream(graph, [backends(["desktop", "phone"][seed % 2]), CpuBackend()], feeds, 2e-4)


@pytest.mark.gpus("opencl")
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


@pytest.mark.parametrize("kind", ["desktop", "phone"])
def test_a_product_whose_depth_grows_keeps_its_plan(backends, kind):
    graph = dynamic(ops.MatMul(), (3, None), (None, 8))
    feeds = [[randn(3, n), randn(n, 8)] for n in range(100, 400, 12)]
    assert check_stream(graph, [backends(kind)], feeds).plans_made == 2


def test_a_cache_grows_in_place_on_the_device(api, tmp_path, monkeypatch):
    inputs = {"x": (F32, (None, None, 32)), **dict.fromkeys(CACHES, (F32, (None, 2, None, 8)))}
    path = saved(tmp_path, decoder, inputs, ["y", *CACHES.values()])
    session = Session(path, api, tuning="none", memory="buffer", state=CACHES)
    feeds = [{"x": randn(1, n, 32, seed=i)} for i, n in enumerate([4, 1, 1, 192, 1, 1, 1, 1])]
    follow(path, session, CACHES, feeds, empty_caches())
    before = session.get_state()
    with monkeypatch.context() as patch:
        for transfer in ("send", "fetch"):
            patch.setattr(GpuBackend, transfer, lambda *_: pytest.fail("the cache travelled"))
        expected = session.run(feeds[1])

    after = session.get_state()
    timings = session.profile(feeds[2] | {name: array * 2 for name, array in before.items()})
    assert [timing.backend for timing in timings if "append in place" in timing.kernel] == [api] * 2
    follow(path, session, CACHES, feeds[4:6], after)
    np.testing.assert_array_equal(session.run(feeds[1] | before)["y"], expected["y"])
    session.reset_state()
    follow(path, session, CACHES, feeds[:2], empty_caches())


def test_a_cache_that_the_host_comes_to_need_travels_from_then_on(tmp_path):
    def grown(x, past):
        present = build.concat([past, x * 2], 0)
        return [build.reduce("sum", present, [0]), present]

    path = saved(tmp_path, grown, dict.fromkeys(["x", "past"], (F32, (None, 4))), ["y", "present"])
    session = Session(path, "opencl", tuning="none", memory="buffer", state={"past": "present"})
    feeds = [{"x": randn(n, 4, seed=n)} for n in (3, 2, 0, 5)]  # an empty append runs on the host
    follow(path, session, {"past": "present"}, feeds, {"past": np.zeros((0, 4), F32)})
