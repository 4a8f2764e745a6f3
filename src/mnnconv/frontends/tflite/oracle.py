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
from mnnconv.frontends.state import initial_name, next_name
from mnnconv.frontends.subgraph import OUTPUT, Cut
from mnnconv.frontends.tflite.editing import RANDOM_OPS, Editor
from mnnconv.frontends.tflite.model import Model, Subgraph, TFLiteTensor
from mnnconv.frontends.tflite.reader import read
from mnnconv.frontends.tflite.variables import Variables

_WEIGHTS = {"FLOAT32": np.float32, "FLOAT16": np.float16, "INT8": np.int8, "UINT8": np.uint8}
_CALLS = ("IF", "STABLEHLO_COMPOSITE", "WHILE")


def run(
    path: Path, inputs: Mapping[str, np.ndarray], outputs: Sequence[str], selection: Selection, kernels: str = "AUTO"
) -> dict[str, np.ndarray]:
    """Each call starts from a fresh interpreter, so a state that is not fed has its initial value."""
    litert = require("ai_edge_litert.interpreter", "tflite")
    model = read(path).with_signature(selection.signature)
    graph, resources = model.subgraphs[0], Variables(model)
    states = {name: index for name, index in graph.states.items() if name in inputs}
    variables = {name: array for name, array in inputs.items() if name in resources.names}
    fed = {graph.indices[name]: array for name, array in inputs.items() if name not in states.keys() | variables.keys()}
    wanted = {name: graph.indices[name] for name in outputs if name in graph.indices}
    detections = [op for op in graph.operators if op.kind == "TFLite_Detection_PostProcess"]
    detections = [op for op in detections if not set(op.outputs).isdisjoint(wanted.values())]
    taken = list(dict.fromkeys([*wanted.values(), *(index for op in detections for index in op.outputs)]))

    resolver = litert.OpResolverType[kernels]
    draws = any(op.kind in RANDOM_OPS for subgraph in model.subgraphs for op in subgraph.operators)
    is_whole = set(fed) == set(graph.inputs) and set(taken) <= set(graph.outputs) and selection.signature is None
    held = {next_name(name): (index, graph.tensors[index]) for name, index in states.items()}
    if is_whole and not (draws or variables):
        interpreter = litert.Interpreter(model_path=str(path), experimental_op_resolver_type=resolver)
    else:
        tables = _cut(path, model, selection, list(fed), [*taken, *states.values()], pinned=True)
        held |= _expose_variables(tables, resources, variables, fed)
        interpreter = litert.Interpreter(model_content=_packed(tables), experimental_op_resolver_type=resolver)
    for detail in interpreter.get_input_details():
        if (shape := fed[detail["index"]].shape) != tuple(detail["shape"]):
            interpreter.resize_tensor_input(detail["index"], np.array(shape, np.int32))
    interpreter.allocate_tensors()
    for detail in interpreter.get_input_details():
        interpreter.set_tensor(detail["index"], np.asarray(fed[detail["index"]], detail["dtype"], order="C"))
    for name, index in states.items():
        before = interpreter.get_tensor(index)
        interpreter.set_tensor(index, _stored(graph.tensors[index], inputs[name]).reshape(before.shape))
    interpreter.invoke()

    results = {index: _fetch(interpreter, index) for index in taken}
    for op in detections:
        _clear_unused_rows([results[index] for index in op.outputs], flexbuffers.Loads(op.custom))
    following = {name: _real(tensor, _fetch(interpreter, index)) for name, (index, tensor) in held.items()}
    for name in map(next_name, states):  # with a row for each sequence of the batch
        following[name] = following[name].reshape(-1, following[name].shape[-1])
    return {name: results[index] for name, index in wanted.items()} | following


