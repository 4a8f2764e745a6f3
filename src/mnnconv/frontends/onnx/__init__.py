"""The ONNX frontend: `model` reads the file, `translate` walks its nodes, and `ops` holds each op's meaning."""

from mnnconv.frontends.onnx.external_data import files_read
from mnnconv.frontends.onnx.loader import load, outline
from mnnconv.frontends.onnx.ops import translates
from mnnconv.frontends.onnx.standard import names_with_bodies

__all__ = ["files_read", "load", "outline", "supported_ops"]


def supported_ops() -> list[str]:
    return sorted({*translates.names(), *names_with_bodies()})
