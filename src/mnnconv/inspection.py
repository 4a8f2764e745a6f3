"""Facts about an `.mnn` file that need no run: its size, its parameters, and the work of each op."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mnnconv.errors import InvalidModelError
from mnnconv.files import reading
from mnnconv.frontends.detect import TITLES, detect
from mnnconv.ir import Const, Dims, Graph, Node, ops
from mnnconv.runtime.backend import flops


@dataclass(frozen=True)
class Layer:
    """`flops` is None where a size is unknown. A shared weight counts among the `parameters` of its first reader."""

    name: str
    op: str
    shape: Dims
    parameters: int
    flops: int | None


def require_mnn(path: Path) -> Path:
    """The commonest slip is to name the source model where the converted one belongs."""
    framework = detect(path)
    if framework != "MNN":
        raise InvalidModelError(
            f"{path} is in {TITLES[framework]} format, not MNN; convert it first with `mnnconv convert`"
        )
    return path


def weights_path(path: Path) -> Path:
    """Where stock MNN looks for the external weights of a model."""
    return path.with_name(f"{path.name}.weight")


def stored_size(path: Path) -> int:
    """The bytes to ship: the file and its external weights."""
    with reading(path):
        return sum(file.stat().st_size for file in (path, weights_path(path)) if file.exists())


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
    """Other integer constants are shapes and indices."""
    return x.dtype.kind == "f" or isinstance(node.op, ops.Dequantize)


def op_name(node: Node) -> str:
    """A family goes by its member: `Binary("add")` is Add, and `Pool("max")` is MaxPool."""
    family, kind = type(node.op).__name__, str(getattr(node.op, "kind", "")).title().replace("_", "")
    return kind if family in ("Unary", "Binary") else kind + family
