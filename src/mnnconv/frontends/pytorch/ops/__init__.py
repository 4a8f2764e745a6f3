"""The meaning of each op that is not left to PyTorch's decompositions. Importing a module here fills the table."""

from mnnconv.frontends.pytorch.ops import (
    control,
    elementwise,
    indexing,
    normalization,
    numbers,
    quantization,
    random,
    ranking,
    reduction,
    sampling,
    sequences,
    shape,
    spectral,
    views,
    windows,
)
from mnnconv.frontends.pytorch.ops.table import translates

__all__ = [
    "control", "elementwise", "indexing", "normalization", "numbers", "quantization", "random", "ranking",
    "reduction", "sampling", "sequences", "shape", "spectral", "translates", "views", "windows",
]  # fmt: skip
