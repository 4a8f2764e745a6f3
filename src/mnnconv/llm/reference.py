"""Running a model from its weights, a layer at a time, so that one layer is in memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mnnconv.ir import F32, I32, Const, Graph, Type, Value, ops
from mnnconv.llm.architecture import Architecture
from mnnconv.llm.blocks import Block, block, capped, rms_norm
from mnnconv.llm.weights import Ends, Layer, Model, rows_of
from mnnconv.runtime import backends
from mnnconv.runtime.executor import Executor
from mnnconv.runtime.options import SessionOptions


def run(graph: Graph, arrays: Sequence[np.ndarray], threads: int = 1) -> list[np.ndarray]:
    return Executor(graph, backends.create(SessionOptions(threads=threads))).run(arrays)


def embed(ends: Ends, ids: np.ndarray) -> np.ndarray:
    """The input of the first layer: [*ids.shape, H]."""
    table = ends.head.weights if ends.embeddings is None else ends.embeddings
    return (rows_of(table, ids.ravel()) * ends.scale).reshape(*ids.shape, -1)


def whole_block(architecture: Architecture, index: int, layer: Layer, shape: tuple[int, ...]) -> tuple[Value, Block]:
    """A block for sequences [B,S,H] from their start, and its input."""
    x = Value(Type(F32, shape), "x")
    return x, block(architecture, index, layer, x, Const(np.arange(shape[1], dtype=I32)))


def hidden_states(model: Model, ids: np.ndarray, threads: int = 1) -> np.ndarray:
    """The residual stream [B,S,H] after the last layer, for ids [B,S]."""
    states = embed(model.ends(), ids)
    for index in range(len(model.architecture.layers)):
        x, result = whole_block(model.architecture, index, model.layer(index), states.shape)
        (states,) = run(Graph.positional([x], [result.output]), [states], threads)
    return states


def head_logits(architecture: Architecture, ends: Ends, states: np.ndarray) -> np.ndarray:
    """It runs in NumPy, as the CPU backend would keep a second copy of the largest matrix."""
    x = Value(Type.of(states))
    y = capped(ops.Dense()(rms_norm(ends.norm, x), *ends.head.operands()), architecture.logit_cap)
    return Graph.positional([x], [y]).eval([states])[0]


def logits(model: Model, ids: np.ndarray, threads: int = 1) -> np.ndarray:
    """[B,S,V] for ids [B,S]."""
    states = hidden_states(model, ids, threads)
    return head_logits(model.architecture, model.ends(), states)
