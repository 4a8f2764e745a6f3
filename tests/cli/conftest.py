import math
from pathlib import Path

import pytest

import mnnconv
from mnnconv.cli import terminal
from tests.support.commands import save_net


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(terminal, "PATIENCE", math.inf)  # what is printed must not depend on the machine's speed


@pytest.fixture
def source():
    return save_net(Path("net.onnx"))


@pytest.fixture
def model(source):
    return mnnconv.convert(source, "net.mnn").path
