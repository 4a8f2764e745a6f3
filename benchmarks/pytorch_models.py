"""Convert the architectures of `pytorch_zoo` from .pt2, check them against PyTorch, and time them beside ONNX's way.

python -m benchmarks.pytorch_models [NAME ...] [--folder build/pytorch] [--steps export,check,time]

Exports are kept in the folder, so only the first run needs timm and torchvision.
"""

import argparse
import statistics
import sys
import time
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

import mnnconv
from benchmarks.race import header, row
from mnnconv.stock.client import Stock

TOLERANCE = 1e-3
ROUNDS = 7


class Checked(NamedTuple):
    seconds: float
    our_error: float
    stock_error: float
    passed: bool

    def __str__(self):
        errors = f"error {self.our_error:.0e}, in stock {self.stock_error:.0e}"
        return f"{'passed' if self.passed else 'FAILED'}, {errors}, converted in {self.seconds:.2f} s"


def export(names, folder):
    """Write each model as .pt2 and as ONNX, with the module's outputs for each size and for the first again."""
    import torch
    from torch.utils import _pytree as pytree

    from benchmarks.pytorch_zoo import ZOO

    warnings.simplefilter("ignore")
    for name in names or ZOO:
        home, architecture = folder / name, ZOO[name]
        if (home / "model.pt2").exists():
            continue
        home.mkdir(parents=True, exist_ok=True)
        try:
            model = architecture.model()
            for number, size in enumerate((*architecture.sizes, architecture.sizes[0])):
                inputs = architecture.inputs(size)
                with torch.no_grad():
                    outputs = [y for y in pytree.tree_leaves(model(**inputs)) if y is not None]
                np.savez(home / f"inputs_{number}.npz", **inputs)
                np.savez(home / f"outputs_{number}.npz", *outputs)
            program = architecture.export(model)
            torch.export.save(program, home / "model.pt2")
            if not (home / "model.onnx").exists():
                torch.onnx.export(program, f=home / "model.onnx", external_data=False, verbose=False)
        except Exception as error:
            print(f"{name}: PyTorch could not export it: {str(error)[:300]}", file=sys.stderr)


def samples(home):
    for path in sorted(home.glob("inputs_*.npz")):
        yield dict(np.load(path)), list(np.load(home / path.name.replace("inputs", "outputs")).values())


def error_of(results, expected):
    """The largest relative L2 error of any output."""
    pairs = list(zip(results.values(), expected, strict=True))
    assert all(a.shape == b.shape and b.any() for a, b in pairs)
    return np.max([np.linalg.norm(a.astype(float) - b) / np.linalg.norm(b) for a, b in pairs])


def check(home, stock):
    """The outputs for other inputs are the control: they must not pass."""
    start = time.process_time()
    mnnconv.convert(home / "model.pt2", home / "model.mnn")
    seconds = time.process_time() - start
    session = mnnconv.Session(home / "model.mnn")
    ours = np.max([error_of(session.run(inputs), outputs) for inputs, outputs in samples(home)])
    theirs = np.max([error_of(stock.run(home / "model.mnn", inputs), outputs) for inputs, outputs in samples(home)])
    (inputs, _), *_, (_, other_outputs) = samples(home)
    control = error_of(session.run(inputs), other_outputs)
    return Checked(seconds, ours, theirs, ours <= TOLERANCE and theirs <= TOLERANCE and control > 3 * TOLERANCE)


def time_ratio(home, stock):
    """Stock's time for the file from .pt2 over that for the file from ONNX. The best run of each counts."""
    if not (home / "onnx.mnn").exists():
        mnnconv.convert(home / "model.onnx", home / "onnx.mnn")
    inputs, _ = next(samples(home))
    best = {"model.mnn": np.inf, "onnx.mnn": np.inf}
    for file in list(best) * ROUNDS:
        best[file] = min(best[file], *stock.time(home / file, inputs, warmup=1, runs=5, seconds=0.02).runs)
    return best["model.mnn"] / best["onnx.mnn"]


def summarize(count, checks, ratios):
    header(f"PyTorch {version('torch')}", "")
    if checks:
        seconds, ours, stock, passed = zip(*checks, strict=True)
        row(f"Within relative L2 {TOLERANCE:g}, in our runtime and in stock MNN", f"{sum(passed)} of {count}")
        row("The worst error in our runtime, and in stock", f"{max(ours):.0e}, {max(stock):.0e}")
        row("Median processor time of a conversion", f"{statistics.median(seconds):.2f} s")
    if ratios:
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}, geometric mean {statistics.geometric_mean(ratios):.2f}"
        row(f"Time in stock over that by way of ONNX, for {len(ratios)} models", spread)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--folder", type=Path, default=Path("build/pytorch"))
    parser.add_argument("--steps", default="export,check,time")
    arguments = parser.parse_args()
    if "export" in arguments.steps:
        export(arguments.names, arguments.folder)
    names = arguments.names or sorted(path.name for path in arguments.folder.iterdir())
    checks, ratios = [], []
    with Stock() as stock:
        for name in names:
            home, figures = arguments.folder / name, []
            try:
                if "check" in arguments.steps:
                    checks.append(check(home, stock))
                    figures.append(str(checks[-1]))
                if "time" in arguments.steps and (home / "model.onnx").exists():
                    ratios.append(time_ratio(home, stock))
                    figures.append(f"{ratios[-1]:.2f} of the time by way of ONNX")
            except mnnconv.MnnconvError as error:
                figures.append(str(error))
            print(f"{name:16} {'; '.join(figures)}", file=sys.stderr)
    summarize(len(names), checks, ratios)
    if "check" in arguments.steps and (failed := len(names) - sum(checked.passed for checked in checks)):
        sys.exit(f"{failed} of {len(names)} models failed")


if __name__ == "__main__":
    main()
