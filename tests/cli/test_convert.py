import errno
import os
import signal
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest

from mnnconv import Session, convert, passes, schema
from mnnconv.ir import Graph, ops
from tests.support import placeholders, randn
from tests.support.commands import mnnconv, save_dense, save_net, save_onnx


def files():
    return sorted(path.name for path in Path().iterdir())


@pytest.fixture
def _faulty_optimiser(monkeypatch):
    def scaled(graph, **_):
        return Graph(graph.inputs, {name: y * 1.01 for name, y in graph.outputs.items()})

    monkeypatch.setattr(passes, "optimize", scaled)


def test_it_writes_beside_the_source_what_the_api_writes(source):
    ran = mnnconv("convert", source)
    assert (ran.code, ran.err) == (0, "")
    assert ran.out.startswith("Wrote net.mnn (")
    assert "image     float32[?,3,?,?]" in ran.out
    assert Path("net.mnn").read_bytes() == convert(source, "api.mnn").path.read_bytes()


def test_json_describes_the_file(source):
    result = mnnconv("convert", source, "-o", "new folder/模型 1.mnn", "--json").json
    assert result["size_bytes"] == Path(result["output"]).stat().st_size
    assert (result["passed"], result["framework"], result["module_reasons"]) == (True, "ONNX", [])
    assert result["inputs"] == [{"name": "image", "dtype": "float32", "shape": [None, 3, None, None]}]


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        (["--inputShape", "image:2,3,8,6"], (2, 3, 8, 6)),
        (["--input-shape", "1x3x8x6"], (1, 3, 8, 6)),
        (["--inputShape=image:-1,3,8,?"], (None, 3, 8, None)),
        (["--batch", "4"], (4, 3, None, None)),
    ],
)
def test_shapes(source, flags, shape):
    assert mnnconv("convert", source, "--verify", *flags).code == 0
    assert Session("net.mnn").inputs["image"].shape == shape


def test_a_cut_is_remembered(source):
    assert mnnconv("convert", source, "--inputName", "conv", "--outputName", "logits, pooled").code == 0
    session = Session("net.mnn")
    assert (list(session.inputs), list(session.outputs)) == (["conv"], ["logits", "pooled"])
    result = mnnconv("verify", "net.mnn", "--against", source, "--json").json
    assert [(output["name"], output["passed"]) for output in result["outputs"]] == [("logits", True), ("pooled", True)]


def test_a_misspelt_name_suggests_the_nearest(source):
    assert mnnconv("convert", source, "--outputName", "logit").failed(2, "did you mean 'logits'?")


@pytest.mark.usefixtures("_faulty_optimiser")
def test_a_failed_check_writes_nothing_but_its_report():
    save_dense(Path("net.onnx"))
    Path("net.mnn").write_bytes(b"old")
    Path("net.mnn.weight").write_bytes(b"old weights")
    ran = mnnconv("convert", "net.onnx", "--verify", "--saveExternalData", "--junit", "report.xml")
    assert ran.failed(1, "net.mnn was not written")
    assert "'y': relative L2 1.00e-02 is above 0.001" in ran.out
    assert (Path("net.mnn").read_bytes(), Path("net.mnn.weight").read_bytes()) == (b"old", b"old weights")
    assert files() == ["net.mnn", "net.mnn.weight", "net.onnx", "report.xml"]
    assert ElementTree.parse("report.xml").getroot().get("failures") == "1"


def test_a_gate_alone_holds_the_file_back(source):
    assert mnnconv("convert", source, "--max-size", "100").failed(1, "--weightQuantBits auto")
    assert files() == ["net.onnx"]
    assert mnnconv("convert", source, "--max-size", "1MB", "--quiet").code == 0


def test_external_weights_come_and_go_with_their_model():
    save_dense(Path("net.onnx"))
    result = mnnconv("convert", "net.onnx", "--saveExternalData", "--verify", "--stock", "--json").json
    assert (result["passed"], result["weights"]) == (True, "net.mnn.weight")
    assert result["size_bytes"] == Path("net.mnn").stat().st_size + Path("net.mnn.weight").stat().st_size
    assert mnnconv("convert", "net.onnx", "--saveExternalData=0").code == 0
    assert files() == ["net.mnn", "net.onnx"]


