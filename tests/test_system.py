"""What differs between systems. `make test-windows` runs these tests there too."""

import importlib.util
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

from mnnconv import extras, files, system
from mnnconv.errors import InvalidModelError

WORDS = ["plain", "two words", "a,b", "x:1,3", r"C:\models\a.mnn", "a&b|c>d", "it's", "numpy>=2.0", "模型"]


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setattr(system, "WINDOWS", True)


def test_the_shell_passes_a_command_on_as_it_is():
    command = system.join_command([sys.executable, "-c", "import sys; print(ascii(sys.argv[1:]))", *WORDS])
    assert subprocess.check_output(command, shell=True, text=True).strip() == ascii(WORDS)


def test_powershell_expands_nothing_in_a_word(windows):
    assert system.quote('$(calc) `n " \u201d') == '"`$(calc) ``n "" `\u201d"'


def test_a_windows_command_keeps_its_backslashes(windows):
    words = system.split_command(r'"C:\Program Files\python.exe" -S C:\a#b')
    assert words == [r"C:\Program Files\python.exe", "-S", r"C:\a#b"]


@pytest.mark.parametrize("name", [r"\\host\share\w", "//host/share/w", r"\\?\UNC\host\w", r"\??\UNC\host\w"])
def test_weights_on_another_host_are_refused_unseen(windows, monkeypatch, tmp_path, name):
    resolved = []
    monkeypatch.setattr("os.path.realpath", lambda path: resolved.append(str(path)) or path)
    with pytest.raises(InvalidModelError, match="outside the model's folder"):
        files.beside(tmp_path / "model.onnx", name)
    assert all(path.startswith(str(tmp_path)) and "share" not in path and "UNC" not in path for path in resolved)


def test_a_lock_is_held_by_one_at_a_time_and_ends_with_its_process(tmp_path):
    holder = "import sys, pathlib, mnnconv.system as s\nwith s.locked(pathlib.Path(sys.argv[1])) as held: input(held)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holder, tmp_path], **pipes) as child:
        assert child.stdout.read(4) == b"True"
        with system.locked(tmp_path) as held:
            assert not held
        child.kill()
    with system.locked(tmp_path) as held:
        assert held


def test_peak_memory_outlasts_the_memory():
    np.ones(size := 200 << 20, np.uint8)
    assert size < system.peak_memory() < 1 << 36


@pytest.mark.parametrize(("code", "reason"), [(0, None), (3, None), (0xC0000005, "exception 0xC0000005")])
def test_a_crash_is_told_from_an_exit(code, reason):
    assert system.crash_reason(code) == reason


def test_an_extra_is_installed_by_the_names_of_its_packages():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
    python, *words = system.split_command(extras.install_extra("tensorflow"))
    assert python == system.as_typed(sys.executable)
    assert words == ["-m", "pip", "install", *project["optional-dependencies"]["tensorflow"]]


def test_a_checkout_that_is_not_installed_installs_itself(monkeypatch):
    def requires(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "requires", requires)
    assert system.split_command(extras.install_extra("llm"))[-1] == ".[llm]"


def test_an_environment_without_pip_is_told_to_use_uv(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    words = system.split_command(extras.install_command("MNN==3.6.1"))
    assert words == ["uv", "pip", "install", "--python", sys.executable, "MNN==3.6.1"]
