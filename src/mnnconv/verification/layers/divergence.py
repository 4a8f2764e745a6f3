"""From a file and its source to the list of layers, and the first that diverges."""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mnnconv.ir import Node, Type, op_name, ops, specialize
from mnnconv.ir.types import show
from mnnconv.runtime import backends
from mnnconv.runtime.branches import main_node
from mnnconv.runtime.feeds import arrange
from mnnconv.runtime.options import SessionOptions
from mnnconv.runtime.partition import heavy
from mnnconv.verification import sources
from mnnconv.verification.layers import counterparts, noise, reproducer
from mnnconv.verification.layers.batches import BatchedRun
from mnnconv.verification.layers.distance import Distance
from mnnconv.verification.layers.error_path import ErrorGraph, accumulation
from mnnconv.verification.layers.findings import Cause, Divergence, LayerComparison, Layers, status_of
from mnnconv.verification.layers.pieces import Piece
from mnnconv.verification.layers.tensors import MatchedTensors
from mnnconv.verification.layers.walk import Trial, Walk, quantized
from mnnconv.verification.layers.weights import Weights
from mnnconv.verification.oracle import Original

#: Float32 kernels stay well within this in one layer.
FLOOR = 1e-4
_CONVERSIONS = (ops.Cast, ops.Quantize, ops.Dequantize)


@dataclass(frozen=True)
class Subject:
    """A file, and the names of its outputs that `failed`. With `lenient`, a layer too may be as far off as `limit`."""

    path: Path
    feeds: Mapping[str, np.ndarray]
    options: SessionOptions
    limit: float
    failed: Collection[str]
    lenient: bool


def compare(subject: Subject, original: Original, request: reproducer.Request | None = None) -> Layers:
    comparer = _Comparer(subject, original)
    errors, divergence = comparer.compare()
    found = Layers(tuple(errors.layers.values()), divergence)
    if not (divergence and request):
        return found
    # The layer's tensors were released along the way, so a second walk goes as far as the layer.
    walk, y = comparer.walk(), errors.value_of(divergence.layer)
    trial = next(trial for trial in walk.trials() if trial.piece.result is y)
    return replace(found, reproducer=reproducer.write(request, trial, walk.matched, original))


class _Comparer:
    def __init__(self, subject: Subject, original: Original) -> None:
        self._subject, self._original = subject, original
        self._arrays = arrange(original.model.graph.inputs, subject.feeds)
        self._graph = specialize(original.model.graph, [Type.of(array) for array in self._arrays])
        self._candidates = counterparts.candidates(self._graph, original.graph)
        options = subject.options
        float_error = noise.HALF_ARITHMETIC[options.backend] if options.precision == "half" else noise.SINGLE
        self._noise = noise.Noise.of(subject.path, float_error)

    def walk(self) -> Walk:
        subject = self._subject
        ours = BatchedRun(self._graph, self._arrays, backends.create(subject.options))
        floor = subject.limit if subject.lenient else min(subject.limit, FLOOR)
        return Walk(MatchedTensors(ours, self._candidates, self._original), self._noise, floor)

    def compare(self) -> tuple[ErrorGraph, Divergence | None]:
        subject, walk, errors = self._subject, self.walk(), ErrorGraph()
        weights = None if subject.lenient else Weights(self._original.graph)
        seen: set[Node] = set()
        lossy, divergence = bool(self._noise.weights), None
        for trial in walk.trials():
            difference = weights.difference(trial.piece, trial.source) if weights else ""
            layer = _layer(replace(trial, fault=True) if difference else trial, walk, subject.limit, seen)
            errors.add(trial.piece.result, layer, trial.piece.reads)
            seen.update(trial.source.nodes)
            lossy = lossy or quantized(trial.piece)
            if layer.status == "fault" and not divergence:
                divergence = Divergence(layer, *self._blame(trial, walk, difference))
        failed = [y for name, y in self._graph.outputs.items() if name in subject.failed]
        return errors, divergence or accumulation(
            errors, failed, subject.limit, "quantization" if lossy else "rounding"
        )

    def _blame(self, trial: Trial, walk: Walk, weight_difference: str) -> tuple[Cause, str]:
        """Holds three answers to the framework's: the backend's, the file's by NumPy, and our reading of the source."""
        if weight_difference:
            return "file", weight_difference
        backend, runtime = self._subject.options.backend, sources.oracle_of(self._original.framework).runtime
        if backend != "reference" and not walk.trial(trial.piece.result, trial.inputs, []).fault:
            return "backend", f"the file is right, and the {backend} backend computes it wrongly: a bug in mnnconv"
        result = trial.piece.run(trial.inputs, [])
        if result is not None and result.shape != trial.match.shape:
            return "file", f"the file makes it {show(result.shape)}, and the source {show(trial.match.shape)}"
        if _misread(trial.source, trial.match, walk, self._original):
            return "translation", f"mnnconv reads it otherwise than {runtime} runs it: a bug in one of the two"
        if quantized(trial.piece) and not quantized(trial.source):
            return (
                "file",
                "it is further off than its quantization explains: its weights differ, or its ranges fit badly",
            )
        return "file", (
            "the file has other weights or parameters there than the source; "
            "it was made from another version of the model, or its converter changed them"
        )


def _layer(trial: Trial, walk: Walk, limit: float, seen: Container[Node]) -> LayerComparison:
    """Pieces overlap where the file lacks a tensor that several read. A layer is named after what is new in it."""
    match, in_the_run = trial.match, walk.error_in_the_run(trial)
    main = main_node([node for node in trial.source.nodes if node not in seen] or trial.source.nodes)
    return LayerComparison(
        node=main.name or match.name,
        op=op_name(_characteristic(main, trial.piece)),
        source_nodes=trial.source.names,
        file_ops=trial.piece.names,
        tensor=match.name,
        shape=match.array.shape,
        rel_l2=in_the_run.figure,
        own_rel_l2=trial.error.figure,
        status=status_of(trial.fault, trial.error.rel_l2 > walk.floor, in_the_run.rel_l2 > limit),
        part=trial.error.part,
    )


def _characteristic(main: Node, piece: Piece) -> Node:
    """The node to name a layer's op after. The file's says more where it is fused, as a LayerNorm is, or rounds."""
    computing = [node for node in piece.nodes if not (node.op.copies or isinstance(node.op, _CONVERSIONS))]
    if heavy([main]) or not computing:
        return main
    rounding = (node for node in computing if node.op in (ops.Unary("round"), ops.Unary("floor")))
    return computing[0] if len(computing) == 1 else next(rounding, main)


def _misread(source: Piece, match: counterparts.Match, walk: Walk, original: Original) -> bool:
    result = source.run(reproducer.source_tensors(walk.matched, original), [])
    as_stored = replace(match, held=match.value, gains=None)
    return not walk.allows(source, as_stored, Distance.between(result, match.array))
