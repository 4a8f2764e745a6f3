import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from mnnconv import cli

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def printed(tmp_path, monkeypatch, capsys):
    """What an example prints. It and its commands run in this process, which has imported the frameworks already."""
    run = subprocess.run

    def in_process(command, **options):
        if command[:3] != [sys.executable, "-m", "mnnconv"]:
            return run(command, **options)
        done = subprocess.CompletedProcess(command, cli.main([str(word) for word in command[3:]]))
        if options["check"]:
            done.check_returncode()
        return done

    def example(name):
        runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](tmp_path / "out")
        return capsys.readouterr().out

    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(subprocess, "run", in_process)
    return example


@pytest.mark.parametrize("name", ["from_onnx", "from_tensorflow", "from_caffe"])
def test_a_conversion_agrees_with_its_framework(printed, name):
    assert max(map(float, re.findall(r"difference from \w+ is (\S+)", printed(name)))) < 1e-4


def test_the_changed_tflite_layer_is_found(printed):
    text = printed("from_tflite")
    assert re.findall(r"Exit code (\d+)", text) == ["0", "1"]
    assert re.search(r"First divergence: '[^']*second", text)


def test_int8_keeps_the_accuracy(printed):
    before, after = map(float, re.findall(r"is right on (\S+)%", printed("int8")))
    assert before > 85
    assert after > before - 3


def test_ci_builds_once(printed, tmp_path):
    assert re.search(r"shapes +built.*shapes +unchanged", printed("ci"), re.DOTALL)
    assert (tmp_path / "out" / "report.xml").exists()


def test_the_index_lists_every_example():
    index = (EXAMPLES / "README.md").read_text()
    assert sorted(re.findall(r"\]\((\w+\.py)\)", index)) == sorted(path.name for path in EXAMPLES.glob("*.py"))
