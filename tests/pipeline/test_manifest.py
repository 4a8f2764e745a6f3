import re
from pathlib import Path

from mnnconv.pipeline import manifest
from mnnconv.quantize.settings import Images, Quantization
from mnnconv.stock.settings import StockSettings


def test_the_documented_example(tmp_path):
    docs = (Path(__file__).parents[2] / "docs" / "ci.md").read_text()
    (tmp_path / "models.toml").write_text(re.search(r"```toml\n(.*?)```", docs, re.DOTALL)[1])
    detector, keywords, classifier = manifest.load(tmp_path / "models.toml").values()

    assert detector.target == tmp_path / "dist" / "detector.mnn"
    assert detector.conversion.selection.shapes == {"image": (1, 3, 320, 320)}
    (check,) = detector.checks
    assert (check.source.path, check.max_bytes) == (tmp_path / "models/detector.onnx", 5_000_000)
    assert check.stock == StockSettings()

    assert keywords.conversion.selection.outputs == ("labels_softmax",)
    assert (keywords.checks[0].source, keywords.checks[0].reference) == (None, tmp_path / "models/kws.npz")

    images = Images(mean=(127.5,), scale=(1 / 127.5,))
    assert classifier.quantization == Quantization(data=tmp_path / "photos", images=images, min_agreement=0.95)
    assert classifier.checks[0].source.path == tmp_path / "models/classifier.tflite"


def load(folder, text):
    (folder / "models.toml").write_text(text)
    return list(manifest.load(folder / "models.toml").values())


def test_an_input_name_with_dots_needs_no_quotes(tmp_path):
    (job,) = load(tmp_path, '[[model]]\nsource = "a.onnx"\ninput_shape = { input.1 = [1, 3], "b.c" = "2x4" }')
    assert job.conversion.selection.shapes == {"input.1": (1, 3), "b.c": (2, 4)}


def test_a_models_key_replaces_its_alternative_in_the_defaults(tmp_path):
    defaults = '[defaults]\nimage = "a.jpg"\nstd = 2\n'
    (job,) = load(tmp_path, defaults + '[[model]]\nsource = "a.onnx"\ninput = "b.jpg"\nscale = "1/4"')
    inputs = job.checks[0].inputs
    assert (inputs.files, inputs.images.scale) == ((("", tmp_path / "b.jpg"),), (0.25,))


def test_only_a_models_own_unused_key_gets_a_note(tmp_path, caplog):
    (job,) = load(tmp_path, '[defaults]\nstock = true\n[[model]]\nsource = "a.onnx"\nverify = false\nmax_mse = 1')
    assert not job.checks
    assert caplog.messages == ["a: this model has no use for max_mse"]
