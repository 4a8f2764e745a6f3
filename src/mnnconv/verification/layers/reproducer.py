"""One layer as a tiny model of its own, for a bug report."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mnnconv import loader, passes, schema
from mnnconv.data import arrays
from mnnconv.frontends.selection import Selection
from mnnconv.frontends.subgraph import OUTPUT, STEM, Cut
from mnnconv.ir import Graph, ShapeError, Type, Value
from mnnconv.verification import sources
from mnnconv.verification.layers.counterparts import Match
from mnnconv.verification.layers.findings import Reproducer
from mnnconv.verification.layers.walk import Trial
from mnnconv.verification.oracle import Original
from mnnconv.verification.sources import worker

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    folder: Path
    random_weights: bool = False


def write(request: Request, trial: Trial, matched: Mapping[Value, Match], original: Original) -> Reproducer:
    """The source's piece, the file's and their inputs. With random weights, the file is converted from the former.

    The framework may read more tensors than our reading of the piece does, if only for their shapes.
    """
    log.info("Writing the reproducer")
    names = {x: x.name for x in original.graph.inputs} | {match.value: match.name for match in matched.values()}
    del names[trial.match.value]
    known = source_tensors(matched, original)
    offered = {names[x]: known[x] for x in (*trial.source.reads, *names)}
    types = {name: Type.of(array) for name, array in offered.items()}
    cut = Cut(types, trial.match.name, original.selection, request.folder, request.random_weights)
    source = worker.call(sources.extract, original.framework, original.path, cut)
    found = Reproducer(request.folder / f"{STEM}.mnn", source, request.folder / f"{STEM}.npz")
    converted = loader.load_model(source, original.framework, Selection())
    schema.write(passes.optimize(converted.graph), found.model, source=converted.origin, metadata=converted.metadata)
    taken = {x.name for x in converted.graph.inputs}
    inputs = {old: Value(types[old], new) for old, new in cut.renamed.items() if new in taken}
    arrays.save(found.inputs, {x.name: offered[name] for name, x in inputs.items()})
    if not request.random_weights and (result := _from_file(trial, inputs, matched, original)):
        schema.write(Graph(inputs.values(), {OUTPUT: result}), found.model, source=original.model.source)
    return found


def source_tensors(matched: Mapping[Value, Match], original: Original) -> dict[Value, np.ndarray]:
    """What the framework had in the values of the source's graph."""
    known = {x: original.feeds[x.name] for x in original.graph.inputs}
    known |= {match.value: match.array for match in matched.values()}
    return {x: np.asarray(array, x.dtype) for x, array in known.items()}


def _from_file(
    trial: Trial, inputs: Mapping[str, Value], matched: Mapping[Value, Match], original: Original
) -> Value | None:
    """The file's own ops, between the layouts of the source. None if the two pieces do not start at one place."""
    try:
        arguments = [
            matched[x].to_file(inputs[matched[x].name]) if x in matched else original.to_model(x.name, inputs[x.name])
            for x in trial.piece.reads
        ]
        return trial.match.to_source(trial.piece.applied(arguments))
    except (KeyError, ShapeError):
        log.warning("the file's ops do not fit the source's piece, so the reproducer's .mnn file is converted anew")
        return None
