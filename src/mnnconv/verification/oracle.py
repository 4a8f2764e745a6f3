"""Run the source of a converted model, to get the reference that the model is held to."""

from __future__ import annotations

import importlib.util
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from mnnconv import loader, schema
from mnnconv.data.inputs import Inputs
from mnnconv.data.reference import Reference
from mnnconv.data.synthetic import FLOAT_RANGES, Bounds
from mnnconv.errors import CheckError, InvalidModelError, UnsupportedError, UsageError
from mnnconv.frontends.detect import detect
from mnnconv.frontends.formats import is_channels_last
from mnnconv.frontends.oracles import SourceError
from mnnconv.frontends.selection import Selection
from mnnconv.ir import Graph, Value, channels_first, channels_last, noise, ops
from mnnconv.ir.packed import is_blocked
from mnnconv.ir.types import show
from mnnconv.runtime import backends
from mnnconv.runtime.executor import Executor
from mnnconv.runtime.feeds import arrange
from mnnconv.schema.pinning import pinned_copy
from mnnconv.schema.provenance import Provenance, prototxt_digest
from mnnconv.verification import sources
from mnnconv.verification.sources import worker

log = logging.getLogger(__name__)

Arrays = dict[str, np.ndarray]

# Frameworks compute a sigmoid or a softmax to about 1e-7 absolutely, which is 1e-3 of this.
_FAINT = 1e-4
_SATURATED = 1e-6


@dataclass(frozen=True)
class Source:
    """`outputs` names those to compare; by default they are all of the source's and all of the model's."""

    path: Path
    framework: str | None = None
    prototxt: Path | None = None
    outputs: Sequence[str] = ()


@dataclass(frozen=True)
class _Interface:
    """What the source takes and gives, as our frontend reads it."""

    outputs: tuple[str, ...] = ()
    quantized: bool = False


@dataclass(frozen=True)
class _Trial:
    bounds: Bounds
    feeds: Arrays
    results: Arrays

    @cached_property
    def flaws(self) -> dict[str, str]:
        return {name: flaw for name, array in self.results.items() if (flaw := _flaw(array))}


@dataclass(frozen=True)
class Original:
    """The source of `model` on `feeds`: as our frontend reads it, and with the means to get its inner tensors."""

    model: schema.Model
    path: Path
    framework: str
    selection: Selection
    feeds: Arrays
    graph: Graph

    @staticmethod
    def of(model: schema.Model, source: Source, feeds: Arrays) -> Original:
        framework = detect(source.path, source.framework)
        selection = _selection(model, source, framework, feeds)
        with loader.without_notices():
            graph = noise.pin(_load(source.path, framework, selection))
        return Original(model, source.path, framework, selection, feeds, graph)

    def run(self, names: Sequence[str], given: Arrays) -> Arrays:
        """The tensors `names`. The framework goes on from the inner tensors that are `given`."""
        feeds = self.feeds | given
        selection = replace(self.selection, inputs=list(feeds) if given else self.selection.inputs, outputs=names)
        return _run(self.path, self.framework, feeds, names, selection)[1]

    def to_model(self, name: str, x: Value) -> Value:
        """An input of the source, in the layout that the model takes."""
        return x.transpose(channels_first(4)) if name in _transposed_inputs(self.model) else x


def record(model: schema.Model, source: Source, inputs: Inputs) -> Reference:
    """Run the source on the first range of random floats for which each of its outputs tells something.

    A range that the model was not trained on can saturate an output, which then passes whatever the weights are, or
    shrink it to the framework's rounding error, which then fails. The converted model has no say in the choice.
    """
    framework = detect(source.path, source.framework)
    feeds = in_source_layout(model, inputs.make(model.graph))
    selection = _selection(model, source, framework, feeds)
    interface = _interface(source.path, framework, selection, feeds)
    names = list(source.outputs or dict.fromkeys([*interface.outputs, *model.graph.outputs]))
    log.info("Running %s in %s", source.path, sources.oracle_of(framework).runtime)
    trials: list[_Trial] = []
    for bounds in FLOAT_RANGES:
        if trials:
            feeds = in_source_layout(model, inputs.make(model.graph, bounds))
            if not trials[-1].flaws or all(np.array_equal(feeds[name], x) for name, x in trials[0].feeds.items()):
                break
        origin, results = _run(source.path, framework, feeds, names, selection)
        trials.append(_Trial(bounds, feeds, results))
    best = min(trials, key=lambda trial: ("NaN" in trial.flaws.values(), len(trial.flaws)))
    if best is not trials[0]:
        log.info("Using random values from %g to %g", *best.bounds)
    for name, flaw in best.flaws.items():
        if flaw != "NaN":
            log.warning("the source's %r is %s on these inputs, so it proves little; try --input", name, flaw)
    return Reference(best.feeds, {name: best.results.get(name) for name in names}, origin, interface.quantized)


def record_samples(model: schema.Model, source: Source, samples: Sequence[Mapping[str, np.ndarray]]) -> list[Reference]:
    """Run the source on each of `samples`, which are in the model's layout."""
    framework = detect(source.path, source.framework)
    feeds = [in_source_layout(model, sample) for sample in samples]
    selections = [_selection(model, source, framework, arrays) for arrays in feeds]
    interface = _interface(source.path, framework, selections[0], feeds[0])
    names = list(source.outputs or dict.fromkeys([*interface.outputs, *model.graph.outputs]))
    log.info("Running %s in %s", source.path, sources.oracle_of(framework).runtime)
    references = []
    for arrays, selection in zip(feeds, selections, strict=True):
        origin, results = _run(source.path, framework, arrays, names, selection)
        references.append(Reference(arrays, {name: results.get(name) for name in names}, origin, interface.quantized))
    return references


