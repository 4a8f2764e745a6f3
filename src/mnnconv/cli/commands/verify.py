from __future__ import annotations

from dataclasses import replace

from mnnconv.cli import reports
from mnnconv.cli.command import JunitOptions, ModelArgument, ResultFile, html_option, takes
from mnnconv.cli.terminal import Terminal
from mnnconv.errors import CheckError
from mnnconv.pipeline.options.tasks import VerifyOptions
from mnnconv.pipeline.outputs import protect


class Arguments(ModelArgument, VerifyOptions, JunitOptions):
    html: ResultFile = html_option("with the graph coloured by error; with --against it implies --layers")


@takes(Arguments, stray="name the source with --against")
def command(options: Arguments, terminal: Terminal) -> int:
    """Check that an .mnn file gives its source's answer. It exits 1 if not.

    \b
      mnnconv verify model.mnn --against model.onnx --stock
      mnnconv verify model.mnn --against model.tflite --layers --reproducer bug
      mnnconv verify model.mnn --against model.pb --input image.npy --save-reference model.npz
      mnnconv verify model.mnn --reference model.npz --max-size 5MB --max-latency 20ms
    """
    from mnnconv.inspection import require_mnn
    from mnnconv.pipeline import job_files
    from mnnconv.verification.check import verify

    check = options.check()
    if options.html and check.source:
        check = replace(check, layers=True)
    protect(job_files.of_check(options.model, check) + options.files())
    report = verify(require_mnn(options.model), check)
    reports.show(terminal, report)
    if options.save_reference:
        terminal.line(f"Saved the reference as {options.save_reference}")
    if options.html:
        from mnnconv.cli import pages

        pages.write(terminal, pages.verified(options.model, report), options.html)
    terminal.result({"model": options.model, **reports.document(report)}, [*reports.cases(str(options.model), report)])
    return 0 if report.passed else CheckError.exit_code
