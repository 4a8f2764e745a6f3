from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mnnconv.cli import losses, units
from mnnconv.cli.command import JunitOptions, ResultFile, html_option, takes
from mnnconv.cli.terminal import Terminal
from mnnconv.extras import STOCK_REQUIREMENT, install_command
from mnnconv.pipeline.options.inputs import ImageOptions
from mnnconv.pipeline.options.kinds import File, NewFile
from mnnconv.pipeline.options.tasks import QuantizeOptions
from mnnconv.pipeline.outputs import FileUse

if TYPE_CHECKING:
    from mnnconv.pipeline.job import Job
    from mnnconv.quantize.report import Report

_FIRST_SECTIONS = ("Files", "Accuracy", ImageOptions.mean.section, "Calibration")
_WORST = 5
_REASONS = {
    "skipped": "skipped",
    "sensitive": "very sensitive",
    "target": "for the target",
    "speed": "int8 would save little time",
    "loss": "to avoid a severe loss",
}
_SETTINGS = {
    "normal": "none needed in stock MNN",
    "low": "on Arm, give MNN 3.2 or later memory=low (BackendConfig::Memory_Low), or dynamic layers compute in float",
}


class Arguments(QuantizeOptions, JunitOptions, section="Files"):
    model: File[Path] = File("MODEL", required=True)
    output: NewFile[Path | None] = NewFile("-o --output", "The file to write; by default <model>_int8.mnn.")
    html: ResultFile = html_option("with the graph coloured by each layer's noise")


@takes(Arguments, stray="name the output with -o and the samples with --data", first=_FIRST_SECTIONS)
def command(options: Arguments, terminal: Terminal) -> int:
    """Quantize a model to int8, calibrated on your data. It exits 1 if an accuracy target cannot be met.

    \b
      mnnconv quantize model.onnx -o int8.mnn --data photos --mean 127.5 --std 127.5
      mnnconv quantize model.mnn -o int8.mnn --data samples.npz --min-agreement 0.95
    """
    source = options.model.absolute()
    target = options.output or source.parent / f"{source.stem}_int8.mnn"
    return quantize(options.job(options.model, target), options.files(), terminal, options.html)


def quantize(job: Job, files: FileUse, terminal: Terminal, html: Path | None = None) -> int:
    from mnnconv.pipeline.job import run

    outcome = run(job, files)
    report = outcome.quantization
    assert report
    _show(terminal, report)
    has_target = job.quantization and job.quantization.has_target
    hint = "" if has_target else " (--min-sqnr sets a limit of your own)"
    failure = losses.conclude(
        terminal, outcome, report.failure and f"even with nearly every layer in float, {report.failure}", hint
    )
    if html:
        from mnnconv.cli import pages

        verdict = replace(report, passed=outcome.passed, failure=failure)
        pages.write(terminal, pages.quantized(job.target, verdict), html)
    return losses.result(terminal, "quantize", job, outcome, report, failure)


def _show(terminal: Terminal, report: Report) -> None:
    modes = [layer.mode for layer in report.layers]
    counts = {"in int8": "int8", "in dynamic int8": "dynamic", "with int8 weights only": "weights", "in float": "float"}
    size = report.int8_bytes / report.float_bytes
    terminal.facts({
        "size": f"{units.size(report.float_bytes)} -> {units.size(report.int8_bytes)} ({size:.2f} of float)",
        "settings": _SETTINGS[report.stock_memory],
        **_times(report),
        "layers": ", ".join(f"{modes.count(mode)} {label}" for label, mode in counts.items() if mode in modes),
        **losses.judgement(report),
    })  # fmt: skip
    terminal.line()
    losses.show_outputs(terminal, report.outputs)
    if floats := [layer for layer in report.layers if layer.reason]:
        terminal.line()
        rows = [[losses.layer_name(layer.name), layer.op, _REASONS[layer.reason]] for layer in floats]
        terminal.table(["left in float", "op", "why"], rows)
    terminal.line()
    rows = [
        [
            losses.layer_name(layer.name),
            layer.op,
            *map(
                losses.decibels,
                (layer.sqnr_db, layer.accumulated_sqnr_db, layer.output_sqnr_db),
            ),
        ]
        for layer in report.worst_layers(_WORST)
    ]
    width = 5 if any(row[4] != "-" for row in rows) else 4
    headings = ["worst layers", "op", ">own SQNR", ">so far", ">at the output"]
    terminal.table(headings[:width], [row[:width] for row in rows])
    terminal.line()


def _times(report: Report) -> dict[str, str]:
    """Only stock's time is that of an app, so only there is a gain claimed."""
    is_low = report.stock_memory == "low"
    ours = f"{units.duration(report.float_seconds)} -> {units.duration(report.int8_seconds)} in mnnconv's own runtime"
    times = {"in ours": ours + (" with --activations int8" if is_low else "")}
    before, after = report.stock_float_seconds, report.stock_int8_seconds
    if not (before and after):
        return {"in stock": f"not timed; `{install_command(STOCK_REQUIREMENT)}` adds it"} | times
    in_stock = {
        "in stock": losses.speedup(before, after, "on one core of this machine" + (", memory=low" if is_low else ""))
    }
    if report.stock_normal_memory_seconds:
        in_stock["without it"] = losses.speedup(before, report.stock_normal_memory_seconds, "memory=normal")
    if after > losses.SAME_SPEED * before:
        remedy = "--scheme weights" if any(layer.mode == "int8" for layer in report.layers) else "memory=normal"
        in_stock["slower here"] = (
            f"int8 gains on Arm, and not in stock's x86 wheel; time it on the device. {remedy} keeps float's speed"
        )
    return in_stock | times
