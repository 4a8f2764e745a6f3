import json

import numpy as np
import pytest

from mnnconv.data.reference import Reference
from mnnconv.errors import InvalidModelError, UnsupportedError

HEADER = {"version": 1, "origin": "LiteRT", "quantized": True, "inputs": ["a/b:0"], "outputs": ["file"]}


def write_format_1(path, **changes):
    """Spelt out apart from the writer: files of this form must open for ever."""
    header = np.frombuffer(json.dumps(HEADER | changes).encode(), np.uint8)
    np.savez(path, mnnconv_reference=header, input_0=np.int64([1, 2]), output_0=np.float32(3))
    return path


def test_format_1_opens_and_is_what_is_written(tmp_path):
    reference = Reference.load(write_format_1(tmp_path / "old.npz"))
    assert (reference.origin, reference.quantized) == ("LiteRT", True)
    assert (reference.inputs["a/b:0"].tolist(), reference.outputs["file"].tolist()) == ([1, 2], 3)
    reference.save(tmp_path / "new.npz")
    old, new = np.load(tmp_path / "old.npz"), np.load(tmp_path / "new.npz")
    assert {name: old[name].tolist() for name in old} == {name: new[name].tolist() for name in new}


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    with pytest.raises(UnsupportedError, match="upgrade"):
        Reference.load(write_format_1(tmp_path / "r.npz", version=2))


@pytest.mark.parametrize("changes", [{"outputs": []}, {"inputs": ["a", "b"]}, {"version": "1"}])
def test_a_damaged_reference_cannot_pass(tmp_path, changes):
    with pytest.raises(InvalidModelError, match="damaged"):
        Reference.load(write_format_1(tmp_path / "r.npz", **changes))


def test_plain_arrays_are_no_reference(tmp_path):
    np.savez(tmp_path / "r.npz", x=[1])
    with pytest.raises(InvalidModelError, match="--save-reference"):
        Reference.load(tmp_path / "r.npz")
