from __future__ import annotations

from dataclasses import replace

from mnnconv.cli import options, reports
from mnnconv.cli.options import PATH, Values, option
from mnnconv.cli.terminal import Terminal
from mnnconv.errors import CheckError, UsageError


@options.command(
    options.model_argument(),
    *options.section(
        "What to compare with",
        option("-a --against", "The source model, which its own framework runs.", type=PATH, metavar="SOURCE"),
        option("--reference", "A file from --save-reference. It needs no framework.", type=PATH),
        option("--testdir", "A folder in the form of stock's --testdir.", type=PATH),
        option("-f --framework", "The source's format, if it cannot be detected.", metavar="NAME"),
        option("--prototxt", "A Caffe source's network, if it is not beside the weights.", type=PATH),
        options.output_name("Compare these outputs only, separated by commas."),
    ),
    *options.input_options(),
    *options.comparison_options(),
    *options.section(
        "Finding the cause",
        option("--layers", "Compare the inner tensors too, and name the first layer that diverges.", is_flag=True),
        option("--reproducer", "Write that layer as a tiny model with its inputs.", type=PATH, metavar="FOLDER"),
        option("--random-weights", "Give the reproducer random weights in place of the model's.", is_flag=True),
    ),
    *options.gate_options(),
    *options.engine_options(),
    options.html("with the graph coloured by error; with --against it implies --layers"),
    stray="name the source with --against",
)
def command(values: Values, terminal: Terminal) -> int:
    """Check that an .mnn file gives its source's answer. It exits 1 if not.

    \b
      mnnconv verify model.mnn --against model.onnx --stock
      mnnconv verify model.mnn --against model.tflite --layers --reproducer bug
      mnnconv verify model.mnn --against model.pb --input image.npy --save-reference model.npz
      mnnconv verify model.mnn --reference model.npz --max-size 5MB --max-latency 20ms
    """
    from mnnconv.data.reference import is_reference
    from mnnconv.inspection import require_mnn
    from mnnconv.verification.check import verify
    from mnnconv.verification.layers.reproducer import Request
    from mnnconv.verification.oracle import Source

    if values.against and not values.reference and is_reference(values.against):
        values.against, values.reference = None, values.against
    _check_usage(values)
    source = values.against and Source(
        values.against, values.framework, values.prototxt, options.joined(values.outputs)
    )
    check = replace(options.check(values), source=source, reference=values.reference, testdir=values.testdir)
    request = values.reproducer and Request(values.reproducer, values.random_weights)
    check = replace(check, layers=values.layers or bool(request or (values.html and source)), reproducer=request)
    report = verify(require_mnn(values.model), check)
    reports.show(terminal, report)
    if values.save_reference:
        terminal.line(f"Saved the reference as {values.save_reference}")
    if values.html:
        from mnnconv.cli import pages

        pages.write(terminal, pages.verified(values.model, report), values.html)
    terminal.result({"model": values.model, **reports.document(report)}, [*reports.cases(str(values.model), report)])
    return 0 if report.passed else CheckError.exit_code


def _check_usage(values: Values) -> None:
    chosen = [f"--{name}" for name in ("against", "reference", "testdir") if getattr(values, name)]
    if len(chosen) > 1:
        raise UsageError(f"give only one of {' and '.join(chosen)}")
    if not chosen and (options.compares(values) or not (values.max_size or values.max_latency)):
        raise UsageError("say what to compare with: --against SOURCE, --reference FILE or --testdir FOLDER")
    unused = {"--framework": values.framework, "--prototxt": values.prototxt, "--outputName": values.outputs}
    unused |= {"--save-reference": values.save_reference, "--layers": values.layers, "--reproducer": values.reproducer}
    if chosen:
        unused |= {"--input": values.files, "--range": values.ranges, "--inputShape": values.shapes}
        unused |= {"--seed": values.seed}
    if not values.against and (flag := next((flag for flag, value in unused.items() if value), None)):
        raise UsageError(f"{flag} applies only with --against SOURCE")
    if values.random_weights and not values.reproducer:
        raise UsageError("--random-weights applies only with --reproducer FOLDER")
    for path in (values.model, values.against) if values.reproducer else ():
        if path.stem == "reproducer" and path.resolve().parent == values.reproducer.resolve():
            raise UsageError(f"--reproducer would replace {path}, which the command also uses; choose another folder")
