"""Text that a model writes for its own calibration, many passages at once.

It need not be exactly what the float model would write. So the weights are held in 8 bits, and where the keys and
values of whole passages would not fit in memory, a token sees only the first tokens and the latest.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from mnnconv.ir import F32, I32, Graph, Type, Value, ops, replay
from mnnconv.llm import reference
from mnnconv.llm.architecture import Architecture
from mnnconv.llm.blocks import block, capped, rms_norm
from mnnconv.llm.quantization.formats import DEFAULT_BLOCK, usable_block
from mnnconv.llm.weights import Layer, Linear, Matrix, Model
from mnnconv.quantize.rounding import to_blocks
from mnnconv.runtime import backends
from mnnconv.runtime.executor import Executor
from mnnconv.runtime.options import SessionOptions

# Layers beyond this many weights are read again for each token.
_RESIDENT_WEIGHTS = 1_700_000_000
_CACHE_BYTES = 768 << 20
# Attention rests on the first tokens, so they stay in the cache.
_KEPT_TOKENS, _LEAST_CACHE = 4, 16


def write(
    model: Model, prompts: Sequence[list[int]], stop_ids: Collection[int], shape: tuple[int, int], threads: int
) -> Iterator[np.ndarray]:
    """The columns of ids [passages, length], sampled at temperature 1. A passage that ends gets a further prompt."""
    (count, length), waiting = shape, itertools.cycle(prompts)
    decoder, random = _Decoder(model, shape, threads), np.random.default_rng(0)
    passages = [list(next(waiting)) for _ in range(count)]
    for position in range(length):
        column = np.array([passage[position] for passage in passages])
        yield column
        if position + 1 < length:
            for passage, token in zip(passages, sample(decoder.step(column, position), random).tolist(), strict=True):
                if len(passage) == position + 1:
                    passage += [token, *next(waiting)] if token in stop_ids else [token]


def sample(logits: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A token for each row."""

    def draw(row: np.ndarray) -> int:
        sums = np.exp(row - row.max()).cumsum()
        return int(sums.searchsorted(F32.type(random.random()) * sums[-1]))

    return np.array([draw(row) for row in logits])


class _Decoder:
    def __init__(self, model: Model, shape: tuple[int, int], threads: int) -> None:
        architecture, (count, length) = model.architecture, shape
        self._model, self._count, self._options = model, count, SessionOptions(threads=threads, activations="int8")
        self._backends = backends.create(self._options)
        self._prepare_ends()
        depth = len(architecture.layers)
        resident = min(depth, depth * _RESIDENT_WEIGHTS // architecture.weight_count)
        self._layers = [self._halves(index, _in_8_bits(model.layer(index))) for index in range(resident)]
        token_bytes = 2 * depth * count * architecture.kv_heads * architecture.head_size * F32.itemsize
        self._room = min(length, max(_CACHE_BYTES // token_bytes, _LEAST_CACHE))
        self._cache = np.empty((depth, 2, count, architecture.kv_heads, self._room, architecture.head_size), F32)

    def step(self, ids: np.ndarray, position: int) -> np.ndarray:
        """The logits [passages, V] after one more token of each passage."""
        x, room = reference.embed(self._ends, ids[:, None]), self._room
        slot = position if position < room else _KEPT_TOKENS + (position - _KEPT_TOKENS) % (room - _KEPT_TOKENS)
        for index, (keys, values) in enumerate(self._cache):
            resident = index < len(self._layers)
            before, after = self._layers[index] if resident else self._halves(index, self._model.layer(index))
            query, key, value = before.run([x, np.array([position], I32)])
            keys[:, :, slot], values[:, :, slot] = key[:, :, 0], value[:, :, 0]
            grouped = query.reshape(*keys.shape[:2], -1, keys.shape[3])
            attention = ops.Attention(keys.shape[3] ** -0.5)
            attended = attention.eval(grouped, keys[:, :, : position + 1], values[:, :, : position + 1])
            (x,) = after.run([x, attended.reshape(query.shape)])
        return self._head.run([x])[0][:, 0]

    def _prepare_ends(self) -> None:
        ends, x = self._model.ends(), self._stream()
        embeddings = None if ends.embeddings is None else _packed(ends.embeddings)
        self._ends = ends = replace(
            ends, embeddings=embeddings, head=Linear(_packed(ends.head.weights), ends.head.bias)
        )
        logits = ops.Dense()(rms_norm(ends.norm, x), *ends.head.operands())
        self._head = self._executor([x], [capped(logits, self._architecture.logit_cap)])

    def _halves(self, index: int, layer: Layer) -> tuple[Executor, Executor]:
        """What comes before a layer's attention and after it. The attention itself reads the cache in place."""
        x, position = self._stream(), Value(Type(I32, (1,)))
        output = block(self._architecture, index, layer, x, position).output
        nodes = Graph.positional([x, position], [output]).nodes
        attention = next(node for node in nodes if isinstance(node.op, ops.Attention))
        attended = Value(attention.output.type)
        mapping = {attention.output: attended}
        replay(nodes[nodes.index(attention) + 1 :], mapping)
        return self._executor([x, position], attention.inputs[:3]), self._executor([x, attended], [mapping[output]])

    @property
    def _architecture(self) -> Architecture:
        return self._model.architecture

    def _stream(self) -> Value:
        return Value(Type(F32, (self._count, 1, self._architecture.hidden)))

    def _executor(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Executor:
        return Executor(backends.with_usable_weights(Graph.positional(inputs, outputs), self._options), self._backends)


def _in_8_bits(layer: Layer) -> Layer:
    return layer.with_linears(
        {name: Linear(_packed(part.weights), part.bias) for name, part in layer.linears().items()}
    )


def _packed(weights: Matrix) -> Matrix:
    assert isinstance(weights, np.ndarray)
    return to_blocks(weights, (1, usable_block(weights.shape[1], DEFAULT_BLOCK)), 8, asymmetric=False)
