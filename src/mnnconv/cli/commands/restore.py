from __future__ import annotations

import shutil
import sys
import sysconfig
from pathlib import Path

from mnnconv.cli import scripts
from mnnconv.cli.command import CommandOptions, takes
from mnnconv.cli.terminal import Terminal
from mnnconv.errors import UsageError
from mnnconv.files import draft_of


@takes(CommandOptions, no_args_is_help=False)
def command(options: CommandOptions, terminal: Terminal) -> None:
    """Put back mnnconv's mnnconvert and mnnquant.

    Stock MNN's package has scripts with the same names. Installing it replaces them, and uninstalling it removes them.
    """
    programs = sys.argv[0], f"{sysconfig.get_path('scripts')}/mnnconv"  # the second for `python -m mnnconv`
    for program in programs:
        if scripts.is_ours(original := scripts.path_beside(program, scripts.ORIGINAL)):
            break
    else:
        raise UsageError(f"{original} is missing too, which they are copies of; install mnnconv again")
    lost = scripts.lost(program)
    for path in lost:
        with draft_of(original) as draft:  # a link at `path` is replaced, not written through
            Path(shutil.copy(original, draft)).replace(path)
        terminal.line(f"Restored {path}")
    if not lost:
        terminal.line(f"{' and '.join(scripts.SHARED_NAMES)} are mnnconv's")
    terminal.result({"restored": lost})
