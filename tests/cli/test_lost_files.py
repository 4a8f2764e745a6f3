"""An output never replaces a file that the job reads or writes otherwise, nor a model or weights of another kind."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import mnnconv as api
from mnnconv import schema
from tests.support import randn
from tests.support.commands import mnnconv, mnnconvert, save_dense, save_onnx, save_testdir

PROTOTXT = 'input: "x"\ninput_shape { dim: 1 dim: 4 }\nlayer { name: "y" type: "ReLU" bottom: "x" top: "y" }\n'


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    save_dense(folder / "m.onnx")
    onnx.save(onnx.load(folder / "m.onnx"), folder / "split.onnx", save_as_external_data=True, location="split.bin")
    onnx.save(onnx.load(folder / "m.onnx"), folder / "odd.onnx", save_as_external_data=True, location="odd.mnn.weight")
    api.convert(folder / "m.onnx", folder / "m.mnn", verify=True, save_reference=folder / "reference.npz")
    api.convert(folder / "m.onnx", folder / "pair.mnn", save_external_data=True)
    np.savez(folder / "data.npz", x=randn(20, 64))
    (folder / "samples").mkdir()
    np.save(folder / "samples/x.npy", randn(20, 64))
    save_testdir(folder / "case", {"x": randn(1, 64)}, {"y": randn(1, 64) @ randn(64, 32)})
    Image.new("RGB", (4, 4)).save(folder / "photo.png")
    (folder / "net.prototxt").write_text(PROTOTXT)
    (folder / "deploy.txt").write_text(PROTOTXT)
    (folder / "pointer.tflite").write_text("version https://git-lfs.github.com/spec/v1\n")
    (folder / "vino.xml").write_text('<?xml version="1.0"?>\n<net name="model" version="11"></net>')
    (folder / "link.html").symlink_to("m.onnx")
    (folder / "models.toml").write_text('[[model]]\nsource = "split.onnx"\n')
    return folder


@pytest.fixture
def project(original, tmp_path, monkeypatch):
    """A copy to work in, and a function that gives the content of each of its files."""
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "project", symlinks=True))
    return lambda: {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "arguments",
    [
        "convert --verify --junit m.onnx -o out.mnn",
        "convert m.onnx -o m.onnx",
        "convert m.onnx -o net.prototxt",
        "convert m.onnx -o deploy.txt",
        "convert m.onnx -o pointer.tflite",
        "convert m.onnx -o split.bin",
        "convert m.onnx -o pair.mnn.weight",
        "convert m.onnx -o photo.png",
        "convert split.onnx -o split.bin",
        "convert odd.onnx",
        "convert net.prototxt --junit net.prototxt",
        "convert m.onnx --junit vino.xml",
        "convert m.onnx --junit m.mnn",
        "convert m.onnx -o new.mnn --junit new.mnn.weight",
        "convert split.onnx --junit split.mnn",
        "convert m.onnx -o new.mnn --JsonFile new.mnn",
        "convert m.onnx -o new.mnn --JsonFile out.json --junit out.json",
        "convert m.onnx -o new.mnn --verify --save-reference new.mnn",
        "convert m.onnx --testdir case --JsonFile case/input.json",
        "convert m.mnn -o m.mnn --fp16",
        "convert m.mnn -o m.mnn --outputName y",
        "convert m.mnn --JsonFile m.mnn",
        "convert pair.mnn --JsonFile pair.mnn.weight",
        "convert --modelFile m.mnn --MNNModel m.onnx",
        "quantize m.mnn -o m.mnn --data data.npz",
        "quantize m.mnn -o data.npz --data data.npz",
        "quantize m.mnn --data samples --html samples/x.npy",
        "quantize m.mnn --data data.npz --html m_int8.mnn",
        "verify m.mnn --against split.onnx --html split.bin",
        "verify m.mnn --against m.onnx --save-reference data.npz",
        "verify m.mnn --reference reference.npz --junit reference.npz",
        "verify pair.mnn --against m.onnx --junit pair.mnn.weight",
        "inspect m.mnn --html link.html",
        "bench m.mnn --html pair.mnn",
        "run m.mnn -o reference.npz",
        "run m.mnn --input data.npz -o data.npz",
        "build models.toml --junit models.toml",
        "build models.toml --junit split.bin",
        "build models.toml --junit split.mnn",
    ],
)
def test_a_slip_on_the_command_line_loses_nothing(project, arguments):
    before = project()
    assert mnnconv(*arguments.split()).failed(2, " would ")
    assert project() == before


def test_swapped_flags_of_stocks_converter_lose_nothing(project):
    before = project()
    assert mnnconvert("-f", "MNN", "--modelFile", "m.mnn", "--MNNModel", "m.onnx").failed(2, "ONNX format")
    assert project() == before


def test_an_error_report_replaces_only_a_report(project):
    Path("notes.txt").write_text("mine")
    assert mnnconv("convert", "--junit", "notes.txt").failed(2, "name the model")
    assert Path("notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    "models",
    [
        '[[model]]\nsource = "m.mnn"\nquantize = { data = "data.npz" }',
        '[[model]]\nsource = "m.mnn"\nfp16 = true',
        '[[model]]\nsource = "m.onnx"\noutput = "split.onnx"',
        '[[model]]\nsource = "m.onnx"\n[[model]]\nsource = "m.mnn"\nname = "half"\nfp16 = true',
        '[[model]]\nsource = "m.onnx"\noutput = "models.toml"',
    ],
)
def test_a_build_loses_nothing(project, models):
    Path("models.toml").write_text(models)
    before = project()
    assert mnnconv("build", "models.toml").failed(2, "would replace")
    assert project() == before


@pytest.mark.parametrize(
    "call",
    [
        lambda: api.quantize_model("m.mnn", "m.mnn", data="data.npz"),
        lambda: api.quantize_model("m.mnn", "samples/x.npy", data="samples"),
        lambda: api.convert("m.mnn", "m.onnx"),
        lambda: api.convert("split.onnx", "split.bin"),
        lambda: api.verify("m.mnn", "m.onnx", save_reference="m.mnn"),
    ],
)
def test_python_loses_nothing(project, call):
    before = project()
    with pytest.raises(api.UsageError, match="would replace"):
        call()
    assert project() == before


@pytest.mark.parametrize(
    "arguments",
    [
        "convert m.onnx -o model.bin --JsonFile out.json --junit out.txt --verify --save-reference reference.npz",
        "quantize m.mnn --data samples -o samples/int8.mnn --html samples/report.html",
        "run m.mnn -o outputs.npz",
    ],
)
def test_a_command_replaces_its_own_earlier_outputs(project, arguments):
    assert [mnnconv(*arguments.split()).code for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("name", ["m.mnn", "pair.mnn"])
def test_a_model_is_relabelled_in_place(project, name):
    assert mnnconvert("-f", "MNN", "--modelFile", name, "--MNNModel", name, "--bizCode", "new").code == 0
    assert schema.read(name).biz_code == "new"
    assert mnnconv("verify", name, "--reference", "reference.npz").code == 0


def test_a_build_sees_a_change_under_a_linked_folder(project):
    Path("calibration").mkdir()
    Path("calibration/linked").symlink_to("../samples")
    Path("models.toml").write_text('[[model]]\nsource = "m.onnx"\nverify = false\nquantize = { data = "calibration" }')
    assert mnnconv("build", "models.toml").code == 0
    np.save("samples/x.npy", randn(20, 64, seed=1))
    assert mnnconv("build", "models.toml", "--json").json["models"][0]["status"] == "built"


def test_debug_output_has_no_control_characters(project):
    name = "\x1b]0;title\x07\n::error::forged\r"
    save_onnx(Path("bad.onnx"), "net (float[8] x) => (float[8] y) { y = Relu(x) }", rename={"x": name})
    model = onnx.load("bad.onnx")
    model.graph.node[0].name = model.graph.node[0].op_type = name
    onnx.save(model, "bad.onnx")
    ran = mnnconv("convert", "bad.onnx", "--debug")
    assert (ran.code, "Traceback" in ran.err) == (4, True)
    assert all(line.isprintable() and not line.lstrip().startswith("::") for line in ran.err.split("\n"))


def test_names_beyond_ascii_work_under_an_ascii_locale(project):
    model = save_onnx(
        Path("a.onnx"), "net (float[1,64] x) => (float[1,32] y) { y = MatMul(x, w) }", {"y": "输出"}, w=randn(64, 32)
    )
    Path("模型").mkdir()
    onnx.save(onnx.load(model), "模型/网.onnx", save_as_external_data=True, location="权重.bin")
    Path("models.toml").write_text('[[model]]\nsource = "模型/网.onnx"\noutput_name = "输出"\nstock = true', "utf-8")
    script = f"import mnnconv; mnnconv.convert({'模型/网.onnx'!a}, {'乙.mnn'!a}); mnnconv.Session({'乙.mnn'!a})"
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for arguments in (
        ["-m", "mnnconv", "convert", "模型/网.onnx", "-o", "甲.mnn", "--outputName", "输出", "--verify"],
        ["-X", "utf8=0", "-m", "mnnconv", "build", "models.toml"],
        ["-c", script],
    ):
        subprocess.run([sys.executable, *arguments], env=environment, check=True, timeout=120)
    assert [list(api.Session(name).outputs) for name in ("甲.mnn", "模型/网.mnn", "乙.mnn")] == [["输出"]] * 3
