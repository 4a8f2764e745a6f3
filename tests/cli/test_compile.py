import json
import os
import subprocess
import sys

import numpy as np
import pytest

import mnnconv as api
from mnnconv.ir import Graph, named, ops
from mnnconv.kernels import calls
from mnnconv.runtime.cpu import half_format
from mnnconv.runtime.standalone.target import ISAS
from tests.runtime.standalone.projects import dense, lookup, save
from tests.support.commands import mnnconv, save_net

SHAPE = ("--inputShape", "1,3,8,8")


@pytest.fixture(autouse=True)
def _in_a_folder_with_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    api.convert(save_net(tmp_path / "net.onnx"), "Net v2.mnn")
    save(lookup(), tmp_path / "lookup.mnn")


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_says_what_it_chose():
    out = mnnconv("compile", "Net v2.mnn", "-o", "my project", *SHAPE).out
    assert f"{calls.chosen_isa('int8')}, as on this machine" in out
    assert "cmake -S 'my project' -B b" in out


def test_json(tmp_path):
    result = mnnconv("compile", "Net v2.mnn", "-o", "p", *SHAPE, "--isa", "neon_dot", "-t", 64, "--json").json
    assert result["inputs"] == [{"name": "image", "dtype": "float32", "shape": [1, 3, 8, 8], "bytes": 768}]
    assert [y["shape"] for y in result["outputs"]] == [[1, 5], [1, 4, 8, 8]]
    assert [result[key] for key in ("library", "isa", "features", "threads")] == [
        "mnn_net_v2",
        "neon_dot",
        ["NEON"],
        64,
    ]
    assert "#define MNN_NET_V2_THREADS 64" in (tmp_path / result["header"]).read_text()
    assert (tmp_path / "p/src/mnn_net_v2.bin").stat().st_size == result["weight_bytes"]


def test_only_the_kernels_in_use_are_copied(tmp_path):
    mnnconv("compile", "lookup.mnn", "-o", "p")
    files = contents(tmp_path / "p/kernels")
    assert [name for name in files if name.endswith(".c") and "engine" not in name] == ["float/gather.c"]


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["Net v2.mnn"], 2, ["'image' is float32[?,3,?,?]", "--inputShape"]),
        (["Net v2.mnn", "--inputShape", "1,3,?,8"], 2, ["float32[1,3,?,8]"]),
        (["Net v2.mnn", "--inputShape", "1,4,8,8"], 2, ["cannot be [1,4,8,8]"]),
        (["Net v2.mnn", "--inputShape", "imgae:1,3,8,8"], 2, ["did you mean 'image'"]),
        (["lookup.mnn", "--isa", "arm"], 2, ["neon_dot"]),
        (["lookup.mnn", "--isa", "avx2", "--precision", "half"], 2, ["avx2 has no half precision"]),
        (["lookup.mnn", "--name", "a-b"], 2, ["letters, digits or underscores"]),
        (["lookup.mnn", "--threads", "0"], 2, ["from 1 to"]),
        (["net.onnx"], 3, ["convert it first"]),
        (["absent.mnn"], 3, ["absent.mnn"]),
    ],
)
def test_refusals(tmp_path, arguments, code, words):
    assert mnnconv("compile", *arguments, "-o", "p").failed(code, *words)
    assert not (tmp_path / "p").exists()


def test_half_precision_for_this_processor_needs_its_instructions():
    ran = mnnconv("compile", "lookup.mnn", "-o", "p", "--precision", "half")
    assert ran.code == 0 if half_format() else ran.failed(2, "--isa")


def test_the_same_input_gives_the_same_project(tmp_path):
    """In another process and folder, whatever set its own kernels are forced to."""
    arguments = ["compile", "Net v2.mnn", "--inputShape", "1,3,24,24", "--isa", "neon", "--precision", "half", "-o"]
    assert mnnconv(*arguments, "first").code == 0
    other = {"MNNCONV_ISA": "portable", "PYTHONHASHSEED": "7", "PYTHONPATH": ":".join(sys.path)}
    subprocess.run([sys.executable, "-m", "mnnconv", *arguments, tmp_path / "second"], env=other, check=True)
    assert contents(tmp_path / "first") == contents(tmp_path / "second")


