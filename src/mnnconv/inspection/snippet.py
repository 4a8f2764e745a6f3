"""A program that runs a file in stock MNN. It uses the Module API, which runs every file."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from mnnconv.schema import Model
from mnnconv.stock.settings import wants_low_memory

_TYPES = {"float32": "expr.float", "int32": "expr.int", "uint8": "expr.uint8", "int8": "expr.int8"}

_PROGRAM = """\
import numpy as np
from MNN import expr, nn

names = {outputs}
{runtime}net = nn.load_module_from_file({path}, {inputs}, names, shape_mutable=True{options})
inputs = []
{feeding}
for name, y in zip(names, net.forward(inputs)):
    y = expr.convert(y, expr.NCHW) if y.data_format == expr.NC4HW4 else y
    print(repr(name), np.array(y.read()) if y.size else [])
"""
_LOW_MEMORY = """\
# On Arm, from MNN 3.2 on, Memory_Low makes this model's layers compute in int8. In C++: `BackendConfig::memory`.
runtime = nn.create_runtime_manager(({"memory": 2},))
"""


def snippet(path: Path, model: Model, examples: Mapping[str, np.ndarray]) -> str:
    """`examples` give each input's shape and type. Names are ASCII literals, so no terminal has to alter them."""
    feeding = "\n".join(_feeding(name, array, model.formats[name]) for name, array in examples.items())
    literals = {"path": os.fspath(path), "inputs": list(examples), "outputs": list(model.graph.outputs)}
    runtime, options = (_LOW_MEMORY, ", runtime_manager=runtime") if wants_low_memory(model.metadata) else ("", "")
    code = {"feeding": feeding, "runtime": runtime, "options": options}
    return _PROGRAM.format(**code, **{key: ascii(value) for key, value in literals.items()})


def _feeding(name: str, example: np.ndarray, tag: str) -> str:
    """Stock holds bool and int64 as int32. A scalar keeps its value, as it is often a setting such as a rate."""
    dtype = example.dtype.name if example.dtype.name in _TYPES else "int32"
    if example.ndim:
        array = f"np.ones({list(example.shape)}, np.{dtype})"
    else:
        array = f"np.array({example.astype(dtype).item()}, np.{dtype})"
    variable = f"expr.const(x.tobytes(), list(x.shape), expr.{'NHWC' if tag == 'NHWC' else 'NCHW'}, {_TYPES[dtype]})"
    if tag == "NC4HW4":
        variable = f"expr.convert({variable}, expr.NC4HW4)"
    return f"x = {array}  # {name!a}\ninputs.append({variable})"
