import re
from pathlib import Path

from mnnconv.pipeline import manifest
from mnnconv.quantize.settings import Images, Quantization


def test_the_documented_example(tmp_path):
    docs = (Path(__file__).parents[2] / "docs" / "ci.md").read_text()
    (tmp_path / "models.toml").write_text(re.search(r"```toml\n(.*?)```", docs, re.DOTALL)[1])
    detector, keywords, classifier = manifest.load(tmp_path / "models.toml").values()

    assert detector.target == tmp_path / "dist" / "detector.mnn"
    assert detector.conversion.selection.shapes == {"image": (1, 3, 320, 320)}
    (check,) = detector.checks
    assert (check.source.path, check.stock, check.max_bytes) == (tmp_path / "models/detector.onnx", True, 5_000_000)

    assert keywords.conversion.selection.outputs == ("labels_softmax",)
    assert (keywords.checks[0].source, keywords.checks[0].reference) == (None, tmp_path / "models/kws.npz")

    images = Images(mean=(127.5,), scale=(0.00784,))
    assert classifier.quantization == Quantization(data=tmp_path / "photos", images=images, min_agreement=0.95)
