"""Facts about an `.mnn` file that need no run: its size, its parameters, and the work of each op."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mnnconv import schema
from mnnconv.errors import InvalidModelError
from mnnconv.files import reading
from mnnconv.frontends.detect import TITLES, detect
from mnnconv.ir import Const, Dims, Graph, Node, Type, ops
from mnnconv.runtime.backend import flops
from mnnconv.schema import tables
from mnnconv.schema.external import weight_path
from mnnconv.schema.model import get_metadata
from mnnconv.schema.raising import input_type, output_indexes


@dataclass(frozen=True)
class Layer:
    """`flops` is None where a size is unknown. A shared weight counts among the `parameters` of its first reader."""

    name: str
    op: str
    shape: Dims
    parameters: int
    flops: int | None


@dataclass(frozen=True)
class Header:
    """What a file says of itself. `formats` has the tag of each input, and `format` the file's default."""

    inputs: dict[str, Type]
    formats: dict[str, str]
    outputs: list[str]
    format: str
    version: str
    biz_code: str
    metadata: dict[str, str]


def header(path: Path) -> Header:
    """It takes neither the weights nor a meaning for the ops, so it serves any file."""
    net = schema.load(path, weights=False)
    declared = {net.tensorName[i]: op.main for op in net.oplists for i in op.outputIndexes[:1]}
    inputs = {name: table for name, table in declared.items() if isinstance(table, tables.Input)}
    return Header(
        {name: input_type(table) for name, table in inputs.items()},
        {name: table.dformat for name, table in inputs.items()},
        [net.tensorName[index] for index in output_indexes(net)],
        "NHWC" if net.sourceType in ("TENSORFLOW", "TFLITE") else "NCHW",
        (net.extraInfo and net.extraInfo.version) or "",
        net.bizCode or "",
        get_metadata(net),
    )


def require_mnn(path: Path) -> Path:
    """The commonest slip is to name the source model where the converted one belongs."""
    framework = detect(path)
    if framework != "MNN":
        raise InvalidModelError(
            f"{path} is in {TITLES[framework]} format, not MNN; convert it first with `mnnconv convert`"
        )
    return path


def stored_size(path: Path) -> int:
    """The bytes to ship: the file and its external weights."""
    with reading(path):
        return sum(file.stat().st_size for file in (path, weight_path(path)) if file.exists())


def layers(graph: Graph) -> Iterator[Layer]:
    """The ops of subgraphs too, each once however often it runs."""
    counted: set[Const] = set()
    for node in graph.all_nodes():
        weights = {x for x in node.inputs if isinstance(x, Const) and _is_weight(x, node)} - counted
        counted |= weights
        static = all(x.type.static for x in (*node.inputs, *node.outputs)) and not node.op.subgraphs
        parameters = sum(x.array.size for x in weights)
        yield Layer(node.name, op_name(node), node.types[0].shape, parameters, flops(node) if static else None)


def _is_weight(x: Const, node: Node) -> bool:
    """Other constants are shapes, indices and settings."""
    return (x.dtype.kind == "f" and not isinstance(node.op, ops.Resize | ops.Pad | ops.Range)) or isinstance(
        node.op, ops.Dequantize
    )


def op_name(node: Node) -> str:
    """A family goes by its member: `Binary("add")` is Add, and `Pool("max")` is MaxPool."""
    family, kind = type(node.op).__name__, str(getattr(node.op, "kind", "")).title().replace("_", "")
    return kind if family in ("Unary", "Binary") else kind + family
