import gzip
import io
import pickle
import shutil
import zipfile

import pytest

from mnnconv.errors import InvalidModelError, UsageError
from mnnconv.frontends.detect import detect
from tests.support import manifest
from tests.support.commands import save_net


def zipped(*names):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name in names:
            archive.writestr(name, "content")
    return data.getvalue()


@pytest.mark.parametrize("entry", manifest())
def test_real_models_are_known_by_their_content(entry, tmp_path):
    assert detect(shutil.copyfile(entry["file"], tmp_path / "model.bin")) == entry["framework"]


@pytest.mark.parametrize(
    ("name", "content", "framework"),
    [
        ("m.txt", b'node {\n  name: "x"\n}', "TF"),
        ("m", '# comment\r\nnode {\r\n  name: "x"\r\n}'.encode("utf-16"), "TF"),
        ("m.bin", b"\x89HDF\r\n\x1a\n", "TF"),
        ("m.zip", zipped("config.json", "model.weights.h5"), "TF"),
        ("m", '{"oplists": []}'.encode("utf-8-sig"), "JSON"),
        ("m.prototxt", b'layer { name: "a" }', "CAFFE"),
        ("m.caffemodel", b"\x07\x00\xff", "CAFFE"),
    ],
)
def test_other_forms(tmp_path, name, content, framework):
    (tmp_path / name).write_bytes(content)
    assert detect(tmp_path / name) == framework


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty; download"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\n\n\n<!DOCTYPE html>\n<html>", "an HTML page; download"),
        (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', "error page"),
        (b"404: Not Found", "text that begins '404: Not Found'"),
        (b'{"error": "Entry not found"}', "Entry not found"),
        (zipped("readme.txt", "inner/model.tflite"), "unpack it, and name 'inner/model.tflite'"),
        (zipped("a.onnx")[:-30], "cut short"),
        (zipped("archive/data.pkl"), "a PyTorch checkpoint; build the model in PyTorch"),
        (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "PyTorch checkpoint"),
        (b'\x48\0\0\0\0\0\0\0{"weight":{"dtype":"F32"}}', "safetensors"),
        (gzip.compress(b"model", mtime=0), "an archive; unpack"),
        (bytes(100), "filled with zeros"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("claimed", [None, "TF"])
def test_what_is_no_model_is_named_with_its_cure(tmp_path, content, words, claimed):
    (tmp_path / "model.pb").write_bytes(content)
    with pytest.raises(InvalidModelError, match=words):
        detect(tmp_path / "model.pb", claimed)


def test_a_claim_must_fit_the_content(tmp_path):
    path = save_net(tmp_path / "model.pb")
    assert detect(path) == detect(path, "onnx") == "ONNX"
    with pytest.raises(InvalidModelError, match="in ONNX format, not TensorFlow; use -f ONNX"):
        detect(path, "tensorflow")
    with pytest.raises(InvalidModelError, match="in ONNX format, not PyTorch"):
        detect(path, "TORCH")
    with pytest.raises(UsageError, match="unknown framework"):
        detect(path, "PADDLE")


def test_folders(tmp_path):
    save_net(tmp_path / "net.onnx")
    with pytest.raises(InvalidModelError, match=r"such as .*net\.onnx"):
        detect(tmp_path)
    (tmp_path / "saved_model.pb").touch()
    assert detect(tmp_path) == "TF"
