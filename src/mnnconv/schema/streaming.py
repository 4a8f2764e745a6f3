"""Reading a file whose external weights stay on disk until an op needs them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from mnnconv.files import PathLike, weight_path
from mnnconv.ir import F32, Graph, Op, Type, Value, constant, inline
from mnnconv.schema import external
from mnnconv.schema import tables as t
from mnnconv.schema.raising import raise_net
from mnnconv.schema.weights import load_weights


@dataclass(frozen=True)
class Stored(Op):
    """Floats that are read each time they are needed."""

    type: Type
    read: Callable[[], np.ndarray]

    folds = False

    def infer(self) -> Type:
        return self.type

    def eval(self) -> np.ndarray:
        return self.read()


def raise_streamed(net: t.Net, path: PathLike) -> Graph:
    """The graph of tables that were loaded without weights. `Graph.eval` holds one convolution's weights at a time."""
    names, sources, declared = list(net.tensorName), {}, []
    for op in net.oplists:
        table = op.main
        if not getattr(table, "external", ()):
            continue
        assert table
        if op.type != "Convolution" or not isinstance(table, t.Convolution2D) or not (common := table.common):
            op.main = external.fetched(table, weight_path(path))
            continue
        shape = common.outputCount, common.inputCount // common.group, common.kernelY, common.kernelX
        for dims, read in (shape, _weights), (shape[:1], _bias):
            name = f"stored tensor {len(names)}"
            sources[name] = Stored(Type(F32, dims), partial(read, table, path))()
            declared.append(t.Op(type="Input", main=t.Input(dims=dims, dformat="NCHW"), outputIndexes=[len(names)]))
            op.inputIndexes = [*op.inputIndexes, len(names)]
            names.append(name)
    net.tensorName, net.oplists = names, [*declared, *net.oplists]
    graph, _ = raise_net(net)
    results = inline(graph, [sources.get(x.name, x) for x in graph.inputs])
    inputs: list[Value] = [x for x in graph.inputs if x.name not in sources]
    return Graph(inputs, dict(zip(graph.outputs, results, strict=True)))


def _weights(table: t.Convolution2D, path: PathLike) -> np.ndarray:
    common = table.common
    assert common
    whole = external.fetched(table, weight_path(path))
    return np.asarray(constant(load_weights(whole, common.outputCount, (common.kernelY, common.kernelX))))


def _bias(table: t.Convolution2D, path: PathLike) -> np.ndarray:
    return np.asarray(external.fetched(table, weight_path(path), only="bias").bias)
