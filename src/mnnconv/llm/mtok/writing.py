"""From a tokenizer of the `tokenizers` package to the bytes of `tokenizer.mtok`."""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers

from mnnconv.errors import UnsupportedError
from mnnconv.llm.mtok import markers, steps
from mnnconv.llm.mtok.pipeline import AddedToken, Pipeline

_HEADER = "430 4"
# It sorts after every token, and no text has it.
_FILLER = "\U0010ffff\U0010ffff"


class TokenizerFile:
    """Raises `UnsupportedError` for a tokenizer whose ids stock could not reproduce."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        described = json.loads(tokenizer.to_str())
        self._pipeline = _pipeline(described, tokenizer)
        self._decoders = [data for step in steps.flattened(described["decoder"]) for data in steps.decoder(step)]
        self._byte_fallback = bool(described["model"]["byte_fallback"])
        self.boundary = self._pipeline.boundary

    def encoded(self, stop_ids: Sequence[int], prefix_ids: Sequence[int], special_tokens: Mapping[str, str]) -> bytes:
        """The header lists no special ids, as stock would match those first, without their flags and in any order."""
        pipeline = self._pipeline
        header = f"{_HEADER}\n0 {len(stop_ids)} {len(prefix_ids)}\n{' '.join(map(str, [*stop_ids, *prefix_ids]))}\n"
        added = [
            struct.pack("<I3?", t.id, t.special, t.lstrip, t.rstrip) + steps.text(t.content) for t in pipeline.added
        ]
        eos, bos = (steps.text(special_tokens.get(name, "")) for name in ("eos_token", "bos_token"))
        no_template, no_clean_up = bytes(4), bytes(1)
        return b"".join(
            [
                header.encode(),
                steps.sequence(steps.NORMALIZERS, pipeline.normalizers),
                steps.sequence(steps.PRE_TOKENIZERS, pipeline.pre_tokenizers),
                self._model(),
                steps.sequence(steps.DECODERS, self._decoders),
                struct.pack("<I", len(added)),
                *added,
                no_template + eos + no_clean_up + bos,
            ]
        )

    def _model(self) -> bytes:
        """Stock finds a token by bisection, which never looks at the last entries if more fillers come before them."""
        ids, repeated = self._pipeline.vocabulary, self._pipeline.decoded_as
        spare = max(ids.values()) + 1
        fillers = max(spare + 1 - len(ids), len(repeated) + 1) if repeated or spare > len(ids) else 0
        entries = [*sorted(ids.items()), *[(_FILLER, spare)] * fillers, *((token, ids[token]) for token in repeated)]
        ranks = {(ids[left], ids[right]): rank for rank, (left, right) in enumerate(self._pipeline.merges)}
        merges = np.array([(*pair, rank) for pair, rank in sorted(ranks.items())], "<u4")
        head = struct.pack("<BI??I", 0, len(entries), self._byte_fallback, False, len(merges))
        return b"".join([head, *(steps.text(token) + struct.pack("<I", n) for token, n in entries), merges.tobytes()])


def _pipeline(described: Mapping[str, Any], tokenizer: tokenizers.Tokenizer) -> Pipeline:
    model, pre_steps = described["model"], list(steps.flattened(described["pre_tokenizer"]))
    byte_level = bool(pre_steps) and pre_steps[-1]["type"] == "ByteLevel"
    _check_model(model, byte_level)
    added = [_added_token(entry, tokenizer) for entry in described["added_tokens"]]
    pipeline = Pipeline(
        normalizers=[data for step in steps.flattened(described["normalizer"]) for data in steps.normalizer(step)],
        pre_tokenizers=[data for step in pre_steps for data in steps.pre_tokenizer(step)],
        vocabulary=model["vocab"] | {token.content: token.id for token in added},
        merges=list(map(tuple, model["merges"])),
        added=added,
    )
    for index, step in enumerate(pre_steps):
        if step["type"] != "Metaspace":
            continue
        if step["split"] or step["prepend_scheme"] == "always":  # stock's steps look for spaces alone
            pipeline.normalizers.append(steps.replace(step["replacement"], " "))
        if step["prepend_scheme"] == "first":
            if len(pre_steps) > 1 or described["normalizer"]:
                raise UnsupportedError("a tokenizer with other steps beside a Metaspace whose prepend_scheme is first")
            markers.prefix_only_at_start(pipeline, step["replacement"])
        elif index:
            raise UnsupportedError("a tokenizer with another pre-tokenizer before its Metaspace")
    if model["ignore_merges"] and (words := _without_merges(model) - {token.content for token in added}):
        if not byte_level:
            raise UnsupportedError("ignore_merges in a tokenizer that is not byte-level")
        markers.whole_words(pipeline, words)
    if not byte_level:
        pipeline.pre_tokenizers.append(_between_words(pipeline.merges))
    return pipeline


def _between_words(merges: Sequence[tuple[str, str]]) -> bytes:
    """Cuts before a space wherever no merge could join across it. Stock's time grows with the square of a piece."""
    joining = {"▁", *(left[-1] for left, right in merges if right.startswith("▁"))}
    return steps.split(f"[^{steps.escaped(''.join(sorted(joining)))}](?=▁)", steps.JOIN_PREVIOUS)


def _check_model(model: Mapping[str, Any], byte_level: bool) -> None:
    if model["type"] != "BPE":
        raise UnsupportedError(f"a {model['type']} tokenizer; these models have BPE")
    for setting in "dropout", "continuing_subword_prefix", "end_of_word_suffix":
        if model[setting]:
            raise UnsupportedError(f"the tokenizer's setting {setting}")
    has_all_bytes = byte_level and model["vocab"].keys() >= set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    if model["unk_token"] and not model["byte_fallback"] and not has_all_bytes:
        raise UnsupportedError("a tokenizer without byte_fallback, as stock MNN drops what its unk_token stands for")


def _added_token(entry: Mapping[str, Any], tokenizer: tokenizers.Tokenizer) -> AddedToken:
    content, normalizer = entry["content"], tokenizer.normalizer
    if entry["single_word"]:
        raise UnsupportedError(f"single_word on the added token {content!r}")
    spaced = content.replace("▁", " ")  # it would be found there too
    if entry["normalized"] and normalizer and normalizer.normalize_str(spaced) != spaced:
        raise UnsupportedError(f"normalized on the added token {content!r}, which the normalizer changes")
    return AddedToken(*(entry[name] for name in AddedToken._fields))


def _without_merges(model: Mapping[str, Any]) -> set[str]:
    """The tokens that merging their own characters does not give."""
    vocabulary = model["vocab"]
    merging = tokenizers.models.BPE(vocabulary, list(map(tuple, model["merges"])))
    spelled = (token for token in vocabulary if all(letter in vocabulary for letter in token))
    return {token for token in spelled if len(merging.tokenize(token)) > 1}
