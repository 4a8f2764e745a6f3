"""`mnnconv convert` and `mnnconvert` take the same flags. The second also prints the lines that scripts look for."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mnnconv import __version__
from mnnconv.cli import options, reports, stock_flags, stock_output, units
from mnnconv.cli.junit import Case
from mnnconv.cli.options import LIMIT, NAMES, NEW_FILE, PATH, POSITIVE, Values, option, section, switch
from mnnconv.cli.terminal import Terminal
from mnnconv.errors import CheckError, UsageError
from mnnconv.pipeline import settings
from mnnconv.quantize.settings import Compression

if TYPE_CHECKING:
    from mnnconv.conversion import Recipe
    from mnnconv.pipeline.job import Outcome
    from mnnconv.verification.check import Check, Report

_LEVEL = click.IntRange(0, 2)
_PARAMS = [
    click.Argument(["model"], type=PATH, required=False),
    *section(
        "Files",
        option("--modelFile model_file", "The source model, if it is not given as MODEL.", type=PATH),
        option(
            "-o --MNNModel target",
            "The file to write; by default, the source's name with .mnn.",
            aliases=("--output", "--MNNFile"),
            type=PATH,
        ),
        option("-f --framework", "ONNX, TF, TFLITE, CAFFE, MNN or JSON; detected by default.", metavar="NAME"),
        option("--prototxt", "A Caffe model's network, if it is not beside the weights.", type=PATH),
        switch("--saveExternalData external", "Put the weights in <output>.weight; the default past 2 GB."),
        option("--JsonFile json_file", "Write the .mnn file as JSON, which -f JSON reads back.", type=NEW_FILE),
    ),
    *section(
        "The graph",
        option(
            "--inputName inputs",
            "Start at these tensors, separated by commas. They may be inner ones.",
            aliases=("--input-name",),
            type=NAMES,
            multiple=True,
        ),
        options.output_name("End at these tensors, separated by commas. They may be inner ones."),
        options.input_shape("Fix an input's shape, as in image:1,224,224,3; -1 leaves a size open."),
        option("--inputConfigFile input_config", "Fix the input shapes from a file in stock's form.", type=PATH),
        option("--batch", "Fix the first size of each input that leaves it open.", type=POSITIVE, metavar="N"),
        switch("--saveStaticModel static", "Fail unless every input size is fixed.", default=False),
        switch("--keepInputFormat keep_format", "With 0, images enter as NC4HW4, in N,C,H,W order.", default=True),
        option("--optimizeLevel level", "0 fuses nothing; 1 by default.", type=_LEVEL, default=1, metavar="N"),
        option(
            "--optimizePrefer prefer",
            "Copy a shared weight for speed: 0 a few times (the default), 1 never, 2 freely.",
            type=_LEVEL,
            default=0,
            metavar="N",
        ),
        option("--bizCode biz_code", "A label to store in the file, verbatim."),
        option("--authCode auth_code", "An authentication code to store in the file.", default=""),
    ),
    *section(
        "Smaller weights",
        switch("--fp16", "Store weights as 16-bit floats.", default=False),
        option("--weightQuantBits bits", "Store weights as integers of 2 to 8 bits.", type=int, default=0, metavar="N"),
        switch("--weightQuantAsymmetric asymmetric", "Give each scale an offset; on by default.", default=True),
        option(
            "--weightQuantBlock block",
            "Give every N input channels a scale of their own.",
            type=int,
            default=-1,
            metavar="N",
        ),
        switch("--hqq", "Fit the offsets by half-quadratic optimisation.", default=False),
        option("--compressionParamsFile params_file", "Settings for each layer, in stock's JSON.", type=PATH),
    ),
    *section(
        "Checks",
        option("--verify", "Compare with the source, and write nothing unless every check passes.", is_flag=True),
        option("--testdir", "Compare with a folder of input.json and <name>.txt files.", type=PATH),
        option(
            "--thredhold threshold",
            "The limit for --testdir, as a share of the largest value; 0.01 by default.",
            aliases=("--threshold",),
            type=LIMIT,
        ),
    ),
    *options.comparison_options(),
    *options.gate_options(),
    *options.input_options(shapes=False),
    *options.engine_options(),
    *section(
        "Output",
        switch("--info", "Show the inputs and outputs of the .mnn file.", default=False),
        switch("--OP list_ops", "List the supported ops of the framework that -f names, or of all.", default=False),
        switch("--dumpPass dump_passes", "Show what each optimisation pass changed.", default=False),
    ),
    *(flag.option() for flag in stock_flags.FLAGS),
]
_EPILOG = "Every other flag of stock's converter is accepted with a note, or refused with the reason."


@click.version_option(__version__, "-v", "--version", message="mnnconv %(version)s")
@options.command(*_PARAMS, epilog=_EPILOG, stray="name the output with -o")
def command(values: Values, terminal: Terminal) -> int:
    """Convert an ONNX, TensorFlow, TFLite or Caffe model to .mnn.

    \b
      mnnconv convert model.onnx -o model.mnn --verify
      mnnconv convert model.pb --inputShape image:1,224,224,3 --outputName logits
    """
    return _convert(values, terminal, like_stock=False)


@click.version_option(__version__, "-v", "--version", message=f"{stock_flags.FORMAT_VERSION} (mnnconv %(version)s)")
@options.command(*_PARAMS, epilog=_EPILOG, stray="name the output with -o")
def mnnconvert(values: Values, terminal: Terminal) -> int:
    """Convert a model to .mnn, with the command line of stock MNN's converter.

    \b
      mnnconvert -f ONNX --modelFile model.onnx --MNNModel model.mnn --bizCode app
      mnnconvert -f MNN --modelFile model.mnn --info
    """
    return _convert(values, terminal, like_stock=True)


def _convert(values: Values, terminal: Terminal, *, like_stock: bool) -> int:
    from mnnconv.frontends.detect import detect

    if values.list_ops:
        stock_output.list_ops(terminal, values.framework)
        return 0
    source = _source(values)
    _check_usage(values, terminal)
    stock_flags.review(values, terminal)
    framework = detect(source, values.framework)
    if values.dump_passes:
        terminal.trace("mnnconv.passes")
    only_reads = framework == "MNN" and not values.target and bool(values.info or values.json_file or values.testdir)
    if like_stock and not (values.target or only_reads):
        raise UsageError("name the output with --MNNModel")
    target = source if only_reads else values.target or _default_target(source, framework)
    document, found = (_examine if only_reads else _write)(values, terminal, source, target)
    passed = all(report.passed for report in found)
    if passed:
        document |= _describe(values, terminal, target)
    if like_stock:
        stock_output.verdicts(terminal, converted=passed and not only_reads, tested=passed if values.testdir else None)
    cases = [Case(str(target), "convert", seconds=document.get("seconds", 0))]
    cases += [case for report in found for case in reports.cases(str(target), report)]
    terminal.result({"passed": passed, **document, "checks": list(map(reports.document, found))}, cases)
    return 0 if passed else CheckError.exit_code


def _source(values: Values) -> Path:
    if values.model and values.model_file:
        raise UsageError(f"unexpected argument {str(values.model)!r}: --modelFile already names the model")
    if not (values.model or values.model_file):
        raise UsageError("name the model to convert, as MODEL or with --modelFile")
    return values.model or values.model_file


def _check_usage(values: Values, terminal: Terminal) -> None:
    """A flag that shapes a check must not suggest that one was made."""
    if values.threshold is not None and not values.testdir:
        terminal.notice("--thredhold changes nothing without --testdir")
    if values.save_reference and not values.verify:
        raise UsageError("--save-reference needs --verify")
    if options.compares(values) and not (values.verify or values.testdir):
        raise UsageError("--stock, --max-rel-l2 and --max-mse need --verify or --testdir")
    if (values.files or values.ranges) and not (values.verify or values.max_latency):
        raise UsageError("--input and --range give the values for --verify; the model is MODEL or --modelFile")
    options.check_preprocessing(values)


def _default_target(source: Path, framework: str) -> Path:
    if framework == "MNN":
        raise UsageError(f"{source} is an .mnn file already; name the output with -o, or ask for --info or --JsonFile")
    if not source.is_dir():
        return source.with_suffix(".mnn")
    folder = source.resolve() if source.name in ("", "..") else source
    return folder.with_name(f"{folder.name}.mnn")


def _recipe(values: Values, source: Path) -> Recipe:
    from mnnconv.conversion import Recipe
    from mnnconv.frontends.selection import Selection

    shapes = (settings.input_config(values.input_config) if values.input_config else {}) | options.merged(values.shapes)
    inputs, outputs = options.joined(values.inputs), options.joined(values.outputs)
    return Recipe(
        source,
        values.framework,
        Selection(inputs, outputs, shapes, values.batch, values.prototxt),
        optimize_level=values.level,
        optimize_prefer=values.prefer,
        keep_input_format=values.keep_format,
        static=values.static,
        biz_code=values.biz_code,
        auth_code=values.auth_code,
        external_weights=values.external,
    )


def _compression(values: Values) -> Compression:
    """Stock's scripts say "none" with 0 bits, and "the whole channel" with a block of 0 or -1."""
    return Compression(
        fp16=values.fp16,
        bits=values.bits or None,
        asymmetric=values.asymmetric,
        block=values.block if values.block > 0 else None,
        hqq=values.hqq,
        params_file=values.params_file,
    )


