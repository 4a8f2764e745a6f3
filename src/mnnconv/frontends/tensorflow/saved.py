"""SavedModels and Keras files, which TensorFlow loads and freezes for us."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mnnconv import files
from mnnconv.errors import InvalidModelError, MnnconvError, Problem, UnsupportedError, UsageError
from mnnconv.extras import install_extra
from mnnconv.frontends.output_capture import quiet
from mnnconv.frontends.selection import chosen_signature
from mnnconv.frontends.tensorflow import graphdef
from mnnconv.frontends.tensorflow.messages import MESSAGES
from mnnconv.frontends.tensorflow.nodes import Ref

_SAVED_MODELS = ("saved_model.pb", "saved_model.pbtxt")
_KERAS_MAGIC = (b"PK\x03\x04", b"\x89HDF")
_ASSIGNMENTS = frozenset({
    "Assign", "AssignAdd", "AssignSub", "AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp",
    "ResourceScatterUpdate", "ResourceScatterAdd", "ResourceScatterNdUpdate", "ResourceScatterNdAdd",
    "ResourceStridedSliceAssign", "ScatterUpdate", "ScatterAdd", "ScatterNdUpdate", "StridedSliceAssign",
})  # fmt: skip
_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_STATEFUL = "the model changes a variable when it runs; make that state an input and an output"


def needs_tensorflow(path: Path) -> bool:
    return path.is_dir() or _is_keras(path) or is_saved_model_file(path)


def _head(path: Path) -> bytes:
    with files.reading(path) as file:
        return file.read(32)


def _is_keras(path: Path) -> bool:
    return (path / "model.weights.h5").exists() if path.is_dir() else _head(path).startswith(_KERAS_MAGIC)


def is_saved_model_file(path: Path) -> bool:
    """By its first field, the schema version: a frozen graph may well be named saved_model.pb."""
    return _head(path).startswith((b"\x08\x01\x12", b"saved_model_schema_version"))


#: TensorFlow's own GraphDef, with constants for variables, and the tensors of the inputs and of the outputs.
Frozen = tuple[Any, dict[str, Ref], dict[str, Ref]]


@dataclass(frozen=True)
class Served:
    """A model loaded by TF 2. `call` takes its inputs by name and returns its outputs by name."""

    specs: Mapping[str, Any]
    call: Callable[[Mapping[str, Any]], Mapping[str, Any]]

    @cached_property
    def _traced(self) -> tuple[Any, list[str]]:
        """The function from a list of inputs to a list of outputs, and the names of the outputs."""
        import tensorflow as tf

        names: list[str] = []

        def flat(*tensors: Any) -> list[Any]:
            results = self.call(dict(zip(self.specs, tensors, strict=True)))
            names[:] = results
            return list(results.values())

        return tf.function(flat, autograph=False).get_concrete_function(*self.specs.values()), names

    @property
    def definition(self) -> Any:
        """The GraphDef, with its variables."""
        return self._traced[0].graph.as_graph_def()

    def freeze(self) -> Frozen:
        from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

        traced, names = self._traced
        _check_stateless(self.definition)
        function = convert_variables_to_constants_v2(traced, lower_control_flow=False, aggressive_inlining=True)
        inputs = {name: Ref.parse(tensor.name) for name, tensor in zip(self.specs, function.inputs, strict=False)}
        outputs = {name: Ref.parse(tensor.name) for name, tensor in zip(names, function.outputs, strict=True)}
        return function.graph.as_graph_def(), inputs, outputs


@dataclass(frozen=True)
class OldSavedModel:
    """One written by TF 1, whose kind of variable only a session can freeze."""

    folder: str
    tags: list[str]
    signature: Any

    def freeze(self) -> Frozen:
        import tensorflow as tf

        v1, ends = tf.compat.v1, (self.signature.inputs, self.signature.outputs)
        inputs, outputs = ({name: Ref.parse(tensors[name].name) for name in sorted(tensors)} for tensors in ends)
        kept = [ref.node for ref in (*inputs.values(), *outputs.values())]
        with v1.Session(graph=tf.Graph()) as session:
            v1.saved_model.load(session, self.tags, self.folder, clear_devices=True)
            _check_stateless_v1([session.graph.get_operation_by_name(ref.node) for ref in outputs.values()])
            return v1.graph_util.convert_variables_to_constants(session, session.graph_def, kept), inputs, outputs


def _check_stateless(graph: Any) -> None:
    """Freezing would keep the first value of a variable that each call changes."""
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    if problems := [Problem(_STATEFUL, node.name) for node in nodes if node.op in _ASSIGNMENTS]:
        raise UnsupportedError(problems)


def _check_stateless_v1(outputs: Sequence[Any]) -> None:
    """Refuses an assignment that the outputs wait for, to a variable that they read.

    A TF 1 graph also holds its training, whose assignments are in a branch or are not waited for.
    """
    read = _ancestors(outputs, lambda op: [x.op for x in op.inputs])
    run = _ancestors(outputs, lambda op: [*(x.op for x in op.inputs), *op.control_inputs])
    variables = {op for op in read if op.type in _VARIABLES}  # in a branch, an assignment reads a Switch instead
    if assignments := [op for op in run if op.type in _ASSIGNMENTS and op.inputs[0].op in variables]:
        raise UnsupportedError(Problem(_STATEFUL, op.name) for op in assignments)


def _ancestors(operations: Sequence[Any], before: Callable[[Any], list[Any]]) -> dict[Any, None]:
    found, pending = dict.fromkeys(operations), list(operations)
    for operation in pending:
        fresh = [op for op in dict.fromkeys(before(operation)) if op not in found]
        found.update(dict.fromkeys(fresh))
        pending += fresh
    return found


def read(path: Path, signature: str | None = None) -> graphdef.Model:
    with quiet():
        served = serve(path, signature)
        with _reporting(UnsupportedError, f"TensorFlow could not freeze {path}"):
            graph, inputs, outputs = served.freeze()
            content = graph.SerializeToString()
    return replace(graphdef.parse(MESSAGES["GraphDef"].FromString(content)), inputs=inputs, outputs=outputs)


def serve(path: Path, signature: str | None = None) -> Served | OldSavedModel:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    try:
        import tensorflow as tf
    except ImportError as error:
        raise UsageError(
            f"reading a SavedModel or a Keras file needs TensorFlow ({error}); "
            f"install it with: {install_extra('tensorflow')}"
        ) from None
    tf.get_logger().setLevel("ERROR")  # its notices of deprecation are for us, not for the user
    with _reporting(InvalidModelError, f"TensorFlow could not load {path}"):
        if not _is_keras(path):
            return _serve_saved_model(path, signature)
        if signature is not None:
            chosen_signature(signature, ())
        return _serve_keras(path)


@contextmanager
def _reporting(kind: type[MnnconvError], what: str) -> Iterator[None]:
    try:
        yield
    except MnnconvError:
        raise
    except Exception as error:  # TensorFlow, Keras and h5py raise nearly every type there is
        reason = " ".join(str(error).split())
        if "safe_mode" in reason:
            raise UnsupportedError(
                "the model holds Python code, such as a Lambda layer, which is not run; "
                "if you trust it, load it yourself and export a SavedModel"
            ) from None
        raise kind(f"{what}: {reason[:400] or type(error).__name__}") from error


def _serve_saved_model(path: Path, signature: str | None) -> Served | OldSavedModel:
    import tensorflow as tf
    from tensorflow.python.saved_model.loader_impl import parse_saved_model

    if not path.is_dir() and path.name not in _SAVED_MODELS:
        raise InvalidModelError(f"{path} is part of a SavedModel; name its folder, in which it must be saved_model.pb")
    folder = str((path if path.is_dir() else path.parent).resolve())
    graphs = parse_saved_model(folder).meta_graphs
    graph = next((graph for graph in graphs if list(graph.meta_info_def.tags) == ["serve"]), graphs[0])
    tags, keys = list(graph.meta_info_def.tags), sorted(key for key in graph.signature_def if not key.startswith("__"))
    if signature is None and "serving_default" not in keys and len(keys) != 1:
        advice = f"choose one with --signature {' or '.join(keys)}" if keys else "save it with one"
        raise UnsupportedError(f"the SavedModel has no signature named 'serving_default'; {advice}")
    default = keys[0] if len(keys) == 1 else "serving_default"
    key = default if signature is None else chosen_signature(signature, keys)
    if not graph.HasField("object_graph_def"):
        return OldSavedModel(folder, tags, graph.signature_def[key])
    loaded = tf.saved_model.load(folder, tags=tags)
    specs = dict(sorted(loaded.signatures[key].structured_input_signature[1].items()))
    # The closure holds `loaded`, which owns the variables.
    return Served(specs, lambda inputs: dict(sorted(loaded.signatures[key](**inputs).items())))


def _serve_keras(path: Path) -> Served:
    import keras
    import tensorflow as tf

    model = keras.saving.load_model(path.resolve(), compile=False, safe_mode=True)
    if not getattr(model, "inputs", None):
        raise UnsupportedError("a Keras model that does not declare its inputs; export it as a SavedModel")
    specs = {x.name: tf.TensorSpec(x.shape, x.dtype, name=x.name) for x in model.inputs}
    structure = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    layers = getattr(model, "output_names", None) or [model.layers[-1].name]

    def call(inputs: Mapping[str, Any]) -> dict[str, Any]:
        results = model(keras.tree.map_structure(lambda x: inputs[x.name], structure), training=False)
        if isinstance(results, dict) and not any(map(keras.tree.is_nested, results.values())):
            return results
        tensors = keras.tree.flatten(results)
        return dict(zip(_distinct(layers, len(tensors)), tensors, strict=True))

    return Served(specs, call)


def _distinct(layers: list[str], count: int) -> list[str]:
    """The second output of a layer is "layer:1"."""
    layers = layers + layers[-1:] * (count - len(layers))
    return [str(Ref(name, layers[:position].count(name))) for position, name in enumerate(layers)]
