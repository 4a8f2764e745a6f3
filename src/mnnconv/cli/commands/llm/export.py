from __future__ import annotations

from mnnconv.cli import llm_reports
from mnnconv.cli.command import JunitOptions, takes
from mnnconv.cli.terminal import Terminal
from mnnconv.errors import CheckError
from mnnconv.llm.extra import require_extra
from mnnconv.pipeline.options.llm import LlmExportOptions


class Arguments(LlmExportOptions, JunitOptions):
    pass


@takes(Arguments, stray="name the output with -o", first=("Export", "Source"))
def command(options: Arguments, terminal: Terminal) -> int:
    """Export a Hugging Face folder for MNN's language-model engine. If its check fails, nothing is written.

    \b
      mnnconv llm export SmolLM2-135M-Instruct -o smol
      mnnconv llm export Qwen3-0.6B -o qwen --bits 8 --lora my-adapter --stock
    """
    require_extra()
    from mnnconv.pipeline import llm

    try:
        report = llm.export(options, options.files())
    except CheckError as error:
        if error.report is None:
            raise
        terminal.error(str(error))
        return llm_reports.show(terminal, error.report, options.output, error=str(error))
    return llm_reports.show(terminal, report, options.output, closing=f"Wrote {options.output}")
