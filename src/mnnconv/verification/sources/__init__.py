"""The oracles: one module for each framework, which runs a source model in that framework's own runtime.

Each has `run(path, inputs, outputs, selection) -> dict[str, ndarray]`. Arrays are keyed by the names that the
frontend gives, in the source's layout. `inputs` and `outputs` may name inner tensors. Each also has `extract`,
which `cutting` describes.
"""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from mnnconv.errors import MnnconvError, UsageError
from mnnconv.frontends.selection import Selection
from mnnconv.verification.sources.subgraph import Cut

_MODULES = {"ONNX": "onnx", "TF": "tensorflow", "TFLITE": "tflite", "CAFFE": "caffe", "MNN": "mnn"}
_PACKAGES = {"TF": "tensorflow", "TFLITE": "ai_edge_litert", "CAFFE": "cv2"}
RUNTIMES = {"ONNX": "onnxruntime", "TF": "TensorFlow", "TFLITE": "LiteRT", "CAFFE": "OpenCV", "MNN": "stock MNN"}


class SourceError(MnnconvError):
    """The source framework itself could not run the model, so there is nothing to compare with."""

    exit_code = 4


def check_installed(framework: str) -> None:
    """Without importing it."""
    if framework in _PACKAGES and importlib.util.find_spec(_PACKAGES[framework]) is None:
        raise _missing(_PACKAGES[framework], _MODULES[framework], "it is not installed")


def require(module: str, extra: str) -> Any:
    """Import a framework that one of the package's extras provides."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise _missing(module.partition(".")[0], extra, str(error)) from None


def _missing(package: str, extra: str, reason: str) -> UsageError:
    return UsageError(
        f"running the source model needs {package} ({reason}); install it with: pip install 'mnnconv[{extra}]'"
    )


def run(
    framework: str, path: Path, inputs: Mapping[str, np.ndarray], outputs: Sequence[str], selection: Selection
) -> dict[str, np.ndarray]:
    """Run a source model in this process. `worker.call` runs it in another."""
    with _source(framework, path, "run") as source:
        return source.run(path, inputs, outputs, selection)


def extract(framework: str, path: Path, cut: Cut) -> Path:
    """Write a piece of a source model, and give its path."""
    with _source(framework, path, "cut") as source:
        return source.extract(path, cut)


@contextmanager
def _source(framework: str, path: Path, verb: str) -> Iterator[Any]:
    """The framework's module. Whatever it raises becomes one line."""
    if framework not in _MODULES:
        raise UsageError(f"{path} cannot be run as a source; convert it to .mnn first")
    source = importlib.import_module(f"{__name__}.{_MODULES[framework]}")
    try:
        yield source
    except MnnconvError:
        raise
    except Exception as error:  # each framework has exception types of its own
        reason = " ".join(str(error).split())[:600] or type(error).__name__
        raise SourceError(f"{RUNTIMES[framework]} could not {verb} {path}: {reason}") from error
