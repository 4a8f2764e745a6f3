import pytest

from benchmarks import networks
from tests.frontends.onnx.models import check
from tests.support import manifest, manifest_inputs

NATIVE = ("cpu",)


@pytest.mark.parametrize("entry", manifest("ONNX"))
def test_manifest(entry):
    check(entry["file"], manifest_inputs(entry), tolerance=5e-2 if entry["quantized"] else 1e-3, backends=NATIVE)


def test_two_image_sizes_from_one_file(shared):
    specs = [
        {"name": "input", "shape": shape, "dtype": "float32", "low": 0, "high": 255}
        for shape in ([1, 3, 64, 96], [2, 3, 160, 32])
    ]
    runs = [manifest_inputs({"inputs": [spec]}) for spec in specs]
    check(shared / "models" / "onnx" / "yunet_dynamic.onnx", *runs, tolerance=1e-3, backends=NATIVE)


@pytest.mark.parametrize("name", ["bert_base", "minilm"])
def test_pretrained_text_encoders(name):
    runs = [networks.inputs(name, batch, length) for batch, length in [(1, 7), (3, 16), (2, 45)]]
    check(networks.path(name), *runs, tolerance=1e-3, backends=NATIVE)


def test_pretrained_vision_transformer():
    check(networks.path("vit"), networks.inputs("vit"), tolerance=1e-3, backends=NATIVE)
