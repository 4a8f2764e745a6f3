"""Weight-only compression, from graph to graph. Activations stay float, and the loss at the outputs is measured."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mnnconv.ir import Graph
from mnnconv.quantize import layer_settings
from mnnconv.quantize.bit_allocation import Formats
from mnnconv.quantize.bit_search import BitSearch, with_weights
from mnnconv.quantize.report import OutputReport
from mnnconv.quantize.settings import Compression
from mnnconv.quantize.weight_formats import FLOAT16, FLOAT32, Format, Weights, find_weights
from mnnconv.schema.packing import MAX_HALF

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CompressedLayer:
    name: str
    #: 16 is float16, and 32 is float32.
    bits: int
    #: The relative L2 error of its weights.
    error: float
    #: Fewer than `bits` if the layer could not bear them.
    asked_bits: int


@dataclass(frozen=True)
class CompressionReport:
    #: False if the loss is severe, or beyond the user's limit; `failure` then says so.
    passed: bool
    failure: str
    #: Of the weights that were compressed, until `for_file` adds the rest.
    bytes_before: int
    bytes_after: int
    #: The worst relative L2 error of the `judged` tensors; None if the model could not be run.
    error: float | None
    #: The same before any layer got more bits.
    error_as_asked: float | None
    samples: int
    synthetic: bool
    #: The float outputs, and the tensors that are judged: for probabilities and labels, their logits.
    outputs: tuple[OutputReport, ...]
    judged: tuple[OutputReport, ...]
    layers: tuple[CompressedLayer, ...]

    def for_file(self, size: int) -> CompressionReport:
        """With the sizes of the whole file, which has `size` bytes."""
        return replace(self, bytes_before=size + self.bytes_before - self.bytes_after, bytes_after=size)


def compress(graph: Graph, settings: Compression, scratch: Path) -> tuple[Graph, CompressionReport]:
    """`graph` is an optimised one, and `scratch` a folder. The result is fit for use only if the report `passed`."""
    found = find_weights(graph)
    stated = layer_settings.read(settings, found)
    asked = {weights: _fitted(weights, stated.get(weights) or _asked(weights, settings)) for weights in found}
    search = BitSearch(asked, fixed=set(stated), settings=settings)
    if search.changed:
        with np.errstate(all="ignore"):
            search.run(graph, scratch)
    else:
        log.warning("nothing was compressed: the model has no layer or table with wider weights than were asked for")
    report = _report(search)
    if report.passed:
        layer_settings.write_if_absent(settings, search.formats)
    _note_missed_blocks(search.formats)
    return with_weights(graph, search.values), report


def _asked(weights: Weights, settings: Compression) -> Format:
    floats = FLOAT16 if settings.fp16 else FLOAT32
    bits = floats if weights.kind == "constant" else settings.bits or floats
    return Format(bits, settings.block, settings.asymmetric, settings.hqq)


def _fitted(weights: Weights, format: Format) -> Format:
    """At the next width that can hold the weights, and no wider than they are."""
    bits = next((bits for bits in weights.widths() if bits >= format.bits), weights.source_bits)
    if bits > format.bits and weights.kind == "layer" and not weights.peak <= MAX_HALF:
        log.warning("the weights of %r are too large to compress, and stay as they are", weights.name)
    return replace(format, bits=bits)


def _note_missed_blocks(formats: Formats) -> None:
    missed = [
        weights
        for weights, format in formats.items()
        if format.block and format.bits < min(FLOAT16, weights.source_bits) and weights.takes_blocks
        if weights.block(format) > format.block
    ]
    if missed:
        log.warning("%d layers have one scale per channel, as the block size does not divide their inputs", len(missed))


def _failure(search: BitSearch) -> str:
    """Why the result is not fit for use; empty if it is."""
    settings = search.settings
    if search.obstacle:
        unmeasured = f"the loss cannot be measured on synthetic inputs: {search.obstacle}"
        narrow = any(search.formats[weights].bits < 8 for weights in search.changed)
        if not settings.accepts_any_loss and (settings.has_limit or (narrow and not settings.checked)):
            return f"{unmeasured}. Give samples with --data, or accept any loss with --min-sqnr 0"
        log.warning("%s. Give samples with --data", unmeasured)
        return ""
    if settings.has_limit:
        return "; ".join(search.missed_limits())
    severe = search.loss.severe
    if severe and settings.checked:
        log.warning("%s", severe)
    if not severe or settings.checked:
        return ""
    remedies = ["more bits"] if settings.bits or search.fixed else []
    remedies += ["--weightQuantBlock 32"] if settings.bits and not settings.block else []
    remedies += [] if settings.data else ["real samples with --data"]
    remedies.append("a limit of your own with --min-sqnr")
    return f"{severe}. Try {', or '.join(remedies)} (0 accepts any loss)"


def _report(search: BitSearch) -> CompressionReport:
    failure = _failure(search)
    listed = [each for each in search.changed if each.kind != "constant" or search.formats[each] != search.asked[each]]
    return CompressionReport(
        passed=not failure,
        failure=failure,
        bytes_before=sum(weights.size * weights.source_bits // 8 for weights in search.changed),
        bytes_after=sum(weights.stored_bytes(search.formats[weights]) for weights in search.changed),
        error=None if search.obstacle else search.loss.error,
        error_as_asked=search.error_as_asked,
        samples=search.samples,
        synthetic=search.settings.data is None,
        outputs=search.loss.outputs,
        judged=search.loss.judged,
        layers=tuple(
            CompressedLayer(each.name, search.formats[each].bits, search.errors[each], search.asked[each].bits)
            for each in listed
        ),
    )
