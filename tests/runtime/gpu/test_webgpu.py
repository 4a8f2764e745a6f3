"""The driver for Vulkan, Metal and OpenGL: recording ahead, threads, the profile, and failures."""

import dataclasses
import gc
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mnnconv import Session, UnsupportedError, UsageError, schema
from mnnconv.ir import F32, Graph, Type, Value
from mnnconv.runtime.gpu import drivers
from mnnconv.runtime.gpu.backend import GpuBackend
from mnnconv.runtime.options import SessionOptions
from tests.support import randn
from tests.support.commands import mnnconv

pytest.importorskip("wgpu")
from mnnconv.runtime.gpu.webgpu import devices, dispatches, passes, queue
from mnnconv.runtime.gpu.webgpu.native import ffi, lib

PRESENT, ABSENT = (["metal"], "vulkan") if sys.platform == "darwin" else (["vulkan", "opengl"], "metal")


@pytest.fixture(params=PRESENT)
def name(request):
    try:
        drivers.listed(request.param)
    except UsageError as error:
        pytest.skip(str(error))
    return request.param


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    path, x = tmp_path_factory.mktemp("webgpu") / "squares.mnn", Value(Type(F32, (None, 8)), "x")
    schema.write(Graph([x], {"y": x * x}), path, source="ONNX")
    return path


@pytest.fixture
def own_device(name, monkeypatch):
    """One that no other test uses, with few work-groups on an axis."""
    device = dataclasses.replace(drivers.listed(name)[0], most_groups=3)
    monkeypatch.setattr(drivers, "listed", lambda _: [device])
    monkeypatch.setattr("mnnconv.runtime.gpu.webgpu.driver.shared_queue", queue.Queue)


def check_run(session, rows, seed=0):
    x = randn(rows, 8, seed=seed)
    np.testing.assert_array_equal(session.run({"x": x})["y"], x * x)


def test_a_run_recorded_ahead_has_the_inputs_and_the_sizes_of_its_own_turn(name, squares, monkeypatch):
    session = Session(squares, name, tuning="none")
    for rows in (100, 90):
        check_run(session, rows)
    monkeypatch.setattr(dispatches.Dispatches, "_bind_group", lambda *_: pytest.fail("a new size made a bind group"))
    for seed, rows in enumerate([*[97] * 5, *[98] * 4, 150, *[60] * 3, 97, *[100] * 4]):
        check_run(session, rows, seed)


def test_changing_sizes_and_closing_a_session_leave_nothing_on_the_device(name, squares):
    def alive():
        gc.collect()
        report = ffi.new("WGPUGlobalReport *")
        lib.wgpuGenerateReport(devices.instance(name), report)
        return [getattr(report.hub, kind).numAllocated for kind in ("commandBuffers", "buffers", "bindGroups")]

    queue.shared_queue(drivers.listed(name)[0])
    before, session = alive(), Session(squares, name, tuning="none")
    for rows in (100, 90, *[97] * 4, *[60] * 4):
        check_run(session, rows)
    assert alive()[0] == before[0] + 1
    del session
    assert alive() == before


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_an_error_and_may_drop_its_session(name, squares):
    sessions = [Session(squares, name, tuning="none")]
    for _ in range(4):
        check_run(sessions[0], 8)

    def child():
        with pytest.raises(UsageError, match="spawn"):
            check_run(sessions.pop(), 8)
        gc.collect()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(30)
    assert process.exitcode == 0
    check_run(sessions[0], 8)


def test_sessions_on_several_threads_share_a_device(name, squares):
    def work(rows):
        session = Session(squares, name, tuning="none")
        for seed in range(20):
            check_run(session, rows, seed)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, (3, 50, 400)))


def test_transfers_of_any_length(name, monkeypatch):
    monkeypatch.setattr(queue, "_STAGED_BYTES", 256)
    backend = GpuBackend(SessionOptions(backend=name))
    for size in (1, 7, 256, 1001):
        sent, fetched, place = np.arange(size).astype(np.uint8), np.zeros(size, np.uint8), backend.reserve(size)
        backend.send(sent, place)
        backend.fetch(place, fetched)
        np.testing.assert_array_equal(fetched, sent)


@pytest.mark.parametrize("clock", ["device", "host"])
def test_bench_profiles_each_step(name, squares, monkeypatch, clock):
    monkeypatch.setattr(passes, "_QUERIES", 4)
    if clock == "host":
        monkeypatch.setattr(queue.shared_queue(drivers.listed(name)[0]), "timestamps", False)
    flags = ["--backend", name, "--device", 0, "--tuning", "none", "--no-fallback", "--shape", "x:64,8"]
    document = mnnconv("bench", squares, *flags, "--profile", "-n", 2, "--json").json
    assert document["device"] == drivers.listed(name)[0].name
    steps = [(step["kernel"], step["backend"]) for step in document["profile"]]
    assert steps == [("to the device", name), ("element-wise", name), ("to the host", name)]
    assert 0 < document["profile"][1]["ms"] < 1000


def test_devices_lists_each_backend(name):
    document = mnnconv("devices", "--json").json
    assert [entry["name"] for entry in document[name]] == [device.name for device in drivers.listed(name)]
    assert (document[f"{name}_problem"], document[ABSENT]) == (None, [])


def test_what_is_missing_is_named(name, squares, monkeypatch):
    assert mnnconv("run", squares, "--backend", ABSENT, "-q").failed(2, f"no {ABSENT.title()} device was found")
    assert mnnconv("run", squares, "--backend", name, "--memory", "image", "-q").failed(2, "has no image memory")
    monkeypatch.setitem(sys.modules, "pcpp", None)
    assert mnnconv("run", squares, "--backend", name, "-q").failed(2, "needs pcpp", "pip install")


def test_an_opengl_without_compute_shaders_is_refused(name, monkeypatch):
    def listed(version):
        device = dataclasses.replace(drivers.listed(name)[0], backend="opengl", driver=version)
        with monkeypatch.context() as patch:
            patch.setattr(devices, "_found", lambda _: [device])
            return drivers.listed("opengl")

    assert listed("4.6 (Core Profile) Mesa 24.0")
    assert listed("OpenGL ES 3.2 v1.r38p1")
    for version in ("3.3.0 NVIDIA 580.178.04", "OpenGL ES 3.0 Mesa 24.0"):
        with pytest.raises(UsageError, match=r"needs OpenGL 4\.3 .* use vulkan or opencl"):
            listed(version)


def test_a_buffer_that_wgpu_refuses_is_an_error(name):
    context = GpuBackend(SessionOptions(backend=name)).context
    with pytest.raises(UnsupportedError, match=r"failed: .*maximum buffer size"), context.reported():
        context.driver.allocate(1 << 60)


def test_a_dispatch_that_wgpu_refuses_is_an_error_and_the_next_run_is_right(name, squares, own_device):
    session = Session(squares, name, tuning="none")
    with pytest.raises(UnsupportedError, match="must be less or equal to 3"):
        check_run(session, 1000)
    check_run(session, 8)


def test_a_lost_device_is_an_error(name, squares, own_device):
    session = Session(squares, name, tuning="none")
    for _ in range(3):
        check_run(session, 8)
    lib.wgpuDeviceDestroy(session._whole.executor.backends[0].context.driver._queue.device)
    for _ in range(2):
        with pytest.raises(UnsupportedError, match="lost"):
            check_run(session, 8)
