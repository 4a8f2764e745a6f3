from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from mnnconv.cli import options, units
from mnnconv.cli.junit import Case
from mnnconv.cli.options import NAMES, NEW_FILE, PATH, POSITIVE, SHARE, Values, option, section, switch
from mnnconv.cli.parsing import Parsed
from mnnconv.cli.terminal import Terminal
from mnnconv.errors import CheckError, UsageError
from mnnconv.pipeline import settings
from mnnconv.quantize.settings import METHODS, Quantization

if TYPE_CHECKING:
    from mnnconv.pipeline.job import Job
    from mnnconv.quantize.report import LayerReport, Report

_WORST = 5
_REASONS = {"skipped": "skipped", "sensitive": "very sensitive", "target": "for the target"}


@options.command(
    click.Argument(["model"], type=PATH),
    *section(
        "Files",
        option("-o --output target", "The file to write; by default <model>_int8.mnn.", type=PATH),
        option("--data", "A folder of images or samples, or an .npy or .npz file.", type=PATH, required=True),
        option("--samples", "Use at most N samples, spread over the data.", type=POSITIVE, metavar="N"),
        option("--validation", "Samples to judge on; by default some of the data are held back.", type=PATH),
    ),
    *options.image_options(),
    *section(
        "Accuracy",
        option("--min-agreement", "Keep layers in float until top-1 agrees this often, as in 0.95.", type=SHARE),
        option("--min-sqnr", "The same for each output's signal-to-noise ratio.", type=Parsed(settings.number, "dB")),
        option("--skip", "Layers to leave in float: names or patterns, with commas.", type=NAMES, multiple=True),
    ),
    *section(
        "Method",
        option(
            "--method",
            f"How ranges are chosen; {METHODS[0]} by default.",
            type=click.Choice(METHODS, case_sensitive=False),
            default=METHODS[0],
        ),
        switch("--equalize", "With 0, do not even out the channels' ranges.", default=True),
        switch("--bias-correction", "With 0, keep the biases.", default=True),
        switch("--compensate", "With 0, round each weight to the nearest.", default=True),
        switch("--spare", "With 0, quantize even the few layers that make most of the error.", default=True),
        option("-t --threads", "How many threads compute; by default one for each core.", type=POSITIVE, metavar="N"),
    ),
    *section(
        "The source model",
        option("-f --framework", "ONNX, TF, TFLITE, CAFFE or MNN; detected by default.", metavar="NAME"),
        option("--prototxt", "A Caffe model's network, if it is not beside the weights.", type=PATH),
        option("--inputName inputs", "Start at these tensors.", aliases=("--input-name",), type=NAMES, multiple=True),
        options.output_name("End at these tensors."),
        options.input_shape("Fix an input's shape, as in image:1,224,224,3."),
    ),
    *section("Output", option("--junit", "Write the accuracy target as JUnit XML.", type=NEW_FILE)),
    options.html("with the graph coloured by each layer's noise"),
    stray="name the output with -o and the samples with --data",
)
def command(values: Values, terminal: Terminal) -> int:
    """Quantize a model to int8, calibrated on your data. It exits 1 if an accuracy target cannot be met.

    \b
      mnnconv quantize model.onnx -o int8.mnn --data photos --mean 127.5 --std 127.5
      mnnconv quantize model.mnn -o int8.mnn --data samples.npz --min-agreement 0.95
    """
    from mnnconv.conversion import Recipe
    from mnnconv.frontends.selection import Selection
    from mnnconv.pipeline.job import Job

    ends = options.joined(values.inputs), options.joined(values.outputs)
    recipe = Recipe(
        values.model, values.framework, Selection(*ends, options.merged(values.shapes), None, values.prototxt)
    )
    source = values.model.absolute()
    target = values.target or source.parent / f"{source.stem}_int8.mnn"
    return quantize(Job(recipe, target, quantization=_settings(values)), terminal, values.html)


def _settings(values: Values) -> Quantization:
    chosen = ("data", "samples", "validation", "method", "min_agreement", "min_sqnr", "threads")
    switches = ("equalize", "bias_correction", "compensate", "spare")
    return Quantization(
        images=options.images(values),
        skip=options.joined(values.skip),
        **{name: getattr(values, name) for name in (*chosen, *switches)},
    )


def quantize(job: Job, terminal: Terminal, html: Path | None = None) -> int:
    from mnnconv.pipeline.job import run

    if job.target.is_file() and job.recipe.source.is_file() and job.target.samefile(job.recipe.source):
        raise UsageError(f"the output would replace the float model, {job.target}; choose another name")
    outcome = run(job)
    report = outcome.quantization
    assert report
    _show(terminal, report)
    written: Path | None = job.target if report.passed else None
    if written:
        terminal.line(f"Wrote {written} in {units.duration(outcome.seconds)}")
    else:
        terminal.error(f"even with nearly every layer in float, {report.failure}; {job.target} was not written")
    if html:
        from mnnconv.cli import pages

        pages.write(terminal, pages.quantized(job.target, report), html)
    case = Case(str(job.target), "quantize", seconds=outcome.seconds, failure=report.failure)
    terminal.result(
        {"source": job.recipe.source, "output": written, "seconds": outcome.seconds, **vars(report)}, [case]
    )
    return 0 if report.passed else CheckError.exit_code


def _show(terminal: Terminal, report: Report) -> None:
    modes = [layer.mode for layer in report.layers]
    counts = {"in int8": "int8", "with int8 weights only": "weights", "in float": "float"}
    judged = f"{report.judged_samples} others" if report.held_out else "the same"
    size, speed = report.int8_bytes / report.float_bytes, report.float_seconds / report.int8_seconds
    times = f"{units.duration(report.float_seconds)} -> {units.duration(report.int8_seconds)}"
    terminal.facts({
        "size": f"{units.size(report.float_bytes)} -> {units.size(report.int8_bytes)} ({size:.2f} of float)",
        "time": f"{times} ({speed:.1f}x as fast, in our runtime on this machine)",
        "layers": ", ".join(f"{modes.count(mode)} {label}" for label, mode in counts.items() if mode in modes),
        "samples": f"calibrated on {report.calibration_samples}, judged on {judged}",
    })  # fmt: skip
    terminal.line()
    rows = [
        [out.name, _db(out.sqnr_db), units.error(out.rel_l2), f"{out.cosine:.4f}", _percent(out.agreement)]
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


def _name(layer: LayerReport) -> str:
    """TFLite joins the names of all the ops that it fused; the first will do for --skip."""
    return layer.name.partition(";")[0]


def _db(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:.1f} dB"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
