"""The layers, a family to a module. Each module adds its functions to the table in `table`."""

from mnnconv.frontends.caffe.layers import (
    detection,
    elementwise,
    learned,
    pooling,
    recurrent,
    resizing,
    shapes,
    sources,
    statistics,
)
from mnnconv.frontends.caffe.layers.table import check, supported_ops, translate

__all__ = [
    "check",
    "detection",
    "elementwise",
    "learned",
    "pooling",
    "recurrent",
    "resizing",
    "shapes",
    "sources",
    "statistics",
    "supported_ops",
    "translate",
]
