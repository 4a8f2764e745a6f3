"""A Caffe model is two files. Given either, find the other in the same folder."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from mnnconv import files
from mnnconv.errors import MnnconvError, UsageError
from mnnconv.frontends.caffe import weights
from mnnconv.frontends.caffe.net import Net


def locate(path: files.PathLike, prototxt: Path | None) -> tuple[Path, Path | None]:
    """The prototxt and the weights. A prototxt may have no weights, since some networks need none."""
    path = Path(path)
    with files.reading(path):  # a wrong path is reported as such, and not as a missing partner
        pass
    if path.suffix.lower() != ".prototxt":
        return prototxt or _prototxt_of(path), path
    if prototxt is not None and prototxt.resolve() != path.resolve():
        raise UsageError(f"both {path} and {prototxt} are prototxts: give the .caffemodel as the model")
    found = _similarly_named(path, _beside(path, ".caffemodel"))
    if len(found) > 1:
        raise UsageError(f"{path} could go with {_listed(found)}: give one as the model, and this with --prototxt")
    return path, found[0] if found else None


def _prototxt_of(model: Path) -> Path:
    found = _similarly_named(model, _beside(model, ".prototxt"))
    if len(found) > 1:
        names = set(weights.read(model))
        found = [path for path in found if _fits(path, names)]
        found = [path for path in found if "deploy" in path.name.lower()] or found
    if len(found) != 1:
        problem = f"could go with {_listed(found)}" if found else "has no prototxt beside it that fits"
        raise UsageError(f"{model} {problem}: name one with --prototxt")
    return found[0]


def _beside(path: Path, suffix: str) -> list[Path]:
    return sorted(other for other in path.parent.glob("*") if other.suffix.lower() == suffix)


def _similarly_named(path: Path, others: list[Path]) -> list[Path]:
    """The files with the same stem, else the same stem apart from "deploy" or an iteration count, else all."""

    def core(file: Path) -> str:
        return re.sub(r"deploy|iter_\d+|[\W_]", "", file.stem.lower())

    same = [other for other in others if other.stem == path.stem]
    return same or [other for other in others if core(other) == core(path)] or others


def _fits(prototxt: Path, weighted: set[str]) -> bool:
    try:
        layers = Net(prototxt).layers
    except MnnconvError:  # such as a solver
        return False
    return all(layer.name in weighted for layer in layers if layer.type in ("Convolution", "InnerProduct"))


def _listed(paths: Sequence[Path]) -> str:
    return " or ".join(path.name for path in paths)
