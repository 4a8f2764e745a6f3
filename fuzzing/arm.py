"""The random graphs in stock MNN's Arm wheel, at high and at low precision. `make stock` sets up the emulator."""

from __future__ import annotations

import itertools
from pathlib import Path

import onnx

import mnnconv
from fuzzing import float16
from fuzzing.graphs import Arrays, Graphs, describe_mismatch, draw, outline
from fuzzing.worker import Outcome
from mnnconv.errors import UnsupportedError
from mnnconv.frontends.onnx import load
from mnnconv.frontends.selection import Selection
from mnnconv.stock.client import Stock
from mnnconv.stock.settings import StockSettings
from scripts.setup_stock import launcher

CORES = ("neoverse-n1", "max")
PRECISIONS = ("high", "low")


class ArmGraphs(Graphs):
    """Pairs of graphs, one static and one dynamic, take turns on the two cores."""

    def __init__(self, folder: Path, with_parameters: bool = False) -> None:
        super().__init__(folder, with_parameters)
        self._targets = {
            (core, precision): Stock(StockSettings(python=(str(launcher(core)),), precision=precision), timeout=120)
            for core, precision in itertools.product(CORES, PRECISIONS)
        }

    def prepare(self) -> None:
        """The emulators start now, as they would not fit under the cap on memory."""
        for stock in self._targets.values():
            stock.build()

    def __call__(self, number: int) -> Outcome:
        b, outputs = draw(number, self._with_parameters)
        onnx.save(model := b.model(outputs), source := self._folder / "model.onnx")
        try:
            converted = mnnconv.convert(source, self._folder / "model.mnn", optimize_level=min(number % 5, 1))
        except UnsupportedError as error:
            return Outcome(f"refused: {error.problems[0].reason}")
        core, kind = CORES[number // 2 % 2], "agreed"
        apis = ("module",) if converted.module_reasons else ("module", "session")
        for precision, api, index in itertools.product(PRECISIONS, apis, range(2)):
            inputs = {x.name: x.arrays[index] for x in b.inputs}
            results = self._targets[core, precision].run(converted.path, inputs, api=api)
            try:
                faults = _faults(source, precision, inputs, results, {y.name: y.arrays[index] for y in outputs})
            except float16.OutOfRange:
                kind = "agreed at high precision; the graph leaves the range of float16"
                continue
            for name, fault in faults.items():
                maker = next(node.op_type for node in b.nodes if name in node.output)
                report = f"{core}, {api} API, run {index}: {name} {fault}\n{onnx.printer.to_text(outline(model))}"
                return Outcome(f"wrong at {precision} precision, after {maker}", report)
        return Outcome(kind)


def _faults(source: Path, precision: str, inputs: Arrays, results: Arrays, expected: Arrays) -> dict[str, str]:
    """What float16 may do is judged on the source's graph, so that a lowering which makes it worse is a fault."""
    mismatches = {name: text for name, array in expected.items() if (text := describe_mismatch(results[name], array))}
    if precision == "high" or not mismatches:
        return mismatches
    return float16.faults(load(source, Selection()), inputs, results, {name: expected[name] for name in mismatches})
