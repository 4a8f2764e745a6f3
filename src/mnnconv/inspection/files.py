"""Facts that are read from a file's tables, without interpreting its ops."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from mnnconv import schema
from mnnconv.errors import InvalidModelError
from mnnconv.frontends.detect import detect
from mnnconv.frontends.formats import FORMATS
from mnnconv.ir import Type
from mnnconv.schema import packing, tables
from mnnconv.schema.model import get_metadata
from mnnconv.schema.raising import input_type, output_indexes


@dataclass(frozen=True)
class Header:
    """A file's inputs, outputs and metadata. `formats` has the tag of each input, and `format` the file's default."""

    inputs: dict[str, Type]
    formats: dict[str, str]
    outputs: list[str]
    format: str
    version: str
    biz_code: str
    metadata: dict[str, str]


def header(path: Path) -> Header:
    """It loads no weights and interprets no op, so it works for files with unsupported ops too."""
    net = schema.load(path, weights=False)
    declared = {net.tensorName[i]: op.main for op in net.oplists for i in op.outputIndexes[:1]}
    inputs = {name: table for name, table in declared.items() if isinstance(table, tables.Input)}
    return Header(
        {name: input_type(table) for name, table in inputs.items()},
        {name: table.dformat for name, table in inputs.items()},
        [net.tensorName[index] for index in output_indexes(net)],
        "NHWC" if net.sourceType in ("TENSORFLOW", "TFLITE") else "NCHW",
        (net.extraInfo and net.extraInfo.version) or "",
        net.bizCode or "",
        get_metadata(net),
    )


def require_mnn(path: Path) -> Path:
    """The commonest slip is to name the source model where the converted one belongs."""
    framework = detect(path)
    if framework != "MNN":
        raise InvalidModelError(
            f"{path} is in {FORMATS[framework].title} format, not MNN; convert it first with `mnnconv convert`"
        )
    return path


@dataclass(frozen=True)
class Storage:
    """`weights` counts the convolutions and dense layers by the form of their weights, such as "4-bit"."""

    weights: dict[str, int]
    int8_tensors: int


def graphs(net: tables.Net) -> list[tables.SubGraphProto]:
    """The main graph, in the form of its subgraphs, and then those."""
    main = tables.SubGraphProto(nodes=net.oplists, tensors=net.tensorName, extraTensorDescribe=net.extraTensorDescribe)
    return [main, *net.subgraphs]


def storage(net: tables.Net) -> Storage:
    ops = [op for graph in graphs(net) for op in graph.nodes]
    layers = [op.main for op in ops if isinstance(op.main, tables.Convolution2D)]
    annotated = sum(bool(tensor.quantInfo) for graph in graphs(net) for tensor in graph.extraTensorDescribe)
    explicit = sum(op.type in ("FloatToInt8", "ConvInt8", "DepthwiseConvInt8") for op in ops)
    return Storage(dict(Counter(map(_form, layers)).most_common()), annotated or explicit)


def _form(layer: tables.Convolution2D) -> str:
    """Files from before MNN had a choice of bits do not state them."""
    if (packed := layer.quanParameter) is None:
        return "8-bit" if layer.symmetricQuan else "float32"
    if packed.type == packing.HALF:
        return "float16"
    return f"{packed.aMaxOrBits if 2 <= packed.aMaxOrBits <= 8 else 8}-bit"
