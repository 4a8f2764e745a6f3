"""ONNX models in onnxruntime, with its graph optimisation off so that each node means what the standard says."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import numpy_helper

from mnnconv.frontends.onnx.pinning import pin
from mnnconv.frontends.onnx.tensors import HELD_AS_INT32
from mnnconv.frontends.selection import Selection
from mnnconv.frontends.subgraph import OUTPUT, Cut

_FIRST_FREE_INITIALIZERS = 4  # before this IR version, every initializer had to be an input as well


def run(
    path: Path,
    inputs: Mapping[str, np.ndarray],
    outputs: Sequence[str],
    selection: Selection,
    optimisation: str = "ORT_DISABLE_ALL",
) -> dict[str, np.ndarray]:
    """An output that the model does not have is left out of the result."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    feeds = _declare_inputs(model.graph, inputs)
    names = _cut(model.graph, feeds, outputs)
    pin(model)
    model.ir_version = min(max(model.ir_version, _FIRST_FREE_INITIALIZERS), 10)  # onnxruntime lags the format
    results = _session(model, path.parent, optimisation).run(names, feeds) if names else []
    arrays = dict(zip(names, map(np.asarray, results), strict=True))
    return {name: y.astype(np.int32) if y.dtype.name in HELD_AS_INT32 else y for name, y in arrays.items()}


def extract(path: Path, cut: Cut) -> Path:
    model = onnx.load(path, format="protobuf", load_external_data=False)
    graph = model.graph
    declared = {x.name: x.type.tensor_type.elem_type for x in (*graph.value_info, *graph.input)}
    _cut(graph, cut.inputs, [cut.output])
    read = {name for node in graph.node for name in _reads(node)}
    piece = onnx.GraphProto(name="piece", output=[onnx.ValueInfoProto(name=OUTPUT)])
    for name, x in cut.inputs.items():
        if name in read:
            kind = declared.get(name) or onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
            piece.input.append(onnx.helper.make_tensor_value_info(cut.renamed[name], kind, x.sizes))
            piece.node.append(onnx.helper.make_node("Identity", [cut.renamed[name]], [name]))
    piece.node.extend([*graph.node, onnx.helper.make_node("Identity", [cut.output], [OUTPUT])])
    piece.initializer.extend(tensor for tensor in graph.initializer if tensor.name in read)
    piece.sparse_initializer.extend(tensor for tensor in graph.sparse_initializer if tensor.values.name in read)
    version = max(model.ir_version, _FIRST_FREE_INITIALIZERS)
    small = onnx.ModelProto(ir_version=version, opset_import=model.opset_import, graph=piece, functions=model.functions)
    for tensor in _tensors(small):
        tensor.CopyFrom(
            numpy_helper.from_array(cut.weights(numpy_helper.to_array(tensor, str(path.parent))), tensor.name)
        )
    return cut.save(".onnx", onnx.shape_inference.infer_shapes(small).SerializeToString())


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """At any depth: in initializers, attributes, subgraphs and functions."""
    for field, value in message.ListFields():
        if not field.message_type:
            continue
        for inner in [value] if isinstance(value, Message) else value:
            yield from [inner] if isinstance(inner, onnx.TensorProto) else _tensors(inner)


def _declare_inputs(graph: onnx.GraphProto, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Make `inputs` the graph's inputs, at their own shapes, and give them the dtypes that the model declares."""
    declared = {x.name: x.type.tensor_type.elem_type for x in (*graph.value_info, *graph.input)}
    feeds = {
        name: array.astype(onnx.helper.tensor_dtype_to_np_dtype(declared[name])) if declared.get(name) else array
        for name, array in inputs.items()
    }
    del graph.input[:], graph.value_info[:]
    for name, array in feeds.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, kind, array.shape))
    return feeds


def _cut(graph: onnx.GraphProto, inputs: Collection[str], outputs: Sequence[str]) -> list[str]:
    """Keep the nodes between `inputs` and those of `outputs` that exist, and return the latter."""
    producers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    known = {*producers, *inputs, *(tensor.name for tensor in graph.initializer)}
    names = [name for name in outputs if name in known]
    kept: set[int] = set()
    pending = list(names)
    while pending:
        name = pending.pop()
        if name in producers and name not in inputs and producers[name] not in kept:
            kept.add(producers[name])
            pending += _reads(graph.node[producers[name]])
    for index in reversed(range(len(graph.node))):
        if index not in kept:
            del graph.node[index]
    for node in graph.node:
        node.output[:] = [f"{name}/replaced" if name in inputs else name for name in node.output]
    read = {*names, *(name for node in graph.node for name in _reads(node))}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in inputs or graph.initializer[index].name not in read:
            del graph.initializer[index]
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return names


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        yield from (y.name for y in attribute.g.output)
        for inner in attribute.g.node:
            yield from _reads(inner)


def _session(model: onnx.ModelProto, folder: Path, optimisation: str) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, optimisation)
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder.resolve()))
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
