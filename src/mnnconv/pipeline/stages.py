"""The stages that take a model from its source to a file: load, optimise and write; or copy, for new labels alone."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from mnnconv import loader, passes, schema
from mnnconv.errors import InvalidModelError, UnsupportedError, UsageError
from mnnconv.files import stored_size
from mnnconv.frontends.formats import FORMATS, is_channels_last
from mnnconv.frontends.selection import Selection
from mnnconv.ir import Graph, Type, ops
from mnnconv.ir.types import show
from mnnconv.loader import LoadedModel
from mnnconv.memory import collector_paused
from mnnconv.passes.channels.zeroed import drop_zeroed_channels
from mnnconv.passes.input_format import pack_inputs
from mnnconv.schema import tables
from mnnconv.schema.compatibility import Requirement, oldest_release, refuse_new_ops, requirements
from mnnconv.schema.json import from_json
from mnnconv.schema.releases import OLDEST, Release
from mnnconv.system import quote

log = logging.getLogger(__name__)

# How often a shared weight may be copied so that each reader gets a fast kernel, by `optimize_prefer`.
_WEIGHT_COPIES = (4, 1, 100)
_MOST_NAMES = 4


@dataclass(frozen=True, kw_only=True)
class ConversionSettings:
    """How a source is read, optimised and labelled. A `biz_code` of None keeps that of an `.mnn` source."""

    framework: str | None = None
    selection: Selection = field(default_factory=Selection)
    optimize_level: int = 1
    optimize_prefer: int = 0
    keep_input_format: bool = True
    static: bool = False
    #: The oldest release of MNN that must run the file.
    release: Release | None = None
    biz_code: str | None = None
    auth_code: str = ""
    #: None puts the weights in a file of their own only if they must be.
    external_weights: bool | None = None
    #: Whether weights that are mostly zeros get stock's sparse form.
    sparse: bool = False
    #: Whether int8 tensors keep to their ranges on a GPU too.
    saturate: bool = True

    def __post_init__(self) -> None:
        if self.release and self.release < OLDEST:
            raise UnsupportedError(f"--targetVersion {self.release} is too old: files are written for MNN {OLDEST} on")

    @property
    def changes_nothing(self) -> bool:
        """Whether an `.mnn` source would stay as it is."""
        return self.keeps_ops and self.biz_code is None and not self.auth_code and not self.external_weights

    @property
    def keeps_ops(self) -> bool:
        """Whether an `.mnn` source at most gets new labels, or its weights moved. Level 2 optimises it again."""
        others = replace(self, framework=None, optimize_level=1, biz_code=None, auth_code="", external_weights=None)
        return self.optimize_level < 2 and others == ConversionSettings(release=self.release)


@dataclass(frozen=True)
class Signature:
    """What an app needs to know to run a written file."""

    #: Why stock MNN needs its Module API for it; empty if a Session can run it too.
    module_reasons: tuple[str, ...] = ()
    inputs: Mapping[str, Type] = field(default_factory=dict)
    outputs: Mapping[str, Type] = field(default_factory=dict)
    #: What keeps it from running in every release of MNN from 3.0.0 on.
    requirements: tuple[Requirement, ...] = ()

    @property
    def oldest_release(self) -> Release:
        return oldest_release(self.requirements)


def load(source: Path, framework: str, settings: ConversionSettings) -> LoadedModel:
    log.info("Reading %s", source)
    if settings.selection.prototxt and framework != "CAFFE":
        log.warning("the prototxt is not used: %s is in %s format", source, FORMATS[framework].title)
    if settings.selection.signature is not None and framework not in ("TF", "TFLITE"):
        raise UsageError(f"a model in {FORMATS[framework].title} format has no signatures to choose from")
    if framework == "JSON":
        with _encoded(source) as binary:
            model = loader.load_model(binary, "MNN", settings.selection)
    else:
        model = loader.load_model(source, framework, settings.selection)
    _check_shapes(model.graph, settings)
    return model


def _check_shapes(graph: Graph, settings: ConversionSettings) -> None:
    batch = settings.selection.batch
    if batch is not None and not any(x.shape[:1] == (batch,) for x in graph.inputs):
        log.warning("the batch size %d is not used: the model fixes its own; --inputShape overrides that", batch)
    for x in graph.inputs:
        if settings.static and not x.type.static:
            raise UsageError(
                f"a static model needs every size, but input {x.name!r} is {show(x.shape)}; "
                "give them with --inputShape or --inputConfigFile"
            )


@collector_paused()
def optimize(
    model: LoadedModel, settings: ConversionSettings, *, keep_float16: bool, channel_multiple: int = 1
) -> LoadedModel:
    log.info("Optimising %d nodes", len(model.graph.nodes))
    graph = passes.optimize(model.graph, level=settings.optimize_level, keep_float16=keep_float16)
    if settings.optimize_level:
        graph = drop_zeroed_channels(graph, channel_multiple)
    if settings.keep_input_format:
        return replace(model, graph=graph)
    graph, packed = pack_inputs(graph, channels_last=is_channels_last(model.origin))
    if not packed:
        log.warning("the inputs keep their format: none goes straight into a convolution or a pooling")
    return replace(model, graph=graph, packed_inputs=packed)


@collector_paused()
def write(model: LoadedModel, target: Path, settings: ConversionSettings) -> Signature:
    log.info("Writing %d nodes", len(model.graph.nodes))
    written = _write(model, target, settings)
    _report_requirements(written, settings)
    _report_random_numbers(model.graph)
    return _signature(written, model.graph)


@collector_paused()
def file_size(model: LoadedModel, name: str, settings: ConversionSettings) -> int:
    """The bytes that `write` would give a file of this name, with its weight file."""
    with tempfile.TemporaryDirectory() as folder:
        _write(model, Path(folder) / name, settings)
        return stored_size(Path(folder) / name)


def _write(model: LoadedModel, target: Path, settings: ConversionSettings) -> schema.Written:
    return schema.write(
        model.graph,
        target,
        source=model.origin,
        biz_code=model.biz_code if settings.biz_code is None else settings.biz_code,
        auth_code=settings.auth_code,
        metadata=model.metadata,
        packed_inputs=model.packed_inputs,
        external_weights=settings.external_weights,
        weight_copies=_WEIGHT_COPIES[settings.optimize_prefer],
        release=settings.release,
        sparse=settings.sparse,
        saturate=settings.saturate,
    )


def can_copy(source: Path, framework: str, settings: ConversionSettings) -> bool:
    """Whether the source is MNN's own, the settings keep its ops, and those run in the target release."""
    if framework not in ("MNN", "JSON") or not settings.keeps_ops:
        return False
    if settings.release is None:
        return True
    with _encoded(source) if framework == "JSON" else nullcontext(source) as binary:
        net = schema.load(binary, weights=False)
    if oldest_release(requirements(net)) <= settings.release:
        return True
    refuse_new_ops(net, settings.release)
    return False


