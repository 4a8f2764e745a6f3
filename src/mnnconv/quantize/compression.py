"""Weight-only compression, from graph to graph. Activations stay float, and the loss at the outputs is measured."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mnnconv.errors import UnsupportedError, UsageError
from mnnconv.ir import Graph, ShapeError
from mnnconv.quantize import layer_settings
from mnnconv.quantize.bit_allocation import Formats, stored_bytes
from mnnconv.quantize.bit_search import BitSearch, SizeOf
from mnnconv.quantize.compression_data import CompressionData, compression_data
from mnnconv.quantize.inference import Runner
from mnnconv.quantize.layer_inputs import span_of
from mnnconv.quantize.loss_probe import LossProbe
from mnnconv.quantize.report import OutputReport
from mnnconv.quantize.settings import Compression
from mnnconv.quantize.weight_equalization import equalize_weights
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
    #: Fewer than `bits` if the layer could not bear them. To fit a size, it is the width that all layers could have.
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
    #: The size of file that the widths were chosen for, if they were.
    fitted_bytes: int | None = None

    def for_file(self, size: int) -> CompressionReport:
        """With the sizes of the whole file, which has `size` bytes."""
        return replace(self, bytes_before=size + self.bytes_before - self.bytes_after, bytes_after=size)


@np.errstate(all="ignore")
def compress(graph: Graph, settings: Compression, scratch: Path, size_of: SizeOf) -> tuple[Graph, CompressionReport]:
    """`graph` is an optimised one, and `scratch` a folder. The result is fit for use only if the report `passed`."""
    found = find_weights(graph)
    stated = layer_settings.read(settings, found)
    if settings.fit_size and settings.max_bytes:
        settings = _with_even_bits(settings, found, stated, settings.max_bytes - size_of(graph))
    asked = {weights: _fitted(weights, stated.get(weights) or _asked(weights, settings)) for weights in found}
    _note_large_weights(asked, stated, settings)
    narrowed = [format.bits for weights, format in asked.items() if format.bits < weights.source_bits]
    probe, work, obstacle = None, 1.0, ""
    if narrowed:
        try:
            data = compression_data(graph, settings, scratch, fits=min(narrowed) < FLOAT16 and settings.fits_weights)
            if data.fitted and settings.equalize:
                graph, asked, stated = _equalized(graph, asked, stated, data)
            probe, work = LossProbe(graph, Runner(data.measured)), data.sample_work
            _gather_inputs(graph, asked, settings, data)
        except (UsageError, UnsupportedError, ShapeError, MemoryError) as error:
            if settings.data:
                raise
            probe, obstacle = None, str(error) or "there is too little memory"
    elif settings.fit_size:
        log.warning("nothing was compressed: the model fits its size as it is, or has no weights that could shrink")
    else:
        log.warning("nothing was compressed: the model has no layer or table with wider weights than were asked for")
    search = BitSearch(graph, asked, set(stated), settings, probe, work)
    search.run(size_of)
    report = _report(search, obstacle)
    if report.passed:
        layer_settings.write_if_absent(settings, search.formats)
    _note_missed_blocks(search.formats)
    return search.result(), report


def _with_even_bits(settings: Compression, found: list[Weights], stated: Formats, spare: int) -> Compression:
    """The most bits that all weights can have, where the search starts. The file has `spare` bytes as it is."""
    if spare >= 0:
        return settings
    room = spare + stored_bytes({weights: Format(weights.source_bits) for weights in found})
    for bits in range(8, 1, -1):
        even = replace(settings, bits=bits, fp16=True)
        if stored_bytes({each: _fitted(each, stated.get(each) or _asked(each, even)) for each in found}) <= room:
            break
    return even


def _equalized(graph: Graph, asked: Formats, stated: Formats, data: CompressionData) -> tuple[Graph, Formats, Formats]:
    """With the formats carried over to its weights."""
    graph = equalize_weights(graph, data)
    twins = dict(zip(asked, find_weights(graph), strict=True))
    return graph, {twins[old]: each for old, each in asked.items()}, {twins[old]: each for old, each in stated.items()}


def _gather_inputs(graph: Graph, asked: Formats, settings: Compression, data: CompressionData) -> None:
    """Of every layer, whatever its width, so that a parameter file with the chosen widths gives the same model."""
    if not data.fitted or not (settings.compensate or settings.bias_correction):
        return
    longest = data.longest_row if settings.compensate else 0
    spans = {weights.layer: _span(weights, format, longest) for weights, format in asked.items() if weights.layer}
    found = data.layer_inputs(graph, spans, centred=settings.bias_correction)
    for weights in asked:
        weights.inputs = found.get(weights.layer) if weights.layer else None


def _span(weights: Weights, format: Format, longest_row: float) -> int:
    """How many inputs trade their errors. With 1, each weight is rounded to the nearest."""
    taps = math.prod(weights.shape[2:])
    row, block = weights.shape[1] * taps, weights.block(format) * taps
    if row > longest_row:
        return 1
    if block == row:
        return span_of(row)
    return span_of(row, block) if format.asymmetric else block


def _asked(weights: Weights, settings: Compression) -> Format:
    floats = FLOAT16 if settings.fp16 else FLOAT32
    bits = floats if weights.kind == "constant" else settings.bits or floats
    return Format(bits, settings.block, settings.asymmetric, settings.hqq)


def _fitted(weights: Weights, format: Format) -> Format:
    """At the next width that can hold the weights, and no wider than they are."""
    bits = next((bits for bits in weights.widths() if bits >= format.bits), weights.source_bits)
    return replace(format, bits=bits)


def _note_large_weights(asked: Formats, stated: Formats, settings: Compression) -> None:
    for weights, format in asked.items():
        wider = format.bits > (stated.get(weights) or _asked(weights, settings)).bits
        if wider and weights.kind == "layer" and not weights.peak <= MAX_HALF:
            log.warning("the weights of %r are too large to compress, and stay as they are", weights.name)


def _note_missed_blocks(formats: Formats) -> None:
    missed = [
        weights
        for weights, format in formats.items()
        if format.block and format.bits < min(FLOAT16, weights.source_bits) and weights.takes_blocks
        if weights.block(format) > format.block
    ]
    if missed:
        log.warning("%d layers have one scale per channel, as the block size does not divide their inputs", len(missed))


def _failure(search: BitSearch, obstacle: str) -> str:
    """Why the result is not fit for use; empty if it is."""
    settings = search.settings
    if obstacle:
        unmeasured = f"the loss cannot be measured on synthetic inputs: {obstacle}"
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
    remedies = ["a larger --max-size" if settings.fit_size else "more bits"] if settings.bits or search.fixed else []
    remedies += ["--weightQuantBlock 32"] if settings.bits and not settings.block else []
    remedies += [] if settings.data else ["real samples with --data"]
    remedies.append("a limit of your own with --min-sqnr")
    return f"{severe}. Try {', or '.join(remedies)} (0 accepts any loss)"


def _report(search: BitSearch, obstacle: str) -> CompressionReport:
    failure = _failure(search, obstacle)
    listed = [each for each in search.changed if each.kind != "constant" or search.formats[each] != search.asked[each]]
    return CompressionReport(
        passed=not failure,
        failure=failure,
        bytes_before=sum(weights.size * weights.source_bits // 8 for weights in search.changed),
        bytes_after=sum(weights.stored_bytes(search.formats[weights]) for weights in search.changed),
        error=None if obstacle else search.loss.error,
        error_as_asked=search.loss_as_asked.error if search.probe else None,
        samples=search.probe.sample_count if search.probe else 0,
        synthetic=search.settings.data is None,
        outputs=search.loss.outputs,
        judged=search.loss.judged,
        layers=tuple(
            CompressedLayer(each.name, search.formats[each].bits, search.errors[each], search.asked[each].bits)
            for each in listed
        ),
        fitted_bytes=search.settings.max_bytes if search.settings.fit_size else None,
    )
