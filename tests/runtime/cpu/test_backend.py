"""Threads, memory and the choice of an instruction set."""

import gc
import multiprocessing
import os
import sys
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from mnnconv.errors import InvalidModelError, UsageError
from mnnconv.ir import F32, Const, ops
from mnnconv.runtime.cpu import CpuBackend, Machine, builder, instruction_sets, usable_cores
from tests.runtime.cpu.harness import trace
from tests.support import assert_close, randn

W, BIAS = Const(randn(128, 128) / 11), Const(randn(128))


def network(x):
    for _ in range(6):
        x = ops.Unary("tanh")(ops.Dense()(x, W, BIAS))
    return x


def test_the_number_of_threads_does_not_change_a_bit():
    x = randn(300, 128)
    graph = trace(network, x)
    results = [CpuBackend(threads).compile(graph).run([x])[0] for threads in (1, 2, 7)]
    assert all(np.array_equal(y, results[0]) for y in results)


def test_there_are_no_more_threads_than_cores(caplog):
    assert CpuBackend(1000).pool.size == 64
    assert "64 of the 1000 threads" in caplog.text


def test_python_threads_share_a_backend():
    backend = CpuBackend(2)

    def work(seed):
        x = randn(100 + seed, 128)
        graph = trace(network, x)
        program, (expected,) = backend.compile(graph), graph.eval([x])
        for _ in range(20):
            assert_close(program.run([x])[0], expected)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_program_runs_after_a_fork():
    x = randn(300, 128)
    program = CpuBackend(3).compile(trace(network, x))
    (expected,) = program.run([x])
    child = multiprocessing.get_context("fork").Process(target=lambda: assert_close(program.run([x])[0], expected))
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0
    assert_close(program.run([x])[0], expected)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_threads_sleep_when_idle_and_end_with_their_backend():
    def threads():
        return set(Path("/proc/self/task").iterdir())

    def asleep(thread):
        return (thread / "stat").read_text().rpartition(")")[2].split()[0] == "S"

    def eventually(condition):
        return any(condition() or time.sleep(0.01) for _ in range(1000))

    before, x = threads(), randn(300, 128)
    program = CpuBackend(4).compile(trace(network, x))
    program.run([x])
    workers = threads() - before
    assert len(workers) == 3
    assert eventually(lambda: all(map(asleep, workers)))
    del program
    assert eventually(lambda: not workers & threads())


def test_denormals_are_flushed_inside_a_run_only():
    x = np.full(100_000, 1e-30, F32)
    (y,) = CpuBackend(2).compile(trace(lambda x: x * 1e-10, x)).run([x])
    assert not y.view(np.int32).any()
    assert (x * F32.type(1e-10)).view(np.int32).all()


@pytest.mark.usefixtures("without_pairs")
def test_a_run_allocates_only_its_outputs():
    x = randn(300, 128)
    program = CpuBackend().compile(trace(network, x))
    assert program.arena_size <= 2 * x.nbytes
    program.run([x])
    tracemalloc.start()
    program.run([x])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes + 4096


def test_a_program_refuses_other_inputs():
    x = randn(4, 128)
    program = CpuBackend().compile(trace(network, x))
    for wrong in (x[:2], x.astype(np.float16), np.asfortranarray(x)):
        with pytest.raises(InvalidModelError, match="compiled for"):
            program.run([wrong])


@pytest.mark.usefixtures("without_pairs")
def test_plans_share_packed_weights(monkeypatch):
    sizes, allocate = [], builder.allocate
    monkeypatch.setattr(builder, "allocate", lambda size: sizes.append(size) or allocate(size))
    backend = CpuBackend()
    for rows in (3, 5):
        x = randn(rows, 128)
        graph = trace(network, x)
        assert_close(backend.compile(graph).run([x])[0], graph.eval([x])[0])
    assert sizes == [W.array.nbytes, 0]


def test_a_backend_keeps_no_constant_alive():
    backend, weights = CpuBackend(), Const(randn(4, 4))
    backend.compile(trace(lambda x, w=weights: ops.Dense()(x, w, randn(4)), randn(1, 4)))
    reference = weakref.ref(weights)
    del weights
    gc.collect()
    assert reference() is None


def test_the_environment_lowers_the_instruction_set(monkeypatch):
    monkeypatch.delenv("MNNCONV_ISA", raising=False)
    assert Machine.detect().isa == instruction_sets()[0]
    monkeypatch.setenv("MNNCONV_ISA", "portable")
    assert Machine.detect().isa == "portable"
    monkeypatch.setenv("MNNCONV_ISA", "mmx")
    with pytest.raises(UsageError, match=r"'mmx'.*portable"):
        CpuBackend()


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({}, 64),
        ({"cgroup": "0::/a/b", "a/b/cpu.max": "max 100000", "a/cpu.max": "300000 100000", "cpu.max": "900 100"}, 3),
        ({"cgroup": "0::/", "cpu.max": "20000 100000"}, 1),
        ({"cgroup": "3:cpu,cpuacct:/x", "cpu,cpuacct/cpu.cfs_quota_us": "5", "cpu,cpuacct/cpu.cfs_period_us": "1"}, 5),
        ({"cgroup": "3:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cores_are_limited_by_control_groups(tmp_path, monkeypatch, files, limit):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64), raising=False)
    for name, text in files.items():
        path = tmp_path / ("proc/self" if name == "cgroup" else "sys/fs/cgroup") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert usable_cores(tmp_path) == limit
