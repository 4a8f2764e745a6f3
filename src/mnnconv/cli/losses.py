"""What the reports of `quantize` and `prune` share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mnnconv.cli import compression, releases, reports, units
from mnnconv.cli.junit import Case
from mnnconv.cli.terminal import Terminal
from mnnconv.errors import CheckError

if TYPE_CHECKING:
    from mnnconv.pipeline.job import Job, Outcome
    from mnnconv.quantize.pruning.report import PruningReport
    from mnnconv.quantize.report import OutputReport, Report, Survival

#: Times that differ by less than this factor are not told apart.
SAME_SPEED = 1.05


def judgement(report: Report | PruningReport) -> dict[str, str]:
    """The facts on the samples, and on a detector's results."""
    judged = f"{report.judged_samples} others" if report.held_out else "the same"
    facts = {"samples": f"calibrated on {report.calibration_samples}, judged on {judged}"}
    return facts | ({"detections": _survival(report.detections)} if report.detections else {})


def show_outputs(terminal: Terminal, outputs: Sequence[OutputReport]) -> None:
    rows = [
        [_output(out), decibels(out.sqnr_db), units.error(out.rel_l2), f"{out.cosine:.4f}", _percent(out.agreement)]
        for out in outputs
    ]
    terminal.table(["output", ">SQNR", ">rel. L2", ">cosine", ">agreement"], rows)


def conclude(terminal: Terminal, outcome: Outcome, loss: str, hint: str) -> str:
    """Show the later steps and whether the file was written, and give the failure, if any.

    `loss` is what the command's own step lost beyond its limit, and `hint` what to do about that.
    """
    if outcome.compression:
        compression.show(terminal, outcome.compression)
    for check in outcome.reports:
        reports.show(terminal, check)
    if outcome.passed:
        terminal.line(f"Wrote {outcome.target} in {units.duration(outcome.seconds)}")
        return ""
    failure = outcome.loss_failure or "a check failed"
    unwritten = f"{outcome.target} was not written"
    terminal.error(f"{loss}; {unwritten}{hint}" if loss else f"{unwritten}: {failure}")
    return failure


def result(
    terminal: Terminal, command: str, job: Job, outcome: Outcome, report: Report | PruningReport, failure: str
) -> int:
    """Give the JSON and the JUnit cases, and return the exit code."""
    cases = [Case(str(job.target), command, seconds=outcome.seconds, failure=outcome.loss_failure)]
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


def speedup(before: float, after: float, where: str) -> str:
    change = f"{before / after:.1f}x as fast" if after < before else f"{after / before:.1f}x as slow"
    if max(before, after) < SAME_SPEED * min(before, after):
        change = "the same speed"
    return f"{units.duration(before)} -> {units.duration(after)} ({change}, {where})"


def _survival(detections: Survival) -> str:
    if detections.share is None:
        return f"the float model makes none on these samples; the smaller one makes {detections.added}"
    return f"{detections.kept} of {detections.found} survive ({detections.share:.1%}), and {detections.added} are new"


def _output(output: OutputReport) -> str:
    return f"{output.name}, at worst {output.part}" if output.part else output.name


def layer_name(name: str) -> str:
    """TFLite joins the names of all the ops that it fused; the first will do for --skip."""
    return name.partition(";")[0]


def decibels(figure: float | None) -> str:
    return "-" if figure is None else f"{figure:.1f} dB"


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"
