from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mnnconv.cli import compression, releases, reports, units
from mnnconv.cli.command import JunitOptions, ResultFile, html_option, takes
from mnnconv.cli.junit import Case
from mnnconv.cli.terminal import Terminal
from mnnconv.errors import CheckError
from mnnconv.pipeline.options.inputs import ImageOptions
from mnnconv.pipeline.options.kinds import File, NewFile
from mnnconv.pipeline.options.tasks import QuantizeOptions
from mnnconv.pipeline.outputs import FileUse

if TYPE_CHECKING:
    from mnnconv.pipeline.job import Job
    from mnnconv.quantize.report import LayerReport, OutputReport, Report, Survival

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
# Times that differ by less than this factor are not told apart.
_SAME_SPEED = 1.05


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
    if outcome.compression:
        compression.show(terminal, outcome.compression)
    for check in outcome.reports:
        reports.show(terminal, check)
    failure = "" if outcome.passed else outcome.loss_failure or "a check failed"
    if outcome.passed:
        terminal.line(f"Wrote {job.target} in {units.duration(outcome.seconds)}")
    elif report.passed:
        terminal.error(f"{job.target} was not written: {failure}")
    else:
        has_target = job.quantization and job.quantization.has_target
        hint = "" if has_target else " (--min-sqnr sets a limit of your own)"
        terminal.error(f"even with nearly every layer in float, {report.failure}; {job.target} was not written{hint}")
    if html:
        from mnnconv.cli import pages

        verdict = replace(report, passed=outcome.passed, failure=failure)
        pages.write(terminal, pages.quantized(job.target, verdict), html)
    cases = [Case(str(job.target), "quantize", seconds=outcome.seconds, failure=outcome.loss_failure)]
    cases += [case for check in outcome.reports for case in reports.cases(str(job.target), check)]
    document = {
        "source": job.source,
        "output": job.target if outcome.passed else None,
        "seconds": outcome.seconds,
        **vars(report),
        "passed": outcome.passed,
        "failure": failure,
        "compression": outcome.compression,
        "checks": [reports.document(check) for check in outcome.reports],
    }
    terminal.result(document | releases.document(outcome.signature.requirements), cases)
    return 0 if outcome.passed else CheckError.exit_code


def _show(terminal: Terminal, report: Report) -> None:
    modes = [layer.mode for layer in report.layers]
    counts = {"in int8": "int8", "in dynamic int8": "dynamic", "with int8 weights only": "weights", "in float": "float"}
    judged = f"{report.judged_samples} others" if report.held_out else "the same"
    size = report.int8_bytes / report.float_bytes
    terminal.facts({
        "size": f"{units.size(report.float_bytes)} -> {units.size(report.int8_bytes)} ({size:.2f} of float)",
        "settings": _SETTINGS[report.stock_memory],
        **_times(report),
        "layers": ", ".join(f"{modes.count(mode)} {label}" for label, mode in counts.items() if mode in modes),
        "samples": f"calibrated on {report.calibration_samples}, judged on {judged}",
        **({"detections": _survival(report.detections)} if report.detections else {}),
    })  # fmt: skip
    terminal.line()
    rows = [
        [_output(out), _db(out.sqnr_db), units.error(out.rel_l2), f"{out.cosine:.4f}", _percent(out.agreement)]
        for out in report.outputs
    ]
    terminal.table(["output", ">SQNR", ">rel. L2", ">cosine", ">agreement"], rows)
    if floats := [layer for layer in report.layers if layer.reason]:
        terminal.line()
        rows = [[_name(layer), layer.op, _REASONS[layer.reason]] for layer in floats]
        terminal.table(["left in float", "op", "why"], rows)
    terminal.line()
    rows = [
        [_name(layer), layer.op, *map(_db, (layer.sqnr_db, layer.accumulated_sqnr_db, layer.output_sqnr_db))]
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
        return {"in stock": "not timed; `pip install MNN==3.6.1` adds it"} | times
    in_stock = {"in stock": _speedup(before, after, "on one core of this machine" + (", memory=low" if is_low else ""))}
    if report.stock_normal_memory_seconds:
        in_stock["without it"] = _speedup(before, report.stock_normal_memory_seconds, "memory=normal")
    if after > _SAME_SPEED * before:
        remedy = "--scheme weights" if any(layer.mode == "int8" for layer in report.layers) else "memory=normal"
        in_stock["slower here"] = (
            f"int8 gains on Arm, and not in stock's x86 wheel; time it on the device. {remedy} keeps float's speed"
        )
    return in_stock | times


def _speedup(before: float, after: float, where: str) -> str:
    change = f"{before / after:.1f}x as fast" if after < before else f"{after / before:.1f}x as slow"
    if max(before, after) < _SAME_SPEED * min(before, after):
        change = "the same speed"
    return f"{units.duration(before)} -> {units.duration(after)} ({change}, {where})"


def _survival(detections: Survival) -> str:
    if detections.share is None:
        return f"the float model makes none on these samples; the int8 one makes {detections.added}"
    return f"{detections.kept} of {detections.found} survive ({detections.share:.1%}), and {detections.added} are new"


def _output(output: OutputReport) -> str:
    return f"{output.name}, at worst {output.part}" if output.part else output.name


def _name(layer: LayerReport) -> str:
    """TFLite joins the names of all the ops that it fused; the first will do for --skip."""
    return layer.name.partition(";")[0]


def _db(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:.1f} dB"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
