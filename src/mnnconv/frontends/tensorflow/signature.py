"""Which tensors of a graph are the model's inputs and outputs, and the types of the inputs."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from mnnconv.errors import InvalidModelError, MnnconvError, Problem, UnsupportedError, UsageError
from mnnconv.frontends.selection import Selection
from mnnconv.frontends.tensorflow.frames import structured
from mnnconv.frontends.tensorflow.graphdef import OUTPUT_NAMES, Model
from mnnconv.frontends.tensorflow.input_types import declared_dtype, declared_shape, guessed_shape
from mnnconv.frontends.tensorflow.messages import dtype_of
from mnnconv.frontends.tensorflow.nodes import CALLS, CONDITIONALS, LOOPS, PLACEHOLDERS, Function, Node, Ref
from mnnconv.frontends.tensorflow.reachability import parameters_read
from mnnconv.frontends.tensorflow.scope import Failure, Scope
from mnnconv.frontends.tensorflow.table import translates
from mnnconv.ir import Const, Dims, Type, Value

log = logging.getLogger(__name__)

# What a training pipeline leaves in place of a placeholder.
_FEEDS = frozenset({"IteratorGetNext", "IteratorGetNextSync", "QueueDequeueV2", "QueueDequeueManyV2"})
# Nodes that run for their effect, and so are never a model's outputs.
_EFFECTS = re.compile(
    r"Const|Placeholder.*|NoOp|Assert|PrintV2|Switch|Enter|NextIteration|LoopCond|Save.*|Restore.*|.*Summary.*"
    r"|Assign.*|(Resource)?Apply.*|.*Initiali[sz].*|MakeIterator|.*CloseV\d|Queue(Enqueue|Size).*|MergeV2Checkpoints"
)
# The usual names of inputs that only set the mode, with their types and their values at inference.
_MODES = (
    ("bool", r"train|phase", np.False_),
    ("float", r"keep_?prob", np.float32(1)),
    ("float", r"drop(out)?_?rate", np.float32(0)),
)


def inference_value(name: str, dtype: str) -> np.generic | None:
    """What a scalar input is at inference, if its name says that it only sets the mode."""
    matches = (value for kind, pattern, value in _MODES if kind == dtype and re.search(pattern, name, re.IGNORECASE))
    return next(matches, None)


class Signature:
    """A model's tensors by the names that the converted model gives them, for one selection."""

    def __init__(self, model: Model, selection: Selection) -> None:
        self.model = model
        self._selection = selection
        #: The inputs among `arguments` that are taken for scalars, but may only have left their shapes unsaid.
        self.doubtful_scalars: list[str] = []
        self._shapes = {model.ref(name): name for name in selection.shapes}
        self._named = {model.ref(name): name for name in selection.inputs}
        self.outputs = {name: self._output(name) for name in selection.outputs} or model.outputs or self._sinks()

    def _output(self, name: str) -> Ref:
        ref = self.model.ref(name)
        node = self.model.nodes[ref.node]
        if node.op in translates and node.op not in OUTPUT_NAMES and ref not in _outputs_of(node):
            raise UsageError(f"the model has no tensor {name!r}: node {node.name!r} has fewer outputs")
        return ref

    @cached_property
    def inputs(self) -> dict[Ref, str]:
        """Those that were named, then whichever other placeholders the outputs need."""
        model = self.model
        own = {ref: name for name, ref in model.inputs.items()}
        whole = own if not self._selection.inputs and not self._selection.outputs else {}
        offered = {**{ref: str(ref) for ref in self._offered() if ref not in own}, **own, **self._named}
        order = list(dict.fromkeys([*self._named, *own, *offered]))
        function = structured(Function(model.nodes, order, list(self.outputs.values())))
        needed = parameters_read(function, range(len(self.outputs)))
        return {ref: offered[ref] for i, ref in enumerate(order) if i in needed or ref in self._named or ref in whole}

    def _offered(self) -> Iterator[Ref]:
        """A placeholder with a default counts if it was given a shape, or if there is no other kind."""
        nodes = self.model.nodes.values()
        any_required = self._named or any(node.op in PLACEHOLDERS or node.op in _FEEDS for node in nodes)
        for node in nodes:
            if node.op in PLACEHOLDERS or node.op in _FEEDS:
                yield from (Ref(node.name, i) for i in range(max(len(node.attributes.get(_types_key(node), ())), 1)))
            elif node.op == "PlaceholderWithDefault":
                ref = Ref(node.name)
                if ref in self._shapes or (not any_required and declared_shape(node, 0) != ()):
                    yield ref

    @cached_property
    def _readers(self) -> dict[str, list[Node]]:
        readers = defaultdict(list)
        for node in self.model.nodes.values():
            for source in dict.fromkeys(ref.node for ref in node.inputs):
                readers[source].append(node)
        return readers

    def _sinks(self) -> dict[str, Ref]:
        """What nothing reads or waits for, and depends on an input."""
        nodes = self.model.nodes
        awaited = {name for node in nodes.values() for name in node.controls}
        sinks = [
            node
            for name, node in nodes.items()
            if not (self._readers.get(name) or name in awaited or _EFFECTS.fullmatch(node.op) or self._is_pivot(node))
        ]
        fed = self._downstream([ref.node for ref in self._named or self._offered()])
        sinks = [node for node in sinks if node.name in fed] or sinks
        sinks = [node for node in sinks if not self._leaves_a_loop(node)] or sinks
        if not sinks:
            raise InvalidModelError("the graph computes nothing: it has no node that could be an output")
        return {str(ref): ref for node in sinks for ref in _outputs_of(node)}

    def _is_pivot(self, node: Node) -> bool:
        """TF 1 gives each branch and each loop variable an Identity of a Switch, whether or not anything reads it."""
        source = self.model.nodes[node.inputs[0].node] if node.op == "Identity" and node.inputs else None
        return source is not None and (source.op == "Switch" or node.name.endswith("/pred_id"))

    def _leaves_a_loop(self, node: Node) -> bool:
        """A loop returns all its variables, counters and lists included, whether or not they are of use."""
        source = self.model.nodes[node.inputs[0].node] if node.op == "Identity" and node.inputs else None
        return node.op == "Exit" or bool(source and source.op in LOOPS and node.name.startswith(f"{source.name}/"))

    def _downstream(self, names: list[str]) -> set[str]:
        seen = set(names)
        for name in names:
            fresh = [node.name for node in self._readers.get(name, ()) if node.name not in seen]
            seen.update(fresh)
            names += fresh
        return seen

    def arguments(self) -> dict[Ref, Any]:
        """For each input a new value; or a constant, for a mode that is fixed; or the reason why there is none."""
        for ref, name in self._shapes.items():
            if ref not in self.inputs:
                Selection(shapes={name: ()}).check_shapes_used(list(self.inputs.values()))
        return {ref: self._mode(ref, name) or self._argument(ref, name) for ref, name in self.inputs.items()}

    def _mode(self, ref: Ref, name: str) -> Const | None:
        """A switch between training and inference, if the user has listed the inputs and left it out."""
        node = self.model.nodes[ref.node]
        value = inference_value(name, declared_dtype(node, ref.output))
        if value is None or declared_shape(node, ref.output):
            return None
        if not self._named:
            log.warning("input %r looks like a training switch; list the others with --inputName to fix it", name)
        if not self._named or ref in self._named or ref in self._shapes:
            return None
        log.warning("%r is not among the named inputs, so it is fixed at %s, as for inference", name, value)
        return Const(value)

    def _argument(self, ref: Ref, name: str) -> Value | Failure:
        node = self.model.nodes[ref.node]
        computed = self._computed(ref)
        try:
            dtype = computed.dtype if computed else dtype_of(declared_dtype(node, ref.output))
        except UnsupportedError as error:
            return Failure([Problem(f"{error}; name a later tensor as the input with --inputName", node.name)])
        shape = self._selection.shape_of(
            self._shapes.get(ref, name), computed.shape if computed else self._shape(ref, name)
        )
        if shape is None:
            return Failure([_no_shape(name)])
        return Value(Type(dtype, shape), name)

    def _shape(self, ref: Ref, name: str) -> Dims | None:
        node = self.model.nodes[ref.node]
        shape = declared_shape(node, ref.output)
        # Before version 22, which a frozen graph often does not state, an unknown shape was written as a scalar's.
        doubtful = shape == () and self.model.producer < 22
        if shape is not None and not doubtful:
            return shape
        if ref in self._shapes:
            return None
        guess = guessed_shape(ref, self.model.nodes, self._readers)
        dtype = declared_dtype(node, ref.output)
        if guess is None and doubtful and dtype != "bool" and inference_value(name, dtype) is None:
            self.doubtful_scalars.append(name)
        return shape if guess is None else guess

    def refuse_doubtful_scalars(self) -> None:
        if self.doubtful_scalars:
            raise UnsupportedError(map(_no_shape, self.doubtful_scalars)) from None

    def _computed(self, ref: Ref) -> Type | None:
        """The type of an inner tensor, if the part of the graph before it can be translated."""
        node = self.model.nodes[ref.node]
        if not node.inputs or node.op in (*PLACEHOLDERS, *_FEEDS, "PlaceholderWithDefault"):
            return None
        try:
            before = Signature(self.model, Selection(outputs=[str(ref)]))
            arguments = {source: before._argument(source, name) for source, name in before.inputs.items()}
            function = structured(Function(self.model.nodes, list(arguments), [ref]))
            value = Scope().call(function, list(arguments.values()), [0])[0]
        except MnnconvError:
            return None
        return value.type if isinstance(value, Value) else None


def _no_shape(name: str) -> Problem:
    return Problem(f"the model does not say what shape the input {name!r} has; use --inputShape {name}:SIZES")


def _types_key(node: Node) -> str:
    return "component_types" if node.op.startswith("Queue") else "output_types"


def _outputs_of(node: Node) -> list[Ref]:
    """Every output of a node, except those that serve only gradients."""
    attributes = node.attributes
    if node.op in CALLS | CONDITIONALS | LOOPS:
        count = len(node.functions[-1].results)
    elif node.op in ("IdentityN", "ShapeN"):
        count = len(node.inputs)
    elif node.op.startswith(("FusedBatchNorm", "Merge", "Tensor")):
        count = 1
    elif node.op == "Unique":
        count = 2
    else:
        counts = [attributes[key] for key in ("num_split", "num", "num_partitions") if key in attributes]
        count = counts[0] if counts and counts[0] in range(1 << 16) else len(OUTPUT_NAMES.get(node.op, [""]))
    return [Ref(node.name, output) for output in range(count)]
