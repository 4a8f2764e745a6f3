"""The translations, one subject a module. Keyword defaults are TensorFlow's, as a file may leave those out."""

from mnnconv.frontends.tensorflow.ops import (
    arithmetic,
    arrays,
    boxes,
    control,
    eight_bit,
    images,
    indexing,
    layers,
    lists,
    loops,
    quantization,
    random,
    recurrent,
    reductions,
    signals,
)
from mnnconv.frontends.tensorflow.table import translates

__all__ = [
    "TABLES",
    "arithmetic",
    "arrays",
    "boxes",
    "control",
    "eight_bit",
    "images",
    "indexing",
    "layers",
    "loops",
    "quantization",
    "recurrent",
    "reductions",
]

TABLES = (translates, lists.TensorList.ops, random.Seeded.ops, signals.Complex.ops)
