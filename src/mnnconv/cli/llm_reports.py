"""The report on a language model's folder."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from mnnconv.cli.junit import Case
from mnnconv.cli.terminal import Terminal, verdict
from mnnconv.errors import CheckError

if TYPE_CHECKING:
    from mnnconv.llm.verification.check import Report


def show(terminal: Terminal, report: Report, folder: Path, *, closing: str = "", error: str | None = None) -> int:
    """Gives the exit code."""
    cases = []
    for run in report.engines:
        terminal.line(f"In {run.engine}, on {run.tokens:,} tokens")
        perplexity = f"{_figure(run.perplexity)} (float: {_figure(run.float_perplexity)})"
        terminal.facts(
            {"KL divergence": _figure(run.kl), "Top-1 agreement": f"{run.top1:.1%}", "Perplexity": perplexity}
        )
        terminal.table([], [[verdict(check.passed), check.name, check.detail] for check in run.checks])
        terminal.line()
        cases += [Case(run.engine, c.name, failure="" if c.passed else c.detail, output=c.detail) for c in run.checks]
    terminal.line(f"{closing or folder}: {report.bits_per_weight:.2f} bits a weight")
    passed = not report.failures
    document = {
        "folder": folder,
        "passed": passed,
        "bits_per_weight": report.bits_per_weight,
        "engines": report.engines,
    }
    terminal.result(document | ({"exit_code": CheckError.exit_code, "error": error} if error else {}), cases)
    return 0 if passed else CheckError.exit_code


def _figure(value: float | None) -> str:
    return "not a number" if value is None else f"{value:.4g}"
