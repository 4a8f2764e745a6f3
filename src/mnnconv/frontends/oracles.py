"""What the oracles share. An oracle runs a source model in its framework's own runtime, to give the right answer.

An oracle is a module with `run(path, inputs, outputs, selection) -> dict[str, ndarray]`. Arrays are keyed by the names
that the frontend gives, in the source's layout. `inputs` and `outputs` may name inner tensors. It also has `extract`,
which `subgraph` describes. If the runtime has variants, `run` takes the setting of one as a fifth argument.

In place of random numbers, `run` gives the framework the pinned noise of `ir/noise.py`.
"""

from __future__ import annotations

import importlib
import importlib.util
from dataclasses import dataclass
from typing import Any

from mnnconv.errors import MnnconvError, UsageError
from mnnconv.extras import install_extra


class SourceError(MnnconvError):
    """The source framework itself could not run the model, so there is nothing to compare with."""

    exit_code = 4


@dataclass(frozen=True)
class Variant:
    """A mode of a runtime that should give the same answer. `setting` is the runtime's name for it."""

    setting: str
    description: str


@dataclass(frozen=True)
class Oracle:
    """`runtime` is its name for users. It imports `package`, which mnnconv's `extra` installs."""

    runtime: str
    module: str
    package: str | None = None
    extra: str = ""
    variants: tuple[Variant, ...] = ()

    def check_installed(self) -> None:
        """Raise `UsageError` if the package is missing, without importing it."""
        if self.package and importlib.util.find_spec(self.package) is None:
            raise _missing(self.package, self.extra, "it is not installed")


def require(module: str, extra: str) -> Any:
    """Import a framework that one of the package's extras provides."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise _missing(module.partition(".")[0], extra, str(error)) from None


def _missing(package: str, extra: str, reason: str) -> UsageError:
    return UsageError(f"running the source model needs {package} ({reason}); install it with: {install_extra(extra)}")
