"""The backend as users meet it: options, the cache, tuning, failures and the commands."""

import dataclasses
import gc
import json
import math
import multiprocessing
import os
import shutil
import subprocess
import sys

import pytest

from mnnconv import Session, UnsupportedError, UsageError, schema
from mnnconv.ir import F32, Graph, Type, Value, ops
from tests.runtime.cpu.harness import check
from tests.runtime.cpu.test_convolution import conv
from tests.support import assert_close, randn
from tests.support.commands import mnnconv

pytest.importorskip("pyopencl")
from mnnconv.runtime.gpu import backend, sources, tuning
from mnnconv.runtime.gpu.cache import Cache
from mnnconv.runtime.gpu.choices import Choices
from mnnconv.runtime.gpu.context import DeviceContext
from mnnconv.runtime.gpu.device import choose
from mnnconv.runtime.gpu.opencl import compiler, devices
from mnnconv.runtime.options import SessionOptions

FEEDS = {"x": randn(3, 8)}


def saved(path, function):
    x = Value(Type(F32, (None, 8)), "x")
    schema.write(Graph([x], {"y": function(x)}), path, source="ONNX")
    return path


@pytest.fixture
def light(tmp_path):
    """A model that needs one program."""
    return saved(tmp_path / "light.mnn", lambda x: x * x)


@pytest.fixture
def dense(tmp_path):
    return saved(tmp_path / "dense.mnn", lambda x: ops.Dense()(x, randn(12, 8), randn(12)))


@pytest.fixture
def work(monkeypatch):
    """The names of the costly functions that were called."""
    called = set()

    def spy(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: called.add(name) or real(*arguments))

    spy(compiler.Compiler, "_built")
    spy(tuning, "measure")
    return called


def agrees(path, **options):
    assert_close(Session(path, "opencl", **options).run(FEEDS)["y"], Session(path, "reference").run(FEEDS)["y"], 1e-6)
    return True


def test_the_cache_saves_compiling_and_tuning_and_mends_itself(light, tmp_path, work):
    options = {"cache": tmp_path / "cache", "memory": "buffer"}

    def work_of_a_start():
        work.clear()
        assert agrees(light, **options)
        return work

    assert work_of_a_start() == {"_built", "measure"}
    assert work_of_a_start() == set()
    choices, program = sorted((tmp_path / "cache").glob("opencl/*/*"))
    choices.write_bytes(choices.read_bytes()[:-3])
    assert work_of_a_start() == {"measure"}
    program.write_bytes(program.read_bytes()[:-1] + b"?")
    assert work_of_a_start() == {"_built"}
    assert work_of_a_start() == set()


def test_entries_belong_to_their_name_driver_and_sources(tmp_path, device, monkeypatch):
    old, new = Cache(tmp_path, ["gpu", "driver 1"]), Cache(tmp_path, ["gpu", "driver 2"])
    old.write("a", b"data")
    shutil.copy(old.folder / "a", old.folder / "b")
    shutil.copytree(old.folder, new.folder)
    assert (old.read("a"), old.read("b"), new.read("a")) == (b"data", None, None)

    def entries():
        return {compiler.Compiler(device, old)._entry(compiler.Variant("rows")), Choices(old)._entry}

    before = entries()
    monkeypatch.setattr(sources, "text", lambda file: "changed")
    monkeypatch.setattr(sources, "version", lambda: "changed")
    assert not before & entries()


def test_choices_of_several_processes_add_up_and_only_valid_ones_count(tmp_path):
    first, second = (Choices(Cache(tmp_path, ["gpu"])) for _ in range(2))
    assert first.best("a", [8, 16], lambda: [2, 1]) == 16
    assert second.best("b", [8, 16], lambda: [1, 2]) == 8
    first.save()
    second.save()
    third = Choices(Cache(tmp_path, ["gpu"]))
    assert [third.best(key, [8, 16], None) for key in "ab"] == [16, 8]
    assert third.best("a", [8, 32], lambda: [2, 1]) == 32


def test_noise_does_not_unseat_the_default(tmp_path):
    choices = Choices(Cache(tmp_path, ["gpu"]))
    assert [choices.best(key, [8, 16], lambda t=t: [1, t]) for key, t in [("a", 0.99), ("b", 0.9)]] == [8, 16]


