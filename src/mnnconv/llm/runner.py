"""The logits that follow a list of tokens, with a cache of the keys and values of the last list."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence

import numpy as np

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.ir import F32, I32, Const, Graph, Node, ShapeError, Type, Value, rewrite
from mnnconv.llm.decoding import Decoding, decoding_graph
from mnnconv.llm.folder import Folder
from mnnconv.memory import allocate, collector_paused
from mnnconv.runtime import backends
from mnnconv.runtime.executor import Executor
from mnnconv.runtime.options import SessionOptions
from mnnconv.runtime.planning.append import Append

#: A prompt runs this many tokens at a time, which bounds its memory and keeps its activations in the caches.
CHUNK = 192
MIN_CAPACITY = 1024
# The graph gets the count of cached tokens plus this, as sizes of 0 and 1, and equal ones, need plans of their own.
_BIAS = 1 << 24


class Runner:
    """Threads may share one; their runs take turns."""

    def __init__(self, folder: Folder, options: SessionOptions) -> None:
        self._folder = folder
        with collector_paused():
            graph = backends.with_usable_weights(_appending(decoding_graph(folder)), options)
        self._executor = Executor(graph, backends.create(options), size_inputs=[2])
        self.weight_bytes = sum(x.array.nbytes for x in graph.use_counts() if isinstance(x, Const))
        self.vocabulary: int = graph.results[0].dim(-1)
        self._caches = [np.zeros((x.dim(0), 0, x.dim(2)), F32) for x in graph.inputs[3:]]
        self._tokens: list[int] = []  # those in the caches
        # LongRoPE rotates all tokens of a text that is longer than this by other angles. A run knows only its own end.
        self._long_from = folder.count("longrope_from") or 0
        self._lock = threading.Lock()
        # So that the first answer comes as quickly as later ones. The very first plan may serve only its own shapes.
        for count in CHUNK, CHUNK - 1, 1:
            self._plan(count)

    @property
    def cache_bytes_per_token(self) -> int:
        return sum(cache.shape[0] * cache.shape[2] * cache.itemsize for cache in self._caches)

    def clear(self) -> None:
        with self._lock:
            self._tokens = []

    def logits(self, tokens: list[int]) -> np.ndarray:
        """Only what follows the prefix that `tokens` shares with the cache is computed."""
        with self._lock:
            same_angles = (len(tokens) > self._long_from) == (len(self._tokens) > self._long_from)
            kept = min(_shared_length(tokens, self._tokens), len(tokens) - 1) if same_angles else 0
            del self._tokens[kept:]
            try:
                self._reserve(len(tokens))
                for end in self._chunk_ends(kept, len(tokens)):
                    logits = self._run(tokens[len(self._tokens) : end])
            except MemoryError:
                raise UnsupportedError(f"there is not enough memory for {len(tokens)} tokens") from None
            except ShapeError as error:
                raise InvalidModelError(f"{self._folder.model_path} does not run: {error}") from None
        return logits

    def _chunk_ends(self, start: int, end: int) -> list[int]:
        """The chunks are equal, so that none is too short to be fast."""
        count = math.ceil((end - start) / CHUNK)
        ends = [start + (end - start) * (i + 1) // count for i in range(count)]
        return [n for n in ends if n > self._long_from] or ends

    def _run(self, new: Sequence[int]) -> np.ndarray:
        start = len(self._tokens)
        positions = np.arange(start, start + len(new), dtype=I32)
        inputs = [self._folder.embed(new), positions, np.array(start + _BIAS, I32), *self._caches]
        (logits,) = self._executor.run(inputs)
        self._tokens += new
        return np.asarray(logits[0])

    def _plan(self, count: int) -> None:
        """The plan for so many new tokens serves any length of the cache."""
        width = self._executor.graph.inputs[0].dim(1)
        caches = [(cache.shape[0], MIN_CAPACITY, cache.shape[2]) for cache in self._caches]
        self._executor.plan([(count, width), (count,), (CHUNK + _BIAS,), *caches])

    def _reserve(self, length: int) -> None:
        """When the caches are full, they move to buffers of twice the length."""
        if length <= self._caches[0].shape[1]:
            return
        capacity, used = max(MIN_CAPACITY, 2 * self._caches[0].shape[1], length + MIN_CAPACITY // 2), len(self._tokens)
        free, larger = allocate(capacity * self.cache_bytes_per_token).view(F32), []
        for cache in self._caches:
            heads, _, size = cache.shape
            part, free = np.split(free, [heads * capacity * size])
            larger.append(part.reshape(heads, capacity, size))
            larger[-1][:, :used] = cache[:, :used]
        self._caches = larger


def _shared_length(a: list[int], b: list[int]) -> int:
    shorter = min(len(a), len(b))
    return shorter if a[:shorter] == b[:shorter] else next(i for i in range(shorter) if a[i] != b[i])


def _appending(decoding: Decoding) -> Graph:
    """From the embeddings, the positions, the count of cached tokens and a buffer for each cache, to the logits.

    A session's state would keep a length for each cache, which costs more than some models take for a token.
    """
    embeddings, positions, *caches = decoding.graph.inputs
    biased = Value(Type(I32, ()), "cached tokens")
    length = biased - _BIAS
    buffers = {cache: Value(cache.type, cache.name) for cache in caches}

    def append(node: Node) -> Value | None:
        if not node.inputs or node.inputs[0] not in buffers:
            return None
        past, new = node.inputs
        return Append(1).apply(buffers[past], length, new)[0]

    inputs = [embeddings, positions, biased, *buffers.values()]
    return rewrite(Graph(inputs, {"logits": decoding.graph.outputs["logits"]}), append)
