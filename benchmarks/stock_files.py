"""The time in stock MNN of the files that this checkout writes, over that of the files of another Git revision."""

import argparse
import io
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import Counter
from pathlib import Path

import mnnconv
from benchmarks import networks
from benchmarks.latency import HEADLINE
from benchmarks.race import header, row
from mnnconv import schema
from mnnconv.stock.client import Stock
from mnnconv.stock.settings import StockSettings

ROOT = Path(__file__).parents[1]
LEAST_TURNS = 15
CONVERT = "import sys, mnnconv; mnnconv.convert(*sys.argv[1:])"


def export(revision, folder):
    """A revision's package. It must be one that converts without C code, as the last release does."""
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


def compare(settings, files, inputs, seconds):
    """The second file's time over the first one's, as the median of the turns.

    Each file stays loaded in a process of its own. Turns are short, so that a change in the machine's speed meets both.
    """
    with Stock(settings) as first, Stock(settings) as second:
        turns, deadline = [], time.monotonic() + seconds
        while len(turns) < LEAST_TURNS or time.monotonic() < deadline:
            pairs = zip((first, second), files, strict=True)
            turns.append([min(stock.time(path, inputs, warmup=0, runs=2).runs) for stock, path in pairs])
    return statistics.median(new / old for old, new in turns)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", help="the Git revision to compare with")
    parser.add_argument("networks", nargs="*", default=HEADLINE, help=f"of {', '.join(networks.NAMES)}")
    parser.add_argument("--seconds", type=float, default=20.0, help="timed, for each network")
    parser.add_argument("--precision", default="high", help="low needs an Arm machine")
    options = parser.parse_args(arguments)
    header("Network", f"Time over that of {options.revision}'s file", "Ops added")
    settings = StockSettings(precision=options.precision)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        package = export(options.revision, folder)
        for name in options.networks:
            files = [convert(package, networks.path(name), folder / "before.mnn"), folder / "after.mnn"]
            mnnconv.convert(networks.path(name), files[1])
            ratio = compare(settings, files, networks.inputs(name), options.seconds)
            row(networks.TITLES[name], f"{ratio:.3f}", changed_ops(*files))


if __name__ == "__main__":
    main()
