from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import mnnconv as api
from mnnconv.errors import CheckError
from tests.support import randn
from tests.support.commands import mnnconv, save_onnx

FLAG = "--simulate-float16"


@pytest.fixture
def steep():
    """Its layer `large` overflows on pixels, and not on values up to 1."""
    text = "net (float[4,32] x) => (float[4,32] large) { small = Relu(x)\n large = MatMul(small, w) }"
    return api.convert(save_onnx(Path("steep.onnx"), text, w=200 * randn(32, 32)), "steep.mnn").path


def test_it_needs_nothing_to_compare_with(steep):
    ran = mnnconv("verify", steep, FLAG)
    assert (ran.code, ran.err) == (0, "")
    assert "Passed: in simulated float16, every output is within relative L2 0.05" in ran.out
    assert "at 'large'; float16 ends at 65504" in ran.out
    assert mnnconv("verify", steep, FLAG, "--range", "0,255").code == 1
    assert mnnconv("verify", steep, FLAG, "--max-rel-l2", "1e-5").code == 1
    assert mnnconv("verify", steep, FLAG, "--max-mse", "1").failed(2, "say what to compare with")


def test_every_report_names_the_layer_that_overflows(steep):
    flags = ["-a", "steep.onnx", "--range", "0,255", FLAG, "--junit", "report.xml", "--html", "page.html"]
    words = "The first overflow in float16 is at 'large'"
    ran = mnnconv("verify", steep, *flags)
    assert (ran.code, words in ran.out, "Passed: every output is within" in ran.out) == (1, True, True)
    assert words in ElementTree.parse("report.xml").find(".//failure").text
    assert '"mark":"float16 overflow"' in Path("page.html").read_text()
    found = mnnconv("verify", steep, *flags, "--json").json["float16"]
    assert (found["passed"], found["culprit"]["layer"], found["culprit"]["cause"]) == (False, "large", "overflow")


def test_a_conversion_that_fails_it_writes_nothing(steep):
    assert mnnconv("convert", "steep.onnx", "-o", "new.mnn", FLAG, "--range", "0,255").code == 1
    assert not Path("new.mnn").exists()


def test_python_raises_with_the_report(steep):
    np.save("x.npy", np.full((4, 32), 255, np.float32))
    with pytest.raises(CheckError, match="'large' in simulated float16") as raised:
        api.verify(steep, simulate_float16=True, input={"x": "x.npy"})
    assert raised.value.report.float16.culprit.layer == "large"
