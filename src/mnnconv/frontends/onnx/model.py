"""An ONNX file as plain objects.

Protobuf frees a message only as a whole, so nothing here refers to one: once `read` returns, each weight is in
memory once.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.files import PathLike, reading
from mnnconv.frontends.onnx.messages import MESSAGES
from mnnconv.frontends.onnx.tensors import OTHER_FLOATS, read_sparse, read_tensor, type_name
from mnnconv.ir import Const, Dims

#: Which field holds an attribute, by the code of its type.
_ATTRIBUTE_FIELDS = {
    1: "f", 2: "i", 3: "s", 4: "t", 5: "g", 6: "floats", 7: "ints", 8: "strings", 11: "sparse_tensor", 13: "tp",
}  # fmt: skip


@dataclass(frozen=True)
class Unreadable:
    """Stands for a tensor that we cannot hold. That matters only if something reads it."""

    reason: str


@dataclass(frozen=True)
class Reference:
    """In a function's body: the value of one of the caller's attributes."""

    name: str


@dataclass(frozen=True)
class Declared:
    """What the file says of a value. `kind` is "tensor", "sequence" and so on; "" if it has no type."""

    kind: str
    element: int
    shape: Dims | None


@dataclass(eq=False, slots=True)
class Node:
    op: str  # with its domain in front, unless that is the default one
    domain: str
    name: str
    inputs: tuple[str, ...]  # "" for one that is left out
    outputs: tuple[str, ...]
    attributes: dict[str, Any]

    @property
    def bodies(self) -> list[Body]:
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    @property
    def reads(self) -> list[str]:
        return [*filter(None, self.inputs), *(name for body in self.bodies for name in body.captures)]


@dataclass(eq=False)
class Body:
    """A graph, or the body of a function."""

    nodes: list[Node]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: dict[str, Const | Unreadable] = field(default_factory=dict)
    declared: dict[str, Declared] = field(default_factory=dict)

    @cached_property
    def producers(self) -> dict[str, Node]:
        producers: dict[str, Node] = {}
        for node in self.nodes:
            for name in filter(None, node.outputs):
                if producers.setdefault(name, node) is not node:
                    raise InvalidModelError(f"two nodes compute the tensor {name!r}")
        return producers

    @cached_property
    def captures(self) -> list[str]:
        """The names that it reads from the graphs around it."""
        own = {*self.inputs, *self.constants, *self.producers}
        read = dict.fromkeys([*(name for node in self.nodes for name in node.reads), *self.outputs])
        return [name for name in read if name not in own]

    def schedule(self, wanted: Iterable[str], given: Iterable[str] = ()) -> list[Node]:
        """The nodes that `wanted` need, each after those that it reads. Files do not always list them so."""
        given = set(given)
        done: dict[Node, bool] = {}
        order: list[Node] = []
        stack: list[tuple[Node | None, Any]] = [(None, iter(wanted))]
        while stack:
            node, pending = stack[-1]
            for name in pending:
                producer = None if name in given else self.producers.get(name)
                if producer is None or done.get(producer):
                    continue
                if producer in done:
                    raise InvalidModelError(f"the graph has a cycle through node {producer.name!r}")
                done[producer] = False
                stack.append((producer, iter(producer.reads)))
                break
            else:
                stack.pop()
                if node is not None:
                    done[node] = True
                    order.append(node)
        return order


@dataclass(frozen=True)
class Function:
    body: Body
    defaults: Mapping[str, Any]
    opsets: Mapping[str, int]


@dataclass(frozen=True)
class Model:
    graph: Body
    opsets: Mapping[str, int]
    functions: Mapping[str, Function]
    other_floats: tuple[str, ...]  # the float types in it besides float32


def read(path: PathLike) -> Model:
    proto = MESSAGES["Model"]()
    try:
        with contents(path) as data:
            proto.ParseFromString(data)
    except DecodeError:
        raise InvalidModelError(f"{os.fspath(path)} is damaged or cut short; download or export it again") from None
    if not proto.graph.output or not proto.opset_import:
        lack = "names no opset" if proto.graph.output else "holds no graph with outputs"
        raise InvalidModelError(f"{os.fspath(path)} is not an ONNX model, or is cut short: it {lack}")
    reader = Reader(Path(path))
    functions = {_qualified(f.domain, f.name, f.overload): reader.function(f) for f in proto.functions}
    graph = reader.graph(proto.graph)
    others = tuple(name for name in map(type_name, sorted(reader.elements)) if name in OTHER_FLOATS)
    return Model(graph, _opsets(proto.opset_import), functions, others)


@contextmanager
def contents(path: PathLike) -> Iterator[Any]:
    """Mapped where the file allows it, which spares a copy of the whole model."""
    with reading(path) as file:
        try:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (OSError, ValueError):
            yield file.read()
        else:
            with mapped, memoryview(mapped) as view:
                yield view


def _text(text: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return text if isinstance(text, str) else text.decode("utf-8", "backslashreplace")


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(map(_text, names))


def _domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else _text(domain)


def _qualified(domain: str, op: str, overload: str = "") -> str:
    name = ".".join(filter(None, (_domain(domain), _text(op))))
    return f"{name}:{_text(overload)}" if overload else name


def _opsets(imports: Iterable[Any]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


class Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.elements: set[int] = set()  # the element types met so far

    def function(self, proto: Any) -> Function:
        body = Body(list(map(self._node, proto.node)), _names(proto.input), _names(proto.output))
        return Function(body, self.attributes(proto.attribute_proto), _opsets(proto.opset_import))

    def graph(self, proto: Any) -> Body:
        constants = {_text(t.name): self._tensor(t) for t in proto.initializer}
        constants |= {_text(t.values.name): self._tensor(t, sparse=True) for t in proto.sparse_initializer}
        declared = {_text(v.name): self._declared(v.type) for v in (*proto.value_info, *proto.output, *proto.input)}
        inputs, outputs = _names(v.name for v in proto.input), _names(v.name for v in proto.output)
        return Body(list(map(self._node, proto.node)), inputs, outputs, constants, declared)

    def attributes(self, protos: Iterable[Any]) -> dict[str, Any]:
        """Names that start with two underscores are a tool's own notes, which ONNX says mean nothing."""
        return {name: self._attribute(proto) for proto in protos if not (name := _text(proto.name)).startswith("__")}

    def _node(self, proto: Any) -> Node:
        op, outputs = _qualified(proto.domain, proto.op_type, proto.overload), _names(proto.output)
        attributes = self.attributes(proto.attribute)
        if op == "Cast" and isinstance(attributes.get("to"), int):
            self.elements.add(attributes["to"])
        name = _text(proto.name) or next(filter(None, outputs), op)
        return Node(op, _domain(proto.domain), name, _names(proto.input), outputs, attributes)

    def _attribute(self, proto: Any) -> Any:
        if proto.ref_attr_name:
            return Reference(_text(proto.ref_attr_name))
        field = _ATTRIBUTE_FIELDS.get(proto.type)
        if not proto.type:
            raise InvalidModelError(f"attribute {proto.name!r} has no type")
        match field:
            case "f" | "i":
                return getattr(proto, field)
            case "floats" | "ints":
                return tuple(getattr(proto, field))
            case "s":
                return _text(proto.s)
            case "strings":
                return _names(proto.strings)
            case "t":
                return self._tensor(proto.t)
            case "sparse_tensor":
                return self._tensor(proto.sparse_tensor, sparse=True)
            case "g":
                return self.graph(proto.g)
            case "tp":
                return self._declared(proto.tp)
        return Unreadable("attributes that list tensors, graphs or types are not supported")

    def _tensor(self, proto: Any, sparse: bool = False) -> Const | Unreadable:
        self.elements.add((proto.values if sparse else proto).data_type)
        try:
            return (read_sparse if sparse else read_tensor)(proto, self._path)
        except UnsupportedError as error:
            return Unreadable(str(error))

    def _declared(self, proto: Any) -> Declared:
        tensor, kind = proto.tensor, (proto.WhichOneof("kind") or "").replace("_", " ")
        self.elements.add(tensor.elem_type)
        shape = tuple(dim.dim_value if dim.dim_value >= 0 else None for dim in tensor.shape.dim)
        return Declared(kind, tensor.elem_type, shape if tensor.HasField("shape") else None)
