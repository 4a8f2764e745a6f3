"""How many of a float detector's detections its quantized self still makes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from mnnconv.quantize.heads import BOX, Head, JoinedHead, SelectedHead, SplitHead, TableHead
from mnnconv.quantize.report import Survival

Outputs = Mapping[str, np.ndarray]

#: A detection has this score at least, and two boxes of one class show the same object from this IoU on.
LEAST_SCORE, LEAST_OVERLAP = 0.5, 0.5
# Only so many of an image's best candidates are compared.
_MOST_CANDIDATES = 1000
# Boxes are corners if this share of them end after they start, or else centres and sizes if as many sizes are positive.
_NEARLY_ALL = 0.98


@dataclass(frozen=True)
class _Candidates:
    """All that a head gives for one image."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    def best_first(self) -> np.ndarray:
        """The positions of those that score enough."""
        confident = np.flatnonzero(self.scores >= LEAST_SCORE)
        return confident[np.argsort(-self.scores[confident], kind="stable")][:_MOST_CANDIDATES]


class SurvivalMeter:
    def __init__(self, head: Head) -> None:
        self._head = head
        self._found = self._kept = self._added = 0

    def add(self, exact: Outputs, actual: Outputs) -> None:
        """One sample. What a head's numbers mean is always read from the float model's."""
        for before, after in zip(*(_images(self._head, side, exact) for side in (exact, actual)), strict=True):
            wanted, given = before.best_first(), after.best_first()
            found, made = _suppressed(before, wanted, before), _suppressed(after, given, before)
            self._found += len(found)
            self._kept += int(_matches(before, found, after, given, before).any(1).sum())
            self._added += int((~_matches(after, made, before, wanted, before).any(1)).sum())

    def report(self) -> Survival:
        return Survival(self._found, self._kept, self._added)


def _suppressed(image: _Candidates, positions: np.ndarray, exact: _Candidates) -> np.ndarray:
    """Non-maximum suppression, so that an object counts once."""
    same = _matches(image, positions, image, positions, exact)
    kept: list[int] = []
    for i in range(len(positions)):
        if not same[i, kept].any():
            kept.append(i)
    return positions[kept]


def _matches(a: _Candidates, rows: np.ndarray, b: _Candidates, columns: np.ndarray, exact: _Candidates) -> np.ndarray:
    """Which pairs show one object. Boxes that are still offsets from their anchors go by the anchor."""
    same_class: np.ndarray = a.labels[rows, None] == b.labels[columns]
    starts, ends = exact.boxes[:, :2], exact.boxes[:, 2:]
    if np.sum(ends >= starts) >= _NEARLY_ALL * ends.size:
        first, second = a.boxes[rows], b.boxes[columns]
    elif np.sum(ends >= 0) >= _NEARLY_ALL * ends.size:
        first, second = _corners(a.boxes[rows]), _corners(b.boxes[columns])
    else:
        return np.logical_and(same_class, rows[:, None] == columns)
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    shared = sides.clip(min=0).prod(2)
    return np.logical_and(same_class, shared >= LEAST_OVERLAP * (_areas(first)[:, None] + _areas(second) - shared))


def _corners(boxes: np.ndarray) -> np.ndarray:
    centres, sizes = boxes[:, :2], boxes[:, 2:]
    return np.concatenate([centres - sizes / 2, centres + sizes / 2], 1)


def _areas(corners: np.ndarray) -> np.ndarray:
    return np.asarray((corners[:, 2:] - corners[:, :2]).prod(1))


def _images(head: Head, outputs: Outputs, exact: Outputs) -> Iterator[_Candidates]:
    match head:
        case JoinedHead(name, axis, count):
            rows, exact_rows = (_by_image(np.moveaxis(side[name], axis, -1)) for side in (outputs, exact))
            scores = rows[..., BOX : BOX + count]
            if _has_objectness(exact_rows[..., BOX : BOX + count]):
                scores = scores[..., :1] * scores[..., 1:]
            yield from map(_Candidates, rows[..., :BOX], scores.max(2), scores.argmax(2))
        case SplitHead(boxes, name, are_logits):
            scores = _object_scores(outputs[name], exact[name], are_logits=are_logits)
            yield from map(_Candidates, outputs[boxes], scores.max(2), scores.argmax(2))
        case SelectedHead(boxes, names):
            whole = [name for name in names if _is_whole(exact[name])]
            scores = outputs[next((name for name in names if name not in whole), names[0])]
            labels = outputs[whole[0]] if whole else np.zeros_like(scores)
            yield from map(_Candidates, _by_image(outputs[boxes]), np.atleast_2d(scores), np.atleast_2d(labels))
        case TableHead(name):
            rows = _by_image(outputs[name])[..., -(BOX + 2) :]
            if _is_whole(exact[name][..., -1]):
                yield from map(_Candidates, rows[..., :BOX], rows[..., BOX], rows[..., -1])
            else:
                yield from map(_Candidates, rows[..., 2:], rows[..., 1], rows[..., 0])


def _by_image(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(int(np.prod(rows.shape[:-2])), *rows.shape[-2:])


def _is_whole(array: np.ndarray) -> bool:
    return array.dtype.kind != "f" or bool((array == np.rint(array)).all())


def _has_objectness(scores: np.ndarray) -> bool:
    """Most anchors show nothing. Classes that are conditional on a first score are likely even there."""
    if scores.shape[-1] < 2:
        return False
    return bool(np.median(scores[..., 1:].max(-1)) > max(10 * np.median(scores[..., 0]), 0.05))


def _object_scores(scores: np.ndarray, exact: np.ndarray, *, are_logits: bool) -> np.ndarray:
    """Probabilities without that of the background: a first or last class that is likely for most anchors."""
    even = 0 if are_logits else 0.5
    is_best = exact >= exact.max(-1, keepdims=True)
    ends = (0, -1) if exact.shape[-1] > 1 else ()
    background = next((end for end in ends if np.mean(is_best[..., end] & (exact[..., end] > even)) > 0.5), None)
    if are_logits and background is None:
        scores = (1 + np.tanh(scores / 2)) / 2
    elif are_logits:
        scores = np.exp(scores - scores.max(-1, keepdims=True))
        scores /= scores.sum(-1, keepdims=True)
    return scores if background is None else np.delete(scores, background, -1)
