"""An `ExportedProgram` as a source. It is saved to a temporary file, so that all else treats it like any other."""

from __future__ import annotations

import copy
import dataclasses
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from mnnconv.errors import UnsupportedError, UsageError
from mnnconv.frontends.formats import EXPORT_FROM_PYTORCH
from mnnconv.frontends.pytorch.names import keys_in


def save(program: Any, path: Path) -> None:
    if not isinstance(program, torch.export.ExportedProgram):
        raise UsageError(f"a {type(program).__name__} is not an exported program; {EXPORT_FROM_PYTORCH}")
    plain = copy.copy(program)
    plain._example_inputs = None  # they are never read, and may not be picklable
    root = program.module_call_graph[0]
    trees = {key: _serialisable(getattr(root.signature, key)) for key in ("in_spec", "out_spec")}
    plain._module_call_graph = [dataclasses.replace(root, signature=dataclasses.replace(root.signature, **trees))]
    try:
        torch.export.save(plain, path)
    except Exception as error:  # PyTorch has many exception types for what it cannot write
        reason = str(error).strip().rpartition("\n")[2]
        raise UnsupportedError(f"PyTorch could not save the program: {reason}") from None


def _serialisable(tree: Any) -> Any:
    return pytree.tree_structure(_plain(tree))


def _plain(tree: Any) -> Any:
    """Dicts and tuples with the same keys. PyTorch cannot save a named tuple or a class that was not given a name."""
    if tree.is_leaf():
        return 0
    children = [_plain(tree.child(i)) for i in range(tree.num_children)]
    keys = keys_in(getattr(tree.context, "_fields", tree.context), len(children))
    return dict(zip(keys, children, strict=True)) if keys else tuple(children)
