"""Hold a model to a reference and to limits on its size and latency."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from mnnconv import schema
from mnnconv.benchmark import timing
from mnnconv.data import testdir
from mnnconv.data.inputs import Inputs
from mnnconv.data.reference import Reference
from mnnconv.data.samples import Sample
from mnnconv.errors import CheckError, UsageError
from mnnconv.inspection import stored_size
from mnnconv.ir.types import Type, show
from mnnconv.metrics import comparison
from mnnconv.metrics.comparison import Comparison, Tolerance
from mnnconv.metrics.parts import OutputParts, Partition
from mnnconv.runtime.session import Session
from mnnconv.stock.client import Stock, StockError
from mnnconv.verification import hints, oracle
from mnnconv.verification.layers import divergence
from mnnconv.verification.layers.findings import Layers
from mnnconv.verification.layers.reproducer import Request

log = logging.getLogger(__name__)

Arrays = Mapping[str, np.ndarray]

_APIS: tuple[Literal["module", "session"], ...] = ("module", "session")


@dataclass(frozen=True)
class Check:
    """What to check. The outputs are compared with one of `source`, `reference` and `testdir`, if any is given.

    `max_rel_l2` defaults to 1e-3, or to 5e-2 if the source is quantized or a `lossy` conversion was asked for.
    `max_peak` is the limit for a `testdir`. `layers` compares the inner tensors with those of `source` too.
    With `samples`, the source is run on each of them in place of `inputs`, and the limits hold for all together.
    """

    source: oracle.Source | None = None
    reference: Path | None = None
    testdir: Path | None = None
    inputs: Inputs = field(default_factory=Inputs)
    samples: Sequence[Sample] = ()
    engine: timing.Engine = field(default_factory=timing.Engine)
    stock: bool = False
    lossy: bool = False
    max_rel_l2: float | None = None
    max_mse: float | None = None
    max_peak: float = 0.01
    max_bytes: int | None = None
    max_seconds: float | None = None
    save_reference: Path | None = None
    layers: bool = False
    reproducer: Request | None = None


@dataclass(frozen=True)
class Run:
    """The outputs from one runtime, or the `failure` that kept it from giving any."""

    runtime: str
    outputs: tuple[Comparison, ...] = ()
    failure: str = ""

    @property
    def passed(self) -> bool:
        return not self.failure and all(output.passed for output in self.outputs)


@dataclass(frozen=True)
class Gate:
    name: Literal["size", "latency"]  # in bytes; the median, in seconds
    value: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.value <= self.limit


@dataclass(frozen=True)
class Report:
    """`origin` is what gave the expected outputs. `hints` point to mistakes in layout or preprocessing."""

    origin: str = ""
    tolerance: Tolerance | None = None
    input_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    runs: tuple[Run, ...] = ()
    gates: tuple[Gate, ...] = ()
    layers: Layers | None = None
    hints: tuple[str, ...] = ()
    #: How many held-back samples were compared; 0 for one set of inputs.
    samples: int = 0

    @property
    def passed(self) -> bool:
        return all(part.passed for part in (*self.runs, *self.gates, self.layers) if part)

    @property
    def worst_rel_l2(self) -> float | None:
        return max((c.rel_l2 for run in self.runs for c in run.outputs if c.rel_l2 is not None), default=None)


class _Expected:
    """The references of a check, with their inputs in the model's layout as `feeds`."""

    def __init__(self, model: schema.Model, references: Sequence[Reference], tolerance: Tolerance) -> None:
        self.references, self.tolerance = references, tolerance
        self.feeds = [oracle.in_model_layout(model, reference.inputs) for reference in references]
        self._graph, self._parts = model.graph, OutputParts(model.graph)

    def compare(self, run: Callable[[Arrays], Arrays]) -> tuple[Comparison, ...]:
        """Each output of `run`, over all the references."""
        first = self.references[0]
        runs: dict[str, list[tuple[np.ndarray | None, np.ndarray | None, Partition | None]]] = defaultdict(list)
        for reference, feeds in zip(self.references, self.feeds, strict=True):
            results = run(feeds)
            partitions = self._parts.at([feeds[x.name].shape for x in self._graph.inputs])
            for name in first.outputs:
                actual = results.get(name)
                runs[name].append((actual, reference.expected(name, actual), partitions.get(name)))
        return tuple(comparison.compare_runs(name, runs[name], self.tolerance, first.quantized) for name in runs)


