"""From a file and its source to the list of layers, and the first that diverges."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mnnconv.benchmark.timing import Engine
from mnnconv.ir import Graph, Node, Type, Value, specialize
from mnnconv.ir.types import show
from mnnconv.runtime import backends
from mnnconv.runtime.branches import main_node
from mnnconv.runtime.executor import Executor
from mnnconv.runtime.feeds import arrange
from mnnconv.verification import sources
from mnnconv.verification.layers import counterparts, pieces, reproducer
from mnnconv.verification.layers.findings import Cause, Divergence, LayerComparison, Layers, Status
from mnnconv.verification.layers.pieces import Distance, Noise, Piece
from mnnconv.verification.layers.walk import Trial, Walk, quantized
from mnnconv.verification.layers.weights import Weights
from mnnconv.verification.oracle import Original

log = logging.getLogger(__name__)

#: Float32 kernels stay well within this in one layer.
FLOOR = 1e-4
_WORST_SHOWN = 3


@dataclass(frozen=True)
class Subject:
    """A file, and how its outputs fared. With `lenient`, a layer too may be as far off as `limit`."""

    path: Path
    feeds: Mapping[str, np.ndarray]
    engine: Engine
    limit: float
    passed: bool
    lenient: bool


def compare(subject: Subject, original: Original, request: reproducer.Request | None = None) -> Layers:
    walk, ours = _prepare(subject, original)
    weights = None if subject.lenient else Weights(original.graph)
    trials: dict[LayerComparison, Trial] = {}
    seen: set[Node] = set()
    divergence = None
    for trial in walk.trials(ours):
        difference = weights.difference(trial.piece, trial.source) if weights else ""
        layer = _layer(replace(trial, fault=True) if difference else trial, ours, walk.floor, subject.limit, seen)
        seen.update(trial.source.nodes)
        trials[layer] = trial
        if layer.status == "fault" and not divergence:
            divergence = Divergence(layer, *_blame(trial, difference, walk, original, subject.engine))
    if not divergence and not subject.passed:
        lossy = bool(walk.noise.weights) or any(quantized(trial.piece) for trial in trials.values())
        divergence = _accumulation([*trials], subject.limit, lossy)
    if not (divergence and request):
        return Layers(tuple(trials), divergence)
    return Layers(
        tuple(trials), divergence, reproducer.write(request, trials[divergence.layer], walk.settled, original)
    )


def _prepare(subject: Subject, original: Original) -> tuple[Walk, dict[Value, np.ndarray]]:
    """Run both models whole. The arrays are the file's."""
    arrays = arrange(original.model.graph.inputs, subject.feeds)
    graph = specialize(original.model.graph, [Type.of(array) for array in arrays])
    claims = counterparts.claims(graph, original.graph)
    theirs = original.run([*dict.fromkeys(claim.name for group in claims.values() for claim in group)])
    log.info("Comparing %d layers", len(claims))
    engine = subject.engine
    chosen = backends.create(engine.options)
    results = Executor(Graph.positional(graph.inputs, claims), chosen).run(arrays)
    ours = dict(zip([*graph.inputs, *claims], [*arrays, *results], strict=True))
    matches: dict[Value, list[counterparts.Match]] = defaultdict(list)
    for y, group in claims.items():
        for claim in group:
            for match in claim.matches(theirs[claim.name], y, ours[y].shape) if claim.name in theirs else ():
                matches[y].append(match)
    noise = Noise.of(subject.path, 4 * pieces.HALF if engine.opencl.precision == "half" else pieces.SINGLE)
    return Walk(
        graph, dict(matches), chosen, noise, subject.limit if subject.lenient else min(subject.limit, FLOOR)
    ), ours


def _layer(
    trial: Trial, ours: Mapping[Value, np.ndarray], floor: float, limit: float, seen: Container[Node]
) -> LayerComparison:
    """Pieces overlap where the file lacks a tensor that several read. A layer is named after what is new in it."""
    match, own = trial.match, trial.error.rel_l2
    total = Distance.between(ours[trial.piece.result], match.expected).rel_l2
    status: Status = "fault" if trial.fault else "rounding" if own > floor else "inherited" if total > limit else "ok"
    main = main_node([node for node in trial.source.nodes if node not in seen] or trial.source.nodes)
    return LayerComparison(
        node=main.name or match.name,
        op=type(main.op).__name__,
        source_nodes=trial.source.names,
        file_ops=trial.piece.names,
        tensor=match.name,
        shape=match.array.shape,
        rel_l2=total if math.isfinite(total) else None,
        own_rel_l2=own if math.isfinite(own) else None,
        status=status,
    )


def _blame(trial: Trial, difference: str, walk: Walk, original: Original, engine: Engine) -> tuple[Cause, str]:
    """Three answers are held to the framework's: the backend's, the file's by NumPy, and our reading of the source."""
    if difference:
        return "file", difference
    runtime = sources.oracle_of(original.framework).runtime
    if engine.backend != "reference" and not walk.trial(trial.piece.result, trial.inputs, []).fault:
        return "backend", f"the file is right, and the {engine.backend} backend computes it wrongly: a bug in mnnconv"
    if (shape := getattr(trial.piece.run(trial.inputs, []), "shape", trial.match.shape)) != trial.match.shape:
        return "file", f"the file makes it {show(shape)}, and the source {show(trial.match.shape)}"
    if _misread(trial.source, trial.match, walk, original):
        return "translation", f"mnnconv reads it otherwise than {runtime} runs it: a bug in one of the two"
    if quantized(trial.piece) and not quantized(trial.source):
        return "file", "it is further off than its quantization explains: its weights differ, or its ranges fit badly"
    return "file", (
        "the file has other weights or parameters there than the source; "
        "it was made from another version of the model, or its converter changed them"
    )


def _misread(source: Piece, match: counterparts.Match, walk: Walk, original: Original) -> bool:
    result = source.run(reproducer.source_tensors(walk.settled, original), [])
    as_stored = replace(match, held=match.value, gains=None)
    return not walk.allows(source, as_stored, Distance.between(result, match.array))


def _accumulation(layers: Sequence[LayerComparison], limit: float, lossy: bool) -> Divergence | None:
    """Where the error of the whole run first passes the limit."""
    first = next((layer for layer in layers if layer.rel_l2 is None or layer.rel_l2 > limit), None)
    if first is None:
        return None
    worst = sorted(layers, key=lambda layer: -(layer.own_rel_l2 or 0))[:_WORST_SHOWN]
    named = ", ".join(f"{layer.node!r} ({layer.own_rel_l2 or 0:.1e})" for layer in worst)
    cause: Cause = "quantization" if lossy else "rounding"
    return Divergence(first, cause, f"no layer is at fault, but {cause} errors add up; the largest are in {named}")
