"""The edges of the graph: which tensors become its inputs and outputs, and with what types."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from mnnconv.errors import InvalidModelError, MnnconvError, Problem, UnsupportedError, UsageError
from mnnconv.files import PathLike
from mnnconv.frontends.onnx.forks import Fork, only_on_side
from mnnconv.frontends.onnx.model import Body, Declared, Model, Node, read
from mnnconv.frontends.onnx.standard import check_model_opset
from mnnconv.frontends.onnx.tensors import HELD_AS_INT32, code_of, dtype_of, type_name
from mnnconv.frontends.onnx.translate import FAILED, Incomplete, Translator
from mnnconv.frontends.outline import Outline, Step
from mnnconv.frontends.selection import Selection
from mnnconv.ir import F32, Graph, ShapeError, Type, Value, named

log = logging.getLogger(__name__)

_OTHER_RANKS = "these inputs give an output another rank than its declared one; convert for them with --inputShape"


def load(path: PathLike, selection: Selection | None = None) -> Graph:
    model, selection = read(path), selection or Selection()
    graph = model.graph
    check_model_opset(model.opsets.get("", 0))
    selection.check_names({*graph.inputs, *graph.constants, *graph.producers, *(node.name for node in graph.nodes)})
    shapes = {tensor: shape for name, shape in selection.shapes.items() for tensor in _tensors(graph, [name])}
    selection = replace(selection, shapes=shapes)
    outputs = _tensors(graph, selection.outputs) or list(graph.outputs)
    names = _input_names(graph, selection, outputs)
    selection.check_shapes_used(names)
    translator = Translator(model)
    inputs = {name: _input(model, name, selection, translator) for name in names}
    results = _results(translator, graph, inputs, outputs)
    for name, result in zip(outputs, results, strict=False):
        with translator.collector.node(name, "output"):
            _check_output(result, graph.declared.get(name))
    translator.collector.check()
    if model.other_floats:
        kinds = " and ".join(model.other_floats)
        log.warning("the model's %s tensors become float32, at its inputs and outputs too", kinds)
    edges = {name: graph.declared[name].element for name in (*inputs, *outputs) if name in graph.declared}
    if narrow := [repr(name) for name, element in edges.items() if type_name(element) in HELD_AS_INT32]:
        log.warning("MNN lacks the integer types of %s, so those become int32", ", ".join(narrow))
    return Graph(inputs.values(), dict(zip(outputs, results, strict=True)))


def outline(path: PathLike, selection: Selection) -> Outline:
    graph = read(path).graph
    outputs = _tensors(graph, selection.outputs) or list(graph.outputs)
    names = _input_names(graph, selection, outputs)
    inputs = {name: graph.declared[name].shape if name in graph.declared else None for name in names}
    steps = [Step(list(_names(node)), node.reads, node.outputs) for node in graph.schedule(outputs, names)]
    return Outline(inputs, outputs, steps)


def _names(node: Node) -> Iterator[str]:
    yield node.name
    yield from (name for body in node.bodies for inner in body.nodes for name in _names(inner))


def _tensors(graph: Body, names: Sequence[str]) -> list[str]:
    """The name of a node stands for its outputs."""
    by_node = {node.name: node.outputs for node in graph.nodes}
    tensors = {*graph.inputs, *graph.constants, *graph.producers}
    chosen = (tensor for name in names for tensor in ([name] if name in tensors else by_node[name]))
    return list(dict.fromkeys(filter(None, chosen)))


def _input_names(graph: Body, selection: Selection, outputs: Sequence[str]) -> list[str]:
    """The chosen inputs, then those of the model's own that are still needed. An initializer is no input."""
    own = [name for name in graph.inputs if name not in graph.constants]
    if not selection.inputs and not selection.outputs:
        return own
    chosen = _tensors(graph, selection.inputs)
    needed = {*outputs, *(name for node in graph.schedule(outputs, chosen) for name in node.reads)}
    for name in selection.inputs:
        if name not in own and needed.isdisjoint(_tensors(graph, [name])):
            raise UsageError(f"no output depends on {name!r}")
    chosen = [name for name in chosen if name in needed or name in own]
    return [*chosen, *(name for name in own if name in needed and name not in chosen)]


def _input(model: Model, name: str, selection: Selection, translator: Translator) -> Any:
    declared = model.graph.declared.get(name)
    if name not in model.graph.inputs:
        declared = _inferred(model, name) or declared
    declared = declared or Declared("tensor", code_of(F32), None)
    with translator.collector.node(name, "input"):
        if not declared.kind or (declared.kind == "tensor" and not declared.element):
            raise InvalidModelError("it has no type")
        if declared.kind != "tensor":
            raise UnsupportedError(f"an input must be a tensor; this one's kind is {declared.kind}")
        shape = selection.shape_of(name, declared.shape)
        if shape is None:
            raise UnsupportedError(f"the rank of an input is not known; use --inputShape {name}:SIZES")
        x = Value(Type(dtype_of(declared.element), shape), name)
        translator.narrow.declare(x, type_name(declared.element))
        return x
    return FAILED


def _inferred(model: Model, name: str) -> Declared | None:
    """The type of an inner tensor, if the part of the model that computes it can be translated."""
    graph, translator = model.graph, Translator(model)
    with suppress(Incomplete, Fork, MnnconvError):
        own = [name for name in graph.inputs if name not in graph.constants]
        (value,) = translator.translate({x: _input(model, x, Selection(), translator) for x in own}, [name])
        if isinstance(value, Value):
            return Declared("tensor", code_of(np.dtype(translator.narrow.kind(value) or value.dtype)), value.shape)
    return None


def _results(translator: Translator, graph: Body, inputs: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
    try:
        return translator.translate(inputs, outputs)
    except Incomplete:
        return []
    except Fork as fork:
        shapes = [graph.declared[name].shape if name in graph.declared else None for name in outputs]
        results = [] if None in shapes else _arm_with_ranks(fork, [len(shape or ()) for shape in shapes])
        if results:
            log.warning(
                "the rank of the result of node %r depends on the inputs; those that would give the outputs other "
                "ranks than the declared ones are an error",
                fork.node,
            )
        else:
            translator.collector.problems.append(Problem(fork.refusal(), fork.node))
        return results


def _arm_with_ranks(fork: Fork, ranks: Sequence[int]) -> list[Any]:
    """The outputs on the first side that gives them these ranks; none if no side does."""
    for side, arm in enumerate(fork.arms):
        try:
            results = arm()
        except Fork as inner:
            results = _arm_with_ranks(inner, ranks)
        except (Incomplete, ShapeError):
            continue
        if [y.rank if isinstance(y, Value) else None for y in results] == ranks:
            with named(fork.node):
                return only_on_side(results, fork.condition, side, _OTHER_RANKS)
    return []


def _check_output(result: Any, declared: Declared | None) -> None:
    if not isinstance(result, Value):
        raise UnsupportedError("an output must be a tensor, not a sequence or an optional value")
    if declared and declared.element:
        dtype_of(declared.element)
