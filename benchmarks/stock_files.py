"""The time in stock MNN of the files that this checkout writes, over that of the files of another Git revision."""

import argparse
import io
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks import networks
from benchmarks.latency import HEADLINE
from benchmarks.race import header, machine, row
from mnnconv import schema
from mnnconv.stock.client import Stock
from mnnconv.stock.settings import StockSettings

ROOT = Path(__file__).parents[1]
CONVERT = "import sys, mnnconv; mnnconv.convert(*sys.argv[1:])"


def export(revision, folder):
    """A revision's package. Conversion needs none of its C code."""
    archive = subprocess.run(["git", "archive", revision, "src"], cwd=ROOT, check=True, capture_output=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder / "src"


def convert(package, source, target):
    # An editable install overrides PYTHONPATH from a .pth file, which `-S` leaves unread.
    path = os.pathsep.join([str(package), *filter(None, sys.path)])
    command = [sys.executable, "-S", "-c", CONVERT, source, target]
    subprocess.run(command, check=True, env={**os.environ, "PYTHONPATH": path})
    return target


def changed_ops(before, after):
    old, new = (Counter(op.type for op in schema.load(path, weights=False).oplists) for path in (before, after))
    kinds = sorted((old | new).keys() - {"Const"})
    return ", ".join(f"{new[kind] - old[kind]:+} {kind}" for kind in kinds if new[kind] != old[kind]) or "none"


def medians(stock, files, inputs, rounds, seconds):
    """The files take turns, so that a change in the machine's speed meets both."""
    runs = {path: [] for path in files}
    for _ in range(rounds):
        for path in files:
            runs[path] += stock.time(path, inputs, warmup=2, runs=3, seconds=seconds / rounds).runs
    return [statistics.median(runs[path]) for path in files]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", help="the Git revision to compare with")
    parser.add_argument("networks", nargs="*", default=HEADLINE, help=f"of {', '.join(networks.NAMES)}")
    parser.add_argument("--seconds", type=float, default=4.0, help="timed, for each file")
    parser.add_argument("--rounds", type=int, default=5, help="how many turns each file gets")
    parser.add_argument("--precision", default="high", help="low needs an Arm machine")
    options = parser.parse_args(arguments)
    print(f"Median ms in stock MNN, {options.precision} precision, 1 thread, {machine()}\n")
    header("network", options.revision, "this checkout", "ratio", "ops added")
    with tempfile.TemporaryDirectory() as scratch, Stock(StockSettings(precision=options.precision)) as stock:
        folder = Path(scratch)
        packages = {"before.mnn": export(options.revision, folder), "after.mnn": ROOT / "src"}
        for name in options.networks:
            files = [convert(package, networks.path(name), folder / file) for file, package in packages.items()]
            before, after = medians(stock, files, networks.inputs(name), options.rounds, options.seconds)
            row(name, f"{before * 1e3:.2f}", f"{after * 1e3:.2f}", f"{after / before:.3f}", changed_ops(*files))


if __name__ == "__main__":
    main()
