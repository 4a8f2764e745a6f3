"""Stock MNN's package has scripts named `mnnconvert` and `mnnquant` too, and whichever is installed last wins.

Ours are the same file as `mnn_convert`, a name that stock does not use, so a copy of that one restores them.
This runs at every start, so it imports nothing and reads three small files.
"""

# Importing pathlib would slow `mnnconv --help` down.
# ruff: noqa: PTH118, PTH119, PTH120, PTH123

from __future__ import annotations

import os

SHARED_NAMES = ("mnnconvert", "mnnquant")
ORIGINAL = "mnn_convert"

# The name of the entry point, which also stands as plain text in a Windows launcher.
_MARK = b"stock_script"


def path_beside(program: str, name: str) -> str:
    """The script `name` in the folder of the script `program`. pipx links to scripts from another folder."""
    suffix = ".exe" if os.name == "nt" else ""
    return os.path.join(os.path.dirname(os.path.realpath(program.removesuffix(suffix) + suffix)), name + suffix)


def is_ours(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return _MARK in file.read()
    except OSError:
        return False


def lost(program: str) -> list[str]:
    """The paths of our scripts beside `program` that are gone or replaced. Empty if it was not installed with them."""
    if not is_ours(path_beside(program, ORIGINAL)):
        return []
    return [path for name in SHARED_NAMES if not is_ours(path := path_beside(program, name))]


def advice(program: str, paths: list[str]) -> str:
    from mnnconv.system import as_typed, join_command

    names = " and ".join(os.path.basename(path).removesuffix(".exe") for path in paths)
    cause = "installing MNN replaced" if any(map(os.path.exists, paths)) else "uninstalling MNN removed"
    command = join_command([as_typed(path_beside(program, "mnnconv")), "restore"])
    return f"{cause} mnnconv's {names}; to undo that, run: {command}"