def _expose_variables(
    tables: Any, resources: Variables, given: Mapping[str, np.ndarray], fed: dict[int, np.ndarray]
) -> dict[str, tuple[int, TFLiteTensor]]:
    """Assign the variables from new inputs, which join `fed`. The new outputs give their initial and next values."""
    main = tables.subgraphs[0]
    editor, held = Editor(_schema(), tables, main), {}
    contents = {name: tensor for name in given if (tensor := resources.contents(resources.names[name]))}
    keys = {name: resources.keys[resources.names[name]] for name in contents}
    for name, tensor in contents.items():
        if resources.names[name] in resources.initialized:
            held[initial_name(name)] = editor.read(keys[name], tensor), tensor
        fed[editor.assign(keys[name], tensor, given[name].shape)] = _stored(tensor, given[name])
    once = _schema().BuiltinOptions.CallOnceOptions
    start = max((i + 1 for i, op in enumerate(main.operators) if op.builtinOptionsType == once), default=0)
    main.operators[start:start] = editor.take()
    held |= {next_name(name): (editor.read(keys[name], tensor), tensor) for name, tensor in contents.items()}
    main.operators += editor.take()
    main.inputs, main.outputs = list(fed), [*main.outputs, *(index for index, _ in held.values())]
    return held


def _stored(tensor: TFLiteTensor, reals: np.ndarray) -> np.ndarray:
    dtype = np.dtype(tensor.type.lower())
    if grid := tensor.quantization:
        reals = np.clip(np.rint(reals / grid.scale) + grid.zero, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return reals.astype(dtype)


def _real(tensor: TFLiteTensor, stored: np.ndarray) -> np.ndarray:
    grid = tensor.quantization
    return (stored.astype(np.float32) - grid.zero.astype(np.float32)) * grid.scale if grid else stored


def extract(path: Path, cut: Cut) -> Path:
    whole = read(path).with_signature(cut.selection.signature)
    subgraphs, graph = whole.subgraphs, whole.subgraphs[0]
    output = graph.indices[cut.output]
    positions, needed = graph.between({graph.indices[name] for name in cut.inputs}, [output])
    inputs = {index: name for name in cut.inputs if (index := graph.indices[name]) in needed}
    model = _cut(path, whole, cut.selection, list(inputs), [output])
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
    if array.dtype.kind == "f":
        return array.astype(np.float32)
    return array.astype(np.int32) if array.itemsize == 2 else array


def _clear_unused_rows(results: Sequence[np.ndarray], options: Mapping[str, Any]) -> None:
    """LiteRT leaves whatever was in memory after the last detection."""
    *tables, count = results
    per_box = 1 if options.get("use_regular_nms") else int(options.get("max_classes_per_detection", 1))
    for rows in tables:
        rows[:, int(count[0]) * per_box :] = 0


def _schema() -> Any:
    return require("ai_edge_litert.schema_py_generated", "tflite")


def _cut(
    path: Path, model: Model, selection: Selection, inputs: list[int], outputs: list[int], *, pinned: bool = False
) -> Any:
    """The file's tables with other inputs and outputs, and only the operators between them."""
    data = read_bytes(path)
    tables = _schema().ModelT.InitFromPackedBuf(data, 0)
    for buffer in tables.buffers:
        if buffer.offset > 1:
            buffer.data, buffer.offset, buffer.size = np.frombuffer(data, np.uint8, buffer.size, buffer.offset), 0, 0
    for signature in tables.signatureDefs or ():
        if signature.signatureKey.decode("utf-8", "replace") == selection.signature:
            tables.subgraphs[0] = copy.deepcopy(tables.subgraphs[signature.subgraphIndex])
    needed = set(Variables(model).needed(0, inputs, outputs))
    for number, (table, graph) in enumerate(zip(tables.subgraphs, model.subgraphs, strict=False)):
        editor, operators = Editor(_schema(), tables, table), []
        for position, (op, read_op) in enumerate(zip(table.operators or (), graph.operators, strict=True)):
            if number == 0:
                if position not in needed and read_op.kind != "CALL_ONCE":
                    continue
                op.outputs = [editor.spare(index) if index in inputs else index for index in read_op.outputs]
            if pinned and read_op.kind in RANDOM_OPS:
                editor.pin(read_op.kind, op)
            operators += editor.take() or [op]
        table.operators = operators
    main = tables.subgraphs[0]
    main.inputs, main.outputs, tables.signatureDefs = inputs, outputs, None
    for index in inputs:
        main.tensors[index].buffer = 0
    return tables


def _packed(model: Any) -> bytes:
    builder = flatbuffers.Builder(sum(len(b.data) for b in model.buffers if b.data is not None) + (1 << 16))
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())