def verify(path: Path, check: Check) -> Report:
    """A failed check is in the report; an exception means that the check could not be made."""
    gates = size_gates(path, check.max_bytes)
    if not (check.source or check.reference or check.testdir or check.max_seconds):
        return Report(gates=gates)
    model = schema.read(path)
    references = _references(model, check)
    reference = references[0] if references else None
    feeds = oracle.in_model_layout(model, reference.inputs) if reference else check.inputs.make(model.graph)
    log.info("Running the model")
    session = check.engine.load(path)
    report = Report(input_shapes={name: array.shape for name, array in feeds.items()})
    if reference:
        tolerance = _tolerance(check, reference)
        expected = _Expected(model, references, tolerance)
        runs = [Run("mnnconv", expected.compare(lambda given: session.run(_fitting(session, given))))]
        runs += _stock_runs(path, model, expected) if check.stock else []
        report = replace(report, origin=reference.origin, tolerance=tolerance, runs=tuple(runs))
        if check.samples:
            report = replace(report, samples=len(references))
        else:
            report = replace(report, hints=tuple(_hints(session, feeds, expected, runs[0])))
        if check.layers and check.source:
            original = oracle.Original.of(model, check.source, reference.inputs)
            report = replace(report, layers=_layers(path, original, feeds, report, check))
        if not report.passed and tolerance.rel_l2 == comparison.FLOAT_REL_L2 and oracle.is_quantized(model.graph):
            log.warning("the model is quantized and its source is not; --max-rel-l2 sets the loss that you accept")
    if check.max_seconds is not None:
        log.info("Timing the model")
        gates += (Gate("latency", timing.measure(session, feeds).median, check.max_seconds),)
    return replace(report, gates=gates)


def size_gates(path: Path, max_bytes: int | None) -> tuple[Gate, ...]:
    return () if max_bytes is None else (Gate("size", stored_size(path), max_bytes),)


def _references(model: schema.Model, check: Check) -> list[Reference]:
    """One, or one for each sample, of which the first is the one to save. A check of gates alone has none."""
    if check.source and check.samples:
        names = [x.name for x in model.graph.inputs]
        feeds = [dict(zip(names, sample.read(), strict=True)) for sample in check.samples]
        references = oracle.record_samples(model, check.source, feeds)
    elif check.source:
        references = [oracle.record(model, check.source, check.inputs)]
    elif check.reference:
        references = [Reference.load(check.reference)]
    else:
        return [testdir.read(check.testdir, model.graph)] if check.testdir else []
    if check.save_reference:
        references[0].save(check.save_reference)
    return references


def _fitting(session: Session, feeds: Arrays) -> Arrays:
    """A model that no longer takes the reference's inputs has failed the check; the command was not misused."""
    taken = {name: Type(x.dtype, x.shape) for name, x in session.inputs.items()}
    if taken.keys() != feeds.keys() or not all(taken[name].admits(array.shape) for name, array in feeds.items()):
        model, given = (", ".join(f"{name!r} {show(x.shape)}" for name, x in side.items()) for side in (taken, feeds))
        raise CheckError(f"the model takes {model}, but the reference has {given}")
    return feeds


def _tolerance(check: Check, reference: Reference) -> Tolerance:
    if check.testdir:
        return Tolerance(check.max_rel_l2, check.max_mse, check.max_peak)
    default = comparison.QUANTIZED_REL_L2 if reference.quantized or check.lossy else comparison.FLOAT_REL_L2
    return Tolerance(default if check.max_rel_l2 is None else check.max_rel_l2, check.max_mse)


def _hints(session: Session, feeds: Arrays, expected: _Expected, run: Run) -> Iterator[str]:
    def passes(changed: Arrays) -> bool:
        with suppress(UsageError):
            return all(output.passed for output in expected.compare(lambda _: session.run(changed)))
        return False

    yield from hints.reshaped(feeds)
    wrong = [output.name for output in run.outputs if not output.passed and not _is_near(output)]
    if wrong:
        results = session.run(feeds)
        for name in wrong:
            yield from hints.misplaced(name, results.get(name), expected.references[0].outputs[name])
        yield from hints.cures(feeds, passes)


def _is_near(output: Comparison) -> bool:
    """No mistake in preprocessing does so little harm."""
    return output.rel_l2 is not None and output.rel_l2 < comparison.FLOAT_REL_L2


def _layers(path: Path, original: oracle.Original, feeds: Arrays, report: Report, check: Check) -> Layers:
    """A reproducer is verified in turn, as a piece may behave otherwise alone or with other weights."""
    if check.reproducer and original.framework == "MNN":
        raise UsageError("--reproducer needs a source in a framework's format, and not an .mnn file")
    limit = comparison.FLOAT_REL_L2 if report.tolerance is None else report.tolerance.rel_l2 or 0
    lenient = report.passed and check.max_rel_l2 is not None
    subject = divergence.Subject(path, feeds, check.engine, limit, report.runs[0].passed, lenient)
    found = divergence.compare(subject, original, check.reproducer)
    if piece := found.reproducer:
        again = Check(
            oracle.Source(piece.source), inputs=Inputs([("", piece.inputs)]), engine=check.engine, layers=True
        )
        found = replace(found, reproducer=replace(piece, fails=not verify(piece.model, again).passed))
    return found


def _stock_runs(path: Path, model: schema.Model, expected: _Expected) -> Iterator[Run]:
    """Through each API that can run the file, as an app may use either."""
    log.info("Running the model in stock MNN")
    with Stock() as stock:
        for api in _APIS[: 1 if model.module_reasons else 2]:
            try:
                yield Run(f"stock {api}", expected.compare(partial(stock.run, path, api=api)))
            except StockError as error:
                yield Run(f"stock {api}", failure=str(error))
