"""PyTorch's functions for the ops that a file names. A file can name any attribute of `torch`, so few are allowed."""

from __future__ import annotations

import importlib
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.pytorch.ops import translates
from mnnconv.frontends.pytorch.program import Node, TorchName

# The others reach beyond tensors. So do TorchScript's builtins, such as `aten.save`, but those have no kernel.
_FORBIDDEN = ("aten.from_file", "aten._print")
_MODULES: dict[str, Any] = {"_operator": operator, "math": importlib.import_module("math"), "torch": torch}
#: The packages that register each namespace's ops.
_PACKAGES = {"torchvision": "torchvision", "quantized_decomposed": "torch.ao.quantization.fx._decomposed"}


def function_of(node: Node) -> Callable[..., Any]:
    """An ATen op, or any other that has a translation."""
    namespace, _, name = node.op.partition(".")
    if node.op in translates and not node.overload:
        return getattr(_MODULES.get(namespace) or torch.ops.higher_order, name)
    if node.op in translates and namespace in _PACKAGES:
        importlib.import_module(_PACKAGES[namespace])
    if node.op in translates or (namespace == "aten" and node.op not in _FORBIDDEN):
        with suppress(AttributeError, RuntimeError):
            op = getattr(getattr(getattr(torch.ops, namespace), name), node.overload)
            if isinstance(op, torch._ops.OpOverload) and torch._C._dispatch_has_kernel(op.name()):
                return op
    raise UnsupportedError(f"op {node.op} is not supported, or PyTorch {torch.__version__} does not have it")


def dtype_of(name: str) -> Any:
    """Half precision is widened, as in the file."""
    return getattr(torch, "float32" if name in ("float16", "bfloat16") else name)


def literal(argument: Any) -> Any:
    return dtype_of(argument.name) if isinstance(argument, TorchName) else argument
