"""Caffe: a .prototxt for the layers and their parameters, and a .caffemodel for their weights."""

from mnnconv.frontends.caffe.layers import supported_ops
from mnnconv.frontends.caffe.loader import load

__all__ = ["load", "supported_ops"]
