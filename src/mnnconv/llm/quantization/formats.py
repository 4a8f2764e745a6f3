"""Which width and block each matrix gets."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mnnconv.llm.architecture import Architecture
from mnnconv.quantize.bit_allocation import Choice, fit_to_size
from mnnconv.quantize.weight_formats import Format

#: A matrix, by its layer and its name in `Layer`. Those of `Ends` have the layer None.
Place = tuple[int | None, str]

DEFAULT_BLOCK, _SMALL_BLOCK = 64, 32
#: What a 4-bit model's files may take for each weight.
MAX_BITS = 5
# Halving every block adds 11% to the size and removes about 27% of the noise. A step must do better than that, as it
# also costs speed.
_MIN_YIELD = 3.0
# A float16 scale and offset.
_BYTES_OF_A_BLOCK = 4
# The most that the graph takes beside the matrices: for each layer, and for each element of a head in a rope's tables.
_BYTES_OF_A_LAYER, _BYTES_OF_A_ROTATION = 4096, 3072


@dataclass(frozen=True)
class Request:
    bits: int
    #: None leaves it to each matrix.
    block: int | None

    def formats(self, inputs: int) -> list[Format]:
        """Those that a matrix with so many inputs may get, from the one asked for.

        Stock's engine holds 5 to 7 bits as 8, and its embeddings take only 4 or 8, so those two are the widths.
        """
        asked = Format(self.bits, usable_block(inputs, self.block or DEFAULT_BLOCK))
        if self.bits == 8:
            return [asked]
        finer = Format(self.bits, usable_block(inputs, self.block or _SMALL_BLOCK))
        return list(dict.fromkeys([asked, finer, Format(8, asked.block)]))


def usable_block(inputs: int, wanted: int) -> int:
    """The largest multiple of 32 that divides both, or else the whole row."""
    block = math.gcd(inputs, wanted)
    return inputs if block % _SMALL_BLOCK else block


def stored_bytes(shape: tuple[int, ...], format: Format) -> int:
    rows, inputs = shape
    return rows * (inputs * format.bits // 8 + inputs // (format.block or inputs) * _BYTES_OF_A_BLOCK)


def allocate(architecture: Architecture, choices: Mapping[Place, Sequence[Choice]], floats: int) -> dict[Place, Format]:
    """Widen the most sensitive matrices within `MAX_BITS`, which also pays for the graph and for `floats` numbers."""
    ropes = {kind.rope for kind in architecture.layers}
    graph = len(architecture.layers) * _BYTES_OF_A_LAYER + len(ropes) * architecture.head_size * _BYTES_OF_A_ROTATION
    return fit_to_size(choices, architecture.weight_count * MAX_BITS // 8 - graph - 4 * floats, _MIN_YIELD)
