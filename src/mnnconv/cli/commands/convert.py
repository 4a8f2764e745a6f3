"""`mnnconv convert` and `mnnconvert` take the same flags. The second also prints the lines that scripts look for."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from mnnconv import __version__
from mnnconv.cli import compression, releases, reports, stock_output, units
from mnnconv.cli.command import JunitOptions, ResultFile, takes
from mnnconv.cli.junit import Case
from mnnconv.cli.stock_flags import FORMAT_VERSION, StockFlags
from mnnconv.cli.terminal import Terminal
from mnnconv.errors import CheckError, UsageError
from mnnconv.pipeline.options.kinds import File, NewFile, Switch
from mnnconv.pipeline.options.tasks import ConvertOptions
from mnnconv.pipeline.outputs import MODEL_JSON, FileUse, protect

if TYPE_CHECKING:
    from mnnconv.pipeline.job import Job, Outcome
    from mnnconv.verification.results import Report


class Arguments(ConvertOptions, StockFlags, JunitOptions, section="Files"):
    model: File[Path | None] = File("[MODEL]")
    model_file: File[Path | None] = File("--modelFile", "The source model, if it is not given as MODEL.")
    output: NewFile[Path | None] = NewFile(
        "-o --MNNModel", "The file to write; by default, the source's name with .mnn.", aliases="--output --MNNFile"
    )
    json_file: ResultFile = ResultFile(
        "--JsonFile", "Write the .mnn file as JSON, which -f JSON reads back.", MODEL_JSON
    )
    info: Switch = Switch("--info", "Show the inputs and outputs of the .mnn file.", section="Output")
    list_ops: Switch = Switch(
        "--OP", "List the supported ops of the framework that -f names, or of all.", section="Output"
    )
    dump_passes: Switch = Switch("--dumpPass", "Show what each optimisation pass changed.", section="Output")


class _Result(NamedTuple):
    document: dict[str, Any]
    checks: Sequence[Report]
    loss_failure: str = ""


_HELP = {
    "first": ("Files", "The graph", "Smaller weights", "Accuracy"),
    "epilog": "Every other flag of stock's converter is accepted with a note, or refused with the reason.",
    "stray": "name the output with -o",
}


@click.version_option(__version__, "-v", "--version", message="mnnconv %(version)s")
@takes(Arguments, **_HELP)
def command(options: Arguments, terminal: Terminal) -> int:
    """Convert an ONNX, PyTorch, TensorFlow, TFLite or Caffe model to .mnn.

    \b
      mnnconv convert model.onnx -o model.mnn --verify
      mnnconv convert model.pb --inputShape image:1,224,224,3 --outputName logits
    """
    return _convert(options, terminal, like_stock=False)


@click.version_option(__version__, "-v", "--version", message=f"{FORMAT_VERSION} (mnnconv %(version)s)")
@takes(Arguments, **_HELP)
def mnnconvert(options: Arguments, terminal: Terminal) -> int:
    """Convert a model to .mnn, with the command line of stock MNN's converter.

    \b
      mnnconvert -f ONNX --modelFile model.onnx --MNNModel model.mnn --bizCode app
      mnnconvert -f MNN --modelFile model.mnn --info
    """
    return _convert(options, terminal, like_stock=True)


def _convert(options: Arguments, terminal: Terminal, *, like_stock: bool) -> int:
    from mnnconv.frontends.detect import detect

    if options.list_ops:
        stock_output.list_ops(terminal, options.framework)
        return 0
    source = _source(options)
    options.review_stock_flags(terminal)
    framework = detect(source, options.framework)
    if options.dump_passes:
        terminal.trace("mnnconv.passes")
    only_reads = (
        framework == "MNN" and not options.output and bool(options.info or options.json_file or options.testdir)
    )
    if like_stock and not (options.output or only_reads):
        raise UsageError("name the output with --MNNModel")
    target = source if only_reads else options.output or _default_target(source, framework)
    job = options.job(source, target)
    result = _examine(job, options.files(), terminal) if only_reads else _write(job, options.files(), terminal)
    document, found = result.document, result.checks
    passed = not result.loss_failure and all(report.passed for report in found)
    if passed:
        document |= _describe(options, terminal, target)
    if like_stock:
        stock_output.verdicts(terminal, converted=passed and not only_reads, tested=passed if options.testdir else None)
    cases = [Case(str(target), "convert", seconds=document.get("seconds", 0), failure=result.loss_failure)]
    cases += [case for report in found for case in reports.cases(str(target), report)]
    terminal.result({"passed": passed, **document, "checks": list(map(reports.document, found))}, cases)
    return 0 if passed else CheckError.exit_code


def _source(options: Arguments) -> Path:
    if options.model and options.model_file:
        raise UsageError(f"unexpected argument {str(options.model)!r}: --modelFile already names the model")
    source = options.model or options.model_file
    if not source:
        raise UsageError("name the model to convert, as MODEL or with --modelFile")
    return source


def _default_target(source: Path, framework: str) -> Path:
    if framework == "MNN":
        raise UsageError(f"{source} is an .mnn file already; name the output with -o, or ask for --info or --JsonFile")
    if not source.is_dir():
        return source.with_suffix(".mnn")
    folder = source.resolve() if source.name in ("", "..") else source
    return folder.with_name(f"{folder.name}.mnn")


def _examine(job: Job, files: FileUse, terminal: Terminal) -> _Result:
    """Check an `.mnn` file as it stands."""
    from mnnconv.pipeline import job_files
    from mnnconv.verification.check import verify

    if job.shrinks or not job.conversion.changes_nothing:
        raise UsageError("these flags change the model, so name the output with -o")
    protect(job_files.of_job(job) + files)
    found = [verify(job.source, check) for check in job.checks]
    for report in found:
        reports.show(terminal, report)
    return _Result({"source": job.source, "framework": "MNN"}, found)


def _write(job: Job, files: FileUse, terminal: Terminal) -> _Result:
    from mnnconv.pipeline.job import run

    outcome = run(job, files)
    if outcome.compression:
        compression.show(terminal, outcome.compression)
    for report in outcome.reports:
        reports.show(terminal, report)
    if outcome.passed:
        _show_written(terminal, outcome)
    elif outcome.loss_failure:
        terminal.error(f"{job.target} was not written: {outcome.loss_failure}")
    else:
        too_large = outcome.size > (job.compression.max_bytes or outcome.size) and not job.compression.fit_size
        hint = " (--weightQuantBits auto chooses each layer's bits to fit --max-size)" if too_large else ""
        terminal.error(f"a check failed, so {job.target} was not written{hint}")
    return _Result({"source": job.source, **_document(outcome)}, outcome.reports, outcome.loss_failure)


def _document(outcome: Outcome) -> dict[str, Any]:
    signature = outcome.signature
    return {
        "framework": outcome.framework,
        "output": outcome.target if outcome.passed else None,
        "weights": outcome.weights if outcome.passed else None,
        "size_bytes": outcome.size,
        "seconds": outcome.seconds,
        "inputs": reports.tensors(signature.inputs),
        "outputs": reports.tensors(signature.outputs),
        "module_reasons": signature.module_reasons,
        **releases.document(signature.requirements),
        "compression": outcome.compression,
    }


def _show_written(terminal: Terminal, outcome: Outcome) -> None:
    files = f"{outcome.target} and {outcome.weights}" if outcome.weights else outcome.target
    terminal.line(f"Wrote {files} ({units.size(outcome.size)}) in {units.duration(outcome.seconds)}")
    if not outcome.reports:
        sides = {"  input": outcome.signature.inputs, "  output": outcome.signature.outputs}
        terminal.table([], [[role, name, str(kind)] for role, side in sides.items() for name, kind in side.items()])
    if reasons := "; ".join(outcome.signature.module_reasons):
        terminal.notice(f"load this file with stock MNN's Module API; a Session cannot run it: {reasons}")


def _describe(options: Arguments, terminal: Terminal, model: Path) -> dict[str, Any]:
    """`--JsonFile` and `--info`, for a file that exists."""
    document: dict[str, Any] = {}
    if options.json_file:
        from mnnconv.schema.json import to_json

        to_json(model, options.json_file)
        terminal.line(f"Wrote {options.json_file}")
        document["json_file"] = options.json_file
    if options.info:
        document["info"] = stock_output.info(terminal, model)
    return document
