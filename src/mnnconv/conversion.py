"""From a source model to an `.mnn` file: frontend, passes, writer."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mnnconv import passes, schema
from mnnconv.files import PathLike
from mnnconv.frontends.detect import detect
from mnnconv.frontends.selection import Selection
from mnnconv.ir import Graph

_FRONTENDS = {"ONNX": "onnx", "TF": "tensorflow", "TFLITE": "tflite", "CAFFE": "caffe"}


@dataclass(frozen=True)
class Conversion:
    """What `convert` wrote. `module_reasons` says why stock MNN needs its Module API for the file, if it does."""

    path: Path
    framework: str
    module_reasons: tuple[str, ...]


def load(source: Path, framework: str, selection: Selection) -> Graph:
    return importlib.import_module(f"mnnconv.frontends.{_FRONTENDS[framework]}").load(source, selection)


def convert(
    source: PathLike,
    target: PathLike,
    *,
    framework: str | None = None,
    prototxt: PathLike | None = None,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    batch: int | None = None,
    optimize_level: int = 1,
    biz_code: str = "",
    external_weights: bool | None = None,
) -> Conversion:
    """Convert the model at `source` and write it to `target`. A failure leaves `target` as it was."""
    fixed = {name: tuple(shape) for name, shape in (shapes or {}).items()}
    selection = Selection(inputs, outputs, fixed, batch, Path(prototxt) if prototxt else None)
    framework = detect(Path(source), framework)
    graph = passes.optimize(load(Path(source), framework, selection), level=optimize_level)
    written = schema.write(graph, target, source=framework, biz_code=biz_code, external_weights=external_weights)
    return Conversion(Path(target), framework, written.module_reasons)
