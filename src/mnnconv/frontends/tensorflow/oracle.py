"""Runs a frozen graph, a SavedModel or a Keras model in TensorFlow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mnnconv import files
from mnnconv.frontends.oracles import require
from mnnconv.frontends.selection import Selection
from mnnconv.frontends.subgraph import OUTPUT, Cut
from mnnconv.frontends.tensorflow import graphdef, saved
from mnnconv.frontends.tensorflow.nodes import Ref
from mnnconv.frontends.tensorflow.pinning import pin, random_nodes
from mnnconv.frontends.tensorflow.signature import inference_value


def run(
    path: Path, inputs: Mapping[str, np.ndarray], outputs: Sequence[str], selection: Selection
) -> dict[str, np.ndarray]:
    tf = require("tensorflow", "tensorflow")
    if not saved.needs_tensorflow(path):
        return _run_graph(tf, _read_graph(tf, path), {}, inputs, outputs)
    served = saved.serve(path, selection.signature)
    # The model itself, unless inner tensors are named or its noise must be pinned.
    if isinstance(served, saved.Served) and set(inputs) == set(served.specs) and not random_nodes(served.definition):
        results = served.call({name: tf.cast(inputs[name], spec.dtype) for name, spec in served.specs.items()})
        if set(outputs) <= set(results):
            return {name: _array(results[name]) for name in outputs}
    graph, own_inputs, own_outputs = served.freeze()
    return _run_graph(tf, graph, own_outputs | own_inputs, inputs, outputs)


def extract(path: Path, cut: Cut) -> Path:
    """The piece is a frozen graph, whatever the model is."""
    tf = require("tensorflow", "tensorflow")
    served = saved.serve(path, cut.selection.signature) if saved.needs_tensorflow(path) else None
    whole, *ends = served.freeze() if served else (_read_graph(tf, path), {}, {})
    refs = {name: (ends[1] | ends[0]).get(name) or Ref.parse(name) for name in (*cut.inputs, cut.output)}
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(whole, name="")
        tensors = {name: graph.get_tensor_by_name(f"{ref.node}:{ref.output}") for name, ref in refs.items()}
        for name, x in cut.inputs.items():
            tf.compat.v1.placeholder(tensors[name].dtype, x.sizes, cut.renamed[name])
        tf.identity(tensors[cut.output], OUTPUT)
        replaced = {Ref.parse(name): tf.constant(value).op.name for name, value in _modes(graph).items()}
    replaced |= {refs[old]: new for old, new in cut.renamed.items()}
    whole = graph.as_graph_def()
    piece = tf.compat.v1.GraphDef(versions=whole.versions, node=_leading_to(OUTPUT, whole, replaced))
    if any(value.HasField("func") or value.list.func for node in piece.node for value in node.attr.values()):
        piece.library.CopyFrom(whole.library)
    for node in (*piece.node, *(node for function in piece.library.function for node in function.node_def)):
        if node.op == "Const" and cut.random_weights:
            tensor = node.attr["value"].tensor
            tensor.CopyFrom(tf.make_tensor_proto(cut.weights(_array_of(tf, tensor)), tf.as_dtype(tensor.dtype)))
    return cut.save(".pb", piece.SerializeToString())


def _leading_to(name: str, graph: Any, replaced: Mapping[Ref, str]) -> list[Any]:
    """Of the control edges, only those that tie a node to its TF 1 loop or conditional are kept."""
    nodes = {node.name: node for node in graph.node}
    forks = {node.name for node in graph.node if node.op in ("Switch", "Merge")}
    pivots = forks | {
        node.name for node in graph.node if node.op == "Identity" and Ref.parse(node.input[0]).node in forks
    }
    kept = [nodes.pop(name)]
    for node in kept:
        edges = [text for text in node.input if not text.startswith("^") or text[1:] in pivots]
        node.input[:] = [replaced.get(Ref.parse(text), text) for text in edges]
        names = [Ref.parse(text.removeprefix("^")).node for text in node.input]
        kept += [nodes.pop(name) for name in names if name in nodes]
    return kept[::-1]


def _array_of(tf: Any, tensor: Any) -> np.ndarray:
    array = tf.make_ndarray(tensor)
    return _array(array) if array.dtype.names else array


def _read_graph(tf: Any, path: Path) -> Any:
    if not graphdef.is_text(path):
        return tf.compat.v1.GraphDef.FromString(files.read_bytes(path))
    from google.protobuf import text_format

    return text_format.Merge(files.read_text(path), tf.compat.v1.GraphDef(), allow_unknown_field=True)


def _run_graph(
    tf: Any, definition: Any, aliases: Mapping[str, Ref], inputs: Mapping[str, np.ndarray], outputs: Sequence[str]
) -> dict[str, np.ndarray]:
    refs = {name: aliases.get(name) or Ref.parse(name) for name in (*inputs, *outputs)}
    for node in definition.node:
        node.device = ""
        if node.op == "QuantizeV2" and "mode" in node.attr and node.attr["mode"].s == b"MIN_FIRST":
            # This mode ignores the flag, which keeps oneDNN from replacing the kernel by one that is half a step off.
            node.attr["narrow_range"].b = True
        for hint in ("_class", "_output_shapes"):
            node.attr.pop(hint, None)
        if node.op == "Placeholder" and any(ref.node == node.name for name, ref in refs.items() if name in inputs):
            node.attr.pop("shape", None)  # the user may have chosen another
    pin(tf, definition)
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(definition, name="")
    tensors = {tensor.name: tensor for op in graph.get_operations() for tensor in op.outputs}
    found = {name: tensors[key] for name, ref in refs.items() if (key := f"{ref.node}:{ref.output}") in tensors}
    feeds = _modes(graph) | {found[name].name: array for name, array in inputs.items()}
    fetches = {name: found[name] for name in outputs if name in found and graph.is_fetchable(found[name])}
    # The graph runs as it is written: TensorFlow's rewrites would fold the shapes that the user has changed.
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.compat.v1.Session(graph=graph, config=config) as session:
        return {name: _array(result) for name, result in session.run(fetches, feeds).items()}


def _modes(graph: Any) -> dict[str, np.generic]:
    """The training switches, which conversion may have fixed."""
    placeholders = [op.outputs[0] for op in graph.get_operations() if op.type == "Placeholder"]
    scalars = [x for x in placeholders if not x.shape.rank]
    values = {x.name: inference_value(x.op.name, x.dtype.name.removesuffix("32")) for x in scalars}
    return {name: value for name, value in values.items() if value is not None}


def _array(result: Any) -> np.ndarray:
    """Quantized types arrive as records of one field."""
    array = np.asarray(result)
    if array.dtype.names:
        return array[array.dtype.names[0]]
    return array if array.dtype.kind in "biuSO" else array.astype(np.float32, copy=False)