def _checks(values: Values, source: Path) -> list[Check]:
    from mnnconv.verification.oracle import Source

    check = options.check(values)
    check = replace(check, inputs=replace(check.inputs, shapes={}))  # the file has them by then
    checks = [replace(check, source=Source(source, values.framework, values.prototxt))] if values.verify else []
    if values.testdir:
        rest = replace(check, max_bytes=None, max_seconds=None) if checks else check
        peak = rest.max_peak if values.threshold is None else values.threshold
        checks.append(replace(rest, testdir=values.testdir, max_peak=peak, save_reference=None))
    return checks or [check] * bool(values.max_size or values.max_latency)


def _examine(values: Values, terminal: Terminal, source: Path, _: Path) -> tuple[dict[str, Any], list[Report]]:
    from mnnconv.verification.check import verify

    if not _recipe(values, source).is_plain or _compression(values).wanted:
        raise UsageError("these flags change the model, so name the output with -o")
    found = [verify(source, check) for check in _checks(values, source)]
    for report in found:
        reports.show(terminal, report)
    return {"source": source, "framework": "MNN"}, found


def _write(values: Values, terminal: Terminal, source: Path, target: Path) -> tuple[dict[str, Any], list[Report]]:
    from mnnconv.pipeline.job import Job, run

    outcome = run(Job(_recipe(values, source), target, _checks(values, source), _compression(values)))
    for report in outcome.reports:
        reports.show(terminal, report)
    if outcome.passed:
        _show_written(terminal, outcome)
    else:
        terminal.error(f"a check failed, so {target} was not written")
    return {"source": source, **_document(outcome)}, list(outcome.reports)


