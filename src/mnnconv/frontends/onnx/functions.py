"""What the ONNX standard says of its ops: when they changed, and the bodies of those defined by other ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import onnx
from onnx import defs, helper

from mnnconv.errors import InvalidModelError, Problem, UnsupportedError
from mnnconv.frontends.onnx.model import Function, Node, Reader
from mnnconv.frontends.onnx.tensors import code_of
from mnnconv.ir import Value

OLDEST_OPSET = 7

# Its body draws random numbers.
_EXCLUDED = frozenset({"Bernoulli"})


@cache
def _schema(op: str, opset: int) -> defs.OpSchema | None:
    if op in _EXCLUDED or not defs.has(op, opset):
        return None
    schema: Any = defs.get_schema(op, opset)
    return schema if schema.has_function or schema.has_context_dependent_function else None


def check(node: Node, opset: int) -> None:
    """What the op's schema demands. One of an opset before the oldest is taken only if it has not changed since."""
    if node.domain or (opset >= OLDEST_OPSET and all(node.inputs)) or not defs.has(node.op, opset):
        return
    if opset < OLDEST_OPSET and defs.get_schema(node.op, OLDEST_OPSET).since_version > opset:
        raise UnsupportedError(
            f"{node.op} of opset {opset} is not supported; onnx.version_converter can bring the model to opset 7"
        )
    for name, formal in zip(node.inputs, defs.get_schema(node.op, opset).inputs, strict=False):
        # Exporters leave out Resize's roi and scales in opsets that want them empty instead.
        if not name and formal.option == defs.OpSchema.FormalParameterOption.Single and node.op != "Resize":
            raise InvalidModelError(f"its input {formal.name} is missing")


def standard_names() -> list[str]:
    opset = defs.onnx_opset_version()
    return [schema.name for schema in defs.get_all_schemas() if not schema.domain and _schema(schema.name, opset)]


def is_standard(node: Node, opset: int) -> bool:
    """Whether the standard gives a body for the node. Raises if the node has attributes that the op does not."""
    schema = None if node.domain else _schema(node.op, opset)
    unknown = [key for key in node.attributes if key not in schema.attributes] if schema else []
    if unknown:
        raise UnsupportedError(Problem(f"{node.op}: attribute {key!r} is not supported") for key in unknown)
    return schema is not None


def standard_function(node: Node, opset: int, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Function:
    schema: Any = _schema(node.op, opset)
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((v for v in versions if v <= opset), default=min(versions))
    if schema.has_context_dependent_function:
        call = helper.make_node(node.op, node.inputs, node.outputs)
        for key, value in attributes.items():
            call.attribute.append(helper.make_attribute(key, value, attr_type=int(schema.attributes[key].type)))
        types = [_type(x).SerializeToString() for x in inputs]
        data = schema.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), types)
    else:
        data = schema.get_function_with_opset_version(version)
    if not data:
        raise InvalidModelError("its inputs or attributes do not fit the op")
    reader = Reader(Path())
    function = reader.function(onnx.FunctionProto.FromString(data))
    defaults = reader.attributes(a.default_value for a in schema.attributes.values() if a.default_value.type)
    # A body lists every optional output, but computes only those that the node uses.
    outputs = tuple(name if used else "" for name, used in zip(function.body.outputs, node.outputs, strict=False))
    return replace(function, body=replace(function.body, outputs=outputs), defaults=defaults)


def _type(x: Any) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(code_of(x.dtype), x.shape) if isinstance(x, Value) else onnx.TypeProto()
