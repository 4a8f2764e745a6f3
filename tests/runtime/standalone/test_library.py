"""The library as an app uses it, and on other processors and compilers."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import mnnconv
from mnnconv.ir import F32, I64, Const, Graph, Type, Value, ops
from tests.runtime.cpu.int8.graphs import conv, rounded
from tests.runtime.cpu.remote import CROSS
from tests.runtime.standalone.projects import AWKWARD, ON_X86, Built, build, lookup, require, save
from tests.support import assert_close, randn, wine

IDS = {"ids": np.array([7, 0, -1])}
APP = """cmake_minimum_required(VERSION 3.18)
project(app LANGUAGES CXX)
add_subdirectory(first)
add_subdirectory(second)
add_executable(run "{source}")
target_compile_options(run PRIVATE -Wall -Wextra -pedantic)
target_link_options(run PRIVATE -fsanitize=address)
target_link_libraries(run PRIVATE mnn_first mnn_second)
"""


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    """Its rows are long enough for threads to share them."""
    require("c++", "nm")
    folder = tmp_path_factory.mktemp("app")
    for name, sign in ("first", 1), ("second", -1):
        ids, table = Value(Type(I64, (3,)), AWKWARD), np.arange(4, dtype=F32)[:, None].repeat(40_000, 1) * sign
        model = save(Graph([ids], {"rows": ops.Gather(0)(Const(table), ids)}), folder / f"{name}.mnn")
        mnnconv.compile_model(model, folder / name, isa="portable", threads=2)
    (folder / "CMakeLists.txt").write_text(APP.format(source=Path(__file__).with_name("app.cpp").as_posix()))
    return build(folder, folder / "b")


def test_instances_of_two_models_run_at_once_and_allocate_nothing(app):
    done = subprocess.run([app / "run"], capture_output=True, encoding="utf-8")
    assert (done.returncode, done.stderr, done.stdout) == (0, "", AWKWARD)


def test_the_library_has_only_its_own_names_and_no_variables(app):
    table = subprocess.check_output(["nm", "--format=sysv", "--defined-only", app / "first/libmnn_first.a"], text=True)
    symbols = [[cell.strip() for cell in line.split("|")] for line in table.splitlines() if "|" in line]
    assert {name[:10] for name, _, kind, *_ in symbols if kind.isupper()} == {"mnn_first_"}
    constant = (".text", ".rodata", ".mnn_weights", ".data.rel.ro", ".eh_frame")
    assert [name for name, *_, section in symbols if not section.startswith(constant)] == []


def test_the_header_is_strict_c(app):
    flags = ["-std=c99", "-pedantic-errors", "-Wall", "-Werror", "-trigraphs", "-fsyntax-only"]
    subprocess.run(["cc", *flags, app.parent / "first/include/mnn_first.h"], check=True)


def test_arm_at_half_precision_and_in_int8(tmp_path):
    require("aarch64-linux-gnu-gcc", "qemu-aarch64")
    x = Value(Type(F32, (1, 5, 6, 7)), "x")
    integers = rounded(conv(rounded(x), 21, (3, 3)))
    graph = Graph([x], {"int8": integers, "half": ops.Dense()(integers.reshape(21, 42), randn(13, 42), randn(13))})
    options = [*CROSS, "-DCMAKE_EXE_LINKER_FLAGS=-static", "-DMNN_OPTIMIZATION=-O1"]
    built = Built.of(graph, tmp_path, *options, isa="neon_i8mm", precision="half", threads=2)
    feeds = {"x": randn(1, 5, 6, 7)}
    actual, (exact, floats) = built.run(feeds, runner=["qemu-aarch64", "-cpu", "max"]), graph.eval([feeds["x"]])
    np.testing.assert_array_equal(actual["int8"], exact)
    assert 1e-5 < np.linalg.norm(actual["half"] - floats) / np.linalg.norm(floats) < 2e-3

    for core in "cortex-a53", "cortex-a76":
        done = built.start(*built.files(feeds), runner=["qemu-aarch64", "-cpu", core])
        assert (done.returncode, "I8MM, which this is not" in done.stderr) == (4, True), done.stderr


if ON_X86:

    def test_a_processor_without_the_instructions_gets_an_error(tmp_path):
        require("qemu-x86_64")
        built = Built.of(lookup(), tmp_path, isa="avx512")
        for core in "Haswell", "Nehalem":
            done = built.start(*built.files(IDS), runner=["qemu-x86_64", "-cpu", core])
            assert done.returncode == 4
            assert done.stderr.endswith(
                "error: the model was compiled for a processor with AVX-512, which this is not\n"
            )

    def test_a_compiler_for_another_architecture_is_named(tmp_path):
        require()
        mnnconv.compile_model(save(lookup(), tmp_path / "model.mnn"), tmp_path / "arm", isa="neon")
        done = subprocess.run(["cmake", "-S", "arm", "-B", "b"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode
        assert "does not build for aarch64" in " ".join(done.stderr.split())

    def test_windows(tmp_path):
        require("x86_64-w64-mingw32-gcc", "wine")
        options = ["-DCMAKE_SYSTEM_NAME=Windows", "-DCMAKE_C_COMPILER=x86_64-w64-mingw32-gcc"]
        built = Built.of(lookup(), tmp_path, *options, threads=2)
        actual = built.run(IDS, runner=wine.command())
        assert_close(actual["rows"], randn(10, 8)[IDS["ids"]], 0)


def test_clang_and_new_weights_in_the_same_folder(tmp_path):
    require("clang")
    built = Built.of(lookup(), tmp_path, "-DCMAKE_C_COMPILER=clang", "-DCMAKE_C_FLAGS=-Wall -Wextra")
    assert_close(built.run(IDS)["rows"], randn(10, 8)[IDS["ids"]], 0)
    again = Built.of(lookup(seed=1), tmp_path)
    assert_close(again.run(IDS)["rows"], randn(10, 8, seed=1)[IDS["ids"]], 0)
