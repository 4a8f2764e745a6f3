import pytest

from mnnconv.frontends.selection import Selection
from mnnconv.verification import sources
from tests.frontends.tensorflow.nets import check_selected
from tests.support import manifest, manifest_inputs


@pytest.mark.parametrize("entry", manifest("TF"))
def test_real_models(entry):
    inputs = manifest_inputs(entry)
    expected = sources.run("TF", entry["file"], inputs, entry["outputs"], Selection())
    check_selected(entry["file"], inputs, expected, 1e-3)
