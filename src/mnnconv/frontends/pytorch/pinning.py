"""What PyTorch's random ops give on pinned noise. Each formula draws as the op's translation does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from mnnconv.ir import noise
from mnnconv.ir.ops.random import Distribution


def _noise(kind: Distribution, shape: Any) -> torch.Tensor:
    backwards = np.arange(int(np.prod(shape)))[::-1]
    return torch.from_numpy(noise.table(kind)[backwards % noise.PERIOD]).reshape(shape)


def _uniform(y: torch.Tensor, _: Any, given: dict[str, Any]) -> torch.Tensor:
    low, high = given.get("from", 0), given.get("to", 1)
    return low + _noise("uniform", y.shape) * (high - low)


def _normal(y: torch.Tensor, _: Any, given: dict[str, Any]) -> torch.Tensor:
    return given.get("mean", 0) + _noise("normal", y.shape) * given.get("std", 1)


def _integers(y: torch.Tensor, _: Any, given: dict[str, Any]) -> torch.Tensor:
    low = given.get("low", 0)
    return low + (_noise("uniform", y.shape) * (given["high"] - low)).floor()


def _exponential(y: torch.Tensor, _: Any, given: dict[str, Any]) -> torch.Tensor:
    return -_noise("uniform", y.shape).log() / given.get("lambd", 1)


def _multinomial(y: torch.Tensor, weights: torch.Tensor, given: dict[str, Any]) -> torch.Tensor:
    if not given["replacement"] and given["num_samples"] != 1:
        return (weights / _exponential(weights, None, {})).topk(given["num_samples"]).indices
    sums = weights.cumsum(-1)
    return torch.searchsorted(sums, _noise("uniform", y.shape) * sums[..., -1:], right=True)


#: (the op's own result, its first argument, all its arguments by name) -> the result on pinned noise
FORMULAS: dict[str, Callable[[torch.Tensor, Any, dict[str, Any]], torch.Tensor]] = {
    **dict.fromkeys(("aten.rand", "aten.rand_like", "aten.uniform"), _uniform),
    **dict.fromkeys(("aten.randn", "aten.randn_like", "aten.normal", "aten.normal_functional"), _normal),
    **dict.fromkeys(("aten.randint", "aten.randint_like"), _integers),
    "aten.bernoulli": lambda y, first, given: _noise("uniform", y.shape) < given.get("p", first),
    "aten.exponential": _exponential,
    "aten.randperm": lambda y, *_: _noise("uniform", y.shape).argsort(descending=True, stable=True),
    "aten.multinomial": _multinomial,
}


def pinned(op: Any, formula: Callable[..., torch.Tensor], first: Any, keywords: dict[str, Any]) -> torch.Tensor:
    """The op runs for the sake of its result's shape, dtype and memory, and its numbers are then replaced."""
    head, *others = op._schema.arguments
    defaults = {argument.name: argument.default_value for argument in others if argument.has_default_value()}
    y = op(first, **keywords)
    return y.copy_(formula(y, first, {head.name: first, **defaults, **keywords}))
