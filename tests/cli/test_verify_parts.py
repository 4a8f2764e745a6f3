from pathlib import Path

import numpy as np
import pytest

from mnnconv import Session, convert
from tests.support import randn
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


def test_a_test_folder_with_four_decimals_passes():
    right, inputs = save_head("right", 3, -8, 1), {"x": randn(1, 4, 50), "y": randn(1, 3, 50)}
    printed = {"out": Session(right).run(inputs)["out"].astype(float).round(4)}
    folder = save_testdir(Path("data"), inputs, printed)
    assert mnnconv("verify", right, "--testdir", folder).code == 0
    assert mnnconv("verify", save_head("wrong", 3, -8, 0), "--testdir", folder).code == 1


def test_one_layer_that_gives_boxes_and_scores_is_judged_by_its_slices():
    def saved(score):
        scales = np.float32([300] * 4 + [score] * 2)
        text = "net (float[50,6] x) => (float[50,6] y) { p = Sigmoid(x)\n y = Mul(p, scales) }"
        return save_onnx(Path("net.onnx"), text, scales=scales)

    convert(saved(2e-4), "net.mnn")
    first = mnnconv("verify", "net.mnn", "--against", saved(1e-4), "--layers", "--json").json["first_divergence"]
    assert (first["node"], first["part"], first["own_rel_l2"]) == ("y", "[:, 4:6]", pytest.approx(1))
