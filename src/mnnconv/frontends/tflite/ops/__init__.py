"""The translations, by subject. Each module adds its own to `translates`."""

from mnnconv.frontends.tflite.ops import (
    arithmetic,
    control,
    detection,
    layers,
    lookups,
    mediapipe,
    random,
    recurrent,
    shapes,
    spectral,
)
from mnnconv.frontends.tflite.table import translates

__all__ = [
    "arithmetic",
    "control",
    "detection",
    "layers",
    "lookups",
    "mediapipe",
    "random",
    "recurrent",
    "shapes",
    "spectral",
    "translates",
]
