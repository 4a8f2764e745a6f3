"""Files for checking a model that draws random numbers: a copy with pinned noise, and each random op by itself."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from pathlib import Path

from mnnconv.ir import I32, Const, Graph, Type, Value, named, noise
from mnnconv.schema import tables as t
from mnnconv.schema.lowering import lower
from mnnconv.schema.model import load, save
from mnnconv.schema.ops.random import DISTRIBUTIONS, from_standard
from mnnconv.schema.raising import tensor_types


def random_ops(net: t.Net) -> list[t.Op]:
    every = (*net.oplists, *(op for graph in net.subgraphs for op in graph.nodes))
    return [op for op in every if op.type in DISTRIBUTIONS]


@contextmanager
def pinned_copy(path: Path) -> Iterator[Path]:
    """A temporary file that differs only in computing pinned noise where `path` has a random op."""
    net = load(path)
    types = tensor_types(net)
    main = t.SubGraphProto(nodes=net.oplists, tensors=net.tensorName)
    for graph in (main, *net.subgraphs):
        needed, tensors, nodes = types.get(graph.name or "", {}), list(graph.tensors), []
        for op in graph.nodes:
            is_random = op.type in DISTRIBUTIONS and op.outputIndexes[0] in needed
            nodes += _pinned_ops(op, len(needed[op.outputIndexes[0]].shape), tensors) if is_random else [op]
        graph.nodes, graph.tensors = nodes, tensors
    net.oplists, net.tensorName = main.nodes, main.tensors
    with tempfile.TemporaryDirectory(prefix="mnnconv-") as folder:
        save(net, Path(folder) / path.name)
        yield Path(folder) / path.name


def _pinned_ops(op: t.Op, rank: int, tensors: list[str]) -> list[t.Op]:
    """The ops that replace `op`. The names of their inner tensors are added to `tensors`."""
    shape, result = Value(Type(I32, (rank,)), "shape"), op.outputIndexes[0]
    with named(f"{op.name}/pinned"):
        y = from_standard(op, noise.pinned(DISTRIBUTIONS[op.type], shape if rank else Const([])))
    piece = lower(Graph([shape], {"noise": y}), channels_last=False, packed_inputs=(), weight_copies=1, release=None)
    ends = {"shape": op.inputIndexes[0], "noise": result}
    indexes = []
    for name in piece.tensorName:
        indexes.append(ends.get(name, len(tensors)))
        if name not in ends:
            tensors.append(f"{tensors[result]}/{name}")
    nodes = [inner for inner in piece.oplists if inner.type != "Input"]
    for inner in nodes:
        inner.inputIndexes = [indexes[index] for index in inner.inputIndexes]
        inner.outputIndexes = [indexes[index] for index in inner.outputIndexes]
    nodes[-1].name = op.name
    return nodes


def save_alone(op: t.Op, count: int, path: Path) -> None:
    """Write a file in which the random `op` gives "noise" in the shape of the input "like", `count` floats."""
    alone = copy(op)
    alone.inputIndexes, alone.outputIndexes = [1], [2]
    like = t.Op(type="Input", name="like", main=t.Input(dims=[count], dformat="NCHW"), outputIndexes=[0])
    shape = t.Op(type="Shape", name="shape", inputIndexes=[0], outputIndexes=[1], defaultDimentionFormat="NCHW")
    save(t.Net(oplists=[like, shape, alone], tensorName=["like", "shape", "noise"], outputName=["noise"]), path)
