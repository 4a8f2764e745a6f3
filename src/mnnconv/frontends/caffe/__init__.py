"""Caffe: a .prototxt for the layers and their parameters, and a .caffemodel for their weights."""

from pathlib import Path

from mnnconv.frontends.caffe.files import locate
from mnnconv.frontends.caffe.layers import supported_ops
from mnnconv.frontends.caffe.loader import load, outline
from mnnconv.frontends.selection import Selection

__all__ = ["files_read", "load", "outline", "supported_ops"]


def files_read(path: Path, selection: Selection) -> list[Path]:
    return [file for file in locate(path, selection.prototxt) if file]
