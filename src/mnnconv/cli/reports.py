"""A verification report as text, as JSON and as JUnit cases."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from mnnconv.cli import float16, layers, units
from mnnconv.cli.junit import Case
from mnnconv.cli.terminal import Cell, Styled, Terminal, verdict

if TYPE_CHECKING:
    from mnnconv.metrics.comparison import Comparison, Tolerance
    from mnnconv.verification.results import Gate, Report


def show(terminal: Terminal, report: Report) -> None:
    if report.runs:
        inputs = units.shapes(report.input_shapes)
        if report.samples:
            inputs = f"{units.plural(report.samples, 'sample')} of {inputs}"
        noise = ", with the same noise on both sides" if report.draws else ""
        terminal.line(f"Compared with {report.origin} on {inputs}{noise}")
        _show_outputs(terminal, [(run.runtime, output) for run in report.runs for output in run.outputs])
    if report.layers:
        layers.show(terminal, report.layers)
    if report.stock_layers:
        layers.show(terminal, report.stock_layers, "op in stock MNN")
    if report.float16:
        terminal.line(f"Simulated float16, compared with float32 on {units.shapes(report.input_shapes)}")
        _show_outputs(terminal, [("", output) for output in report.float16.outputs])
    _show_verdict(terminal, report)
    if report.layers and (report.layers.first_divergence or not report.stock_layers):
        layers.conclude(terminal, report.layers, all(run.passed for run in report.runs))
    if report.stock_layers:
        layers.conclude_stock(terminal, report.stock_layers)
    if report.float16:
        float16.conclude(terminal, report.float16)
    for hint in report.hints:
        terminal.line(Styled("Hint", "yellow"), f": {hint}")


def _show_verdict(terminal: Terminal, report: Report) -> None:
    passed = Styled("Passed", "green")
    for gate in report.gates:
        if gate.passed:
            terminal.line(passed, f": {_describe(gate)}")
    for draw in report.draws:
        if draw.passed:
            terminal.line(passed, f": {draw}")
    for failure in failures(report):
        terminal.line(Styled("FAILED", "red"), f": {failure}")
    if report.tolerance and all(part.passed for part in (*report.runs, report.layers) if part):
        last = report.runs[-1].tolerance
        in_stock = f", and in stock within {_limits(last)}" if last != report.tolerance else ""
        terminal.line(passed, f": every output is within {_limits(report.tolerance)}{in_stock}")
    for caution in report.cautions.values():
        terminal.line(Styled("Caution", "yellow"), f": {caution}")
    if report.float16 and report.float16.passed:
        terminal.line(passed, f": in simulated float16, every output is within relative L2 {report.float16.limit:g}")


def _show_outputs(terminal: Terminal, outputs: Sequence[tuple[str, Comparison]]) -> None:
    """Each comes with its runtime. The columns of runtimes and of parts are left out where they would say nothing."""
    header = ["runtime", "output", "shape", ">MSE", ">max error", ">rel L2", ">cosine", "", "worst part"]
    rows = [[runtime, *_row(output), output.part] for runtime, output in outputs]
    first = 0 if len({runtime for runtime, _ in outputs}) > 1 else 1
    last = None if any(output.part for _, output in outputs) else -1
    terminal.table(header[first:last], [row[first:last] for row in rows])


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
    yield from report.wrong_numbers()
    yield from (_describe(gate) for gate in report.gates if not gate.passed)


def document(report: Report) -> dict[str, Any]:
    return {
        "passed": report.passed,
        "compared_with": report.origin or None,
        "tolerance": asdict(report.tolerance) if report.tolerance else None,
        "inputs": [{"name": name, "shape": shape} for name, shape in report.input_shapes.items()],
        "samples": report.samples or None,
        "outputs": [
            {
                **asdict(output),
                "runtime": run.runtime,
                "limit": run.tolerance.for_output(output.name).rel_l2,
                "passed": output.passed,
            }
            for run in report.runs
            for output in run.outputs
        ],
        "gates": [{**asdict(gate), "passed": gate.passed} for gate in report.gates],
        "random_ops": [{**asdict(draw), "passed": draw.passed} for draw in report.draws],
        "failures": list(failures(report)),
        "disagreements": report.disagreements,
        "cautions": list(report.cautions.values()),
        "hints": report.hints,
        "float16": report.float16 and float16.document(report.float16),
        "stock_layers": report.stock_layers and layers.document(report.stock_layers),
        **(layers.document(report.layers) if report.layers else {}),
    }


def tensors(named: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Arrays, values or types, as every command's JSON lists them."""
    return [{"name": name, "dtype": x.dtype.name, "shape": x.shape} for name, x in named.items()]


def cases(suite: str, report: Report) -> Iterator[Case]:
    cautions = report.cautions
    for run in report.runs:
        if run.failure:
            yield Case(suite, run.runtime, failure=run.failure)
        for output in run.outputs:
            yield _case(suite, run.runtime, output, cautions.get(output.name, ""))
    if report.layers:
        yield Case(suite, "layers", failure=report.layers.failure, output=layers.summary(report.layers))
    if report.stock_layers and report.stock_layers.first_divergence:
        yield Case(suite, "layers in stock", failure=layers.summary(report.stock_layers))
    if simulation := report.float16:
        if simulation.failure:
            yield Case(suite, "simulated float16", failure=f"{simulation.failure}\n{float16.summary(simulation)}")
        for output in simulation.outputs:
            yield _case(suite, "simulated float16", output, float16.summary(simulation))
    for draw in report.draws:
        name = f"distribution of {draw.ops[0]} ({draw.runtime})"
        yield Case(suite, name, failure="" if draw.passed else str(draw), output=str(draw))
    for gate in report.gates:
        yield Case(suite, gate.name, failure="" if gate.passed else _describe(gate), output=_describe(gate))


def _case(suite: str, runtime: str, output: Comparison, note: str) -> Case:
    """The `note` follows both the figures and a failure."""
    figures = f"relative L2 {units.error(output.rel_l2)}, MSE {units.error(output.mse)}"
    failure = f"{output.failure}\n{note}".strip() if output.failure else ""
    return Case(suite, f"{output.name} ({runtime})", failure=failure, output=f"{figures}; {note}" if note else figures)
