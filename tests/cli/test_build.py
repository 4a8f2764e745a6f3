import os
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from mnnconv import Session
from tests.support import randn
from tests.support.commands import mnnconv, save_dense, save_net

MANIFEST = """
[defaults]
output_dir = "dist"

[[model]]
source = "absent.onnx"

[[model]]
source = "模型 a/net.onnx"
input_shape = { image = [1, 3, 8, 8] }
output_name = ["scores"]

[[model]]
name = "large"
source = "dense.onnx"
max_size = "1kB"
"""


def statuses(*arguments):
    return {model["name"]: model["status"] for model in mnnconv("build", *arguments, "--json").json["models"]}


def test_it_carries_on_past_failures_and_ends_with_a_table():
    Path("project/模型 a").mkdir(parents=True)
    save_net(Path("project/模型 a/net.onnx"))
    save_dense(Path("project/dense.onnx"))
    Path("project/models.toml").write_text(MANIFEST, "utf-16", newline="\r\n")
    ran = mnnconv("build", "project/models.toml", "--junit", "report.xml")
    assert ran.code == 1
    *table, summary = ran.out.splitlines()
    assert [line.split()[:2] for line in table[1:]] == [["absent", "FAILED"], ["net", "built"], ["large", "FAILED"]]
    assert summary == "1 built, 2 failed"
    assert "error: absent: cannot read" in ran.err
    assert "error: large: the size" in ran.err
    assert [path.name for path in Path("project/dist").glob("*.mnn")] == ["net.mnn"]
    assert list(Session("project/dist/net.mnn").outputs) == ["scores"]
    report = ElementTree.parse("report.xml").getroot()
    assert (report.get("errors"), report.get("failures")) == ("1", "1")

    shutil.copytree("project", "moved", copy_function=shutil.copyfile)
    assert statuses("moved/models.toml", "net") == {"net": "unchanged"}
    assert mnnconv("build", "moved/models.toml", "nett").failed(2, "did you mean 'net'?")


def test_any_change_builds_again():
    def save(seed):
        Path("dense.data").unlink(missing_ok=True)
        model = onnx.load(save_dense(Path("dense.onnx"), seed))
        onnx.save(model, "dense.onnx", save_as_external_data=True, location="dense.data")

    manifest = Path("models.toml")
    text = '[[model]]\nsource = "dense.onnx"\nverify = false\n'
    save(0)
    changes = [
        lambda: manifest.write_text(text),
        lambda: save(1),
        lambda: manifest.write_text(text + 'biz_code = "2"'),
        lambda: Path("dense.mnn").write_bytes(b"damaged"),
        lambda: Path(".dense.mnn.stamp").write_bytes(b"\xff["),
    ]
    for change in changes:
        change()
        assert statuses(manifest) == {"dense": "built"}
        assert statuses(manifest) == {"dense": "unchanged"}
    assert statuses(manifest, "--force") == {"dense": "built"}


def test_a_crash_fails_one_model_only(monkeypatch):
    from mnnconv.pipeline import build

    call = build.Worker.call

    def crashing(worker, function, name, *arguments):
        return call(worker, os._exit, 9) if name == "a" else call(worker, function, name, *arguments)

    monkeypatch.setattr(build.Worker, "call", crashing)
    save_dense(Path("dense.onnx"))
    text = '[defaults]\nsource = "dense.onnx"\nverify = false\n[[model]]\nname = "a"\n[[model]]\nname = "b"'
    Path("models.toml").write_text(text)
    assert statuses("models.toml") == {"a": "failed", "b": "built"}


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("[[model]\n", 3, "not valid TOML"),
        ('[[model]]\nsource = "C:\\Users\\a.onnx"', 3, "Windows path"),
        ('[[model]]\nsource =\xa0"a"', 3, "source =\\xa0"),
        ("", 2, "lists no model"),
        ("[[models]]", 2, "unknown entry 'models'"),
        ("[[model]]\nbatch = 1", 2, "model 1 has no source"),
        ('[[model]]\nsource = "a"\nmax_sise = 1', 2, "did you mean 'max_size'?"),
        ('[[model]]\nsource = "a"\nverify = "no"', 2, "model 1, verify: it must be true or false"),
        ('[[model]]\nsource = "a"\nquantize = { mean = 1 }', 2, "model 1: quantization needs data"),
        ('[[model]]\nsource = "a"\nweight_quant_bits = 9', 2, "2 to 8 bits"),
        ('[[model]]\nsource = "a.onnx"\n[[model]]\nsource = "a.pb"', 2, "two models would be written to a.mnn"),
    ],
)
def test_a_wrong_manifest_builds_nothing(text, code, words):
    Path("models.toml").write_text(text)
    assert mnnconv("build", "models.toml").failed(code, "models.toml", words)


def test_it_quantizes_and_follows_the_data():
    save_dense(Path("dense.onnx"))
    np.save("data.npy", randn(40, 64))
    model = '[[model]]\nsource = "dense.onnx"\nname = "small"\nquantize = { data = "data.npy" }\n'
    Path("models.toml").write_text(model + 'max_size = "6kB"\n')
    (built,) = mnnconv("build", "models.toml", "--json").json["models"]
    assert (built["status"], built["checks"][0]["tolerance"]["rel_l2"]) == ("built", 0.2)
    assert built["quantization"]
    assert statuses("models.toml") == {"small": "unchanged"}
    np.save("data.npy", randn(40, 64, seed=1))
    assert statuses("models.toml") == {"small": "built"}
