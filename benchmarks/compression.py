"""Accuracy against size for weight-only compression, in stock MNN: `python -m benchmarks.compression [NETWORK...]`.

It prints a table for each network, with the samples and the scores of `benchmarks.quantization`. Each cell is the
share of the float file's size, the score, and the error that the command measured on its own samples.
"""

import functools
import sys
import tempfile
from pathlib import Path

from benchmarks.quantization import _command, _task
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
        print("| `--weightQuantBits` |", " | ".join(methods), "|")
        for row, setting in enumerate(SETTINGS[name]):
            cells = []
            for column, flags in enumerate(methods.values()):
                path = Path(folder) / f"{row}-{column}.mnn"
                arguments = ["convert", task.source, "-o", path, "--weightQuantBits", *setting.split(), *flags]
                result, _, cpu, _ = _command(arguments)
                score = task.score(task.results(functools.partial(stock.run, path)), exact)
                size, error = path.stat().st_size / float_size, result["compression"]["error"]
                cells.append(f"{size:.3f}, {score}, error {error:.1%}, {cpu:.0f} s of CPU")
            print(f"| {setting} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    for network in sys.argv[1:] or SETTINGS:
        table(network)
