"""Weight-only compression of a written file. Stock expands the weights as it loads them, and computes in float."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mnnconv import schema
from mnnconv.files import weight_path
from mnnconv.inspection import stored_size
from mnnconv.quantize import layer_settings
from mnnconv.quantize.layer_settings import Key
from mnnconv.quantize.settings import Compression
from mnnconv.schema import int8, packing
from mnnconv.schema import tables as t

log = logging.getLogger(__name__)

#: Above this, the combined error of the weights usually changes a classifier's answer for one input in ten or more.
SEVERE_ERROR = 0.2
# Smaller constants are thresholds, scales and anchors, where exactness matters more than a few bytes.
_LEAST_HALVED = 1024
_HQQ_STEPS, _HQQ_NORM, _HQQ_WEIGHT, _HQQ_GROWTH = 20, 0.7, 10.0, 1.01


@dataclass(frozen=True)
class CompressedLayer:
    name: str
    bits: int
    #: The relative L2 error of its weights.
    error: float


@dataclass(frozen=True)
class CompressionReport:
    """`error` is the root of the sum of the layers' squared errors, as independent noise adds up along a network."""

    bytes_before: int
    bytes_after: int
    error: float
    layers: tuple[CompressedLayer, ...]


def compress(path: Path, settings: Compression) -> CompressionReport:
    """Rewrite the file at `path`."""
    log.info("Compressing the weights")
    before, net = stored_size(path), schema.load(path)
    convolutions = dict(_convolutions(net))
    chosen = layer_settings.resolve(settings, {key: table.common for key, table in convolutions.items()})
    layers = [layer for key, table in convolutions.items() if (layer := _compress_layer(key[1], table, chosen[key]))]
    halved = settings.fp16 and sum(_halve(op) for _, graph in _graphs(net) for op in graph.nodes)
    schema.save(net, path, external_weights=weight_path(path).exists())
    error = math.sqrt(sum(layer.error**2 for layer in layers))
    if not layers and not halved:
        log.warning("nothing was compressed: the model has no convolution or dense layer with float weights")
    if whole := [key[1] for key, table in convolutions.items() if _misses_block(table, chosen[key])]:
        log.warning("%d layers have one scale per channel, as the block size does not divide their inputs", len(whole))
    if error > SEVERE_ERROR:
        _warn(error, max(layers, key=lambda layer: layer.error), settings)
    return CompressionReport(before, stored_size(path), error, tuple(layers))


def _warn(error: float, worst: CompressedLayer, settings: Compression) -> None:
    log.warning(
        "severe loss: the weights' errors add up to %.0f%% (%.0f%% in %r alone), so expect wrong answers. "
        "Use more bits%s, and check the result on real inputs with `mnnconv verify`",
        100 * error,
        100 * worst.error,
        worst.name,
        "" if settings.block else " or --weightQuantBlock 32",
    )


def _graphs(net: t.Net) -> Iterator[tuple[str, t.SubGraphProto]]:
    yield "", t.SubGraphProto(nodes=net.oplists, extraTensorDescribe=net.extraTensorDescribe)
    for graph in net.subgraphs:
        yield graph.name or "", graph


def _convolutions(net: t.Net) -> Iterator[tuple[Key, t.Convolution2D]]:
    """Those with float weights. One between annotated tensors is left alone: it would start to run in int8."""
    for name, graph in _graphs(net):
        annotated = int8.Annotations(graph).grids.keys()
        for op in graph.nodes:
            if isinstance(op.main, t.Convolution2D) and not {*op.inputIndexes, *op.outputIndexes} <= annotated:
                packed = op.main.quanParameter
                if op.main.weight is not None or (packed is not None and packed.type == packing.HALF):
                    yield (name, op.name or ""), op.main


