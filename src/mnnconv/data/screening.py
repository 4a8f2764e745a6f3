"""Whether samples can show how a model behaves. On blank, repeated or dark ones, any damage to a model looks slight."""

from __future__ import annotations

import hashlib
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mnnconv import image, progress
from mnnconv.data.preprocessing import Images
from mnnconv.data.samples import Data, Sample, find_samples
from mnnconv.errors import UsageError
from mnnconv.ir import Graph
from mnnconv.parallel import ordered_map

log = logging.getLogger(__name__)

# With this many usable samples, the blank and repeated ones are merely left out.
_ENOUGH = 10
# An input of fewer elements may well be constant in a real sample.
_LEAST_ELEMENTS = 16
# An array of fewer elements is not taken for an image.
_LEAST_PIXELS = 256
# JPEG leaves ripples of a level or two in a flat colour.
_RIPPLE = 2
# Images that span less than this share of their range were read at the wrong depth, or are dark or washed out.
_SLIVER = 1 / 8
# The share of the darkest, and of the brightest, pixels that count as noise.
_STRAY_PIXELS = 1e-4
# Images that differ by less than this share of their own contrast show one scene.
_LEAST_VARIETY = 0.05


def representative_samples(
    path: Path, graph: Graph, images: Images, limit: int | None, scratch: Path, threads: int = 1
) -> Data:
    """`find_samples`, without blank and repeated ones. It raises `UsageError` if they cannot stand for real inputs."""
    data = find_samples(path, graph, images, limit, scratch, threads)
    if data.pictures and not images.is_stated and graph.inputs[0].dtype.itemsize > 1:
        raise UsageError(
            f"images need the model's preprocessing, (pixel - mean) / std: give its mean and std, as in "
            f"--mean 127.5 --std 127.5, or --mean 0 --std 1 if {graph.inputs[0].name!r} takes pixels from 0 to 255"
        )
    survey = _Survey(data.pictures)
    report, kept = progress.reporter(), []
    for number, look in enumerate(ordered_map(partial(_look_at, pictures=data.pictures), data.samples, threads)):
        report("Checking the samples", number, len(data.samples))
        if survey.accepts(look):
            kept.append(data.samples[number])
    survey.check_range(path)
    if dropped := len(data.samples) - len(kept):
        flaws = [f"{count} {flaw}" for flaw, count in survey.rejected.items() if count]
        summary = f"of the {len(data.samples)} samples in {path}, {' and '.join(flaws)}"
        if len(kept) < _ENOUGH and len(kept) <= dropped:
            raise UsageError(f"{summary}; give varied samples like those that the model will meet")
        log.warning("%s, and are left out", summary)
    survey.check_variety(path)
    return replace(data, samples=kept)


class _Look(NamedTuple):
    """What one sample shows alone. `levels` is the histogram of the pixels of an image file."""

    arrays: list[np.ndarray]
    constant: bool
    digest: bytes
    levels: np.ndarray | None


def _look_at(sample: Sample, *, pictures: bool) -> _Look:
    arrays = sample.read()
    if not pictures:
        return _Look(arrays, _is_constant(arrays), _digest(arrays), None)
    pixels = image.read(sample.origin)
    planes = np.stack([np.bincount(plane.ravel(), minlength=256) for plane in np.moveaxis(pixels, -1, 0)])
    constant = all(np.ptp(np.flatnonzero(counts)) <= _RIPPLE for counts in planes)
    return _Look(arrays, constant, _digest(arrays), planes.sum(0))


class _Survey:
    """Statistics of the samples, gathered one at a time."""

    def __init__(self, pictures: bool) -> None:
        self.rejected = {"are constant": 0, "repeat another": 0}
        self._pictures = pictures
        self._digests: set[bytes] = set()
        self._levels = np.zeros(256, np.int64)  # the histogram of the pixels of image files
        self._low, self._high = math.inf, -math.inf  # of the arrays that are images
        self._first: np.ndarray | None = None
        self._largest_change = 0.0  # from the first image, as a root mean square

    def accepts(self, look: _Look) -> bool:
        if look.constant:
            self.rejected["are constant"] += 1
            return False
        if look.digest in self._digests:
            self.rejected["repeat another"] += 1
            return False
        self._digests.add(look.digest)
        if look.levels is not None:
            self._levels += look.levels
        if look.levels is not None or _is_image(look.arrays):
            self._add_image(look.arrays[0])
        return True

    def _add_image(self, array: np.ndarray) -> None:
        self._low, self._high = min(self._low, float(array.min())), max(self._high, float(array.max()))
        if self._first is None:
            self._first = array
        change = math.inf
        if array.shape == self._first.shape:
            change = math.sqrt(np.mean(np.square(array.astype(float) - self._first)))
        self._largest_change = max(self._largest_change, change)

    def check_range(self, path: Path) -> None:
        if self._first is None:
            return
        low, high = self._low, self._high
        if self._pictures:
            shares = np.cumsum(self._levels) / self._levels.sum()
            low, high = np.searchsorted(shares, [_STRAY_PIXELS, 1 - _STRAY_PIXELS]).tolist()
            bottom, top = 0.0, 255.0
        elif self._first.dtype.itemsize == 1:
            bottom, top = np.iinfo(self._first.dtype).min, np.iinfo(self._first.dtype).max
        else:
            bottom, top = min(low, 0), max(high, 0)  # a quantized range always holds zero
        if high - low < _SLIVER * (top - bottom):
            raise UsageError(
                f"the samples in {path} use a sliver of their range, {low:g} to {high:g} of {bottom:g} to {top:g}; "
                "check how they were scaled"
            )

    def check_variety(self, path: Path) -> None:
        if self._first is None or len(self._digests) == 1:
            return
        if self._largest_change < _LEAST_VARIETY * self._first.std():
            raise UsageError(
                f"the {len(self._digests)} samples in {path} repeat one image, with little change; "
                "give varied samples like those that the model will meet"
            )


def _is_constant(arrays: Sequence[np.ndarray]) -> bool:
    """A small input, such as a sample rate, has no say. One of a single colour has a value for each channel."""
    large = [array for array in arrays if array.size >= _LEAST_ELEMENTS]
    return bool(large) and all(array.min() == array.max() or _is_one_colour(array) for array in large)


def _is_one_colour(array: np.ndarray) -> bool:
    if not _is_image([array]):
        return False
    channels_first, channels_last = (-2, -1), (-3, -2)
    planes = channels_first if array.shape[-3] <= 4 else channels_last
    return not np.ptp(array, axis=planes).any()


def _is_image(arrays: Sequence[np.ndarray]) -> bool:
    """Whether a sample is one array of floats or bytes, with up to four channels before or after its two sides."""
    (array, *others) = arrays
    if others or array.ndim != 4 or array.size < _LEAST_PIXELS or array.dtype.name not in ("float32", "uint8", "int8"):
        return False
    _, first, middle, last = array.shape
    return middle > 4 and min(first, last) <= 4 < max(first, last)


def _digest(arrays: Sequence[np.ndarray]) -> bytes:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(repr(array.shape).encode() + array.tobytes())
    return digest.digest()
