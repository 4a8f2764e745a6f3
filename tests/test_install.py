"""The package as users get it: built outside the checkout, in an environment of its own.

`make test-pythons` covers the sdist and the wheel.
"""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import numpy as np
import pytest

from mnnconv.extras import STOCK_REQUIREMENT

ROOT = Path(__file__).parents[1]
ENVIRONMENT = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}


def run(*command):
    done = subprocess.run(
        list(map(str, command)), cwd=tempfile.gettempdir(), env=ENVIRONMENT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def pip(scripts, *arguments):
    run(sys.executable, "-m", "pip", "--python", scripts / "python", *arguments)


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    """The scripts of an environment that has mnnconv from a git URL."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    folder = tmp_path_factory.mktemp("env")
    venv.create(folder)
    pip(folder / "bin", "install", "--no-deps", f"git+{ROOT.as_uri()}")
    # The dependencies are borrowed from this environment; a path added this way runs none of its hooks.
    site = next(folder.glob("lib/*/site-packages"))
    (site / "borrowed.pth").write_text(str(Path(np.__file__).parents[1]))
    assert str(site) in run(folder / "bin/python", "-c", "import mnnconv; print(mnnconv.__file__)").stdout
    return folder / "bin"


def test_an_installed_copy_converts_quantizes_and_verifies(scripts):
    run(scripts / "python", ROOT / "scripts" / "smoke_test.py")


def test_the_scripts_are_restored_after_stock_is_installed_and_after_it_is_removed(scripts):
    for change, cause in (
        (["install", "--no-deps", "--no-compile", "--ignore-installed", STOCK_REQUIREMENT], "installing MNN replaced"),
        (["uninstall", "--yes", "MNN"], "uninstalling MNN removed"),
    ):
        pip(scripts, *change)
        note = run(scripts / "mnnconv", "--help").stderr
        assert note.startswith(f"note: {cause} mnnconv's mnnconvert and mnnquant; ")
        run("sh", "-c", note.partition("run: ")[2])
        for name in "mnnconvert", "mnnquant":
            assert "mnnconv.cli" in (scripts / name).read_text()  # stock's would report its use
            assert run(scripts / name, "--help").stdout.startswith(f"Usage: {name} ")
        assert run(scripts / "mnnconv", "--help").stderr == ""
