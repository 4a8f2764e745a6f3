import pytest

from mnnconv import convert
from tests.support.commands import mnnconv, save_onnx


@pytest.fixture
def build(tmp_path):
    """An .mnn file from a model in ONNX's text syntax."""
    return lambda text, **options: convert(save_onnx(tmp_path / "net.onnx", text, **options), tmp_path / "net.mnn").path


@pytest.fixture
def inspect():
    def result(*arguments):
        ran = mnnconv("inspect", *arguments, "--json")
        assert ran.code == 0, ran
        return ran.json

    return result
