import json
import os
from pathlib import Path

import numpy as np
import pytest

from mnnconv.ir import Type, Value

SHARED = Path(os.environ.get("MNNCONV_SHARED", Path(__file__).resolve().parents[3] / "shared"))


def randn(*shape, seed=0):
    """Standard normal float32s; the same for the same shape and seed."""
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), np.float32)


def placeholders(inputs):
    """A graph input for each of a dict of arrays."""
    return [Value(Type.of(array), name) for name, array in inputs.items()]


def manifest(framework=None, quantized=None):
    """The real models as parameters of a test. `file` and `prototxt` are full paths."""
    path = SHARED / "models" / "manifest.json"
    if not path.exists():
        return [pytest.param(None, marks=pytest.mark.skip(f"the real models are not at {SHARED}"))]
    return [
        pytest.param(entry | {k: path.parent / entry[k] for k in ("file", "prototxt") if k in entry}, id=entry["name"])
        for entry in json.loads(path.read_text())
        if framework in (None, entry["framework"]) and quantized in (None, entry["quantized"])
    ]


def manifest_inputs(entry, seed=0):
    rng = np.random.default_rng(seed)

    def draw(spec):
        if np.dtype(spec["dtype"]).kind == "f":
            return np.asarray(rng.uniform(spec["low"], spec["high"], spec["shape"]), spec["dtype"])
        return np.asarray(rng.integers(spec["low"], spec["high"], spec["shape"], endpoint=True), spec["dtype"])

    return {spec["name"]: draw(spec) for spec in entry["inputs"]}
