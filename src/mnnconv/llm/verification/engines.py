"""What runs a folder for a check."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from mnnconv.ir import F32, I32
from mnnconv.llm.decoding import decoding_graph
from mnnconv.llm.folder import Folder
from mnnconv.llm.template import Messages
from mnnconv.stock.client import Stock


class Engine(Protocol):
    name: str
    #: How much of the limit on KL divergence decoding with the cache may differ by from one pass.
    cache_share: float

    def encode(self, text: str) -> Sequence[int]: ...

    def render(self, messages: Messages) -> str: ...

    def logits(self, ids: np.ndarray, steps: int = 0) -> np.ndarray:
        """[S,V] from an empty cache. The last `steps` tokens are run one by one, and the others in one pass."""


class OwnEngine:
    """Our reference backend, in float32. It reads each matrix as it needs it, so it takes little memory."""

    name, cache_share = "mnnconv", 1e-3

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._graph = decoding_graph(folder, all_logits=True, streamed=True).graph

    def encode(self, text: str) -> Sequence[int]:
        return self._folder.tokenizer.encode(text)

    def render(self, messages: Messages) -> str:
        template = self._folder.template()
        return template.render(messages) if template else "".join(message["content"] for message in messages)

    def logits(self, ids: np.ndarray, steps: int = 0) -> np.ndarray:
        caches = [np.zeros([n or 0 for n in past.shape], F32) for past in self._graph.inputs[2:]]
        parts = []
        for positions in _passes(np.arange(len(ids), dtype=I32), steps):
            logits, *caches = self._graph.eval([self._folder.embed(ids[positions]), positions, *caches])
            parts.append(logits)
        return np.concatenate(parts) if steps else parts[0]


class StockEngine:
    """Its kernels for one token round otherwise than those for many."""

    cache_share = 0.5

    def __init__(self, folder: Folder, stock: Stock) -> None:
        self._stock, self._config = stock, folder.config_path
        build, settings = stock.build(), stock.settings
        self.name = f"stock MNN {build.version} on {build.machine}"
        self.name += f" ({settings.backend}, precision {settings.precision}, memory {settings.memory})"

    def encode(self, text: str) -> Sequence[int]:
        return self._stock.language_model(self._config, "encode", text)

    def render(self, messages: Messages) -> str:
        return self._stock.language_model(self._config, "render", list(map(dict, messages)))

    def logits(self, ids: np.ndarray, steps: int = 0) -> np.ndarray:
        data = self._stock.language_model(self._config, "logits", [part.tolist() for part in _passes(ids, steps)])
        return np.frombuffer(data, F32).reshape(len(ids), -1)


def _passes(tokens: np.ndarray, steps: int) -> list[np.ndarray]:
    return np.split(tokens, range(len(tokens) - steps, len(tokens)))
