"""Commands that install what is missing, into the Python that is running.

They name the packages themselves, never mnnconv, which no index has.
"""

from __future__ import annotations

import importlib.util
import re
import sys
from contextlib import suppress

from mnnconv.system import as_typed, join_command

STOCK_REQUIREMENT = "MNN==3.6.1"


def install_command(*requirements: str) -> str:
    if importlib.util.find_spec("pip") is None:  # uv makes environments without it
        return join_command(["uv", "pip", "install", "--python", sys.executable, *requirements])
    return join_command([as_typed(sys.executable), "-m", "pip", "install", *requirements])


def install_extra(extra: str) -> str:
    """The command for one of the extras in pyproject.toml. A checkout that is not installed installs itself."""
    from importlib import metadata

    requirements = []
    with suppress(metadata.PackageNotFoundError):
        for line in metadata.requires("mnnconv") or ():
            if found := re.fullmatch(rf"(.+?) *; *extra == ['\"]{extra}['\"]", line):
                requirements.append(found[1])
    return install_command(*requirements or [f".[{extra}]"])
