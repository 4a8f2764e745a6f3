"""The packages of the `llm` extra."""

import importlib.util

from mnnconv.errors import UsageError
from mnnconv.extras import install_extra

_PACKAGES = ("jinja2", "ml_dtypes", "safetensors", "tokenizers")


def require_extra() -> None:
    if missing := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        raise UsageError(f"language models need {', '.join(missing)}; install with: {install_extra('llm')}")
