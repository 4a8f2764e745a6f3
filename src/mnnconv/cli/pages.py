"""What `--html` shows of each command's result. A page also holds all that the command printed before it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mnnconv import __version__, report, schema
from mnnconv.cli import float16, reports, units
from mnnconv.cli import layers as layer_findings
from mnnconv.cli.terminal import Terminal
from mnnconv.inspection import listing
from mnnconv.inspection.listing import LayerSummary
from mnnconv.metrics.comparison import FLOAT_REL_L2
from mnnconv.report import Measure, Page, Scale
from mnnconv.schema.compatibility import oldest_release
from mnnconv.schema.packing import MAX_HALF

if TYPE_CHECKING:
    from mnnconv.benchmark.timing import Benchmark
    from mnnconv.inspection.survey import Survey
    from mnnconv.quantize.pruning.report import PruningReport
    from mnnconv.quantize.report import Report as Quantized
    from mnnconv.verification.results import Report as Checked

_MAGNITUDES = Scale(1, MAX_HALF, logarithmic=True)
_DECIBELS = Scale(60, 10)
_ERRORS_BELOW_LIMIT = 1e-5  # where the colours of errors start


def write(terminal: Terminal, page: Page, path: Path) -> None:
    """Every page gets the shapes and the costs of its layers. FLOPs and memory are left out at dynamic shapes."""
    layers = page.layers
    sized = layers if listing.is_sized(layers) else ()
    costs = [
        Measure("FLOPs", _each(sized, "flops"), units.count),
        Measure("Parameters", _each(layers, "parameters"), units.count),
        Measure("Memory", _each(sized, "bytes"), units.size),
    ]
    shapes = {position: units.shape(layer.shape) for position, layer in enumerate(layers) if layer.dtype}
    page = replace(
        page,
        version=__version__,
        findings=[*page.findings, *terminal.notices],
        measures=[*page.measures, *costs],
        labels={"Shape": shapes, "Type": _each(layers, "dtype"), **page.labels},
        printed=terminal.printed,
    )
    report.write(page, path)
    terminal.line(f"Wrote the report {path}")


def _each(layers: Sequence[LayerSummary], field: str) -> dict[int, Any]:
    return {position: value for position, layer in enumerate(layers) if (value := getattr(layer, field))}


def _layers(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> list[LayerSummary]:
    graph = schema.read_graph(path, shapes)
    return listing.layers(listing.at_shapes(graph, shapes) if shapes else graph)


def _finder(layers: Sequence[LayerSummary]) -> Callable[[Iterable[str]], int | None]:
    """A function from names of ops to the position of their main layer: the one with the most work, else the last."""
    named: dict[str, list[int]] = {}
    for position, layer in enumerate(layers):
        if layer.name and not layer.is_end:
            named.setdefault(layer.name, []).append(position)
    return lambda names: max(
        (position for name in names for position in named.get(name, ())),
        key=lambda position: (layers[position].parameters, layers[position].flops or 0, position),
        default=None,
    )


def _known(pairs: Iterable[tuple[int | None, Any]]) -> dict[int, Any]:
    return {position: value for position, value in pairs if position is not None and value is not None}


def _figures(placed: Mapping[int, Any], field: str) -> dict[int, Any]:
    return _known((position, getattr(item, field)) for position, item in placed.items())


def inspected(found: Survey, costs: Mapping[str, str], outcomes: Sequence[str]) -> Page:
    find, totals = _finder(found.layers), found.totals
    peaks = _known((find([name]), peak) for name, peak in (found.peaks or {}).items())
    advised = _known((find([name]), advice.topic) for advice in found.advice for name in advice.layers)
    fallbacks = [fallback for placement in found.placements for fallback in placement.fallbacks]
    wrong = sorted((op for placement in found.placements for op in placement.wrong), key=lambda op: op.certain)
    problems = _known((find([x.name]), x) for x in fallbacks) | _known((find([x.name]), x) for x in wrong)
    marks = {position: x.verdict for position, x in problems.items()}
    return Page(
        command="inspect",
        model=found.path.name,
        figures={
            "File": units.size(found.size),
            "Layers": f"{totals.count:,}",
            "Parameters": units.count(totals.parameters),
            **costs,
            "Stock API": "Module only" if found.model.module_reasons else "Session or Module",
            "Oldest MNN": str(oldest_release(found.model.requirements)),
        },
        findings=[*outcomes, *(f"Advice on {advice.topic}: {advice.text}" for advice in found.advice)],
        layers=found.layers,
        measures=[Measure("Largest value", peaks, "{:.5g}".format, _MAGNITUDES)],
        labels={"On the target": {i: f"{x.op}: {x.reason}" for i, x in problems.items()}, "Advice": advised},
        marks=marks | {position: "overflows" for position, peak in peaks.items() if peak > MAX_HALF},
    )


def benchmarked(path: Path, result: Benchmark, gates: Checked) -> Page:
    layers = _layers(path, result.input_shapes)
    find = _finder(layers)
    placed = [(find([step.name]), step) for step in result.steps]
    seconds: dict[int | None, float] = {}
    for position, step in placed:
        seconds[position] = seconds.get(position, 0) + step.seconds
    total, findings = sum(seconds.values()), list(reports.failures(gates))
    if seconds.get(None, 0) > total / 100:
        findings.append(f"{seconds[None] / total:.0%} of the time is in copies and other steps of no one layer.")
    main_steps = _known(sorted(placed, key=lambda pair: pair[1].seconds))
    return Page(
        command="bench",
        model=path.name,
        passed=gates.passed if gates.gates else None,
        figures={
            "Median latency": units.duration(result.latency.median),
            "99th percentile": units.duration(result.latency.p99),
            "Runs per second": f"{1 / result.latency.mean:,.1f}",
            "Load": units.duration(result.load),
            "First run": units.duration(result.first_run),
            "Peak memory": units.size(result.peak_memory),
        },
        findings=findings,
        layers=layers,
        measures=[Measure("Time", _known(seconds.items()), units.duration)],
        labels={"Backend": _figures(main_steps, "backend"), "Kernel": _figures(main_steps, "kernel")},
    )


def verified(path: Path, checked: Checked) -> Page:
    layers = _layers(path, checked.input_shapes)
    find, compared = _finder(layers), checked.layers.layers if checked.layers else ()
    inner = _known((find(layer.file_ops), layer) for layer in compared)
    ends = {layer.name: position for position, layer in enumerate(layers) if layer.op == "Output"}
    outputs = _known((ends.get(output.name), output) for run in checked.runs[:1] for output in run.outputs)
    errors = _figures(inner | outputs, "rel_l2")
    limit = checked.tolerance.rel_l2 if checked.tolerance else None
    hot = limit or FLOAT_REL_L2
    scale = Scale(hot * _ERRORS_BELOW_LIMIT, max([hot, *errors.values()]), logarithmic=True)
    marks = {position: "fault" for position, layer in inner.items() if layer.status == "fault"}
    marks |= {position: "failed" for position, output in outputs.items() if not output.passed}
    findings = []
    for found, mark in (checked.layers, "first divergence"), (checked.stock_layers, "first wrong in stock"):
        if found and (first := found.first_divergence):
            if first.amplifier:
                marks |= _known([(find(first.amplifier.layer.file_ops), "amplifier")])
            marks |= _known([(find(first.layer.file_ops), mark)])
            findings.append(layer_findings.summary(found))
    findings += [*reports.failures(checked), *(f"Caution: {caution}" for caution in checked.cautions.values())]
    if checked.float16 and (culprit := checked.float16.culprit):
        marks |= _known([(find([culprit.layer]), f"float16 {culprit.cause}")])
        findings.append(float16.summary(checked.float16))
    findings += [f"Hint: {hint}" for hint in checked.hints]
    return Page(
        command="verify",
        model=path.name,
        passed=checked.passed,
        figures={
            "Compared with": checked.origin or "nothing",
            "Worst relative L2": units.error(checked.worst_rel_l2),
            "Limit": units.error(limit),
            "Outputs passed": f"{sum(output.passed for output in outputs.values())} of {len(outputs)}",
            "Layers compared": f"{len(compared):,}",
        },
        findings=findings,
        layers=layers,
        measures=[
            Measure("Error in the run", errors, units.error, scale),
            Measure("Own error", _figures(inner, "own_rel_l2"), units.error, scale),
        ],
        labels={"Status": _figures(inner, "status"), "Source node": _figures(inner, "node")},
        marks=marks,
    )


def quantized(path: Path, result: Quantized) -> Page:
    """A model that missed its target was not written, so its layers are listed with no graph."""
    layers = _layers(path, {}) if result.passed else [LayerSummary(x.name, x.op, (), "") for x in result.layers]
    find = _finder(layers)
    placed = _known((find([layer.name]), layer) for layer in result.layers)
    agreements = [output.agreement for output in result.outputs if output.agreement is not None]
    ratios = {"Own SQNR": "sqnr_db", "SQNR so far": "accumulated_sqnr_db", "SQNR at the output": "output_sqnr_db"}
    decibels = "{:.1f} dB".format
    in_stock = {}
    if result.stock_float_seconds and result.stock_int8_seconds:
        before, after = map(units.duration, (result.stock_float_seconds, result.stock_int8_seconds))
        in_stock["Time in stock MNN"] = f"{before} → {after}"
    if result.stock_memory == "low":
        in_stock["Memory mode for stock MNN"] = "low"
    found = result.detections
    return Page(
        command="quantize",
        model=path.name,
        passed=None if result.passed else False,
        figures={
            "Size": f"{units.size(result.float_bytes)} → {units.size(result.int8_bytes)}",
            "Time in our runtime": f"{units.duration(result.float_seconds)} → {units.duration(result.int8_seconds)}",
            **in_stock,
            "Lowest SQNR of an output": decibels(min(output.sqnr_db for output in result.outputs)),
            **({"Top-1 agreement": f"{min(agreements):.1%}"} if agreements else {}),
            **({"Detections that survive": f"{found.kept} of {found.found}"} if found else {}),
            "Layers in int8": f"{sum(x.mode in ('int8', 'dynamic') for x in result.layers)} of {len(result.layers)}",
        },
        findings=[] if result.passed else [result.failure],
        layers=layers,
        measures=[Measure(title, _figures(placed, field), decibels, _DECIBELS) for title, field in ratios.items()],
        labels={"Mode": _figures(placed, "mode")},
        marks={position: "left in float" for position, layer in placed.items() if layer.reason},
    )


def pruned(path: Path, result: PruningReport, figures: Mapping[str, str]) -> Page:
    """A model that was not written has only its pruned layers listed, with no graph."""
    layers = _layers(path, {}) if result.passed else [LayerSummary(x.name, x.op, (), "") for x in result.layers]
    find = _finder(layers)
    kept = _known((find([layer.name]), layer.kept / layer.channels) for layer in result.layers)
    return Page(
        command="prune",
        model=path.name,
        passed=None if result.passed else False,
        figures={title[0].upper() + title[1:]: figure for title, figure in figures.items()},
        findings=[] if result.passed else [result.failure],
        layers=layers,
        measures=[Measure("Channels kept", kept, "{:.0%}".format, Scale(1, 0))],
    )
