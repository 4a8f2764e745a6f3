"""What a page shows. Whatever belongs to a layer is keyed by the layer's position."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from mnnconv.inspection.listing import LayerSummary

#: A text, alone or with the name of its colour on a terminal.
Cell = str | tuple[str, str]
#: Headings and rows; a heading that starts with `>` aligns its column to the right. A line has None and one row.
Block = tuple[Sequence[str] | None, Sequence[Sequence[Cell]]]


@dataclass(frozen=True)
class Scale:
    """The values at the two ends of the colours. `hot` is the smaller where less is worse."""

    cold: float
    hot: float
    logarithmic: bool = False

    def heat(self, value: float) -> float:
        """From 0 to 1."""
        if self.logarithmic:
            share = math.log(value / self.cold, self.hot / self.cold) if value > 0 else 0
        else:
            share = (value - self.cold) / (self.hot - self.cold or 1)
        return min(max(share, 0), 1)


@dataclass(frozen=True)
class Measure:
    """A finite figure for some of the layers. Without a `scale` it is a cost, which adds up over layers."""

    title: str
    values: Mapping[int, float]
    show: Callable[[float], str]
    scale: Scale | None = None


@dataclass(frozen=True, kw_only=True)
class Page:
    command: str
    version: str = ""
    model: str
    passed: bool | None = None
    #: The few figures that head the page.
    figures: Mapping[str, str]
    #: What a reader must not miss.
    findings: Sequence[str] = ()
    layers: Sequence[LayerSummary]
    #: The first colours the page when it opens.
    measures: Sequence[Measure]
    #: Columns of words, by their titles.
    labels: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    #: The layers to draw attention to, each with a word or two that say why.
    marks: Mapping[int, str] = field(default_factory=dict)
    printed: Sequence[Block] = ()
