"""Hold a model to a reference and to limits on its size and latency."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from mnnconv import schema
from mnnconv.benchmark import timing
from mnnconv.data import testdir
from mnnconv.data.inputs import Inputs
from mnnconv.data.reference import Reference
from mnnconv.data.samples import Sample
from mnnconv.errors import CheckError, UsageError
from mnnconv.files import stored_size
from mnnconv.ir.types import show
from mnnconv.metrics import comparison
from mnnconv.metrics.comparison import Tolerance
from mnnconv.runtime.options import SessionOptions
from mnnconv.runtime.session import Session
from mnnconv.schema.pinning import pinned_copy
from mnnconv.stock.client import Api, Stock, StockError
from mnnconv.stock.settings import StockSettings
from mnnconv.verification import distributions, oracle
from mnnconv.verification.expectation import Expectation
from mnnconv.verification.float16.diagnosis import default_limit, simulate
from mnnconv.verification.layers import divergence
from mnnconv.verification.layers import stock as stock_layers
from mnnconv.verification.layers.findings import Layers
from mnnconv.verification.layers.reproducer import Request
from mnnconv.verification.results import Gate, Report, Run

log = logging.getLogger(__name__)

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Check:
    """What to check. The outputs are compared with one of `source`, `reference` and `testdir`, if any is given.

    `max_rel_l2` defaults to 1e-3, or to 5e-2 if the source is quantized or a `lossy` conversion was asked for,
    or if the CPU computes at half precision.
    `max_peak` is the limit for a `testdir`. `layers` compares the inner tensors with those of `source` too, and
    finds the layer that `stock` gets wrong.
    With `samples`, the source is run on each of them in place of `inputs`, and the limits hold for all together.
    """

    source: oracle.Source | None = None
    reference: Path | None = None
    testdir: Path | None = None
    inputs: Inputs = field(default_factory=Inputs)
    samples: Sequence[Sample] = ()
    session: SessionOptions = field(default_factory=SessionOptions)
    stock: StockSettings | None = None
    simulate_float16: bool = False
    lossy: bool = False
    max_rel_l2: float | None = None
    #: Tighter limits than `max_rel_l2` for single outputs, by name.
    max_rel_l2_by_output: Mapping[str, float] = field(default_factory=dict)
    max_mse: float | None = None
    max_peak: float = 0.01
    max_bytes: int | None = None
    max_seconds: float | None = None
    save_reference: Path | None = None
    layers: bool = False
    reproducer: Request | None = None


def verify(path: Path, check: Check) -> Report:
    """A failed check is in the report; an exception means that the check could not be made."""
    gates = size_gates(path, check.max_bytes)
    if not (check.source or check.reference or check.testdir or check.max_seconds or check.simulate_float16):
        return Report(gates=gates)
    fed = check.inputs.stated_shapes()
    if check.reference:
        fed = {name: array.shape for name, array in Reference.load(check.reference).inputs.items()}
    model = schema.read(path, fed=fed)
    feeds, report = (_with_pinned_noise if model.graph.draws else _check_numbers)(path, model, check)
    if check.max_seconds is not None:
        log.info("Timing the model")
        latency = timing.measure(Session(path, **vars(check.session)), feeds)
        gates += (Gate("latency", latency.median, check.max_seconds),)
    return replace(report, gates=gates, input_shapes={name: array.shape for name, array in feeds.items()})


def _check_numbers(path: Path, model: schema.Model, check: Check) -> tuple[Arrays, Report]:
    """The inputs that were used, and what was found on them."""
    if references := _references(model, check):
        expectation = Expectation(model, references)
        feeds, report = expectation.feeds[0], _compare(path, model, expectation, check)
    else:
        feeds, report = check.inputs.make(model.graph), Report()
    if check.simulate_float16:
        report = replace(report, float16=simulate(path, feeds, check.max_rel_l2))
    return feeds, report


def _with_pinned_noise(path: Path, model: schema.Model, check: Check) -> tuple[Arrays, Report]:
    """The rest of the model is checked with pinned noise, as the source is run, and its random ops by themselves."""
    if check.testdir:
        log.warning("the model draws random numbers, and a test folder does not hold those behind its outputs")
    with pinned_copy(path) as pinned:
        twin = schema.read(pinned, fed={x.name: x.shape for x in model.graph.inputs})
        feeds, report = _check_numbers(pinned, replace(twin, module_reasons=model.module_reasons), check)
    runtimes: dict[str, distributions.Runtime] = {"mnnconv": lambda alone, arrays: Session(alone).run(arrays)}
    with Stock(check.stock) as stock:
        if check.stock:
            runtimes["stock"] = stock.run
        return feeds, replace(report, draws=tuple(distributions.draws(path, runtimes)))


def size_gates(path: Path, max_bytes: int | None) -> tuple[Gate, ...]:
    return () if max_bytes is None else (Gate("size", stored_size(path), max_bytes),)


def _references(model: schema.Model, check: Check) -> list[Reference]:
    """One, or one for each sample. A check with nothing to compare with has none."""
    if check.source and check.samples:
        names = [x.name for x in model.graph.inputs]
        feeds = [dict(zip(names, sample.read(), strict=True)) for sample in check.samples]
        return oracle.record_samples(model, check.source, feeds)
    if check.source:
        return [oracle.record(model, check.source, check.inputs)]
    if check.reference:
        return [Reference.load(check.reference)]
    return [testdir.read(check.testdir, model.graph)] if check.testdir else []


def _compare(path: Path, model: schema.Model, expectation: Expectation, check: Check) -> Report:
    reference = expectation.first
    report = _our_run(path, model, expectation, check)
    (ours,) = report.runs
    if check.source:
        disagreements = tuple(expectation.disagreements(check.source, thorough=not ours.passed))
        reference = replace(reference, disagreements=disagreements)
    if check.save_reference:
        reference.save(check.save_reference)
    report = replace(report, disagreements=reference.disagreements)
    if check.stock:
        report = _with_stock(report, path, model, expectation, check)
    if check.layers and check.source:
        original = oracle.Original.of(model, check.source, reference.inputs)
        report = replace(report, layers=_layers(path, original, expectation.feeds[0], ours, check))
    if not report.passed and ours.tolerance.rel_l2 == comparison.FLOAT_REL_L2 and oracle.is_quantized(model.graph):
        log.warning("the model is quantized and its source is not; --max-rel-l2 sets the loss that you accept")
    return report


def _our_run(path: Path, model: schema.Model, expectation: Expectation, check: Check) -> Report:
    log.info("Running the model")
    session, tolerance = Session(path, **vars(check.session)), _tolerance(check, expectation.first)
    if (check.session.backend, check.session.precision) == ("cpu", "half"):
        tolerance = _float16_tolerance(tolerance, check, model)
    outputs = expectation.compare(lambda feeds: session.run(_fitting(model, feeds)), tolerance)
    return Report(
        origin=expectation.first.origin,
        tolerance=tolerance,
        runs=(Run("mnnconv", tolerance, outputs),),
        hints=() if check.samples else tuple(expectation.hints(session.run, outputs, tolerance)),
        samples=len(check.samples) if check.source else 0,
    )


def _fitting(model: schema.Model, feeds: Arrays) -> Arrays:
    """A model that no longer takes the reference's inputs has failed the check; the command was not misused."""
    taken = {x.name: x.type for x in model.graph.inputs}
    if taken.keys() != feeds.keys() or not all(taken[name].admits(array.shape) for name, array in feeds.items()):
        wanted, given = (", ".join(f"{name!r} {show(x.shape)}" for name, x in side.items()) for side in (taken, feeds))
        raise CheckError(f"the model takes {wanted}, but the reference has {given}")
    return feeds