def test_ctrl_c_cannot_part_a_model_from_its_weights(monkeypatch):
    convert(save_dense(Path("old.onnx"), seed=1), "net.mnn", external_weights=True)
    save_dense(Path("net.onnx"))
    replace = Path.replace

    def interrupted(path, target):
        replace(path, target)
        if Path(target) == Path("net.mnn").absolute():
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Path, "replace", interrupted)
    assert mnnconv("convert", "net.onnx", "--saveExternalData").code == 130
    assert mnnconv("verify", "net.mnn", "--against", "net.onnx").code == 0


def test_it_says_when_the_module_api_is_needed():
    save_onnx(Path("net.onnx"), "net (float[8] x) => (int64[1,N] y) { y = NonZero(x) }")
    ran = mnnconv("convert", "net.onnx", "--json")
    assert "Module API" in ran.err
    assert ran.json["module_reasons"] == list(schema.read("net.mnn").module_reasons) != []


def test_every_unsupported_op_is_listed():
    save_onnx(Path("net.onnx"), "net (float[8] x) => (float[8] y) { a = my.First(x)\n y = my.Second(a) }")
    ran = mnnconv("convert", "net.onnx", "--json")
    assert ran.code == 4
    assert len(ran.json["problems"]) == 2
    assert [line.startswith("  ") for line in ran.err.splitlines()] == [False, True, True]


def test_a_truncated_download(source):
    source.write_bytes(source.read_bytes()[:-200])
    assert mnnconv("convert", source).failed(3, "net.onnx", "cut short")
    assert files() == ["net.onnx"]


def test_missing_external_weights():
    onnx.save(onnx.load(save_dense(Path("net.onnx"))), "net.onnx", save_as_external_data=True, location="net.data")
    assert mnnconv("convert", "net.onnx", "--verify", "-o", "first.mnn").code == 0
    Path("net.data").unlink()
    assert mnnconv("convert", "net.onnx").failed(3, "net.data")


def test_an_unwritable_output(source):
    assert mnnconv("convert", source, "-o", "net.onnx/out.mnn").failed(3, "cannot write net.onnx/out.mnn")
    assert mnnconv("convert", source, "-o", ".").failed(3, "not a regular file")
    assert mnnconv("convert", source, "-o", "./net.onnx").failed(2, "would replace net.onnx, which is an input")


def test_a_full_disk(source, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Path("net.mnn").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    assert mnnconv("convert", source).failed(3, "cannot write net.mnn: No space left")
    assert (files(), Path("net.mnn").read_bytes()) == (["net.mnn", "net.onnx"], b"old")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--stock"], "needs --verify"),
        (["--max-mse", "0"], "needs --verify"),
        (["--input", "x.npy"], "--verify"),
        (["--save-reference", "r.npz"], "needs --verify"),
        (["--modelFile", "other.onnx"], "unexpected argument"),
        (["--inputShape", "image:1,a"], "NAME:1,3,224,224"),
        (["--optimizeLevel", "3"], "from 0 to 2"),
        (["-f", "ONXX"], "unknown framework"),
    ],
)
def test_wrong_usage(source, flags, words):
    assert mnnconv("convert", source, *flags).failed(2, words)


def test_an_mnn_file_can_be_cut_and_fixed(model):
    flags = ["--outputName", "features", "--inputShape", "1,3,4,4", "--verify"]
    assert mnnconv("convert", model, "-o", "cut.mnn", *flags).code == 0
    session = Session("cut.mnn")
    assert {name: y.shape for name, y in session.outputs.items()} == {"features": (1, 4, 4, 4)}
    assert mnnconv("convert", model, "-o", "tail.mnn", "--inputName", "features", "--verify").code == 0
    assert mnnconv("convert", model).failed(2, "an .mnn file already")


def test_without_keep_input_format_an_image_enters_packed():
    save_net(Path("net.onnx"))
    assert mnnconv("convert", "net.onnx", "--keepInputFormat", "False", "--verify", "--stock").code == 0
    assert schema.read("net.mnn").formats == {"image": "NC4HW4"}


def test_without_keep_input_format_channels_come_first():
    (image,) = placeholders({"image": randn(1, 6, 8, 3)})
    conv = ops.Conv(strides=(1, 1), dilations=(1, 1), pads="same_upper")
    y = conv(image.transpose((0, 3, 1, 2)), randn(4, 3, 3, 3), randn(4)).transpose((0, 2, 3, 1))
    schema.write(Graph([image], {"y": y}), "last.mnn", source="TF")
    assert mnnconv("convert", "last.mnn", "-o", "first.mnn", "--keepInputFormat=0", "--verify", "--stock").code == 0
    assert Session("first.mnn").inputs["image"].shape == (1, 3, 6, 8)
