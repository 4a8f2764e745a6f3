"""OpenCV draws no random numbers, so these follow Caffe's definitions."""

import numpy as np
import pytest

import mnnconv
from tests.support import stock
from tests.support.caffe import layer, write


def test_noise_and_dropout_at_inference(tmp_path):
    fillers = 'data_filler { type: "uniform" min: -1 max: 3 } data_filler { type: "gaussian" mean: 2 std: 0.5 }'
    text = layer("DummyData", f"dummy_data_param {{ shape {{ dim: [100, 200] }} {fillers} }}", "", "u g")
    text += layer("ReLU", tops="r") + layer("Dropout", "phase: TRAIN dropout_param { dropout_ratio: 0.2 }", "r", "d")
    text += layer("Dropout", "dropout_param { sample_weights_test: true }", "r", "e")
    text += layer("Eltwise", bottoms="u g d e")
    feeds = {"x": np.ones((100, 200), np.float32)}
    source = write(tmp_path, text, feeds, {})[0].with_suffix(".prototxt")
    source.with_suffix(".caffemodel").unlink()
    path = mnnconv.convert(source, tmp_path / "m.mnn", outputs=["u", "g", "d", "e", "y"], verify=True).path
    variances = [16 / 12, 0.25, 0.25, 1]
    for results in (mnnconv.Session(path).run(feeds), stock().run(path, feeds)):
        assert [y.mean() for y in results.values()] == pytest.approx([1, 2, 1, 1, 5], abs=0.08)
        assert [y.var() for y in results.values()] == pytest.approx([*variances, sum(variances)], rel=0.08)
