"""TensorFlow Lite (LiteRT) FlatBuffers."""

from __future__ import annotations

from pathlib import Path

from mnnconv.frontends.selection import Selection
from mnnconv.frontends.tflite.loader import load, outline
from mnnconv.frontends.tflite.ops import translates

__all__ = ["files_read", "load", "outline", "supported_ops"]


def supported_ops() -> list[str]:
    return translates.names()


def files_read(path: Path, selection: Selection) -> list[Path]:
    return [path]
