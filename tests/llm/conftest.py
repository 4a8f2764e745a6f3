import pytest

from tests.support.commands import mnnconv
from tests.support.llm import write_source


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """A tiny Llama, and its export at 16 bits. Tests only read them."""
    root = tmp_path_factory.mktemp("exported")
    source = write_source(root / "source", tie_word_embeddings=True)
    ran = mnnconv("llm", "export", source, "-o", root / "out", "--bits", 16, "--tokens", 32, "-t", 1)
    assert ran.code == 0, ran
    return source, root / "out"
