"""Writing a model's graph, weights and embeddings for stock's engine. Weights go to disk as they arrive."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mnnconv import schema
from mnnconv.files import weight_path, writing
from mnnconv.ir import F32, I32, Graph, Type, Value, build, named, ops
from mnnconv.llm import embeddings
from mnnconv.llm.architecture import Architecture
from mnnconv.llm.blocks import capped, forward
from mnnconv.llm.folder import EMBEDDINGS, MODEL
from mnnconv.llm.rotation import angles
from mnnconv.llm.weights import Ends, Layer, Linear, Norm
from mnnconv.schema import external
from mnnconv.schema import tables as t
from mnnconv.schema.ops import language

#: Layers with their indexes, and the ends, in any order.
Parts = Iterable[tuple[int, Layer] | Ends]

_WRITTEN = Linear(np.zeros((0, 0), F32))


def write_model(folder: Path, architecture: Architecture, parts: Parts) -> dict[str, Any]:
    """Gives the entries of `llm_config.json` that describe what was written."""
    config: dict[str, Any] = {
        "model_type": architecture.family,
        "hidden_size": architecture.hidden,
        "layer_nums": len(architecture.layers),
        "max_position_embeddings": architecture.context,
        "attention_mask": "float",
    }
    if long_from := architecture.layers[0].rope.long_from:
        config["longrope_from"] = long_from
    if architecture.window:  # only with "mix" does the engine make a mask for the window, even if all layers have it
        config |= {"attention_type": "mix", "sliding_window": architecture.window}
    if architecture.attention_cap:  # only our runtime reads this
        config["attn_logit_softcapping"] = architecture.attention_cap
    layers: dict[int, _Stored] = {}
    with writing(weight_path(folder / MODEL)) as file:
        weights = external.WeightFile(file)
        for part in parts:
            if isinstance(part, Ends):
                head = _stored(part.head, weights)
                config |= _write_embeddings(folder, part, head)
                ends = replace(part, embeddings=None, head=_WRITTEN)
            else:
                tables = {name: _stored(linear, weights) for name, linear in part[1].linears().items()}
                layers[part[0]] = _Stored(part[1].with_linears(dict.fromkeys(tables, _WRITTEN)), tables)
            del part
    graph = _graph(architecture, layers, ends, head)
    metadata = {external.CHECKSUM_KEY: weights.checksum}
    schema.write(graph, folder / MODEL, source="TORCH", external_weights=False, metadata=metadata)
    return config


@dataclass(frozen=True)
class _Stored:
    """A layer's norms, and the tables that say where its matrices are."""

    layer: Layer
    tables: Mapping[str, t.Convolution2D]


def _stored(linear: Linear, weights: external.WeightFile) -> t.Convolution2D:
    table = language.linear_table(*linear.operands())
    if linear.bias is None and table.quanParameter:  # stock takes it for zeros; for float weights it reads one anyway
        table.bias = None
    weights.store(table)
    return table


def _write_embeddings(folder: Path, ends: Ends, head: t.Convolution2D) -> dict[str, Any]:
    if ends.embeddings is None and (shared := embeddings.shared_layout(head)):
        return {"tie_embeddings": asdict(shared)}
    with writing(folder / EMBEDDINGS) as file:
        layout = embeddings.write_table(ends.head.weights if ends.embeddings is None else ends.embeddings, file)
    return {"embedding_file": EMBEDDINGS} | ({"tie_embeddings": asdict(layout)} if layout else {})


def _graph(architecture: Architecture, layers: Mapping[int, _Stored], ends: Ends, head: t.Convolution2D) -> Graph:
    hidden, window = architecture.hidden, architecture.window
    looked_up = Value(Type(F32, (None, 1, hidden)), "input_ids")
    mask = Value(Type(F32, (2, 1, 1, None, None) if window else (1, 1, None, None)), "attention_mask")
    positions = Value(Type(I32, (1, None)), "position_ids")
    first_kept = Value(Type(I32, (1,)), "logits_index")

    masks: dict[int | None, Value]
    masks = {None: build.take(mask, 0), window: build.take(mask, 1)} if window else {None: mask}
    rotations = {kind.rope: angles(kind.rope, positions.reshape(-1)) for kind in architecture.layers}
    x = language.columns(looked_up if (ends.scale == 1).all() else looked_up * ends.scale, hidden)
    for index, kind in enumerate(architecture.layers):
        steps = _OnColumns(architecture, index, layers[index], rotations[kind.rope], masks[kind.window])
        with named(f"layers.{index}"):
            x = forward(steps, layers[index].layer, x)
    with named("head"):
        x = language.norm(language.rms_table(ends.norm.gamma, ends.norm.epsilon), x.slice(0, first_kept))
        logits = capped(language.linear(head, x), architecture.logit_cap).reshape(1, -1, architecture.vocabulary)
    return Graph([looked_up, mask, positions, first_kept], {"logits": logits})


@dataclass(frozen=True)
class _OnColumns:
    architecture: Architecture
    index: int
    stored: _Stored
    angles: tuple[Value, Value]
    mask: Value

    def linear(self, name: str, x: Value) -> Value:
        with named(f"layers.{self.index}.{name}"):
            return language.linear(self.stored.tables[name], x)

    def norm(self, norm: Norm, x: Value) -> Value:
        return language.norm(language.rms_table(norm.gamma, norm.epsilon), x)

    def gated(self, up: Value, gate: Value) -> Value:
        activation = self.architecture.activation
        return language.swiglu(up, gate) if activation == "silu" else up * ops.Unary(activation)(gate)

    def attend(self, query: Value, key: Value, value: Value) -> Value:
        a, layer = self.architecture, self.stored.layer
        width = self.angles[0].dim(1)
        table = t.RoPEParam(rope_cut_head_dim=width, num_head=a.heads, kv_num_head=a.kv_heads, head_dim=a.head_size)
        table.q_norm, table.k_norm = (
            language.rms_table(norm.gamma, norm.epsilon) if norm else None
            for norm in (layer.query_norm, layer.key_norm)
        )
        with named(f"layers.{self.index}.attention"):
            q, k = language.rope(table, query, key, *self.angles)
            return language.attention(self.index, q, k, value, self.mask)