def copy(source: Path, framework: str, target: Path, settings: ConversionSettings) -> Signature:
    """Write the tables of an `.mnn` file or of its JSON as they stand, with new labels. Its ops need not be known."""
    log.info("Copying %s", source)
    if framework == "MNN":
        written = _relabel(source, target, settings)
    elif settings.changes_nothing:  # this needs no weight file, which the JSON may refer to
        written = from_json(source, target)
    else:
        with _encoded(source) as binary:
            written = _relabel(binary, target, settings)
    _report_requirements(written, settings)
    with suppress(UnsupportedError, InvalidModelError):  # the types are known only if the ops can be read
        return _signature(written, schema.read_graph(target))
    return Signature(written.module_reasons, requirements=written.requirements)


def _relabel(source: Path, target: Path, settings: ConversionSettings) -> schema.Written:
    net = schema.load(source)
    if settings.biz_code is not None:
        net.bizCode = settings.biz_code
    if settings.auth_code:
        net.extraInfo = net.extraInfo or tables.ExtraInfo()
        net.extraInfo.name = settings.auth_code
    return schema.save(net, target, external_weights=settings.external_weights)


@contextmanager
def _encoded(json_file: Path) -> Iterator[Path]:
    """The `.mnn` file that a JSON file describes, in a temporary folder."""
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder) / f"{json_file.stem}.mnn"
        from_json(json_file, binary)
        yield binary


def _report_requirements(written: schema.Written, settings: ConversionSettings) -> None:
    if written.requirements and not settings.release:
        log.warning(
            "this file needs MNN %s or later, for %s; --targetVersion writes one for an older release",
            oldest_release(written.requirements),
            "; ".join(map(str, written.requirements)),
        )


def _report_random_numbers(graph: Graph) -> None:
    if graph.draws:
        names = [node.output.name for node in graph.nodes if isinstance(node.op, ops.Random)]
        known = 0 < len(names) <= _MOST_NAMES and all(names)
        log.warning(
            "the model draws random numbers, and stock MNN draws the same ones in every run; for fresh ones, feed "
            "the noise as an input, with --inputName%s",
            f" {quote(','.join(names))}" if known else "",
        )


def _signature(written: schema.Written, graph: Graph) -> Signature:
    inputs = {x.name: x.type for x in graph.inputs}
    outputs = {name: y.type for name, y in graph.outputs.items()}
    return Signature(written.module_reasons, inputs, outputs, written.requirements)
