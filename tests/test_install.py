"""The package as users get it: built outside the checkout, in an environment of its own."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ENVIRONMENT = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel_from_sdist(folder):
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel_from_sdist, git_url])
def test_an_installed_copy_converts_and_verifies(source, tmp_path):
    venv.create(tmp_path / "env")
    scripts = tmp_path / "env" / "bin"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        scripts / "python",
        "install",
        "--no-deps",
        source(tmp_path),
        cwd=tmp_path,
    )
    # The dependencies are borrowed from this environment; a path added this way runs none of its hooks.
    site = next(tmp_path.glob("env/lib/*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    assert str(site) in run(scripts / "python", "-c", "import mnnconv; print(mnnconv.__file__)", cwd=tmp_path)
    run(scripts / "python", ROOT / "examples" / "train_shapes.py", ".", cwd=tmp_path)
    run(scripts / "mnnconvert", "-f", "ONNX", "--modelFile", "shapes.onnx", "--MNNModel", "shapes.mnn", cwd=tmp_path)
    run(scripts / "mnnconv", "verify", "shapes.mnn", "--against", "shapes.onnx", cwd=tmp_path)
    run(scripts / "mnnconv", "compile", "shapes.mnn", "-o", "project", "--inputShape", "1,1,32,32", cwd=tmp_path)
    run(scripts / "mnnconv", "inspect", "shapes.mnn", "--html", "shapes.html", cwd=tmp_path)
