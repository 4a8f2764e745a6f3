import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mnnconv import InvalidModelError, Session, convert, files
from mnnconv.staging import staged_model
from tests.support import randn, stock
from tests.support.commands import save_dense

X = {"x": randn(1, 64)}

# Replaces a pair, and dies just before its nth change to the folder that users see.
KILLED = """
import os, sys
from pathlib import Path
from mnnconv.staging import staged_model

def count(event, arguments):
    global left
    if event in ("os.rename", "os.remove") and (left := left - 1) == 0:
        os._exit(9)

with staged_model("out/m.mnn") as draft:
    draft.write_bytes(Path("new.mnn").read_bytes())
    Path(f"{draft}.weight").write_bytes(Path("new.mnn.weight").read_bytes())
    left = int(sys.argv[1])
    sys.addaudithook(count)
"""


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(target, seed, external=True):
    convert(save_dense(Path(f"{seed}.onnx"), seed), target, external_weights=external)
    return X["x"] @ randn(64, 32, seed=seed)


def assert_computes(path, expected):
    np.testing.assert_allclose(Session(path).run(X)["y"], expected, rtol=1e-4, atol=1e-5)


def listing(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.mark.parametrize(("step", "survivor"), [(1, "old"), (2, "old"), (3, "old"), (4, "new"), (5, "new")])
def test_a_kill_at_any_step_leaves_a_whole_pair(step, survivor):
    expected = {"old": written("out/m.mnn", seed=1), "new": written("new.mnn", seed=2)}[survivor]
    assert subprocess.run([sys.executable, "-c", KILLED, str(step)], check=False).returncode == 9
    assert_computes("out/m.mnn", expected)

    with pytest.raises(ZeroDivisionError), staged_model("out/m.mnn"):
        raise ZeroDivisionError
    assert listing("out") == ["m.mnn", "m.mnn.weight"]
    assert_computes("out/m.mnn", expected)


def test_a_failed_rename_puts_the_old_pair_back(monkeypatch):
    old = written("out/m.mnn", seed=1)
    replace = Path.replace

    def failing(path, target):
        if path.parent.suffix == ".tmp" and target == Path("out/m.mnn.weight").absolute():
            raise OSError(5, "Input/output error")
        replace(path, target)

    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises(InvalidModelError, match="Input/output error"):
        written("out/m.mnn", seed=2)
    assert listing("out") == ["m.mnn", "m.mnn.weight"]
    assert_computes("out/m.mnn", old)


def test_weights_follow_a_linked_output():
    written("assets/real.mnn", seed=1)
    Path("link.mnn").symlink_to("assets/real.mnn")
    assert_computes("link.mnn", X["x"] @ randn(64, 32, seed=1))

    new = written("link.mnn", seed=2)
    assert listing("assets") == ["real.mnn", "real.mnn.weight"]
    for name in "link.mnn", "assets/real.mnn":
        assert_computes(name, new)
        np.testing.assert_allclose(stock().run(name, X)["y"], new, rtol=1e-4, atol=1e-5)

    written("link.mnn", seed=3, external=False)
    assert listing("assets") == ["real.mnn"]
    assert not os.path.lexists("link.mnn.weight")


def test_stale_drafts_are_cleared_and_live_ones_are_not():
    Path(".m.mnn.0123abcd.tmp").mkdir()
    for name in ".m.mnn.0123abcd.tmp/m.mnn", ".m.mnn.89abcdef.tmp.weight", ".m.mnn.notes.tmp":
        Path(name).write_bytes(b"half")
    with files.staged("m.mnn") as live:
        live.write_bytes(b"slow")
        with files.writing("m.mnn") as file:
            file.write(b"quick")
    assert listing(".") == [".m.mnn.notes.tmp", "m.mnn"]
    assert Path("m.mnn").read_bytes() == b"slow"
