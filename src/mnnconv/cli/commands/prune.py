from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mnnconv.cli import losses, units
from mnnconv.cli.command import JunitOptions, ResultFile, html_option, takes
from mnnconv.cli.terminal import Terminal
from mnnconv.pipeline.options.inputs import ImageOptions
from mnnconv.pipeline.options.kinds import File, NewFile
from mnnconv.pipeline.options.tasks import PruneOptions

if TYPE_CHECKING:
    from mnnconv.quantize.pruning.report import PruningReport

_FIRST_SECTIONS = ("Files", "Pruning", "Accuracy", ImageOptions.mean.section, "Calibration")
_LISTED = 10


class Arguments(PruneOptions, JunitOptions, section="Files"):
    model: File[Path] = File("MODEL", required=True)
    output: NewFile[Path | None] = NewFile("-o --output", "The file to write; by default <model>_pruned.mnn.")
    html: ResultFile = html_option("with the graph coloured by the channels that each layer keeps")


@takes(Arguments, stray="name the output with -o and the samples with --data", first=_FIRST_SECTIONS)
def command(options: Arguments, terminal: Terminal) -> int:
    """Remove whole channels, attention heads and hidden units, and refit the rest on your data. It exits 1 if the
    loss is severe, or an accuracy target is missed.

    \b
      mnnconv prune model.mnn -o small.mnn --flops 0.8 --data photos --mean 127.5 --std 127.5
      mnnconv prune model.onnx -o small.mnn --min-agreement 0.95 --data samples.npz
    """
    from mnnconv.pipeline.job import run

    source = options.model.absolute()
    job = options.job(options.model, options.output or source.parent / f"{source.stem}_pruned.mnn")
    outcome = run(job, options.files())
    report = outcome.pruning
    assert report
    assert job.pruning
    _show(terminal, report)
    hint = "" if job.pruning.has_target else " (keep more with --flops, or set a limit of your own with --min-sqnr)"
    failure = losses.conclude(terminal, outcome, report.failure, hint)
    if options.html:
        from mnnconv.cli import pages

        verdict = replace(report, passed=outcome.passed, failure=failure)
        pages.write(terminal, pages.pruned(job.target, verdict, _facts(report)), options.html)
    return losses.result(terminal, "prune", job, outcome, report, failure)


def _facts(report: PruningReport) -> dict[str, str]:
    def change(before: int, after: int, unit: Callable[[int], str]) -> str:
        return f"{unit(before)} -> {unit(after)} ({after / before:.2f})"

    facts = {
        "FLOPs": change(report.flops_before, report.flops_after, units.count),
        "size": change(report.bytes_before, report.bytes_after, units.size),
    }
    if report.stock_seconds_before and report.stock_seconds_after:
        where = "on one core of this machine"
        facts["in stock"] = losses.speedup(report.stock_seconds_before, report.stock_seconds_after, where)
    facts["in ours"] = losses.speedup(report.seconds_before, report.seconds_after, "in mnnconv's own runtime")
    return facts | losses.judgement(report)


def _show(terminal: Terminal, report: PruningReport) -> None:
    terminal.facts(_facts(report))
    terminal.line()
    losses.show_outputs(terminal, report.outputs)
    terminal.line()
    most = sorted(report.layers, key=lambda layer: layer.kept / layer.channels)[:_LISTED]
    rows = [[losses.layer_name(layer.name), layer.op, f"{layer.channels} -> {layer.kept}"] for layer in most]
    terminal.table([f"most pruned of {len(report.layers)} layers", "op", ">channels"], rows)
    terminal.line()
