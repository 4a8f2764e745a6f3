"""A folder's graph as our runtime takes it: on rows of tokens, and with its caches as inputs and outputs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mnnconv import schema
from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.ir import F32, I32, Const, Graph, Node, ShapeError, Type, Value, build, constant, inline, ops, rewrite
from mnnconv.llm.blocks import causal_attention
from mnnconv.llm.folder import Folder
from mnnconv.schema import external
from mnnconv.schema import tables as t
from mnnconv.schema.model import get_metadata
from mnnconv.schema.ops.language import columns, rows
from mnnconv.schema.raising import raise_net
from mnnconv.schema.streaming import raise_streamed

_INPUTS = {"input_ids", "attention_mask", "position_ids", "logits_index"}


@dataclass(frozen=True)
class Decoding:
    """From `embeddings` [S,H], int32 `positions` [S] and caches [K,T,D], to `logits` [rows,V] and longer caches."""

    graph: Graph
    #: For each input that is a cache, the output that continues it.
    links: dict[str, str]


def decoding_graph(folder: Folder, *, all_logits: bool = False, streamed: bool = False) -> Decoding:
    """The logits are the last token's unless `all_logits`. A `streamed` graph is for `Graph.eval`, in little memory."""
    graph = _read(folder, streamed)
    given = {x.name: x for x in graph.inputs}
    if given.keys() != _INPUTS or "logits" not in graph.outputs:
        raise UnsupportedError(f"a language model with the inputs {', '.join(given)}")
    if folder.config.get("attention_mask", "int") != "float":
        raise UnsupportedError("a language model whose attention_mask is not float")
    if given["input_ids"].shape[-1:] != (folder.config.get("hidden_size", 4096),):
        raise InvalidModelError(f"{folder.model_path} does not take embeddings of the configured hidden_size")
    caches = _Caches(folder, given["attention_mask"])
    looked_up = Value(Type(F32, (None, given["input_ids"].shape[-1])), "embeddings")
    positions = Value(Type(I32, (None,)), "positions")
    arguments = given | {
        "input_ids": looked_up.unsqueeze(1),
        "position_ids": positions.unsqueeze(0),
        "logits_index": Const([0 if all_logits else -1]),
    }
    try:
        (logits,) = inline(Graph(graph.inputs, {"logits": graph.outputs["logits"]}), list(arguments.values()))
        graph = rewrite(Graph([], {"logits": logits}), lambda node: caches.attention(node) or _on_rows(node))
        logits = graph.outputs["logits"]
        outputs = {"logits": rows(logits, logits.dim(-1))} | caches.outputs
    except ShapeError as error:
        raise InvalidModelError(f"{folder.model_path}: {error}") from None
    if not caches.inputs:
        raise UnsupportedError("a language model without stock's Attention op, which keeps the cache")
    links = {past.name: present for past, present in zip(caches.inputs, caches.outputs, strict=True)}
    return Decoding(Graph([looked_up, positions, *caches.inputs], outputs), links)


def _read(folder: Folder, streamed: bool) -> Graph:
    net = schema.load(folder.model_path, weights=False)
    if not streamed:
        external.load(net, folder.model_path, get_metadata(net).get(external.CHECKSUM_KEY), mapped=True)
    for op in net.oplists:
        if isinstance(op.main, t.Input) and net.tensorName[op.outputIndexes[0]] == "input_ids":
            op.main.dims = [-1, *op.main.dims[1:]]  # stock's exporter declares one token
    try:
        return raise_streamed(net, folder.model_path) if streamed else raise_net(net)[0]
    except InvalidModelError as error:
        raise InvalidModelError(f"{folder.model_path}: {error}") from None


class _Caches:
    def __init__(self, folder: Folder, mask: Value) -> None:
        self._config, self._mask = folder.config, mask
        self.inputs: list[Value] = []
        self.outputs: dict[str, Value] = {}

    def attention(self, node: Node) -> Value | None:
        if not isinstance(node.op, ops.CachedAttention):
            return None
        q, k, v = (x.reshape(-1, *x.dims()[2:]).transpose((1, 0, 2)) for x in node.inputs[:3])
        index, (heads, _, size) = len(self.inputs) // 2, q.dims()
        k, v = self._extended(f"key_{index}", k), self._extended(f"value_{index}", v)
        scale = self._config.get("attn_scale") or size**-0.5
        window, cap = self._window(*node.inputs[3:]), self._config.get("attn_logit_softcapping")
        if window:  # no query sees the keys before these
            first = ops.Binary("max")(k.dim(1) - q.dim(1) - (window - 1), 0)
            k, v = k.slice(1, first), v.slice(1, first)
        attended = causal_attention(q.unsqueeze(0), k, v, scale, window, cap)  # the batch axis makes the reshape free
        return attended.transpose((0, 2, 1, 3)).reshape(1, -1, heads * size)

    def _extended(self, name: str, new: Value) -> Value:
        self.inputs.append(past := Value(new.type, f"past_{name}"))
        self.outputs[f"present_{name}"] = present = build.concat([past, new], 1)
        return present

    def _window(self, mask: Value | None = None) -> int | None:
        """With "mix", the engine stacks the causal mask and that of the window, and each layer takes one."""
        if mask is None or (mask is self._mask and self._config.get("attention_type") != "mix"):
            return None
        numbered = Const(np.arange(2, dtype=F32).reshape(2, 1, 1, 1, 1))
        taken = constant(inline(Graph.positional([self._mask], [mask]), [numbered])[0])
        if taken is None or taken.size != 1 or taken.item() not in (0, 1):
            raise UnsupportedError("attention with a mask that the graph computes")
        return int(self._config.get("sliding_window", 0)) if taken.item() else None


def _is_columns(x: Value) -> bool:
    return x.rank == 4 and x.shape[1] is not None and x.shape[2:] == (1, 1)


def _on_rows(node: Node) -> Value | None:
    """An op on columns [S,C,1,1] as the same op on rows [S,C]."""
    op, y = node.op, node.output
    if y.fixed or not _is_columns(y) or not _is_columns(x := node.inputs[0]):
        return None
    match op:
        case ops.Conv(groups=1) if _is_columns(node.inputs[1]):
            result = ops.Dense(op.act)(rows(x, x.dim(1)), node.inputs[1].squeeze(2, 3), node.inputs[2])
        case ops.Slice(axes=(0,)):
            result = op(rows(x, x.dim(1)), *node.inputs[1:])
        case _ if op.elementwise and all(_is_columns(v) or not v.rank for v in node.inputs):
            result = op(*(rows(v, v.dim(1)) if v.rank else v for v in node.inputs))
        case _:
            return None
    return columns(result, y.dim(1))
