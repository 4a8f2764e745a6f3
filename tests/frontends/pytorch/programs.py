"""Exporting small programs, and holding their conversions to PyTorch's eager results."""

import inspect
import warnings

import torch
from torch import nn
from torch.utils import _pytree as pytree

from tests.support import check_model, randn


def tensor(*shape, seed=0):
    return torch.from_numpy(randn(*shape, seed=seed)).reshape(shape)


def module_of(function):
    """A module with `function` as its `forward`, under the function's own argument names."""
    if isinstance(function, nn.Module):
        return function
    module = nn.Module()
    module.forward = function
    return module


def exported(model, *args, dynamic_shapes=None, **kwargs):
    with warnings.catch_warnings(action="ignore"):
        return torch.export.export(module_of(model), args, kwargs, dynamic_shapes=dynamic_shapes)


def saved(path, model, *args, **kwargs):
    torch.export.save(exported(model, *args, **kwargs), path)
    return path


def arrays(tensors):
    return {name: torch.as_tensor(x).numpy(force=True) for name, x in tensors.items()}


def function_and_inputs(case):
    function, *names = case if isinstance(case, tuple) else (case, *inspect.signature(case).parameters)
    return function, names


class Cases(nn.Module):
    """Many cases as one program, since an export is slow. A case's parameters name its inputs."""

    def __init__(self, cases):
        super().__init__()
        self.cases = cases
        self.layers = nn.ModuleList(case[0] for case in cases.values() if isinstance(case, tuple))

    def forward(self, inputs):
        outputs = {}
        for name, case in self.cases.items():
            function, names = function_and_inputs(case)
            results = pytree.tree_leaves(function(*(inputs[key] for key in names)))
            outputs |= {f"{name}_{i}": y for i, y in enumerate(results)}
        return outputs


def check_cases(cases, *samples, decompose=False):
    """A case is a function, or a layer with the names of its inputs. Sizes that differ are dynamic."""
    model, first = Cases(cases).eval(), samples[0]
    shapes = torch.export.ShapesCollection()
    for name, x in first.items():
        dynamic = [axis for axis in range(x.ndim) if any(other[name].shape[axis] != x.shape[axis] for other in samples)]
        shapes[x] = dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        program = exported(model, first, dynamic_shapes=shapes)
        expected = [arrays(model(sample)) for sample in samples]
        inputs = [arrays({f"inputs_{name}": x for name, x in sample.items()}) for sample in samples]
        check_model(program.run_decompositions() if decompose else program, inputs, expected)