@pytest.mark.parametrize("isa", ISAS)
def test_external_weights_give_the_same_project(tmp_path, isa):
    for name, external in ("inside", False), ("outside", True):
        model = save(dense((2, 64), 64), tmp_path / f"{name}.mnn", external_weights=external)
        api.compile_model(model, name, name="dense", isa=isa)
    assert (tmp_path / "outside.mnn.weight").exists()
    assert contents(tmp_path / "inside") == contents(tmp_path / "outside")


@pytest.mark.parametrize(("options", "error"), [({"fp16": True}, 1e-3), ({"weight_quant_bits": 8}, 3e-2)])
def test_compressed_weights_are_unpacked(tmp_path, options, error):
    api.convert(save(dense((2, 128), 64), tmp_path / "float.mnn"), "small.mnn", **options)
    weights = []
    for name in "float", "small":
        api.compile_model(f"{name}.mnn", name)
        weights.append(np.fromfile(f"{name}/src/mnn_{name}.bin", np.float32))
    assert 0 < np.abs(weights[0] - weights[1]).max() < error * np.abs(weights[0]).max()


def test_packed_weights_stay_small_with_int8_activations(tmp_path):
    api.convert(save(dense((2, 128), 64), tmp_path / "float.mnn"), "small.mnn", weight_quant_bits=8)
    project = api.compile_model("small.mnn", "p", activations="int8")
    assert (project.kernels, project.weight_bytes < 2 * 128 * 64) == (("block_dense",), True)


def test_compiling_again_replaces_the_project_and_keeps_the_users_files(tmp_path):
    mnnconv("compile", "Net v2.mnn", "-o", "p", *SHAPE)
    own = {"src/main.c": b"int main;", "notes.txt": b"mine"}
    for name, text in own.items():
        (tmp_path / "p" / name).write_bytes(text)
    unchanged = tmp_path / "p/kernels/kernel.h"
    os.utime(unchanged, (1000, 1000))
    for folder in "p", "fresh":
        assert mnnconv("compile", "lookup.mnn", "-o", folder).code == 0
    assert contents(tmp_path / "p") == contents(tmp_path / "fresh") | own
    assert unchanged.stat().st_mtime == 1000


@pytest.mark.parametrize("name", ["CMakeLists.txt", "README.md", "src/run.c", "src", "mnnconv.sha256"])
def test_a_file_of_the_users_is_not_replaced(tmp_path, name):
    path = tmp_path / "p" / name
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    assert mnnconv("compile", "lookup.mnn", "-o", "p").failed(2, "would replace", name)
    assert contents(tmp_path / "p") == {name: b"mine"}


@pytest.mark.parametrize("name", ["src/run.c", "include/mnn_net_v2.h"])
def test_an_edited_file_is_neither_replaced_nor_removed(tmp_path, name):
    mnnconv("compile", "Net v2.mnn", "-o", "p", *SHAPE)
    (tmp_path / "p" / name).write_text("edited")
    before = contents(tmp_path / "p")
    assert mnnconv("compile", "lookup.mnn", "-o", "p").failed(2, name)
    assert contents(tmp_path / "p") == before


def test_the_output_may_hold_the_model_but_not_be_it(tmp_path):
    model = (tmp_path / "lookup.mnn").read_bytes()
    assert mnnconv("compile", "lookup.mnn", "-o", "lookup.mnn").failed(2, "must be a folder")
    assert mnnconv("compile", "lookup.mnn", "-o", ".").code == 0
    assert (tmp_path / "lookup.mnn").read_bytes() == model


def test_a_refused_model_leaves_the_project_and_lists_its_nodes(tmp_path):
    mnnconv("compile", "lookup.mnn", "-o", "p")
    before, (x,) = contents(tmp_path / "p"), dense().inputs
    with named("found"):
        save(Graph([x], {"y": ops.NonZero()(x)}), tmp_path / "dynamic.mnn")
    ran = mnnconv("compile", "dynamic.mnn", "-o", "p", "--json")
    assert ran.failed(4, "NonZero gives a shape that depends on values")
    assert "found" in json.dumps(ran.json["problems"])
    assert contents(tmp_path / "p") == before
