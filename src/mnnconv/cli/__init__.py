"""The commands: arguments and presentation only. Each entry point returns its exit code."""

from __future__ import annotations

from collections.abc import Sequence

from mnnconv.cli.app import execute, group


def main(arguments: Sequence[str] | None = None) -> int:
    return execute(group, "mnnconv", arguments)


def mnnconvert(arguments: Sequence[str] | None = None) -> int:
    from mnnconv.cli.commands.convert import mnnconvert as command

    return execute(command, "mnnconvert", arguments)
