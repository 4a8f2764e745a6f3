from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mnnconv.cli import releases, reports, units
from mnnconv.cli.command import JunitOptions, takes
from mnnconv.cli.junit import Case
from mnnconv.cli.terminal import Cell, Styled, Terminal
from mnnconv.errors import CheckError, UsageError
from mnnconv.pipeline.options.kinds import File, Flag, Integer, Words

if TYPE_CHECKING:
    from mnnconv.pipeline.build import Result
    from mnnconv.verification.results import Report

_STATUS = {
    "built": Styled("built", "green"),
    "unchanged": Styled("unchanged", "cyan"),
    "failed": Styled("FAILED", "red"),
}


class Arguments(JunitOptions, section="Options"):
    manifest: File[Path] = File("MODELS.toml", required=True)
    names: Words = Words("[NAME]...")
    jobs: Integer[int | None] = Integer("-j --jobs", "How many models to build at once; by default, one a core.")
    force: Flag = Flag("--force", "Build the models that have not changed, too.")


@takes(Arguments)
def command(options: Arguments, terminal: Terminal) -> int:
    """Convert, quantize and verify the models that a TOML file lists, or those named. It exits 1 if any fails.

    \b
      [defaults]
      output_dir = "dist"
      [[model]]
      source = "models/detector.onnx"
      max_size = "5MB"
    """
    from mnnconv.errors import suggestion
    from mnnconv.pipeline import manifest
    from mnnconv.pipeline.build import build, protect_files
    from mnnconv.runtime.cpu import usable_cores

    jobs = manifest.load(options.manifest)
    protect_files(jobs, options.files())
    for name in options.names:
        if name not in jobs:
            raise UsageError(f"{options.manifest} has no model {name!r}{suggestion(name, jobs)}")
    jobs = {name: job for name, job in jobs.items() if name in (options.names or jobs)}
    finished = {}
    for result in build(jobs, workers=options.jobs or usable_cores(), force=options.force):
        finished[result.name] = result
        for notice in result.notices:
            terminal.notice(f"{result.name}: {notice}")
    results = [finished[name] for name in jobs]
    for result in results:
        for failure in _failures(result):
            terminal.error(f"{result.name}: {failure}")
    _show(terminal, results, [job.target for job in jobs.values()])
    passed = all(result.status != "failed" for result in results)
    models = [_document(result, jobs[result.name].target) for result in results]
    terminal.result({"passed": passed, "models": models}, [case for result in results for case in _cases(result)])
    return 0 if passed else CheckError.exit_code


def _reports(result: Result) -> Sequence[Report]:
    return result.outcome.reports if result.outcome else ()


def _failures(result: Result) -> list[str]:
    if result.outcome is None:
        return [result.error] if result.error else []
    return [*_loss_failures(result), *(text for report in _reports(result) for text in reports.failures(report))]


def _loss_failures(result: Result) -> list[str]:
    return [result.outcome.loss_failure] if result.outcome and result.outcome.loss_failure else []


def _show(terminal: Terminal, results: Sequence[Result], targets: Sequence[Path]) -> None:
    terminal.table(["model", "result", ">size", ">rel L2", ">latency", ">time", "output"], map(_row, results, targets))
    counts = Counter(result.status for result in results)
    terminal.line(", ".join(f"{counts[status]} {status}" for status in _STATUS if counts[status]))


def _row(result: Result, target: Path) -> list[Cell]:
    errors = [report.worst_rel_l2 for report in _reports(result) if report.worst_rel_l2 is not None]
    latencies = [gate.value for report in _reports(result) for gate in report.gates if gate.name == "latency"]
    return [
        result.name,
        _STATUS[result.status],
        units.size(result.size) if result.size else "-",
        units.error(max(errors, default=None)),
        units.duration(latencies[0]) if latencies else "-",
        units.duration(result.seconds) if result.seconds else "-",
        "-" if result.status == "failed" else str(target),
    ]


def _document(result: Result, target: Path) -> dict[str, Any]:
    return {
        "name": result.name,
        "status": result.status,
        "output": None if result.status == "failed" else target,
        "size_bytes": result.size,
        "seconds": result.seconds,
        "module_reasons": result.outcome.signature.module_reasons if result.outcome else None,
        **releases.document(result.outcome.signature.requirements if result.outcome else None),
        "failures": _failures(result),
        "pruning": result.outcome.pruning if result.outcome else None,
        "quantization": result.outcome.quantization if result.outcome else None,
        "compression": result.outcome.compression if result.outcome else None,
        "checks": [reports.document(report) for report in _reports(result)],
    }


def _cases(result: Result) -> Iterator[Case]:
    yield Case(result.name, "convert", error=result.error, output=result.status, seconds=result.seconds)
    yield from (Case(result.name, "quantize", failure=failure) for failure in _loss_failures(result))
    for report in _reports(result):
        yield from reports.cases(result.name, report)
