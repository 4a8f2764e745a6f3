from pathlib import Path

import numpy as np
import pytest

from mnnconv import convert
from tests.support.commands import mnnconv, save_onnx, save_testdir

HEAD = """head (float[N,4,A] x, float[N,C,A] y) => (float[N,?,A] out) {
    boxes = Mul(x, size)
    logits = Add(y, bias)
    raw = Sigmoid(logits)
    scores = Mul(raw, gain)
    out = Concat <axis = 1> (boxes, scores)
}"""


def save_head(name, classes, bias, gain):
    constants = {name: np.array(value, np.float32) for name, value in {"size": 320, "bias": bias, "gain": gain}.items()}
    source = save_onnx(Path(f"{name}.onnx"), HEAD.replace(",C,", f",{classes},"), **constants)
    return convert(source, f"{name}.mnn").path


@pytest.mark.parametrize(("classes", "bias", "part"), [(1, 0, "[:, 4]"), (80, -9, "[:, 4:84]")])
def test_lost_scores_fail_against_a_source_a_reference_and_a_test_folder(classes, bias, part):
    right, wrong = save_head("right", classes, bias, 1), save_head("wrong", classes, bias, 0)
    assert mnnconv("verify", right, "--against", "right.onnx", "--save-reference", "saved.npz", "--stock").code == 0
    saved = np.load("saved.npz")
    folder = save_testdir(Path("data"), {"x": saved["input_0"], "y": saved["input_1"]}, {"out": saved["output_0"]})
    assert mnnconv("verify", right, "--testdir", folder).code == 0
    for flags in ["--against", "right.onnx"], ["--reference", "saved.npz"], ["--testdir", folder]:
        ran = mnnconv("verify", wrong, *flags, "--json")
        (output,) = ran.json["outputs"]
        assert (ran.code, output["rel_l2"]) == (1, pytest.approx(1))
        assert output["part"].startswith(part)
        assert f"in its part {part}" in output["failure"]
    assert "worst part" in mnnconv("verify", wrong, "--reference", "saved.npz").out
