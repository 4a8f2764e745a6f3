"""Noticing that stock's package took our scripts' names. tests/test_install.py does it with the real one."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the scripts here are not Windows launchers")

STOCK = "#!/bin/sh\necho stock\n"


@pytest.fixture
def scripts(tmp_path):
    (folder := tmp_path / "a b").mkdir()
    for name in "mnnconv", "mnn_convert", "mnnconvert", "mnnquant":
        entry = "main" if name == "mnnconv" else "stock_script"
        (folder / name).write_text(f"#!{sys.executable}\nfrom mnnconv.cli import {entry}\nraise SystemExit({entry}())")
        (folder / name).chmod(0o755)
    return folder


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True)


def test_scripts_in_place_need_no_note(scripts):
    assert run(scripts / "mnnconv", "--help").stderr == ""
    assert '"restored": []' in run(scripts / "mnnconv", "restore", "--json").stdout


def test_the_command_in_the_note_restores_a_replaced_and_a_removed_script(scripts, tmp_path):
    usual = run(scripts / "mnnconv", "--help").stdout
    (scripts / "mnnconvert").write_text(STOCK)
    (scripts / "mnnquant").unlink()
    (link := tmp_path / "mnnconv").symlink_to(scripts / "mnnconv")
    noted = run(link, "--help")
    assert noted.stdout == usual
    assert noted.stderr.startswith("note: installing MNN replaced mnnconv's mnnconvert and mnnquant; ")

    assert run("sh", "-c", noted.stderr.partition("run: ")[2]).stderr == ""
    assert run(link, "--version").stderr == ""
    assert run(scripts / "mnnconvert", "--help").stdout.startswith("Usage: mnnconvert ")
    assert run(scripts / "mnnquant", "--help").stdout.startswith("Usage: mnnquant ")
    assert len(list(scripts.iterdir())) == 4


def test_the_note_is_short_with_mnnconv_on_the_path_and_absent_when_quiet(scripts, monkeypatch):
    monkeypatch.setenv("PATH", f"{scripts}{os.pathsep}{os.environ['PATH']}")
    (scripts / "mnnquant").unlink()
    note = "note: uninstalling MNN removed mnnconv's mnnquant; to undo that, run: mnnconv restore\n"
    assert run("mnnconv", "--version").stderr == note
    assert run("mnnconv", "inspect", "-q", "--help").stderr == ""


def test_a_link_to_another_script_is_replaced_and_not_written_through(scripts, tmp_path):
    (other := tmp_path / "other").write_text(STOCK)
    (scripts / "mnnquant").unlink()
    (scripts / "mnnquant").symlink_to(other)
    run(scripts / "mnnconv", "restore")
    assert other.read_text() == STOCK
    assert run(scripts / "mnnquant", "--help").stdout.startswith("Usage: mnnquant ")
