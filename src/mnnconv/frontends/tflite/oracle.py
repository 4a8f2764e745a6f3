"""TFLite models, run by LiteRT."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from flatbuffers import flexbuffers

from mnnconv.files import read_bytes
from mnnconv.frontends.oracles import require
from mnnconv.frontends.selection import Selection
from mnnconv.frontends.state import next_name
from mnnconv.frontends.subgraph import OUTPUT, Cut
from mnnconv.frontends.tflite.model import Subgraph, TFLiteTensor
from mnnconv.frontends.tflite.reader import read

_WEIGHTS = {"FLOAT32": np.float32, "FLOAT16": np.float16, "INT8": np.int8, "UINT8": np.uint8}
_CALLS = ("IF", "STABLEHLO_COMPOSITE", "WHILE")


def run(
    path: Path, inputs: Mapping[str, np.ndarray], outputs: Sequence[str], selection: Selection, kernels: str = "AUTO"
) -> dict[str, np.ndarray]:
    """Each call starts from a fresh interpreter, so a recurrent state that is not fed starts from zeros."""
    litert = require("ai_edge_litert.interpreter", "tflite")
    graph = read(path).subgraphs[0]
    fed = {graph.indices[name]: array for name, array in inputs.items() if name not in graph.states}
    states = {name: index for name, index in graph.states.items() if name in inputs}
    wanted = {name: graph.indices[name] for name in outputs if name in graph.indices}
    detections = [op for op in graph.operators if op.kind == "TFLite_Detection_PostProcess"]
    detections = [op for op in detections if not set(op.outputs).isdisjoint(wanted.values())]
    taken = list(dict.fromkeys([*wanted.values(), *(index for op in detections for index in op.outputs)]))

    resolver = litert.OpResolverType[kernels]
    if set(fed) == set(graph.inputs) and set(taken) <= set(graph.outputs):
        interpreter = litert.Interpreter(model_path=str(path), experimental_op_resolver_type=resolver)
    else:
        content = _packed(_cut(path, graph, list(fed), [*taken, *states.values()]))
        interpreter = litert.Interpreter(model_content=content, experimental_op_resolver_type=resolver)
    dtypes = {detail["index"]: detail["dtype"] for detail in interpreter.get_input_details()}
    for index, array in fed.items():
        if array.shape != graph.tensors[index].shape:
            interpreter.resize_tensor_input(index, np.array(array.shape, np.int32))
    interpreter.allocate_tensors()
    for index, array in fed.items():
        interpreter.set_tensor(index, np.asarray(array, dtypes[index], order="C"))
    for name, index in states.items():
        _set_state(interpreter, index, graph.tensors[index], inputs[name])
    interpreter.invoke()

    results = {index: _fetch(interpreter, index) for index in taken}
    for op in detections:
        _clear_unused_rows([results[index] for index in op.outputs], flexbuffers.Loads(op.custom))
    following = {next_name(name): _state(interpreter, index, graph.tensors[index]) for name, index in states.items()}
    return {name: results[index] for name, index in wanted.items()} | following


def _set_state(interpreter: Any, index: int, tensor: TFLiteTensor, reals: np.ndarray) -> None:
    held = interpreter.get_tensor(index)
    if grid := tensor.quantization:
        limits = np.iinfo(held.dtype)
        reals = np.clip(np.rint(reals / grid.scale) + grid.zero, limits.min, limits.max)
    interpreter.set_tensor(index, reals.astype(held.dtype).reshape(held.shape))


def _state(interpreter: Any, index: int, tensor: TFLiteTensor) -> np.ndarray:
    """As real numbers, with a row for each sequence of the batch."""
    held = interpreter.get_tensor(index).astype(np.float32)
    grid = tensor.quantization
    reals = (held - grid.zero.astype(np.float32)) * grid.scale if grid else held
    return reals.reshape(-1, reals.shape[-1])


def extract(path: Path, cut: Cut) -> Path:
    subgraphs = read(path).subgraphs
    graph = subgraphs[0]
    output = graph.indices[cut.output]
    positions, needed = graph.between({graph.indices[name] for name in cut.inputs}, [output])
    inputs = {index: name for name in cut.inputs if (index := graph.indices[name]) in needed}
    model = _cut(path, graph, list(inputs), [output])
    main = model.subgraphs[0]
    for index, name in inputs.items():
        tensor = main.tensors[index]
        tensor.name, tensor.shape, tensor.shapeSignature = cut.renamed[name], list(cut.inputs[name].sizes), None
    main.tensors[output].name = OUTPUT
    if len(main.operators) == len(positions) and all(graph.operators[i].kind not in _CALLS for i in positions):
        del model.subgraphs[1:]
    needed |= {index for i in positions for index in graph.operators[i].outputs}
    needed |= {index for i in needed if (blocks := graph.tensors[i].blocks) for index in (blocks.scales, blocks.zeros)}
    for index in set(range(len(graph.tensors))) - needed:
        main.tensors[index] = type(main.tensors[index])()  # emptied, so that the others keep their numbers
    _keep_used_buffers(model, subgraphs, cut)
    return cut.save(".tflite", _packed(model))


def _keep_used_buffers(model: Any, subgraphs: Sequence[Subgraph], cut: Cut) -> None:
    buffers, model.buffers = model.buffers, [type(model.buffers[0])()]
    model.metadata = model.metadataBuffer = None
    for tables, subgraph in zip(model.subgraphs, subgraphs, strict=False):
        for index, table in enumerate(tables.tensors):
            buffer, table.buffer = copy.copy(buffers[table.buffer]), 0
            if buffer.data is not None and len(buffer.data):
                if dtype := _WEIGHTS.get(subgraph.tensors[index].type):
                    buffer.data = cut.weights(np.frombuffer(bytes(buffer.data), dtype)).view(np.uint8)
                table.buffer = len(model.buffers)
                model.buffers.append(buffer)


def _fetch(interpreter: Any, index: int) -> np.ndarray:
    try:
        array = np.asarray(interpreter.get_tensor(index))
    except ValueError:  # which is also what a tensor without elements gives
        detail = next(detail for detail in interpreter.get_output_details() if detail["index"] == index)
        if 0 not in detail["shape"]:
            raise
        array = np.zeros(detail["shape"], detail["dtype"])
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def _clear_unused_rows(results: Sequence[np.ndarray], options: Mapping[str, Any]) -> None:
    """LiteRT leaves whatever was in memory after the last detection."""
    *tables, count = results
    per_box = 1 if options.get("use_regular_nms") else int(options.get("max_classes_per_detection", 1))
    for rows in tables:
        rows[:, int(count[0]) * per_box :] = 0


def _cut(path: Path, graph: Subgraph, inputs: list[int], outputs: list[int]) -> Any:
    """The file's tables with other inputs and outputs, and only the operators between them."""
    schema = require("ai_edge_litert.schema_py_generated", "tflite")
    data = read_bytes(path)
    model = schema.ModelT.InitFromPackedBuf(data, 0)
    for buffer in model.buffers:
        if buffer.offset > 1:
            buffer.data, buffer.offset, buffer.size = np.frombuffer(data, np.uint8, buffer.size, buffer.offset), 0, 0
    main, positions = model.subgraphs[0], set(graph.between(inputs, outputs)[0])
    main.operators = [
        op for i, op in enumerate(main.operators) if i in positions or graph.operators[i].kind == "CALL_ONCE"
    ]
    main.inputs, main.outputs, model.signatureDefs = inputs, outputs, None
    for index in inputs:
        main.tensors[index].buffer = 0
    for op in main.operators:
        op.outputs = [_spare(main, index) if index in inputs else index for index in op.outputs]
    return model


def _packed(model: Any) -> bytes:
    builder = flatbuffers.Builder(sum(len(b.data) for b in model.buffers if b.data is not None) + (1 << 16))
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _spare(graph: Any, index: int) -> int:
    """A new tensor like another, to take a result that must not overwrite what is fed."""
    graph.tensors.append(copy.copy(graph.tensors[index]))
    return len(graph.tensors) - 1
