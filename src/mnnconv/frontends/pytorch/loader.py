"""The edges of the graph: which tensors become its inputs, its outputs and its state."""

from __future__ import annotations

import logging
from collections.abc import Collection
from typing import Any

import numpy as np

from mnnconv.errors import UnsupportedError, UsageError
from mnnconv.files import PathLike
from mnnconv.frontends import state
from mnnconv.frontends.outline import Outline, Step
from mnnconv.frontends.pytorch.constraints import guarded
from mnnconv.frontends.pytorch.program import OTHER_FLOATS, Program, Ref, names_in
from mnnconv.frontends.pytorch.reader import read
from mnnconv.frontends.pytorch.schedule import Schedule
from mnnconv.frontends.pytorch.translate import Scope, Translator, as_tensor, constant_of
from mnnconv.frontends.selection import Selection
from mnnconv.ir import Const, Graph, Type, Value, named
from mnnconv.ir.types import show

log = logging.getLogger(__name__)


def load(path: PathLike, selection: Selection | None = None) -> Graph:
    program, selection = read(path), selection or Selection()
    of_state = (name for x in program.held for name in (state.next_name(x), state.initial_name(x)))
    selection.check_names({*program.names, *of_state})
    translation = _Translation(program, selection, states=())
    if changed := [name for name in translation.changed if name in program.weights]:
        translation = _Translation(program, selection, states=changed)
    graph = translation.graph()
    Selection(outputs=selection.outputs).check_names(graph.outputs)
    selection.check_shapes_used([x.name for x in graph.inputs])
    if kinds := sorted({program.body.metas[x].dtype for x in program.held} & {*OTHER_FLOATS}):
        log.warning("the model's %s tensors become float32, at its inputs and outputs too", " and ".join(kinds))
    return graph


def outline(path: PathLike, selection: Selection) -> Outline:
    program = read(path)
    chosen = _chosen_outputs(program, selection)
    labels = {tensor: name for name in (*chosen, *selection.inputs) for tensor in names_in(program.tensor_named(name))}
    cut = [tensor for tensor, name in labels.items() if name in selection.inputs]
    steps = [
        Step([node.name], *([labels.get(x, x) for x in names] for names in (node.reads, node.outputs)))
        for node in Schedule(program.body.nodes, cut).needed(labels)
    ]
    inputs = {labels.get(name, name): program.body.metas[name].type.shape for name in (*program.body.inputs, *cut)}
    return Outline(inputs, chosen, steps)


def _chosen_outputs(program: Program, selection: Selection) -> list[str]:
    """Without those of the state, which are always there."""
    return [name for name in selection.outputs or program.outputs if name in program.names]


class _Translation:
    """The program with the weights `states` as further inputs. Which weights it changes shows only as it is read."""

    def __init__(self, program: Program, selection: Selection, states: Collection[str]) -> None:
        self._program, self._selection = program, selection
        self._scope, self._translator = Scope(program.body.metas), Translator()
        self._outputs = {name: program.tensor_named(name) for name in _chosen_outputs(program, selection)}
        lasting = [*program.held, *names_in(program.body.outputs)]
        self._entangled = Schedule(program.body.nodes).entangled(lasting)
        self._cut = {self._cuttable(name): name for name in selection.inputs}
        labels = self._cut | {name: name for name in (*program.body.inputs, *states) if name not in self._cut}
        self._inputs = {name: self._input(name, label) for name, label in labels.items()}
        for name, x in self._inputs.items():
            self._scope.define(name, x)
        for name, array in program.weights.items():
            self._scope.define(name, constant_of(array, name))
        wanted = [*names_in(list(self._outputs.values())), *program.updates.values()]
        nodes = Schedule(program.body.nodes, self._cut).needed([*wanted, *program.held])
        self._translator.run(nodes, self._scope, wanted)
        finals = {name: self._scope.read(Ref(program.updates.get(name, name))) for name in program.held}
        #: The last value of each input or weight that does not keep its first.
        self.changed = {name: y for name, y in finals.items() if y is not self._scope.defined[name]}

    def _cuttable(self, label: str) -> str:
        tensor = self._program.tensor_named(label)
        if not isinstance(tensor, Ref) or tensor.name not in self._scope.metas:
            raise UsageError(f"{label!r} cannot be an input: no layer computes it")
        if tensor.name in self._entangled:
            raise UsageError(
                f"{label!r} cannot be an input: it shares memory with another tensor, and is changed in place"
            )
        return tensor.name

    def _input(self, name: str, label: str) -> Value:
        """Export builds the sizes that are not dynamic into the graph, so those cannot be changed."""
        meta = self._program.body.metas[name]
        if meta.is_complex:
            raise UnsupportedError(f"the input {label!r} is complex; take pairs, and use torch.view_as_complex on them")
        declared = meta.type.shape
        shape = self._selection.shape_of(label, declared) or ()
        if not meta.type.admits(shape):
            raise UsageError(
                f"input {label!r} was exported as {show(declared)}, so it cannot be {show(shape)}; export it at that "
                "shape, or with dynamic_shapes"
            )
        return Value(Type(meta.type.dtype, shape), label)

    def graph(self) -> Graph:
        program, outputs = self._program, {}
        for name, y in self._outputs.items():
            with self._translator.collector.node(name, "output"):
                outputs[name] = self._output(y, final=name in program.outputs)
        self._translator.collector.check()
        if not outputs and not self.changed:
            raise UnsupportedError("the program has no output")
        self._label_values()
        following = {state.next_name(name): as_tensor(y) for name, y in self.changed.items()}
        inputs = self._read_by([*outputs.values(), *following.values()])
        first = next(iter(outputs), None)
        if first is not None:
            with named("constraints"):
                own = {name: x for name, x in inputs.items() if name in program.body.inputs}
                outputs[first] = guarded(outputs[first], program, own)
        return Graph(inputs.values(), outputs | following | self._announced_state())

    def _output(self, y: Any, *, final: bool) -> Value:
        """An inner tensor is taken as it was computed, before any change in place."""
        if not isinstance(y, Ref):
            return Const(np.array(y))
        x = self._scope.read(y) if final or y.name not in self._scope.defined else self._scope.defined[y.name]
        return as_tensor(x).astype(self._scope.metas[y.name].type.dtype)

    def _label_values(self) -> None:
        for name, x in self._scope.defined.items():
            is_tensor = isinstance(x, Value) and self._scope.metas[name].number is None
            if is_tensor and not x.name and name not in self._entangled:
                x.name = name

    def _read_by(self, results: list[Value]) -> dict[str, Value]:
        """The inputs of the graph. A cut keeps those of the model's own that it still needs."""
        if not self._selection.inputs and not self._selection.outputs:
            return self._inputs
        read = {*results, *(x for node in Graph.positional((), results).nodes for x in node.inputs)}
        for name, label in self._cut.items():
            if self._inputs[name] not in read and name not in self._program.body.inputs:
                raise UsageError(f"no output depends on {label!r}")
        return {name: x for name, x in self._inputs.items() if x in read or name in self._cut or name in self.changed}

    def _announced_state(self) -> dict[str, Value]:
        """The outputs that give the first value of each buffer that does not start from zeros."""
        buffers = [name for name in self.changed if name in self._program.weights]
        initial = state.initial_outputs({name: Const(self._program.weights[name]) for name in buffers})
        state.announce(buffers, initial)
        for name in self.changed:
            if name not in buffers:
                log.warning(
                    "the model changes its input %r in place; the output %r is the result", name, state.next_name(name)
                )
        return initial
