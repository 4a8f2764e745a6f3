"""Turning photographs and camera frames into a model's input, in one pass and without OpenCV."""

from mnnconv.image.decoding import read
from mnnconv.image.pipeline import transform

__all__ = ["read", "transform"]
