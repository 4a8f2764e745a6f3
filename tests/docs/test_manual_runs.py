"""The manual's commands and programs work as they are typed. Each page runs in order, in a copy of the workspace."""

import io
import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path
from unittest import mock

import pytest

from mnnconv import __version__, cli
from scripts import setup_stock
from tests.docs import pages, workspace
from tests.support import targets

PROJECT = tomllib.loads((pages.ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
#: The installed scripts, which run in this process.
PROGRAMS = {name: getattr(cli, entry.removeprefix("mnnconv.cli:")) for name, entry in PROJECT["scripts"].items()}
LANGUAGES = {"sh", "python", "toml", "yaml", "text", "c", "cmake"}


def installs_what_exists(line):
    """No index has mnnconv, and a pinned package is the one that we test. `test_install.py` installs for real."""
    tested = (pages.ROOT / "requirements-dev.txt").read_text(encoding="utf-8").splitlines()
    for requirement in shlex.split(line)[2:]:
        if ours := re.fullmatch(rf"(?:\.|mnnconv-{__version__}-\S+\.whl)(?:\[(.+)\])?", requirement):
            assert set(re.findall(r"\w+", ours[1] or "")) <= PROJECT["optional-dependencies"].keys(), line
        else:
            assert requirement in tested, line


def is_a_target(line):
    subprocess.run([*shlex.split(line), "--dry-run"], cwd=pages.ROOT, check=True, capture_output=True)


def gives_a_folder_of_the_workspace(line):
    words = shlex.split(line)
    assert Path(words[words.index("--local-dir") + 1], "model.safetensors").exists()


def is_a_command(line):
    assert cli.main([*shlex.split(line)[1:], "--help"]) == 0, line


#: What installs or downloads cannot run here. These are the starts of such lines, each with the check that it gets.
NOT_RUN = {
    "pip install ": installs_what_exists,
    "make ": is_a_target,
    "hf download ": gives_a_folder_of_the_workspace,
    "mnnconv restore": is_a_command,
}


def run_line(line):
    for start, check in NOT_RUN.items():
        if line.startswith(start):
            return check(line)
    if launcher := re.search(r"~/\.cache/mnnconv/stock/bin/python-(\S+)", line):
        targets.settings(launcher[1])
        line = line.replace(launcher[0], shlex.quote(str(setup_stock.launcher(launcher[1]))))
    if (compiler := re.search(r"CMAKE_C_COMPILER=(\S+)", line)) and not shutil.which(compiler[1]):
        pytest.skip(f"{compiler[1]} is not installed")
    words = shlex.split(line)
    if words[0] in PROGRAMS:
        with mock.patch("sys.argv", words):
            assert PROGRAMS[words[0]]() == 0, line
    else:
        assert subprocess.run(["bash", "-ec", line]).returncode == 0, line
    return None


def check_c(text):
    """Statements after their includes must compile against the headers of the projects that the page has written."""
    includes, statements = text.split("\n\n", 1)
    source = f"#include <stdio.h>\n{includes}\nint main(void) {{\n{statements}}}\n"
    command = ["cc", "-fsyntax-only", "-Wall", "-Werror", *(f"-I{folder}" for folder in Path().glob("*/include"))]
    subprocess.run([*command, "-x", "c", "-"], input=source, text=True, check=True)


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace")
    workspace.fill(folder)
    return folder


@pytest.fixture
def _in_the_workspace(filled, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(filled, tmp_path / "workspace"))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))


@pytest.mark.usefixtures("_in_the_workspace")
@pytest.mark.parametrize("page", [page for page in pages.MANUAL if pages.blocks(page)], ids=pages.name)
def test_the_blocks_of_a_page(page):
    """A block of TOML is the file that its first line names."""
    variables = {}
    for language, text in pages.blocks(page):
        assert language in LANGUAGES, text
        if language == "sh":
            for line in pages.command_lines(text):
                run_line(line)
        elif language == "python":
            exec(compile(text, page.name, "exec"), variables)
        elif language == "toml":
            Path(re.match(r"# (\S+)\n", text)[1]).write_text(text, encoding="utf-8")
        elif language == "c":
            check_c(text)
        elif language == "text":
            assert not re.search(r"^(mnn\w+|pip|make|cmake|python) ", text, re.MULTILINE), "commands belong in sh"


@pytest.mark.usefixtures("_in_the_workspace")
def test_the_commands_in_the_text_of_the_readme():
    lines = [span for span in pages.spans(pages.MANUAL[0]) if re.match(r"(mnn\w+|make|pip) ", span)]
    assert len(lines) > 10
    for line in lines:
        run_line(line)
