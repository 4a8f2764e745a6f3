"""How a layer reaches its function.

The function's positional parameters are the bottoms. Its keywords are the fields of the layer's parameter block, with
Caffe's defaults; it may also ask for `blobs` (its weights), `tops` (how many), `fed` (is it the net's input?),
`training` (has it `phase: TRAIN`?) and `carried` (a list to which it adds the states that it keeps between calls).
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from mnnconv.errors import Problem, UnsupportedError
from mnnconv.frontends.caffe import prototxt
from mnnconv.frontends.caffe.net import CaffeLayer, Phase
from mnnconv.frontends.caffe.weights import Blobs
from mnnconv.frontends.registry import Function, Registry
from mnnconv.ir import Value
from mnnconv.ir.types import require

log = logging.getLogger(__name__)

# `engine` picks an implementation, and fillers set the weights that training starts from.
_registry = Registry(ignores=("engine", "filler", "weight_filler", "bias_filler", "scale_filler"))
_functions: dict[str, Callable[..., Any]] = {}
_blocks: dict[str, Collection[str]] = {}


@dataclass(frozen=True)
class Shape:
    dim: Sequence[int] = ()


def layer(*types: str, reads: Collection[str] = (), ignores: Collection[str] = ()) -> Callable[[Function], Function]:
    """`reads` names the parameter blocks without their "_param"."""

    def register(function: Function) -> Function:
        _functions.update(dict.fromkeys(types, function))
        _blocks.update(dict.fromkeys(types, tuple(f"{name}_param" for name in reads)))
        return _registry(*types, ignores=ignores)(function)

    return register


def supported_ops() -> list[str]:
    return _registry.names()


def check(source: CaffeLayer) -> None:
    """Refuse an unknown layer type or field. This needs no bottoms."""
    _registry.check(source.type, ())
    others = [key for key in source.fields if key not in _blocks[source.type] and key != "phase"]
    known = {"loss_param", "accuracy_param"}.union(*_blocks.values()) if others else set()
    for key in known.intersection(others):
        log.warning("layer %r: Caffe does not read %s in a %s layer, and nor do we", source.name, key, source.type)
    _registry.check(source.type, [*(key for key in others if key not in known), *_parameters(source)])
    if source.type == "BatchNorm" and is_training(source):
        raise UnsupportedError([Problem(f"{source.type}: 'phase: TRAIN' keeps it in training mode")])


def is_training(source: CaffeLayer) -> bool:
    return prototxt.field(source.fields, "phase", Phase) is Phase.TRAIN


def translate(
    source: CaffeLayer, bottoms: Sequence[Value], blobs: Blobs, *, fed: bool = False, carried: list[Any] | None = None
) -> list[Value]:
    """A value for each top."""
    arguments = prototxt.arguments(_parameters(source), _functions[source.type])
    context = {"blobs": blobs, "tops": len(source.tops), "fed": fed, "carried": [] if carried is None else carried}
    result = _registry.translate(source.type, bottoms, arguments, training=is_training(source), **context)
    blobs.check_all_taken()
    values = [result] if isinstance(result, Value) else list(result)
    require(len(values) == len(source.tops), f"it has {len(source.tops)} tops for {len(values)} results")
    return values


def _parameters(source: CaffeLayer) -> prototxt.Block:
    blocks = (prototxt.field(source.fields, name, dict, {}) for name in _blocks[source.type])
    return {key: values for block in blocks for key, values in block.items()}
