"""Accuracy against size for weight-only compression, in stock MNN: `python -m benchmarks.compression [NETWORK...]`.

It prints a table for each network, with the samples and the scores of `benchmarks.quantization`. Each cell is the
share of the float file's size, and the score.
"""

import functools
import sys
import tempfile
from pathlib import Path

from benchmarks import networks
from benchmarks.quantization import _command, _task
from benchmarks.race import header, row
from mnnconv.stock.client import Stock

#: The values of `--weightQuantBits`, with any further flags. `--min-sqnr 0` lets even a ruined model be scored.
SETTINGS = {
    "mobilenet": ["8", "6", "4", *(f"auto --max-size {size} --min-sqnr 0" for size in ("500kB", "400kB"))],
    "minilm": ["4 --weightQuantBlock 64"],
    "resnet18_pretrained": ["8", *(f"auto --max-size {size} --min-sqnr 0" for size in ("9MB", "7MB"))],
}
NEAREST = ["--equalize=0", "--bias-correction=0", "--compensate=0"]


def table(name):
    task, exact, float_size = _task(name)
    with tempfile.TemporaryDirectory() as samples, tempfile.TemporaryDirectory() as folder, Stock() as stock:
        methods = {"Nearest": NEAREST, "No data": [], "`--data`": task.data(Path(samples))}
        header(f"{networks.TITLES[name]}: `--weightQuantBits`", *methods)
        times = []
        for setting in SETTINGS[name]:
            cells = []
            for flags in methods.values():
                path = Path(folder) / f"{len(times)}.mnn"
                arguments = ["convert", task.source, "-o", path, "--weightQuantBits", *setting.split(), *flags]
                times.append(_command(arguments)[1])
                score = task.score(task.results(functools.partial(stock.run, path)), exact)
                cells.append(f"{path.stat().st_size / float_size:.2f}, {score}")
            row(f"`{setting}`", *cells)
    print(f"\nA conversion takes {min(times):.0f} to {max(times):.0f} s of CPU.")


if __name__ == "__main__":
    for network in sys.argv[1:] or SETTINGS:
        table(network)
