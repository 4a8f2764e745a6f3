"""What is settled about a float model before its weights are rounded."""

from __future__ import annotations

import logging
from dataclasses import replace

import numpy as np

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.llm import probes, reference
from mnnconv.llm.headroom import with_headroom
from mnnconv.llm.source import Source
from mnnconv.llm.verification.divergence import Divergence
from mnnconv.llm.weights import Matrix, Model

log = logging.getLogger(__name__)

_PROBE_SHAPE = 4, 48
_CAP_TOKENS = 256
#: Leaving out the attention cap may cost a tenth of the KL divergence that the rounding may, and no more than this.
_MAX_CAP_KL = 0.02


def prepared(source: Source, bits: int, threads: int) -> Model:
    """The model as stock's engine can compute it: without an attention cap, and within the range of float16."""
    _check_vocabulary(source)
    model = replace(source.model, architecture=replace(source.model.architecture, attention_cap=None))
    prose = source.tokenizer.encode(probes.prose(), add_special_tokens=False).ids
    if source.model.architecture.attention_cap:
        _check_without_cap(source, model, np.array([[*source.prefix_ids, *prose[:_CAP_TOKENS]]]), bits, threads)
    count, length = _PROBE_SHAPE
    rows = [[*source.prefix_ids, *prose[start:]] for start in range(0, len(prose), len(prose) // count + 1)]
    for _, chat in probes.renderings(source.template)[-1:]:
        rows[0] = source.tokenizer.encode(chat, add_special_tokens=False).ids + prose
    return with_headroom(model, np.array([np.resize(row, length) for row in rows]), threads)


def in_float16(matrix: Matrix) -> Matrix:
    assert isinstance(matrix, np.ndarray)
    if max(matrix.max(), -matrix.min()) > np.finfo(np.float16).max:
        raise UnsupportedError("a weight that is too large for float16")
    for start in range(0, len(matrix), 4096):  # in place, as a table of embeddings may take gigabytes
        matrix[start : start + 4096] = matrix[start : start + 4096].astype(np.float16)
    return matrix


def _check_vocabulary(source: Source) -> None:
    """Added tokens may lie beyond the model's, as Gemma 3's for pictures does."""
    rows, needed = source.model.architecture.vocabulary, source.tokenizer.get_vocab(with_added_tokens=False).values()
    chats = (source.tokenizer.encode(text).ids for _, text in probes.renderings(source.template))
    if (largest := max(*needed, *source.prefix_ids, *(max(ids, default=0) for ids in chats))) >= rows:
        raise InvalidModelError(f"the tokenizer gives the id {largest:,}, but the model has only {rows:,} embeddings")


def _check_without_cap(source: Source, uncapped: Model, ids: np.ndarray, bits: int, threads: int) -> None:
    log.info("measuring what the attention cap does")
    meter = Divergence()
    meter.add(reference.logits(source.model, ids, threads)[0], reference.logits(uncapped, ids, threads)[0], ids[0, 1:])
    cost = f"stock MNN's attention has no cap, which costs this model a KL divergence of {meter.kl:.2g}"
    if meter.kl > (limit := min(meter.limit(bits) / 10, _MAX_CAP_KL)):
        raise UnsupportedError(f"attn_logit_softcapping: {cost}; the limit at {bits} bits is {limit:.2g}")
    log.warning("attn_logit_softcapping: %s", cost)
