"""One layer as a tiny model of its own, for a bug report."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mnnconv import conversion, schema
from mnnconv.errors import UnsupportedError
from mnnconv.ir import Graph, ShapeError, Type, Value
from mnnconv.verify import arrays, sources
from mnnconv.verify.layers.findings import Reproducer
from mnnconv.verify.layers.matching import Match
from mnnconv.verify.layers.pieces import Piece
from mnnconv.verify.layers.walk import Trial
from mnnconv.verify.oracle import Original
from mnnconv.verify.sources import apart
from mnnconv.verify.sources.cutting import OUTPUT, STEM, Cut

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    folder: Path
    random_weights: bool = False


def source_inputs(piece: Piece, settled: Mapping[Value, Match], original: Original) -> dict[Value, np.ndarray]:
    """What the framework fed to a piece of the source."""
    known = {match.value: match.array for match in settled.values()}
    return {x: np.asarray(known[x] if x in known else original.feeds[x.name], x.dtype) for x in piece.reads}


def write(request: Request, trial: Trial, settled: Mapping[Value, Match], original: Original) -> Reproducer:
    """The source's piece, the file's and their inputs. With random weights, the file is converted from the former."""
    log.info("Writing the reproducer")
    given = source_inputs(trial.source, settled, original)
    names = {match.value: match.name for match in settled.values()}
    fed = {names.get(x, x.name): array for x, array in given.items()}
    cut = Cut(fed, trial.match.name, original.selection, request.folder, request.random_weights)
    source = apart.call(sources.extract, original.framework, original.path, cut)
    found = Reproducer(request.folder / f"{STEM}.mnn", source, request.folder / f"{STEM}.npz")
    arrays.save(found.inputs, {cut.renamed[name]: array for name, array in fed.items()})
    inputs = {x: Value(Type.of(array), cut.renamed[names.get(x, x.name)]) for x, array in given.items()}
    if not request.random_weights and (result := _from_file(trial, inputs, settled, original)):
        schema.write(Graph(inputs.values(), {OUTPUT: result}), found.model, source=original.model.source)
    else:
        conversion.convert(source, found.model)
    return found


def _from_file(
    trial: Trial, inputs: Mapping[Value, Value], settled: Mapping[Value, Match], original: Original
) -> Value | None:
    """The file's own ops, between the layouts of the source. None if the two pieces do not start at one place."""
    own = {x.name: value for x, value in inputs.items() if not x.node}
    try:
        arguments = [
            settled[x].to_file(inputs[settled[x].value]) if x in settled else original.to_model(x.name, own[x.name])
            for x in trial.piece.reads
        ]
        return trial.match.to_source(trial.piece.applied(arguments))
    except (KeyError, ShapeError, UnsupportedError):
        log.warning("the file's ops do not fit the source's piece, so the reproducer's .mnn file is converted anew")
        return None