def _document(outcome: Outcome) -> dict[str, Any]:
    product = outcome.product
    return {
        "framework": product.framework,
        "output": outcome.target if outcome.passed else None,
        "weights": outcome.weights if outcome.passed else None,
        "size_bytes": outcome.size,
        "seconds": outcome.seconds,
        "inputs": reports.tensors(product.inputs),
        "outputs": reports.tensors(product.outputs),
        "module_reasons": product.module_reasons,
        "compression": outcome.compression,
    }


def _show_written(terminal: Terminal, outcome: Outcome) -> None:
    files = f"{outcome.target} and {outcome.weights}" if outcome.weights else outcome.target
    terminal.line(f"Wrote {files} ({units.size(outcome.size)}) in {units.duration(outcome.seconds)}")
    if not outcome.reports:
        sides = {"  input": outcome.product.inputs, "  output": outcome.product.outputs}
        terminal.table([], [[role, name, str(kind)] for role, side in sides.items() for name, kind in side.items()])
    if reasons := "; ".join(outcome.product.module_reasons):
        terminal.notice(f"load this file with stock MNN's Module API; a Session cannot run it: {reasons}")


def _describe(values: Values, terminal: Terminal, model: Path) -> dict[str, Any]:
    """`--JsonFile` and `--info`, for a file that exists."""
    document: dict[str, Any] = {}
    if values.json_file:
        from mnnconv.schema.json import to_json

        to_json(model, values.json_file)
        terminal.line(f"Wrote {values.json_file}")
        document["json_file"] = values.json_file
    if values.info:
        document["info"] = stock_output.info(terminal, model)
    return document
