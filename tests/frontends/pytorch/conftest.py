import logging

import pytest

from tests.frontends.pytorch.programs import saved


@pytest.fixture(autouse=True)
def _no_tracing_log(monkeypatch):
    """pytest adds a handler to this logger, and PyTorch then spends much of an export on writing to it."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "addHandler", lambda _: None)


@pytest.fixture
def export(tmp_path):
    """Exports a module or a function, and gives the file."""
    return lambda *arguments, **options: saved(tmp_path / "model.pt2", *arguments, **options)
