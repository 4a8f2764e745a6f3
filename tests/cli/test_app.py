import io
import os
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from mnnconv import __version__, cli, passes
from mnnconv.cli import terminal
from mnnconv.cli.commands import COMMANDS
from mnnconv.cli.terminal import plain
from tests.support.commands import mnnconv, mnnconvert, save_net


def test_help_loads_nothing_heavy():
    script = f"""
import sys
from mnnconv import cli
assert cli.main(["--help"]) == 0 and "click" not in sys.modules
for name in {list(COMMANDS)}:
    assert cli.main([name, "--help"]) == 0
assert cli.mnnconvert(["--help"]) == 0
sys.exit(" ".join({{"numpy", "rich", "onnx", "flatbuffers", "google"}} & sys.modules.keys()) or 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_package_runs_as_a_program():
    done = subprocess.run([sys.executable, "-m", "mnnconv", "bnech"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (2, "error: unknown command 'bnech'; did you mean 'bench'?\n")


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_is_listed_and_has_json(name):
    assert f"\n  {name} " in mnnconv("--help").out
    assert "--json" in mnnconv(name, "-h").out


def test_no_arguments_is_wrong_usage_and_shows_the_help():
    for ran in mnnconv(), mnnconvert():
        assert (ran.code, ran.out) == (2, "")
        assert ran.err.startswith("Usage:")


def test_versions():
    assert mnnconv("--version").out == f"mnnconv {__version__}\n"
    assert mnnconvert("--version").out == mnnconvert("-v").out == f"3.6.1 (mnnconv {__version__})\n"


@pytest.mark.parametrize(("arguments", "code"), [(["inspect", "absent.mnn"], 3), (["inspect", "--opz"], 2)])
def test_a_failure_is_json_too(arguments, code):
    ran = mnnconv(*arguments, "--json")
    assert ran.failed(code, ran.json["error"])
    assert (ran.json["passed"], ran.json["exit_code"]) == (False, code)


def test_a_bug_is_one_line_unless_debugging(source, monkeypatch):
    monkeypatch.setattr(passes, "optimize", lambda *_, **__: 1 / 0)
    assert mnnconv("convert", source).failed(70, "ZeroDivisionError", "--debug")
    assert "Traceback" in mnnconv("convert", source, "--debug").err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_old_output_and_nothing_else(source, monkeypatch, number):
    Path("net.mnn").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(number))
    assert mnnconv("convert", source).failed(128 + number)
    assert Path("net.mnn").read_bytes() == b"old"
    assert sorted(path.name for path in Path().iterdir()) == ["net.mnn", "net.onnx"]


def test_long_work_shows_progress_unless_quiet(source, monkeypatch):
    monkeypatch.setattr(terminal, "PATIENCE", -1)
    assert mnnconv("convert", source).err.startswith("Reading net.onnx...\n")
    assert mnnconv("convert", source, "--transformerFuse", "--quiet").err == ""


@pytest.mark.parametrize(
    "arguments",
    [
        "run net.mnn -o ./net.mnn",
        "verify net.mnn --against net.onnx --junit net.onnx",
        "convert net.onnx -o new.mnn --verify --save-reference new.mnn",
        "convert net.mnn --JsonFile net.mnn",
    ],
)
def test_a_result_never_replaces_a_model(model, source, arguments):
    before = model.read_bytes(), source.read_bytes()
    assert mnnconv(*arguments.split()).failed(2, "would replace")
    assert (model.read_bytes(), source.read_bytes()) == before


def test_names_stay_text():
    name = "[red]x[/] \x1b[2J\n::error::\u202e图"
    save_net(Path("net.onnx"), rename={"scores": name})
    shown = "[red]x[/] \\x1b[2J\\n::error::\\u202e图"
    assert plain(name) == shown
    for arguments in ["convert", "net.onnx"], ["inspect", "net.mnn"], ["run", "net.mnn"]:
        assert shown in mnnconv(*arguments).out
    assert mnnconv("run", "net.mnn", "--json").json["outputs"][0]["name"] == name


def test_a_name_cannot_command_a_ci_runner():
    save_net(Path("net.onnx"), rename={"scores": "::error::a", "features": "##[group]b"})
    lines = mnnconv("convert", "net.onnx", "--verify").out.splitlines()
    assert [line.split()[0] for line in lines[2:4]] == [":\\x3aerror::a", "##\\x5bgroup]b"]


@pytest.mark.parametrize(("command", "flag"), [("convert", "-o"), ("verify", "--against"), ("run", "--input")])
def test_a_stray_argument_is_shown_its_flag(command, flag):
    assert mnnconv(command, "a", "b").failed(2, "unexpected argument 'b'", flag)


def test_a_terminal_that_lacks_a_character_gets_an_escape():
    save_net(Path("图.onnx"))
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "latin-1")) as out:
        assert cli.main(["convert", "图.onnx"]) == 0
    assert out.buffer.getvalue().startswith(b"Wrote \\u56fe.mnn")


class _Screen(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("no_color", ["", "1"])
def test_only_a_terminal_without_no_color_gets_colour_and_a_status_line(source, monkeypatch, no_color):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", no_color)
    with redirect_stdout(_Screen()) as out, redirect_stderr(_Screen()) as err:
        assert cli.main(["convert", str(source), "--verify"]) == 0
    assert ("\x1b[32mPassed" in out.getvalue()) == ("\r" in err.getvalue()) == (not no_color)
    assert ("\x1b" in out.getvalue() + err.getvalue()) == (not no_color)
    assert "\x1b" not in mnnconv("convert", source, "--verify").out
