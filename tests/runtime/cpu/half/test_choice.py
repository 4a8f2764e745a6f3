"""Which processors have half precision, and what asks for it."""

from pathlib import Path

import numpy as np
import pytest

from mnnconv import Session, convert
from mnnconv.errors import UsageError
from mnnconv.kernels import calls
from mnnconv.runtime import cpu
from tests.runtime.cpu import harness
from tests.support import randn
from tests.support.commands import mnnconv, save_dense


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return convert(save_dense(Path("dense.onnx")), "dense.mnn").path


@pytest.fixture
def with_halves(model, monkeypatch, servers):
    """Sessions run on a processor that has bfloat16."""

    def backend(threads=1, half=False, fixed_shapes=False):
        return harness.backend_for("sanitized", "portable", "plain", monkeypatch, servers, half)

    monkeypatch.setattr(cpu, "CpuBackend", backend)


def offer_halves(monkeypatch, *sets):
    usable_sets = calls.usable_sets
    monkeypatch.setattr(calls, "usable_sets", lambda family: list(sets) if family == "half" else usable_sets(family))


def test_the_default_is_float(model, with_halves):
    x = {"x": randn(1, 64)}
    sessions = Session(model), Session(model, precision="half")
    assert [[step.kernel for step in session.profile(x)] for session in sessions] == [["gemm"], ["gemm in halves"]]
    exact, rounded = (session.run(x)["y"] for session in sessions)
    assert 5e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 5e-3


def test_the_commands_take_it(model, with_halves):
    half = [model, "--precision", "half"]
    ran = mnnconv("bench", *half, "--runs", "1", "--profile", "--json")
    assert (ran.json["precision"], ran.json["profile"][0]["kernel"]) == ("half", "gemm in halves")
    assert mnnconv("run", *half).code == 0
    ran = mnnconv("verify", *half, "--against", "dense.onnx", "--layers", "--json")
    assert ran.code == 0
    assert 1e-3 < ran.json["outputs"][0]["rel_l2"] < 5e-3
    assert mnnconv("verify", *half, "--against", "dense.onnx", "--max-rel-l2", "1e-3").code == 1
    assert mnnconv("verify", *half, "--against", save_dense(Path("other.onnx"), seed=1)).code == 1


def test_a_list_of_models_takes_it(with_halves):
    for precision, code in ("float", 0), ("half", 1):
        Path("models.toml").write_text(
            f'[[model]]\nsource = "dense.onnx"\nmax_rel_l2 = 1e-3\nprecision = "{precision}"'
        )
        assert mnnconv("build", "models.toml").code == code


def test_a_processor_without_it_says_so(model, monkeypatch):
    offer_halves(monkeypatch)
    mnnconv("bench", model, "--precision", "half").failed(2, "AVX512-BF16 or ARMv8.2 float16", "has neither")
    assert mnnconv("devices", "--json").json["cpu"]["half_format"] is None


def test_a_forced_instruction_set_without_it_is_named(model, monkeypatch):
    offer_halves(monkeypatch, ("half_avx512", "avx512"))
    monkeypatch.setenv("MNNCONV_ISA", "portable")
    with pytest.raises(UsageError, match="needs avx512, but portable is forced"):
        Session(model, precision="half")


def test_this_processor_has_it_if_the_system_says_so():
    info = Path("/proc/cpuinfo")
    if not info.exists():
        pytest.skip("only Linux lists the processor's features")
    formats = {"avx512_bf16": "bfloat16", "asimdhp": "float16"}
    assert cpu.half_format() == next((formats[word] for word in info.read_text().split() if word in formats), None)


@pytest.mark.parametrize(
    ("core", "sets"),
    [
        ("cortex-a53", []),
        ("neoverse-n1", ["int8_neon_dot", "half_neon"]),
        ("max", ["int8_neon_i8mm", "int8_neon_dot", "half_neon"]),
    ],
)
def test_each_arm_core_gets_the_sets_that_it_has(servers, core, sets):
    usable = servers["emulated"].usable_sets(core)
    assert [name for name in usable if name.startswith(("int8_neon_", "half_"))] == sets
