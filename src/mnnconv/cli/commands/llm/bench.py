from __future__ import annotations

from contextlib import ExitStack
from dataclasses import asdict, replace

from mnnconv.cli import units
from mnnconv.cli.command import CommandOptions, takes
from mnnconv.cli.terminal import Terminal
from mnnconv.errors import UsageError
from mnnconv.llm.extra import require_extra
from mnnconv.pipeline.options.llm_running import LlmBenchOptions


class Arguments(LlmBenchOptions, CommandOptions):
    pass


@takes(Arguments, first=("Timing",))
def command(options: Arguments, terminal: Terminal) -> None:
    """Measure how fast a folder's model reads a prompt, and then decodes, in mnnconv's runtime or in stock MNN.

    \b
      mnnconv llm bench smol --threads 2
      mnnconv llm bench smol --threads 2 --stock
    """
    require_extra()
    from mnnconv.llm import speed
    from mnnconv.llm.folder import Folder
    from mnnconv.llm.language_model import LanguageModel, default_threads
    from mnnconv.stock.client import Stock

    folder, threads, build = Folder(options.folder), options.threads or default_threads(), None
    if (settings := options.stock_settings()) and options.activations:
        raise UsageError("--activations is for mnnconv's runtime; stock's engine takes --stock-memory")
    with ExitStack() as stack:
        if settings:
            stock = stack.enter_context(Stock(replace(settings, memory=options.stock_memory or "low", threads=threads)))
            build = stock.build()

        def load() -> speed.Timer:
            if settings:
                return speed.stock_timer(stock, folder)
            return speed.our_timer(LanguageModel(options.folder, threads, activations=options.activations))

        result = speed.measure(load, folder, options.prompt_tokens, options.new_tokens, options.runs)
    engine = f"stock MNN {build.version} on {build.machine}" if build else "mnnconv"
    terminal.facts(
        {
            "model": str(options.folder),
            "engine": f"{engine}, {units.plural(threads, 'thread')}",
            "start": f"{units.duration(result.start)} to load, and to run the prompt once",
            "prompt": f"{result.prompt:,.1f} tokens a second, for {options.prompt_tokens}",
            "decoding": f"{result.decoding:,.1f} tokens a second, for the next {options.new_tokens}",
        }
    )
    terminal.result(
        {
            "model": options.folder,
            "stock": build and asdict(build),
            "threads": threads,
            "prompt_tokens": options.prompt_tokens,
            "new_tokens": options.new_tokens,
            "runs": options.runs,
            "start_ms": result.start * 1e3,
            "prompt_tokens_per_second": result.prompt,
            "decoding_tokens_per_second": result.decoding,
        }
    )
