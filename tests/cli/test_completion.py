"""Completion, as the command answers it and as real shells show it."""

import os
import select
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from mnnconv.cli.commands import COMMANDS
from mnnconv.cli.completion import FILES
from tests.support.commands import mnnconv


def offered(line):
    ran = mnnconv("--complete", *line.split(" "))
    assert (ran.code, ran.err) == (0, "")
    return [entry.split("\t")[0] for entry in ran.out.splitlines()]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("mnnconv ", list(COMMANDS)),
        ("mnnconv ver", ["verify"]),
        ("mnnconv help ins", ["inspect"]),
        ("mnnconv --v", ["--version"]),
        ("mnnconv llm c", ["chat"]),
        ("mnnconv llm export --bits ", ["4", "8", "16"]),
        ("mnnconv llm export -o ", [FILES]),
        ("mnnconv convert ", [FILES]),
        ("mnnconv convert --fp16 ", [FILES]),
        ("mnnconv convert --verify ", [FILES]),
        ("mnnconv convert --bizCode ", []),
        ("mnnconv verify model.mnn --aga", ["--against"]),
        ("mnnconv verify model.mnn --against=mo", [FILES]),
        ("mnnconv bench model.mnn --precision ", ["float", "half"]),
        ("mnnconv bench model.mnn --precision=h", ["--precision=half"]),
        ("mnnconv bench model.mnn --precision = h", ["--precision=half"]),
        ("mnnconv bench model.mnn --precision =", ["--precision=float", "--precision=half"]),
        ("mnnconv completion z", ["zsh"]),
        ("mnnconv devices --j", ["--json"]),
        ("mnnconv bnech ", []),
        ("mnnconv llm chta ", []),
        ("venv/bin/mnnconvert -f tf", ["TF", "TFLITE"]),
        ("mnn_convert --MNNModel ", [FILES]),
        ("mnnquant float.mnn ", [FILES]),
    ],
)
def test_what_is_offered(line, expected):
    assert sorted(offered(line)) == sorted(expected)


def _type_and_tab(command, setup, lines, folder):
    """What each line has become after a tab, in a shell on a terminal. Ctrl-A puts `say` before it."""
    import pty

    ours, theirs = pty.openpty()
    with subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=theirs, cwd=folder, start_new_session=True
    ) as shell:
        os.close(theirs)
        try:
            keys = "".join(f"{line}\t\x01say \n" for line in lines)
            os.write(ours, f'say() {{ echo "$*" >> said; }}; {setup}\n{keys}exit\n'.encode())
            with suppress(OSError):  # the shell has closed its end
                while select.select([ours], [], [], 120)[0] and os.read(ours, 4096):
                    pass
        finally:
            shell.kill()
            os.close(ours)
    return (folder / "said").read_text().splitlines()


def in_bash(lines, folder):
    return _type_and_tab(["bash", "--norc", "--noprofile", "-i"], 'eval "$(mnnconv completion bash)"', lines, folder)


def in_zsh(lines, folder):
    setup = 'bindkey -e; autoload compinit; compinit -uD; eval "$(mnnconv completion zsh)"'
    return _type_and_tab(["zsh", "-fi"], setup, lines, folder)


def in_fish(lines, folder):
    script = "mnnconv completion fish | source; for line in $argv; complete -C $line; end"
    words = subprocess.check_output(["fish", "--no-config", "-c", script, *lines], cwd=folder, text=True).splitlines()
    return [line.rpartition(" ")[0] + " " + word.split("\t")[0] for line, word in zip(lines, words, strict=True)]


@pytest.mark.parametrize(("shell", "complete"), [("bash", in_bash), ("zsh", in_zsh), ("fish", in_fish)])
def test_a_shell_completes(shell, complete, tmp_path, monkeypatch):
    if sys.platform == "win32" or not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    for name, value in {"HOME": tmp_path, "TERM": "dumb"}.items():
        monkeypatch.setenv(name, str(value))
    (tmp_path / "my model.onnx").touch()
    expected = {
        "mnnconv ver": "mnnconv verify",
        "mnnconv verify --aga": "mnnconv verify --against",
        "mnnconv bench --precision h": "mnnconv bench --precision half",
        "mnnconv bench --precision=h": "mnnconv bench --precision=half",
        "mnnconv convert my": "mnnconv convert my model.onnx",
        "mnnconvert --modelFile=my": "mnnconvert --modelFile=my model.onnx",
        "mnnconvert -f on": "mnnconvert -f ONNX",
    }
    assert complete(list(expected), tmp_path) == list(expected.values())
