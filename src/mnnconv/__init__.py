"""Convert models to MNN, then verify, quantize and run them.

What `__all__` names is the public API. Everything else may change between releases.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from mnnconv.errors import CheckError, InvalidModelError, MnnconvError, UnsupportedError, UsageError

if TYPE_CHECKING:
    from mnnconv import image
    from mnnconv.llm.language_model import LanguageModel
    from mnnconv.pipeline.api import bench, compile_model, convert, prepare_qat, prune, quantize_model, verify
    from mnnconv.runtime.interpreter import Interpreter
    from mnnconv.runtime.session import Session

__version__ = "0.1.0"

__all__ = [
    "CheckError",
    "Interpreter",
    "InvalidModelError",
    "LanguageModel",
    "MnnconvError",
    "Session",
    "UnsupportedError",
    "UsageError",
    "bench",
    "compile_model",
    "convert",
    "image",
    "prepare_qat",
    "prune",
    "quantize_model",
    "verify",
]

# Imported on first use, so that `mnnconv --help` loads neither NumPy nor a framework.
_HOMES = {
    "Interpreter": "runtime.interpreter",
    "LanguageModel": "llm.language_model",
    "Session": "runtime.session",
    "bench": "pipeline.api",
    "compile_model": "pipeline.api",
    "convert": "pipeline.api",
    "prepare_qat": "pipeline.api",
    "prune": "pipeline.api",
    "quantize_model": "pipeline.api",
    "verify": "pipeline.api",
}


def __getattr__(name: str) -> Any:
    if name == "image":
        return importlib.import_module(f"{__name__}.image")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