def command(*arguments, **variables):
    line = [sys.executable, "-m", "mnnconv", *map(str, arguments)]
    return subprocess.Popen(line, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_two_processes_fill_one_cache_at_once(light, tmp_path, work):
    arguments = ["run", light, "--backend", "opencl", "--memory", "buffer", "--shape", "x:3,8"]
    for process in [command(*arguments, MNNCONV_CACHE=str(tmp_path / "cache")) for _ in range(2)]:
        _, said = process.communicate()
        assert process.returncode == 0, said
    assert agrees(light, cache=tmp_path / "cache", memory="buffer")
    assert work == set()


def test_a_cache_that_cannot_be_written_is_one_notice(light, caplog):
    assert agrees(light, cache=light, memory="buffer")
    (notice,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "MNNCONV_CACHE" in notice


@pytest.mark.parametrize("level", ["none", "fast", "wide"])
@pytest.mark.gpus("opencl")
def test_tuning_keeps_the_answer(level, work, backends, monkeypatch):
    tuned = backends("desktop")
    monkeypatch.setattr(tuned.context, "tuning", level)
    monkeypatch.setattr(tuned.context, "device", dataclasses.replace(tuned.context.device, kind="gpu"))
    monkeypatch.setattr(tuned.context.choices, "_known", {})

    def network(x):
        for _ in range(4):
            x = conv(conv(x, 32, (3, 3)), 32, (3, 3), stride=2, groups=32) * x.slice(2, None, None, 2).slice(3, 0, 1)
        return x

    check(tuned, network, randn(1, 32, 12, 12), tolerance=2e-5)
    tried = {key.split()[0] for key in tuned.context.choices._known if f" {level} " in key}
    assert tried >= {"gemm", "depthwise", "convolution", "flush"} if level != "none" else "measure" not in work


@pytest.mark.gpus("opencl")
def test_the_fastest_trial_wins(backends):
    from mnnconv.runtime.gpu.script import Script
    from mnnconv.runtime.planning.view import View

    def copies(count):
        script = Script(backends("desktop").context, {})
        for _ in range(count):
            script.copy(View.empty((50_000,)), View.empty((50_000,)))
        return script.launches

    many, one = tuning.measure(backends("desktop").context, [copies(60), copies(1)])
    assert 0 < one < many


@pytest.mark.parametrize(("level", "tried"), [("fast", 2), ("wide", 4)])
def test_only_wide_tuning_tries_every_way_of_a_slow_layer(backends, monkeypatch, level, tried):
    context = backends("desktop").context
    monkeypatch.setattr(context, "tuning", level)
    monkeypatch.setattr(tuning, "_seconds", lambda *_: 0.6 * tuning.PATIENCE)
    assert sum(map(math.isfinite, tuning.measure(context, [[]] * 4))) == tried


@pytest.mark.parametrize(("name", "images"), [("QUALCOMM Adreno(TM) 740", True), ("Mali-G78", False)])
def test_phones_get_the_memory_that_suits_them(device, monkeypatch, work, name, images):
    monkeypatch.setattr(devices, "listed", lambda: [dataclasses.replace(device, name=name)])
    for memory, expected in [("auto", images), ("buffer", False), ("image", True)]:
        assert backend.GpuBackend(SessionOptions(backend="opencl", memory=memory)).context.images == expected
    assert work == set()


@pytest.mark.parametrize(("seconds", "images"), [([2, 1], True), ([1, 1], False)])
def test_other_devices_get_the_memory_that_measures_faster(tmp_path, monkeypatch, seconds, images):
    monkeypatch.setattr(tuning, "measure", lambda context, trials: [seconds[context.images]])
    assert backend.GpuBackend(SessionOptions(backend="opencl", cache=tmp_path)).context.images == images


@pytest.mark.gpus("opencl")
def test_a_tensor_over_the_limit_of_images_is_read_as_a_buffer(backends, monkeypatch):
    phone = backends("phone")
    monkeypatch.setattr(phone.context, "device", dataclasses.replace(phone.context.device, largest_image=256))
    monkeypatch.setattr(phone.context, "pool", type(phone.context.pool)())
    for side, image in [(4, True), (20, False)]:
        (step,) = check(phone, lambda x: conv(x, 4, (1, 1)), randn(1, 4, side, side))
        assert step.endswith("(image)") == image


def test_plans_share_weights_and_a_closed_session_frees_them(dense, monkeypatch):
    uploads, upload = [], DeviceContext.upload
    monkeypatch.setattr(DeviceContext, "upload", lambda self, array: uploads.append(array.size) or upload(self, array))
    session = Session(dense, "opencl", tuning="none")
    for rows in (1, 5, 3):
        session.run({"x": randn(rows, 8)})
    assert sorted(uploads) == [12, 96]
    constants = session._whole.executor.backends[0].context.weights
    del session
    gc.collect()
    assert not constants


def test_choosing_a_device(device):
    kinds = [("Xeon", "cpu", True), ("Iris", "gpu", True), ("Radeon", "gpu", False)]
    found = [dataclasses.replace(device, index=i, name=n, kind=k, integrated=s) for i, (n, k, s) in enumerate(kinds)]
    wishes = [None, 0, "1", "cpu", "gpu", "IRIS"]
    assert [choose(found, wish).index for wish in wishes] == [2, 0, 1, 0, 2, 1]
    with pytest.raises(UsageError, match=r"matches 7; choose from 0 \(Xeon\), 1 \(Iris\), 2 \(Radeon\)"):
        choose(found, 7)


def test_a_driver_that_is_registered_twice_is_listed_once(monkeypatch):
    once, platforms = devices.listed(), devices.cl.get_platforms
    monkeypatch.setattr(devices.cl, "get_platforms", lambda: platforms() + platforms())
    assert devices.listed() == once


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "opencl", "tuning": "slow"}, "unknown tuning 'slow'; choose from none, fast, wide"),
        ({"backend": "cpu", "memory": "image"}, "memory applies only to the GPU backends"),
        ({"backend": "reference", "precision": "half"}, "precision applies only to the cpu and GPU backends"),
        ({"backend": "reference", "fallback": False}, "fallback applies only"),
    ],
)
def test_wrong_options(light, options, message):
    with pytest.raises(UsageError, match=message):
        Session(light, **options)


