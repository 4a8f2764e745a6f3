import shutil

import pytest

import mnnconv
from mnnconv.schema.provenance import Provenance, prototxt_digest
from tests.support.commands import save_net


@pytest.fixture
def source(tmp_path):
    return save_net(tmp_path / "net.onnx")


def test_the_bytes_do_not_depend_on_the_paths(source, tmp_path):
    (tmp_path / "模型 2").mkdir()
    copy = shutil.copy(source, tmp_path / "模型 2" / "其他.bin")
    first, second = mnnconv.convert(source, tmp_path / "a.mnn"), mnnconv.convert(str(copy), str(tmp_path / "b.mnn"))
    assert (first.framework, first.module_reasons) == ("ONNX", ())
    assert first.path.read_bytes() == second.path.read_bytes()


def test_a_lone_name_and_negative_sizes(source, tmp_path):
    path = mnnconv.convert(source, tmp_path / "a.mnn", outputs="features", shapes={"image": [-1, 3, 8, None]}).path
    assert {name: y.shape for name, y in mnnconv.Session(path).outputs.items()} == {"features": (None, 4, 8, None)}


@pytest.mark.parametrize("options", [{"optimize_level": 3}, {"batch": 0}, {"framework": "Paddle"}, {"outputs": ["z"]}])
def test_wrong_options_write_nothing(source, tmp_path, options):
    with pytest.raises(mnnconv.UsageError):
        mnnconv.convert(source, tmp_path / "a.mnn", **options)
    assert list(tmp_path.iterdir()) == [source]


def test_the_source_is_never_replaced(source, tmp_path):
    (tmp_path / "link.mnn").symlink_to(source)
    with pytest.raises(mnnconv.UsageError, match="which is an input"):
        mnnconv.convert(source, tmp_path / "link.mnn")


def test_provenance_comes_back_and_foreign_metadata_is_harmless():
    provenance = Provenance(("a,b", "输入:0"), (), "0123")
    assert Provenance.from_metadata(provenance.as_metadata()) == provenance
    assert Provenance().as_metadata() == {}
    assert Provenance.from_metadata({"mnnconv.inputs": "[", "mnnconv.outputs": "7"}) == Provenance()


def test_a_prototxts_digest_ignores_how_it_was_saved(tmp_path):
    (tmp_path / "a").write_text('layer { name: "a" }')
    (tmp_path / "b").write_text('# 注释\nlayer {\n\tname: "a"\n}\n', "utf-16", newline="\r\n")
    (tmp_path / "c").write_text('layer { name: "c" }')
    assert prototxt_digest(tmp_path / "a") == prototxt_digest(tmp_path / "b") != prototxt_digest(tmp_path / "c")