def _tolerance(check: Check, reference: Reference) -> Tolerance:
    if check.testdir:
        return Tolerance(check.max_rel_l2, check.max_mse, check.max_peak)
    default = comparison.QUANTIZED_REL_L2 if reference.quantized or check.lossy else comparison.FLOAT_REL_L2
    rel_l2 = default if check.max_rel_l2 is None else check.max_rel_l2
    return Tolerance(rel_l2, check.max_mse, by_output=check.max_rel_l2_by_output)


def _float16_tolerance(tolerance: Tolerance, check: Check, model: schema.Model) -> Tolerance:
    """A limit that the user set holds at any precision. So does that of a test folder."""
    if check.max_rel_l2 is not None or check.testdir:
        return tolerance
    return replace(tolerance, rel_l2=max(tolerance.rel_l2 or 0, default_limit(model.graph)))


def _layers(path: Path, original: oracle.Original, feeds: Arrays, ours: Run, check: Check) -> Layers:
    """A reproducer is verified in turn, as a piece may behave otherwise alone or with other weights."""
    if check.reproducer and original.framework == "MNN":
        raise UsageError("--reproducer needs a source in a framework's format, and not an .mnn file")
    if check.session.activations != "float":
        raise UsageError("--layers judges the file's layers in float; leave out --activations")
    failed = [output.name for output in ours.outputs if not output.passed]
    lenient = ours.passed and check.max_rel_l2 is not None
    subject = divergence.Subject(path, feeds, check.session, ours.tolerance.rel_l2 or 0, failed, lenient)
    found = divergence.compare(subject, original, check.reproducer)
    if piece := found.reproducer:
        again = Check(
            oracle.Source(piece.source), inputs=Inputs([("", piece.inputs)]), session=check.session, layers=True
        )
        found = replace(found, reproducer=replace(piece, fails=not verify(piece.model, again).passed))
    return found


def _with_stock(report: Report, path: Path, model: schema.Model, expectation: Expectation, check: Check) -> Report:
    """Adds a run through each API that can run the file, as an app may use either."""
    log.info("Running the model in stock MNN")
    (ours,) = report.runs
    apis: list[Api] = ["module"] if model.module_reasons else ["module", "session"]
    with Stock(check.stock and check.stock.for_file(model.metadata)) as stock:
        tolerance = _tolerance(replace(check, lossy=check.lossy or stock.settings.memory == "low"), expectation.first)
        if stock.settings.precision == "low":
            tolerance = _float16_tolerance(tolerance, check, model)
        runs = {api: _stock_run(stock, api, path, expectation, tolerance) for api in apis}
        report = replace(report, runs=(ours, *runs.values()))
        for api, run in runs.items():
            if check.layers and (wrong := list(_wrong_only_in(run, ours))):
                limit = comparison.FLOAT_REL_L2 if tolerance.rel_l2 is None else tolerance.rel_l2
                failed = stock_layers.FailedRun(stock, api, path, expectation.feeds[0], wrong, limit)
                return replace(report, stock_layers=stock_layers.compare(failed, model.graph))
    return report


def _stock_run(stock: Stock, api: Api, path: Path, expectation: Expectation, tolerance: Tolerance) -> Run:
    try:
        return Run(f"stock {api}", tolerance, expectation.compare(partial(stock.run, path, api=api), tolerance))
    except StockError as error:
        return Run(f"stock {api}", tolerance, failure=str(error))


def _wrong_only_in(run: Run, ours: Run) -> Iterator[str]:
    """The outputs that `run` did not give, or got wrong where our runtime did not."""
    failed = {output.name for output in run.outputs if not output.passed}
    return (output.name for output in ours.outputs if run.failure or (output.passed and output.name in failed))
