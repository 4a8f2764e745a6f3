"""Writing and reading `.mnn` files."""

from __future__ import annotations

import logging
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from mnnconv.errors import InvalidModelError
from mnnconv.files import PathLike, native_path, weight_path, writing
from mnnconv.ir import Dims, Graph
from mnnconv.memory import collector_paused
from mnnconv.schema import codec, external
from mnnconv.schema import tables as t
from mnnconv.schema.batches import for_batch
from mnnconv.schema.compatibility import Requirement, check_target, requirements, widen_scales
from mnnconv.schema.lowering import lower
from mnnconv.schema.raising import check_indexes, raise_net
from mnnconv.schema.releases import FLOAT16_SCALES, Release
from mnnconv.schema.rules import flipped
from mnnconv.schema.session_api import module_reasons, start_reasons
from mnnconv.schema.sparse import has_sparse
from mnnconv.staging import last_whole, staged_model

log = logging.getLogger(__name__)

Source = Literal["ONNX", "TF", "TFLITE", "CAFFE", "TORCH"]

VERSION = "3.6.1"
_SOURCE_TYPES = {"TF": "TENSORFLOW"}


@dataclass(frozen=True)
class Written:
    #: Why the file needs stock's Module API; empty if its Session API can run it too.
    module_reasons: tuple[str, ...]
    requirements: tuple[Requirement, ...]
    #: Whether there is a `.weight` file beside it.
    external_weights: bool = False


@dataclass(frozen=True)
class Model:
    graph: Graph
    source: Source
    biz_code: str
    #: The release of MNN that the file names; empty for files older than 2.0.
    version: str
    metadata: Mapping[str, str]
    module_reasons: tuple[str, ...]
    #: The layout tag of each input: NCHW, NHWC or NC4HW4.
    formats: Mapping[str, str]
    output_formats: Mapping[str, str]
    #: What keeps the file from running in every release from 3.0.0 on.
    requirements: tuple[Requirement, ...]


def write(
    graph: Graph,
    path: PathLike,
    *,
    source: Source,
    biz_code: str = "",
    external_weights: bool | None = None,
    metadata: Mapping[str, str] | None = None,
    auth_code: str = "",
    packed_inputs: Collection[str] = (),
    weight_copies: int = 4,
    release: Release | None = None,
    sparse: bool = False,
    saturate: bool = True,
) -> Written:
    """Write `graph` whole or not at all. With `external_weights` None, they are external only if they must be.

    `packed_inputs` are float N,C,H,W inputs to tag NC4HW4. Weights that more than `weight_copies` layers share are
    stored once, which is smaller, and slower in stock. A `release` is the oldest of MNN that must run the file.
    With `sparse`, weights that are mostly zeros are stored as their other entries. Without `saturate`, a GPU lets int8
    tensors pass their ranges, which suits a graph that only stands for a float one.
    """
    channels_last = source in ("TF", "TFLITE")
    net = lower(
        graph,
        channels_last=channels_last,
        packed_inputs=packed_inputs,
        weight_copies=weight_copies,
        release=release,
        sparse=sparse,
        saturate=saturate,
    )
    if sparse and not has_sparse(net):
        log.warning("no layer gains by the sparse form, which takes float32 weights with many zeros, so all are dense")
    if release:
        if release < FLOAT16_SCALES:
            widen_scales(net)
        check_target(net, release)
    net.sourceType = _SOURCE_TYPES.get(source, source)
    net.bizCode = biz_code
    net.extraInfo = t.ExtraInfo(version=VERSION, name=auth_code or None)
    set_metadata(net, metadata or {})
    written = save(net, path, external_weights=external_weights)
    return replace(written, module_reasons=written.module_reasons or start_reasons(graph))


@collector_paused()
def read_graph(path: PathLike, fed: Mapping[str, Dims] | None = None) -> Graph:
    """`read(path).graph`, without the work that the other facts take."""
    return graph_of(for_batch(load(path), fed or {}), path)


@collector_paused()
def graph_of(net: t.Net, path: PathLike) -> Graph:
    """The graph of the tables that were loaded from `path`."""
    with _about(path):
        return raise_net(net)[0]


@collector_paused()
def read(path: PathLike, *, as_written: bool = False, fed: Mapping[str, Dims] | None = None) -> Model:
    """`as_written` keeps the forms that protect ops in float16, which change nothing in float32 but the speed.

    If the shapes that are to be `fed` have another batch than a file of stock's stores, the graph leaves that open.
    """
    net = for_batch(load(path), fed or {})
    with _about(path):
        graph, tags = raise_net(net, as_written=as_written)
    source = flipped(_SOURCE_TYPES).get(net.sourceType, net.sourceType)
    version = net.extraInfo.version if net.extraInfo else None
    formats = {
        net.tensorName[op.outputIndexes[0]]: op.main.dformat for op in net.oplists if isinstance(op.main, t.Input)
    }
    reasons = module_reasons(net) or start_reasons(graph)
    metadata, needed = get_metadata(net), requirements(net)
    return Model(graph, source, net.bizCode or "", version or "", metadata, reasons, formats, tags, needed)


def save(net: t.Net, path: PathLike, *, external_weights: bool | None = None) -> Written:
    """Write tables as they are. External weights are taken out of `net`.

    The model holds the checksum of external weights, so that `load` notices a pair that does not belong together.
    """
    if external_weights is None:
        external_weights = codec.measure(net)[0] > codec.MAX_BYTES
    if not external_weights:
        with writing(path) as file:
            file.write(codec.encode(net))
        return Written(module_reasons(net), requirements(net))
    with staged_model(path) as model, writing(weight_path(model)) as weights, writing(model) as file:
        set_metadata(net, {**get_metadata(net), external.CHECKSUM_KEY: external.store(net, weights)})
        file.write(codec.encode(net))
    return Written(module_reasons(net), requirements(net), external_weights=True)


@collector_paused()
def load(path: PathLike, *, weights: bool = True) -> t.Net:
    """The tables of a file. With `weights`, the external ones are put back in them."""
    path = last_whole(native_path(path))
    data = external.read_whole(path)
    with _about(path):
        net = codec.decode(data)
        check_indexes(net)
        metadata = get_metadata(net)
        if weights:
            external.load(net, path, metadata.get(external.CHECKSUM_KEY))
            if metadata.pop(external.CHECKSUM_KEY, None):
                set_metadata(net, metadata)
    return net


def get_metadata(net: t.Net) -> dict[str, str]:
    if net.extraInfo is None or net.extraInfo.buffer is None or not net.extraInfo.buffer.size:
        return {}
    extra = codec.decode_table(net.extraInfo.buffer.tobytes(), t.Extra)
    return {entry.key: entry.s for entry in extra.attr if entry.key is not None and entry.s is not None}


def set_metadata(net: t.Net, metadata: Mapping[str, str]) -> None:
    extra = t.Extra(attr=[t.Attribute(key=key, s=text) for key, text in sorted(metadata.items())])
    net.extraInfo = net.extraInfo or t.ExtraInfo()
    net.extraInfo.buffer = np.frombuffer(codec.encode(extra), np.int8) if metadata else None


@contextmanager
def _about(path: PathLike) -> Iterator[None]:
    try:
        yield
    except InvalidModelError as error:
        raise InvalidModelError(f"{os.fspath(path)}: {error}") from error.__cause__
