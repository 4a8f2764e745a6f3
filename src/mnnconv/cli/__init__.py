"""The commands: arguments and presentation only. Each entry point returns its exit code.

The overview is written here, as importing click would take most of the time of `mnnconv --help`.
"""

from __future__ import annotations

import atexit
import gc
import os
import sys
from collections.abc import Sequence

from mnnconv import __version__
from mnnconv.cli import scripts
from mnnconv.cli.commands import COMMANDS
from mnnconv.errors import UsageError

#: The programs with stock's command lines, each with the module and the attribute of its command.
STOCK_SCRIPTS = {
    "mnnconvert": ("convert", "mnnconvert"),
    "mnn_convert": ("convert", "mnnconvert"),
    "mnnquant": ("mnnquant", "command"),
}

_OVERVIEW = """\
Usage: mnnconv COMMAND [ARGS]...

  Convert models to MNN, then verify, quantize and benchmark them.

    mnnconv convert model.onnx -o model.mnn --verify
    mnnconv bench model.mnn

Commands:
{commands}

Options:
  -v, --version  Show the version and exit.
  -h, --help     Show this message, or after a command its flags.

Exit codes: 0 done, 1 a check failed, 2 wrong usage, 3 unreadable or invalid
file, 4 unsupported."""


def main(arguments: Sequence[str] | None = None) -> int:
    name, *rest = _given(arguments) or [""]
    if name == "--complete" and len(rest) > 1:
        from mnnconv.cli.completion import complete

        sys.stdout.writelines(f"{line}\n" for line in complete(rest))
        return 0
    if arguments is None and name not in ("completion", "restore") and {"-q", "--quiet"}.isdisjoint(rest):
        _note_lost_scripts()
    if name == "help" and rest:
        name, rest = rest[0], ["--help"]
    if name in ("", "-h", "--help", "help"):
        commands = "\n".join(f"  {command:12}{summary}" for command, summary in COMMANDS.items())
        print(_OVERVIEW.format(commands=commands), file=sys.stdout if name else sys.stderr)
        return 0 if name else UsageError.exit_code
    if name in ("-v", "-V", "--version"):
        print(f"mnnconv {__version__}")
        return 0
    return _execute(f"mnnconv {name}", name, "command", rest)


def mnnconvert(arguments: Sequence[str] | None = None) -> int:
    return _execute("mnnconvert", *STOCK_SCRIPTS["mnnconvert"], _given(arguments))


def mnnquant(arguments: Sequence[str] | None = None) -> int:
    return _execute("mnnquant", *STOCK_SCRIPTS["mnnquant"], _given(arguments))


def stock_script() -> int:
    """The entry point of all of STOCK_SCRIPTS, so that a copy of one can restore another."""
    from pathlib import Path

    is_quantizer = Path(sys.argv[0]).resolve().stem.lower() == "mnnquant"
    return mnnquant() if is_quantizer else mnnconvert()


def _note_lost_scripts() -> None:
    if lost := scripts.lost(sys.argv[0]):
        print(f"note: {scripts.advice(sys.argv[0], lost)}", file=sys.stderr)


def _given(arguments: Sequence[str] | None) -> list[str]:
    """The arguments. Without any, the process is ours, and is set up for a command.

    Under an ASCII locale it starts again in UTF-8 mode, as frameworks could not open non-ASCII paths. At its exit the
    collector leaves the modules alone, as taking them apart is a seventh of the time of a small conversion.
    """
    if arguments is not None:
        return list(arguments)
    atexit.register(gc.freeze)
    if sys.getfilesystemencoding() == "ascii":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    return sys.argv[1:]


def _execute(program: str, module: str, attribute: str, arguments: list[str]) -> int:
    from mnnconv.cli.app import execute

    return execute(program, module, attribute, arguments)
