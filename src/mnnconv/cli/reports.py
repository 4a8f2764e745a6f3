"""A verification report as text, as JSON and as JUnit cases."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from mnnconv.cli import layers, units
from mnnconv.cli.junit import Case
from mnnconv.cli.terminal import Cell, Styled, Terminal, verdict

if TYPE_CHECKING:
    from mnnconv.metrics.comparison import Comparison, Tolerance
    from mnnconv.verification.check import Gate, Report


def show(terminal: Terminal, report: Report) -> None:
    if report.runs:
        inputs = units.shapes(report.input_shapes)
        if report.samples:
            inputs = f"{units.plural(report.samples, 'sample')} of {inputs}"
        terminal.line(f"Compared with {report.origin} on {inputs}")
        _show_outputs(terminal, report)
    if report.layers:
        layers.show(terminal, report.layers)
    for gate in report.gates:
        if gate.passed:
            terminal.line(Styled("Passed", "green"), f": {_describe(gate)}")
    for failure in failures(report):
        terminal.line(Styled("FAILED", "red"), f": {failure}")
    if report.tolerance and all(part.passed for part in (*report.runs, report.layers) if part):
        terminal.line(Styled("Passed", "green"), f": every output is within {_limits(report.tolerance)}")
    if report.layers:
        layers.conclude(terminal, report.layers, all(run.passed for run in report.runs))
    for hint in report.hints:
        terminal.line(Styled("Hint", "yellow"), f": {hint}")


def _show_outputs(terminal: Terminal, report: Report) -> None:
    header = ["output", "shape", ">MSE", ">max error", ">rel L2", ">cosine", ""]
    rows = [_row(output) for run in report.runs for output in run.outputs]
    parts = [output.part for run in report.runs for output in run.outputs]
    if any(parts):
        header.append("worst part")
        rows = [[*row, part] for row, part in zip(rows, parts, strict=True)]
    if len(report.runs) > 1:
        runtimes = [run.runtime for run in report.runs for _ in run.outputs]
        header.insert(0, "runtime")
        rows = [[runtime, *row] for runtime, row in zip(runtimes, rows, strict=True)]
    terminal.table(header, rows)


def _row(output: Comparison) -> list[Cell]:
    errors = map(units.error, (output.mse, output.max_error, output.rel_l2))
    cosine = "-" if output.cosine is None else f"{output.cosine:.6f}"
    return [output.name, units.shape(output.shape), *errors, cosine, verdict(output.passed)]


def _limits(tolerance: Tolerance) -> str:
    limits = {"relative L2 {:g}": tolerance.rel_l2, "MSE {:g}": tolerance.mse, "{:g} of its peak": tolerance.peak}
    return " and ".join(text.format(limit) for text, limit in limits.items() if limit is not None)


def _describe(gate: Gate) -> str:
    what, unit = ("size", units.size) if gate.name == "size" else ("median latency", units.duration)
    return f"the {what}, {unit(gate.value)}, is {'within' if gate.passed else 'above'} {unit(gate.limit)}"


def failures(report: Report) -> Iterator[str]:
    for run in report.runs:
        where = f" in {run.runtime}" if len(report.runs) > 1 else ""
        if run.failure:
            yield f"{run.runtime}: {run.failure}"
        yield from (f"{output.name!r}{where}: {output.failure}" for output in run.outputs if not output.passed)
    if report.layers:
        yield from layers.failures(report.layers)
    yield from (_describe(gate) for gate in report.gates if not gate.passed)


def document(report: Report) -> dict[str, Any]:
    return {
        "passed": report.passed,
        "compared_with": report.origin or None,
        "tolerance": asdict(report.tolerance) if report.tolerance else None,
        "inputs": [{"name": name, "shape": shape} for name, shape in report.input_shapes.items()],
        "samples": report.samples or None,
        "outputs": [
            {**asdict(output), "runtime": run.runtime, "passed": output.passed}
            for run in report.runs
            for output in run.outputs
        ],
        "gates": [{**asdict(gate), "passed": gate.passed} for gate in report.gates],
        "failures": list(failures(report)),
        "hints": report.hints,
        **(layers.document(report.layers) if report.layers else {}),
    }


def tensors(named: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Arrays, values or types, as every command's JSON lists them."""
    return [{"name": name, "dtype": x.dtype.name, "shape": x.shape} for name, x in named.items()]


def cases(suite: str, report: Report) -> Iterator[Case]:
    for run in report.runs:
        if run.failure:
            yield Case(suite, run.runtime, failure=run.failure)
        for output in run.outputs:
            figures = f"relative L2 {units.error(output.rel_l2)}, MSE {units.error(output.mse)}"
            yield Case(suite, f"{output.name} ({run.runtime})", failure=output.failure, output=figures)
    if report.layers:
        yield Case(suite, "layers", failure="; ".join(layers.failures(report.layers)))
    for gate in report.gates:
        yield Case(suite, gate.name, failure="" if gate.passed else _describe(gate), output=_describe(gate))
