"""Running a source model in the oracle that its format names."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from mnnconv.errors import MnnconvError, UsageError
from mnnconv.frontends.formats import FORMATS
from mnnconv.frontends.oracles import Oracle, SourceError, Variant
from mnnconv.frontends.selection import Selection
from mnnconv.frontends.subgraph import Cut


def oracle_of(framework: str) -> Oracle:
    record = FORMATS[framework]
    if record.oracle is None:
        raise UsageError(f"a model in {record.title} cannot be run as a source; convert it to .mnn first")
    return record.oracle


def run(
    framework: str,
    path: Path,
    inputs: Mapping[str, np.ndarray],
    outputs: Sequence[str],
    selection: Selection,
    variant: Variant | None = None,
) -> dict[str, np.ndarray]:
    """Run a source model in this process. `worker.call` runs it in another."""
    with _source(framework, path, "run") as source:
        if variant:
            return source.run(path, inputs, outputs, selection, variant.setting)
        return source.run(path, inputs, outputs, selection)


def extract(framework: str, path: Path, cut: Cut) -> Path:
    """Write a piece of a source model, and give its path."""
    with _source(framework, path, "cut") as source:
        return source.extract(path, cut)


@contextmanager
def _source(framework: str, path: Path, verb: str) -> Iterator[Any]:
    """The framework's module. Whatever it raises becomes one line."""
    oracle = oracle_of(framework)
    source = importlib.import_module(oracle.module)
    try:
        yield source
    except MnnconvError:
        raise
    except Exception as error:  # each framework has exception types of its own
        reason = " ".join(str(error).split())[:600] or type(error).__name__
        raise SourceError(f"{oracle.runtime} could not {verb} {path}: {reason}") from error
