from __future__ import annotations

import click

from mnnconv import __version__
from mnnconv.cli import options
from mnnconv.cli.commands.quantize import quantize
from mnnconv.cli.options import PATH, Values
from mnnconv.cli.terminal import Terminal


@click.version_option(__version__, "-v", "--version", message="mnnconv %(version)s")
@options.command(
    click.Argument(["model"], type=PATH, metavar="FLOAT.mnn"),
    click.Argument(["target"], type=PATH, metavar="INT8.mnn"),
    click.Argument(["config"], type=PATH, metavar="CONFIG.json"),
)
def command(values: Values, terminal: Terminal) -> None:
    """Quantize a model to int8, with the command line and the configuration of stock MNN's quantizer.

    \b
      mnnquant float.mnn int8.mnn config.json
      {"path": "photos", "format": "RGB", "mean": [127.5, 127.5, 127.5], "normal": [0.00784, 0.00784, 0.00784]}
    """
    from mnnconv.conversion import Recipe
    from mnnconv.pipeline.job import Job
    from mnnconv.quantize import stock_config

    settings = stock_config.read(values.config)
    quantize(Job(Recipe(values.model), values.target, quantization=settings), terminal)
    terminal.line("Quantize model done!")  # stock's last line, which scripts look for
