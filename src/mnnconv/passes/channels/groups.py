"""Units that are interchangeable, and the counts of them that suit vector kernels."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mnnconv.ir import Node
from mnnconv.passes.channels.tracing import Channels

# Kernels work on 4, 8 or 16 channels at once. A layer keeps a multiple of the widest that it holds this many times.
_VECTORS, _LEAST_VECTORS = (16, 8, 4), 8


@dataclass(frozen=True)
class Group:
    """Units with the same number of channels in every tensor, such as the outputs of one layer, or its heads."""

    units: np.ndarray
    #: The layers whose outputs they are.
    layers: tuple[Node, ...]
    #: How many outputs a unit is, in the layer where they are fewest.
    width: int

    def removable(self, multiple: int = 1) -> list[int]:
        """The ascending counts of units that leave whole vectors of channels, and a `multiple` of them."""
        total = len(self.units)
        vector = next((n for n in _VECTORS if total * self.width >= n * _LEAST_VECTORS), _VECTORS[-1])
        channels = math.lcm(vector, multiple) if total * self.width % multiple == 0 else vector
        step = channels // math.gcd(channels, self.width)
        return [total - kept for kept in reversed(range(step, total, step))]


def find_groups(channels: Channels) -> list[Group]:
    """All units that are not frozen, in the order of their layers."""
    labels, used = np.zeros(channels.unit_count, int), 1
    for x in channels.tracks:
        units, counts = np.unique(channels.units(x), return_counts=True)
        kinds, refined = np.unique(labels[units] * (counts.max() + 1) + counts, return_inverse=True)
        labels[units], used = used + refined, used + len(kinds)
    labels[0] = -1
    widths: dict[int, dict[Node, int]] = {}
    for layer in channels.layers:
        units = channels.units(layer.output)
        found, firsts = np.unique(labels[units], return_index=True)
        for label, first in zip(found.tolist(), firsts, strict=True):
            widths.setdefault(label, {})[layer] = int((units == units[first]).sum())
    widths.pop(-1, None)
    return [Group(np.flatnonzero(labels == label), tuple(each), min(each.values())) for label, each in widths.items()]
