"""A `.mnn` file as the source, as when a quantized file is compared with its float original: stock MNN runs it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from mnnconv.frontends.selection import Selection
from mnnconv.stock.client import Stock


def run(
    path: Path, inputs: Mapping[str, np.ndarray], outputs: Sequence[str], selection: Selection
) -> dict[str, np.ndarray]:
    with Stock() as stock:
        return stock.run(path, inputs)