def _compress_layer(name: str, table: t.Convolution2D, settings: Compression) -> CompressedLayer | None:
    assert table.common
    weights = table.weight if table.weight is not None else packing.unpack_floats(table.quanParameter or t.IDSTQuan())
    if not (settings.bits or settings.fp16):
        return None
    if not np.abs(weights).max() <= (np.finfo(np.float32).max / 2 if settings.bits else packing.MAX_HALF):
        log.warning("the weights of %r are too large to compress, and stay as they are", name)
        return None
    if settings.bits:
        rows = weights.reshape(table.common.outputCount * _blocks(table.common, settings.block), -1)
        groups = rounded(rows, settings.bits, asymmetric=settings.asymmetric, hqq=settings.hqq)
        table.quanParameter, restored = packing.pack(groups), groups.floats().reshape(-1)
    else:
        table.quanParameter, restored = packing.pack_halves(weights), weights.astype(np.float16)
    table.weight = None
    error = np.linalg.norm(restored - weights) / (np.linalg.norm(weights) or 1)
    return CompressedLayer(name, settings.bits or 16, float(error))


def _blocks(common: t.Convolution2DCommon, block: int | None) -> int:
    """How many scales each output channel has."""
    fits = block and common.group == 1 and common.inputCount and common.inputCount % block == 0
    return common.inputCount // block if block and fits else 1


def _misses_block(table: t.Convolution2D, settings: Compression) -> bool:
    common, block = table.common, settings.block
    if not (settings.bits and block and common) or common.group > 1:
        return False
    return common.inputCount > block and common.inputCount % block > 0


def rounded(rows: np.ndarray, bits: int, *, asymmetric: bool, hqq: bool = False) -> packing.Groups:
    """Each row on an even grid that spans it."""
    half = 1 << (bits - 1)
    if asymmetric:
        low = rows.min(1)
        scale = (rows.max(1) - low) / np.float32(2 * half - 1)
    else:
        low, scale = np.zeros(len(rows), rows.dtype), np.abs(rows).max(1) / np.float32(half - 1)
    steps = (rows - low[:, None]) / np.where(scale > 0, scale, 1)[:, None]
    if not asymmetric:
        return packing.Groups(np.rint(steps).astype(np.int8), scale, None, bits)
    shift = _half_quadratic_shift(steps, 2 * half - 1) if hqq else np.zeros((len(rows), 1), rows.dtype)
    integers = np.clip(np.rint(steps + shift), 0, 2 * half - 1) - half
    return packing.Groups(integers.astype(np.int8), scale, low + (half - shift[:, 0]) * scale, bits)


def _half_quadratic_shift(steps: np.ndarray, top: int) -> np.ndarray:
    """The shift of each row's grid that makes the sum of |error|^0.7 small: half-quadratic quantization (HQQ).

    It alternates between shrinking the errors towards zero, which leaves only the outliers, and the mean shift that
    explains the rest. Each row keeps the best shift that it has seen.
    """
    best = shift = np.zeros((len(steps), 1), steps.dtype)
    least, weight = np.full_like(best, np.inf), _HQQ_WEIGHT
    for _ in range(_HQQ_STEPS):
        error = steps + shift - np.clip(np.rint(steps + shift), 0, top)
        size = np.abs(error) + np.float32(1e-8)
        cost = size**_HQQ_NORM
        total = cost.mean(1, keepdims=True)
        best, least = np.where(total < least, shift, best), np.minimum(total, least)
        outliers = np.sign(error) * np.maximum(size - cost / size / weight, 0)
        shift, weight = shift - (error - outliers).mean(1, keepdims=True), weight * _HQQ_GROWTH
    return best


def _halve(op: t.Op) -> bool:
    """Store a large constant as halves, unless it holds a mask's extremes or whole numbers that would change."""
    blob = op.main
    if op.type != "Const" or not isinstance(blob, t.Blob) or blob.float32s is None:
        return False
    values = blob.float32s
    if values.size < _LEAST_HALVED or not np.abs(values).max() <= packing.MAX_HALF:
        return False
    halves = values.astype("<f2")
    if (halves != values).any() and (values == np.rint(values)).all():
        return False
    blob.dataType, blob.uint8s, blob.float32s = "DT_HALF", halves.reshape(-1).view(np.uint8), None
    return True
