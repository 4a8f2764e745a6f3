"""What the onnx package knows of the standard's ops: when they changed, and the bodies of those defined by others.

The package is imported only when a model needs it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from mnnconv.errors import InvalidModelError, Problem, UnsupportedError
from mnnconv.frontends.onnx.messages import MESSAGES
from mnnconv.frontends.onnx.model import Function, Node, Reader
from mnnconv.frontends.onnx.ops import translates
from mnnconv.frontends.onnx.tensors import code_of
from mnnconv.ir import Value

#: The opsets whose differences the translations know.
OLDEST_OPSET, NEWEST_OPSET = 7, 29


def _installed_opset() -> int:
    from onnx import defs

    return defs.onnx_opset_version()


@cache
def _schema(op: str, opset: int) -> Any:
    from onnx import defs

    return defs.get_schema(op, opset) if op.isascii() and opset > 0 and defs.has(op, opset) else None


def _has_body(schema: Any) -> bool:
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def names_with_bodies() -> list[str]:
    from onnx import defs

    return [schema.name for schema in defs.get_all_schemas() if not schema.domain and _has_body(schema)]


def check_model_opset(opset: int) -> None:
    if opset > NEWEST_OPSET and opset > _installed_opset():
        raise UnsupportedError(f"opset {opset} is newer than {max(NEWEST_OPSET, _installed_opset())}, the newest known")


def check_opset(node: Node, opset: int) -> None:
    """Beyond the known opsets, a translation holds for an op that is the same as in the nearest of them."""
    nearest = min(max(opset, OLDEST_OPSET), NEWEST_OPSET)
    if node.domain or nearest == opset or node.op not in translates:
        return
    if len({schema and schema.since_version for schema in (_schema(node.op, opset), _schema(node.op, nearest))}) > 1:
        advice = f"onnx.version_converter can bring the model to opset {nearest}"
        raise UnsupportedError(f"{node.op} of opset {opset} is not supported; {advice}")


def needs_body(node: Node, opset: int) -> bool:
    """Whether the op has no translation, but a body. Raises if the node has attributes that such an op does not."""
    if node.domain or node.op in translates or not _has_body(schema := _schema(node.op, opset)):
        return False
    if unknown := [key for key in node.attributes if key not in schema.attributes]:
        raise UnsupportedError(Problem(f"{node.op}: attribute {key!r} is not supported") for key in unknown)
    return True


def function_of(node: Node, opset: int, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Function:
    schema, reader = _schema(node.op, opset), Reader(Path())
    data = _body(schema, node, opset, inputs, attributes)
    if not data:
        raise InvalidModelError("its inputs or attributes do not fit the op")
    function = reader.function(MESSAGES["Function"].FromString(data))
    defaults = reader.attributes(a.default_value for a in schema.attributes.values() if a.default_value.type)
    # A body lists every optional output, but computes only those that the node uses.
    outputs = tuple(name if used else "" for name, used in zip(function.body.outputs, node.outputs, strict=False))
    return replace(function, body=replace(function.body, outputs=outputs), defaults=defaults)


def _body(schema: Any, node: Node, opset: int, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> bytes:
    from onnx import checker, helper, shape_inference

    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((v for v in versions if v <= opset), default=min(versions))
    if not schema.has_context_dependent_function:
        return schema.get_function_with_opset_version(version)
    call = helper.make_node(node.op, node.inputs, node.outputs)
    for key, value in attributes.items():
        try:
            call.attribute.append(helper.make_attribute(key, value, attr_type=int(schema.attributes[key].type)))
        except AssertionError:
            raise InvalidModelError(f"attribute {key!r} has the wrong type") from None
    types = [
        helper.make_tensor_type_proto(code_of(x.dtype), x.shape).SerializeToString() if isinstance(x, Value) else b""
        for x in inputs
    ]
    try:
        return schema.get_context_dependent_function_with_opset_version(version, call.SerializeToString(), types)
    except (RuntimeError, checker.ValidationError, shape_inference.InferenceError) as error:
        raise InvalidModelError(f"its inputs or attributes do not fit the op: {error}") from None
