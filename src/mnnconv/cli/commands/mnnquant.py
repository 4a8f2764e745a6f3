from __future__ import annotations

from pathlib import Path

import click

from mnnconv import __version__
from mnnconv.cli.command import CommandOptions, takes
from mnnconv.cli.commands.quantize import quantize
from mnnconv.cli.terminal import Terminal
from mnnconv.errors import UsageError
from mnnconv.pipeline.options.kinds import File, NewFile


class Arguments(CommandOptions):
    model: File[Path] = File("FLOAT.mnn", required=True)
    output: NewFile[Path] = NewFile("INT8.mnn", required=True)
    config: File[Path] = File("CONFIG.json", required=True)


@click.version_option(__version__, "-v", "--version", message="mnnconv %(version)s")
@takes(Arguments)
def command(options: Arguments, terminal: Terminal) -> None:
    """Quantize a model to int8, with the command line and the configuration of stock MNN's quantizer.

    \b
      mnnquant float.mnn int8.mnn config.json
      {"path": "photos", "format": "RGB", "mean": [127.5, 127.5, 127.5], "normal": [0.00784, 0.00784, 0.00784]}
    """
    from mnnconv.pipeline.job import Job
    from mnnconv.quantize import stock_config

    settings = stock_config.read(options.config)
    try:
        quantize(Job(options.model, options.output, quantization=settings), options.files(), terminal)
    except UsageError as error:
        raise UsageError(stock_config.with_keys(str(error))) from error
    terminal.line("Quantize model done!")  # stock's last line, which scripts look for
