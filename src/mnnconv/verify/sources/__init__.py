"""The oracles: one module for each framework, which runs a source model in that framework's own runtime.

Each has `run(path, inputs, outputs, selection) -> dict[str, ndarray]`. Arrays are keyed by the names that the
frontend gives, in the source's layout. `inputs` and `outputs` may name inner tensors.
"""

from __future__ import annotations

import importlib
import logging
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from mnnconv.errors import MnnconvError, UsageError
from mnnconv.frontends.selection import Selection

log = logging.getLogger(__name__)

_MODULES = {"ONNX": "onnx", "TF": "tensorflow", "TFLITE": "tflite", "CAFFE": "caffe", "MNN": "mnn"}
RUNTIMES = {"ONNX": "onnxruntime", "TF": "TensorFlow", "TFLITE": "LiteRT", "CAFFE": "OpenCV", "MNN": "stock MNN"}


class SourceError(MnnconvError):
    """The source framework itself could not run the model, so there is nothing to compare with."""

    exit_code = 4


def require(module: str, extra: str) -> Any:
    """Import a framework that one of the package's extras provides."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"running the source model needs {module.partition('.')[0]} ({error}); "
            f"install it with: pip install 'mnnconv[{extra}]'"
        ) from None


def run(
    framework: str, path: Path, inputs: Mapping[str, np.ndarray], outputs: Sequence[str], selection: Selection
) -> dict[str, np.ndarray]:
    """Run a source model quietly. Whatever the framework raises becomes one line."""
    if framework not in _MODULES:
        raise UsageError(f"{path} cannot be run as a source; convert it to .mnn first")
    source = importlib.import_module(f"{__name__}.{_MODULES[framework]}")
    try:
        with _quiet():
            return source.run(path, inputs, outputs, selection)
    except MnnconvError:
        raise
    except Exception as error:  # each framework has exception types of its own
        reason = " ".join(str(error).split())[:600] or type(error).__name__
        raise SourceError(f"{RUNTIMES[framework]} could not run {path}: {reason}") from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Send to the debug log what is printed inside. Native code prints too, so the descriptors are redirected."""
    sys.stdout.flush()
    sys.stderr.flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with tempfile.TemporaryFile() as chatter:
        try:
            for descriptor in saved:
                os.dup2(chatter.fileno(), descriptor)
            yield
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            for descriptor, original in saved.items():
                os.dup2(original, descriptor)
                os.close(original)
            chatter.seek(0)
            if text := chatter.read().decode(errors="replace").strip():
                log.debug("%s", text)