def run_variants(model: schema.Model, source: Source, reference: Reference) -> Iterator[tuple[str, Arrays]]:
    """The description and the outputs of each other mode of the source's framework that can run it."""
    framework = detect(source.path, source.framework)
    selection = _selection(model, source, framework, reference.inputs)
    names = [name for name, array in reference.outputs.items() if array is not None]
    for variant in sources.oracle_of(framework).variants:
        log.info("Running %s in %s %s", source.path, reference.origin, variant.description)
        try:
            results = worker.call(sources.run, framework, source.path, reference.inputs, names, selection, variant)
        except SourceError as error:
            log.debug("%s", error)
        else:
            yield variant.description, results


def _transposed_inputs(model: schema.Model) -> list[str]:
    """Without `keepInputFormat`, an image of an N,H,W,C framework enters the file as N,C,H,W."""
    packed = [x.name for x in model.graph.inputs if x.rank == 4 and model.formats.get(x.name) == "NC4HW4"]
    return packed if is_channels_last(model.source) else []


def in_source_layout(model: schema.Model, feeds: Mapping[str, np.ndarray]) -> Arrays:
    names = _transposed_inputs(model)
    return {n: np.ascontiguousarray(a.transpose(channels_last(4))) if n in names else a for n, a in feeds.items()}


def in_model_layout(model: schema.Model, feeds: Mapping[str, np.ndarray]) -> Arrays:
    names = _transposed_inputs(model)
    return {n: a.transpose(channels_first(4)) if n in names and a.ndim == 4 else a for n, a in feeds.items()}


def _selection(model: schema.Model, source: Source, framework: str, feeds: Arrays) -> Selection:
    provenance = Provenance.from_metadata(model.metadata)
    prototxt = source.prototxt
    if framework == "CAFFE" and provenance.prototxt:
        prototxt = prototxt or _remembered_prototxt(source.path, provenance.prototxt)
    shapes = {name: array.shape for name, array in feeds.items()}
    outputs = source.outputs or provenance.outputs
    return Selection(provenance.inputs, outputs, shapes, prototxt=prototxt, signature=provenance.signature or None)


def _remembered_prototxt(weights: Path, digest: str) -> Path | None:
    for folder in weights.parent, Path():
        for path in sorted(folder.glob("*.proto*t*")):
            with suppress(InvalidModelError):
                if prototxt_digest(path) == digest:
                    return path
    log.warning("the prototxt that the model was converted with is not beside %s; --prototxt names it", weights)
    return None


def _interface(path: Path, framework: str, selection: Selection, feeds: Arrays) -> _Interface:
    """The source's own outputs tell whether the model lost one. A source that we cannot convert can still be run."""
    try:
        with loader.without_notices():
            graph = _load(path, framework, selection)
    except UnsupportedError:
        return _Interface()
    except UsageError as error:
        raise UsageError(f"cannot compare with {path}: {error}") from None
    if missing := [x for x in graph.inputs if x.name not in feeds]:
        raise CheckError(
            f"{path} has an input {missing[0].name!r} {show(missing[0].shape)} that the model lacks; is it the source?"
        )
    return _Interface(tuple(graph.outputs), is_quantized(graph))


def _load(path: Path, framework: str, selection: Selection) -> Graph:
    """At the model's input shapes, which the source may need; failing that, at its own."""
    with suppress(UsageError, InvalidModelError):
        graph = loader.load_graph(path, framework, selection)
        # A sequence of any length, if read at one step, has its recurrent state as further inputs.
        if all(x.name in selection.shapes for x in graph.inputs):
            return graph
    return loader.load_graph(path, framework, replace(selection, shapes={}))


def is_quantized(graph: Graph) -> bool:
    """Blocked weights do not count: every engine expands them to the same floats."""
    conversions = (node for node in graph.all_nodes() if isinstance(node.op, ops.Quantize | ops.Dequantize))
    return not all(is_blocked(node.output) for node in conversions)


def _run(path: Path, framework: str, feeds: Arrays, names: Sequence[str], selection: Selection) -> tuple[str, Arrays]:
    """The runtime's name, and its outputs. Ours runs an `.mnn` source that is cut, or if stock is not installed."""
    runtime = sources.oracle_of(framework).runtime
    if framework == "MNN":
        model = schema.read(path, fed=selection.shapes)
        feeds = in_model_layout(model, feeds)
        whole = feeds.keys() == model.formats.keys() and set(selection.outputs) <= model.graph.outputs.keys()
        if not whole or importlib.util.find_spec("MNN") is None:
            graph = loader.load_graph(path, framework, replace(selection, shapes={}))
            read = {x.name: feeds[x.name] for x in graph.inputs if x.name in feeds}
            results = Executor(noise.pin(graph), backends.create()).run(arrange(graph.inputs, read))
            return "mnnconv", dict(zip(graph.outputs, results, strict=True))
        with pinned_copy(path) if model.graph.draws else nullcontext(path) as pinned:  # stock has its own process
            return runtime, sources.run(framework, pinned, feeds, names, selection)
    return runtime, worker.call(sources.run, framework, path, feeds, names, selection)


def _flaw(array: np.ndarray) -> str:
    """Why a comparison with this output would prove little; empty if there is no such reason."""
    if array.size == 0:
        return "empty"
    if array.dtype.kind == "f":
        if np.isnan(array).any():
            return "NaN"
        finite = np.abs(array[np.isfinite(array)])
        if finite.max(initial=0) < _FAINT:
            return "next to zero" if finite.size else "infinite"
        if finite.size > 1 and np.minimum(finite, np.abs(finite - 1)).max() < _SATURATED:
            return "all zeros and ones"
    return "constant" if array.size > 1 and array.min() == array.max() else ""
