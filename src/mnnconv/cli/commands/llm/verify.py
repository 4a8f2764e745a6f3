from __future__ import annotations

from mnnconv.cli import llm_reports
from mnnconv.cli.command import JunitOptions, takes
from mnnconv.cli.terminal import Terminal
from mnnconv.llm.extra import require_extra
from mnnconv.pipeline.options.llm import LlmVerifyOptions


class Arguments(LlmVerifyOptions, JunitOptions):
    pass


@takes(Arguments, stray="name the source with --against", first=("Source",))
def command(options: Arguments, terminal: Terminal) -> int:
    """Check an exported folder against its source. It exits 1 if a check fails.

    \b
      mnnconv llm verify smol --against SmolLM2-135M-Instruct --stock
      mnnconv llm verify smol --against SmolLM2-135M-Instruct --text notes.txt --max-kl 0.15
    """
    require_extra()
    from mnnconv.pipeline import llm

    return llm_reports.show(terminal, llm.verify(options), options.folder)
