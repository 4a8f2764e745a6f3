"""Reading a GraphDef, in binary or as text, without TensorFlow."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mnnconv import files
from mnnconv.errors import InvalidModelError, UsageError, suggestion
from mnnconv.frontends.formats import TENSORFLOW
from mnnconv.frontends.tensorflow.frames import structured
from mnnconv.frontends.tensorflow.messages import MESSAGES, array_of, shape_of, type_name
from mnnconv.frontends.tensorflow.nodes import Function, Node, Ref

# Inside a function a tensor is "node:output's name:position". These are the ops with several names, in order.
_LSTM_OUTPUTS = "i cs f o ci co h"
_NORM_OUTPUTS = "y batch_mean batch_variance reserve_space_1 reserve_space_2 reserve_space_3"
_RANGED_OUTPUTS = "output output_min output_max"
OUTPUT_NAMES = {
    op: names.split()
    for ops, names in {
        "BlockLSTM BlockLSTMV2 LSTMBlockCell": _LSTM_OUTPUTS,
        "CombinedNonMaxSuppression": "nmsed_boxes nmsed_scores nmsed_classes valid_detections",
        "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3": _NORM_OUTPUTS,
        "GRUBlockCell": "r u c h",
        "ListDiff": "out idx",
        "Merge": "output value_index",
        "NonMaxSuppressionV4": "selected_indices valid_outputs",
        "NonMaxSuppressionV5": "selected_indices selected_scores valid_outputs",
        "QuantizeV2 QuantizeDownAndShrinkRange QuantizedConcat QuantizedReshape Requantize": _RANGED_OUTPUTS,
        "QuantizedAdd QuantizedMul": "z min_z max_z",
        "QuantizedAvgPool QuantizedConv2D QuantizedMaxPool": "output min_output max_output",
        "QuantizedBatchNormWithGlobalNormalization": "result result_min result_max",
        "QuantizedBiasAdd": "output min_out max_out",
        "QuantizedInstanceNorm": "y y_min y_max",
        "QuantizedMatMul": "out min_out max_out",
        "QuantizedRelu QuantizedRelu6": "activations min_activations max_activations",
        "QuantizedResizeBilinear": "resized_images out_min out_max",
        "RequantizationRange": "output_min output_max",
        "Switch": "output_false output_true",
        "TensorArrayConcatV3": "value lengths",
        "TensorArrayV3": "handle flow",
        "TensorListConcat TensorListConcatV2": "tensor lengths",
        "TensorListPopBack": "output_handle tensor",
        "TopK TopKV2": "values indices",
        "Unique UniqueWithCounts": "y idx count",
    }.items()
    for op in ops.split()
}

# These differ from the plain ops only in passing a variable on by reference.
_PLAIN = {f"Ref{op}": op for op in ("Switch", "Merge", "Enter", "Exit", "NextIteration")}


@dataclass(frozen=True)
class Model:
    """`inputs` and `outputs` are the names of a signature. A bare graph has none."""

    nodes: Mapping[str, Node]
    producer: int
    inputs: Mapping[str, Ref] = field(default_factory=dict)
    outputs: Mapping[str, Ref] = field(default_factory=dict)

    def ref(self, name: str) -> Ref:
        """The tensor that a user means by "node", "node:1" or a name of the signature."""
        ref = self.inputs.get(name) or self.outputs.get(name) or Ref.parse(name)
        if ref.node not in self.nodes:
            known = [*self.inputs, *self.outputs, *self.nodes]
            raise UsageError(f"the model has no tensor {name!r}{suggestion(name, known)}")
        return ref


def is_text(path: Path) -> bool:
    with files.reading(path) as file:
        head = file.read(1 << 16)
    if TENSORFLOW.matches(head):
        return False
    return re.match(r"(\s|#[^\n]*\n)*(node|versions?|library)\s*[:{<]", files.decode_text(head)) is not None


def read(path: Path) -> Model:
    graph = MESSAGES.read_text("GraphDef", path) if is_text(path) else MESSAGES.read_binary("GraphDef", path)
    try:
        return parse(graph)
    except InvalidModelError as error:
        raise InvalidModelError(f"{path} is damaged or cut short: {error}") from None


def parse(graph: Any) -> Model:
    if not graph.node:
        raise InvalidModelError("it holds no nodes")
    return Model(_Library(graph.library).nodes(graph.node, Ref.parse), graph.versions.producer)


class _Library:
    """The functions of a file, each read when a node first asks for it."""

    def __init__(self, library: Any) -> None:
        self._definitions = {function.signature.name: function for function in library.function}
        self._functions: dict[str, Function] = {}

    def nodes(self, definitions: Iterable[Any], ref: Callable[[str], Ref], given: Collection[str] = ()) -> dict:
        nodes: dict[str, Node] = {}
        for definition in definitions:
            name, op = definition.name, _PLAIN.get(definition.op, definition.op)
            if name in nodes or not name or not op:
                raise InvalidModelError(f"two nodes are named {name!r}" if name and op else "a node has no name or op")
            inputs = [ref(text) for text in definition.input if not text.startswith("^")]
            controls = [text[1:] for text in definition.input if text.startswith("^")]
            if op in self._definitions:
                nodes[name] = Node(name, "PartitionedCall", inputs, _Attributes(_naming(op), self), controls)
            else:
                nodes[name] = Node(name, op, inputs, _Attributes(definition.attr, self), controls)
        for node in nodes.values():
            for source, _ in node.inputs:
                if source not in nodes and source not in given:
                    raise InvalidModelError(f"node {node.name!r} reads {source!r}, which is not in the graph")
        return nodes

    def function(self, name: str) -> Function:
        if name not in self._definitions:
            raise InvalidModelError(f"the function {name!r} is not in the file, which may be cut short")
        if name not in self._functions:
            self._functions[name] = self._read(self._definitions[name])
        return self._functions[name]

    def _read(self, definition: Any) -> Function:
        ops = {node.name: node.op for node in definition.node_def}

        def ref(text: str) -> Ref:
            if text.count(":") != 2:
                return _parameter(text)
            node, output, position = text.split(":")
            names = self._output_names(ops.get(node, ""))
            return Ref(node, Ref.parse(f"_:{position}").output + (names.index(output) if output in names else 0))

        parameters = [_parameter(argument.name) for argument in definition.signature.input_arg]
        given = {parameter.node for parameter in parameters}
        nodes = self.nodes(definition.node_def, ref, given)
        results = [ref(definition.ret.get(argument.name, "")) for argument in definition.signature.output_arg]
        if not all(result.node in nodes or result.node in given for result in results):
            raise InvalidModelError(f"the function {definition.signature.name!r} returns a tensor that it lacks")
        return structured(Function(nodes, parameters, results))

    def _output_names(self, op: str) -> list[str]:
        if op in self._definitions:
            return [argument.name for argument in self._definitions[op].signature.output_arg]
        return OUTPUT_NAMES.get(op, [])


def _parameter(name: str) -> Ref:
    """A function may have a parameter and a node of one name."""
    return Ref(f"({name})")


def _naming(function: str) -> dict[str, Any]:
    """The attributes of a call. In TF 1 the function's name stands where an op's would."""
    return {"f": MESSAGES["AttrValue"](func={"name": function})}


class _Attributes(Mapping[str, Any]):
    """Attributes as Python values, each decoded on first use, so that an unused tensor costs nothing.

    Those that start with "_" are hints to TensorFlow's runtime: they can be looked up, but are not listed.
    """

    __slots__ = ("_decoded", "_library", "_messages")

    def __init__(self, messages: Mapping[str, Any], library: _Library) -> None:
        self._messages = messages
        self._library = library
        self._decoded: dict[str, Any] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(key for key in self._messages if not key.startswith("_")))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, key: object) -> bool:
        return key in self._messages

    def __getitem__(self, key: str) -> Any:
        if key not in self._messages:  # a protobuf map would insert it
            raise KeyError(key)
        if key not in self._decoded:
            kind = self._messages[key].WhichOneof("value") or "list"
            self._decoded[key] = self._decode(kind, getattr(self._messages[key], kind))
        return self._decoded[key]

    def _decode(self, kind: str, value: Any) -> Any:
        match kind:
            case "list":
                return tuple(self._decode(field.name, item) for field, items in value.ListFields() for item in items)
            case "s":
                return value.decode(errors="replace")
            case "type":
                return type_name(value)
            case "shape":
                return shape_of(value)
            case "tensor":
                return array_of(value)
            case "func":
                return self._library.function(value.name)
        return value