def test_a_failed_build_gives_the_compilers_words(light, monkeypatch):
    source = compiler.Compiler._source
    monkeypatch.setattr(compiler.Compiler, "_source", lambda *arguments: source(*arguments) + "#error out of order\n")
    with pytest.raises(UnsupportedError, match=r"(?s)could not build elementwise\.cl.*out of order"):
        agrees(light, tuning="none")


def test_exhausted_memory_is_an_error(dense, device, monkeypatch):
    monkeypatch.setattr(devices, "listed", lambda: [dataclasses.replace(device, largest_buffer=256)])
    with pytest.raises(UnsupportedError, match=r"too little memory for this model: .* in one piece, and it allows 256"):
        agrees(dense, tuning="none")
    with pytest.raises(UnsupportedError, match="too little memory"), devices.reported(device):
        devices.cl.Buffer(devices.context(device), devices.cl.mem_flags.READ_WRITE, 0)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_an_error_rather_than_hanging(light):
    session = Session(light, "opencl", tuning="none")
    session.run(FEEDS)

    def child():
        with pytest.raises(UsageError, match="spawn"):
            session.run(FEEDS)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


def test_without_a_driver_nothing_runs_and_devices_says_why(light, tmp_path):
    """The wheel of pyopencl brings a loader that reads these variables."""
    no_drivers = {"OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": ""}
    running = command("run", light, "--backend", "opencl", "-q", **no_drivers)
    listing = command("devices", "--json", **no_drivers)
    assert running.communicate()[1].startswith("error: no OpenCL 1.2 device was found")
    document = json.loads(listing.communicate()[0])
    assert (running.returncode, listing.returncode, document["opencl"]) == (2, 0, [])
    assert document["opencl_problem"].startswith("no OpenCL 1.2 device")


def test_without_pyopencl_the_error_names_the_extra(light, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyopencl", None)
    monkeypatch.delattr("mnnconv.runtime.gpu.opencl.devices")
    monkeypatch.delitem(sys.modules, "mnnconv.runtime.gpu.opencl.devices")
    assert mnnconv("run", light, "--backend", "opencl", "-q").failed(2, "pip install", "pyopencl>=")


def test_devices(device):
    document = mnnconv("devices", "--json").json
    assert [entry["name"] for entry in document["opencl"] if entry["default"]] == [device.name]
    text = mnnconv("devices").out
    assert device.name in text
    assert f"{document['cpu']['instruction_set']} (in use)" in text


def test_bench_profiles_kernels_and_start_up(light, device):
    flags = ["--backend", "opencl", "--device", device.index, "--tuning", "none", "--no-fallback"]
    document = mnnconv("bench", light, *flags, "--profile", "-n", 2, "--json").json
    assert document["device"] == device.name
    assert [step["kernel"] for step in document["profile"]] == ["to the device", "element-wise", "to the host"]
    assert min(document["cold_start_ms"], document["cached_start_ms"], document["profile"][1]["ms"]) > 0


def test_verify_and_no_fallback(dense, tmp_path):
    flags = ["--backend", "opencl", "--tuning", "none", "-q"]
    assert mnnconv("verify", dense, "--against", dense, *flags).code == 0
    hybrid = saved(tmp_path / "hybrid.mnn", ops.CumSum(1))
    assert mnnconv("run", hybrid, *flags, "--no-fallback").failed(4, "CumSum", "fallback is off")
