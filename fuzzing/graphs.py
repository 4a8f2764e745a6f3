"""One random ONNX graph: our runtime and stock MNN must give onnxruntime's answer from the converted file."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
import onnx

import mnnconv
from fuzzing import parameters, steps
from fuzzing.builder import Builder, Rejected, Traced
from fuzzing.worker import Outcome
from mnnconv.errors import UnsupportedError
from mnnconv.stock.client import Stock

TOLERANCE = 1e-3
# An output may be the small difference of numbers near 1. This is the least that its elements count as.
LEAST_MAGNITUDE = 0.02
SIZES = ((1, 1, 2, 3), (1, 2, 3, 4, 6, 8, 16, 19), *[(1, 2, 4, 5, 6, 7, 8, 12)] * 3)

Arrays = Mapping[str, np.ndarray]


def draw(number: int, with_parameters: bool = False) -> tuple[Builder, list[Traced]]:
    """Graph `number`, and its outputs.

    In the odd graphs the first input has sizes that differ between the two runs. Every third graph, or with
    `with_parameters` every one, has run-time parameters: sizes, scales, pads, repeats or bounds among its inputs.
    """
    b = Builder(rng := Random(number))
    b.tensors.append(_first_input(b, dynamic=number % 2 == 1))
    wanted = rng.randint(3, 12)
    if with_parameters or number % 3 == 2:
        _grow(b, steps.STEPS, rng.randrange(wanted))
        _grow(b, parameters.STEPS, len(b.tensors))
        _grow(b, steps.STEPS + parameters.STEPS, wanted)
    else:
        _grow(b, steps.STEPS, wanted)
    read = {name for node in b.nodes for name in node.input}
    return b, [y for y in b.tensors[1:] if y.name not in read or y is b.tensors[-1] or rng.random() < 0.1]


def _first_input(b: Builder, dynamic: bool) -> Traced:
    rank = b.rng.choice((2, 3, 3, 4, 4, 4, 4, 5))
    shape = [b.rng.choice(sizes) for sizes in SIZES[:rank]]
    second_shape = [n + b.rng.choice((0, 1, 4)) if dynamic else n for n in shape]
    if rank >= 4:
        second_shape[1] = shape[1]  # an image keeps its channels
    arrays = [b.random(*sizes, scale=2) for sizes in (shape, second_shape)]
    with_ties = b.rng.random() < 0.3
    return b.input([np.round(x * 4) / 4 for x in arrays] if with_ties else arrays)


def _grow(b: Builder, choices: Sequence[steps.Step], count: int) -> None:
    """Take random steps until the graph has computed `count` tensors. A step that is rejected leaves nothing."""
    for _ in range(200):
        if len(b.tensors) > count:
            return
        inputs, nodes = len(b.inputs), len(b.nodes)
        try:
            made = b.rng.choice(choices)(b)
            b.tensors += made if isinstance(made, list) else [made]
        except Rejected:
            del b.inputs[inputs:], b.nodes[nodes:]


class Graphs:
    def __init__(self, folder: Path, with_parameters: bool = False) -> None:
        self._folder, self._stock = folder, Stock(timeout=120)
        self._with_parameters = with_parameters

    def prepare(self) -> None:
        """Stock starts on first use."""

    def save(self, number: int, folder: Path) -> Path:
        b, outputs = draw(number, self._with_parameters)
        onnx.save(b.model(outputs), path := folder / f"graph{number}.onnx")
        return path

    def __call__(self, number: int) -> Outcome:
        b, outputs = draw(number, self._with_parameters)
        onnx.save(model := b.model(outputs), source := self._folder / "model.onnx")
        try:
            converted = mnnconv.convert(source, self._folder / "model.mnn", optimize_level=min(number % 5, 1))
        except UnsupportedError as error:
            return Outcome(f"refused: {error.problems[0].reason}")
        for runtime, run in self._runtimes(converted):
            for index in range(2):
                results = run({x.name: x.arrays[index] for x in b.inputs})
                for y in outputs:
                    if mismatch := describe_mismatch(results[y.name], y.arrays[index]):
                        maker = next(node.op_type for node in b.nodes if y.name in node.output)
                        report = f"run {index}: {y.name} {mismatch}\n{onnx.printer.to_text(outline(model))}"
                        return Outcome(f"wrong in {runtime}, after {maker}", report)
        return Outcome("agreed, with dynamic sizes" if None in b.inputs[0].shape else "agreed")

    def _runtimes(self, converted) -> Iterator[tuple[str, Callable[[Arrays], Arrays]]]:
        yield "our runtime", mnnconv.Session(converted.path).run
        for api in ("module",) if converted.module_reasons else ("module", "session"):
            yield f"stock's {api} API", partial(self._stock.run, converted.path, api=api)


class GpuGraphs(Graphs):
    """The same graphs on one of our GPU backends. Every fourth is tuned, which lets other ways than the default run."""

    def __init__(self, folder: Path, with_parameters: bool, backend: str) -> None:
        super().__init__(folder, with_parameters)
        self._backend, self._tuning = backend, "none"

    def __call__(self, number: int) -> Outcome:
        self._tuning = "none" if number % 8 > 1 else "fast"
        return super().__call__(number)

    def _runtimes(self, converted) -> Iterator[tuple[str, Callable[[Arrays], Arrays]]]:
        yield self._backend, mnnconv.Session(converted.path, self._backend, tuning=self._tuning).run


def describe_mismatch(actual: np.ndarray, expected: np.ndarray) -> str:
    if actual.shape != expected.shape:
        return f"has shape {actual.shape}, not {expected.shape}"
    error = np.linalg.norm(actual.astype(float) - expected)
    size = max(np.linalg.norm(expected.astype(float)), LEAST_MAGNITUDE * expected.size**0.5)
    allowed = TOLERANCE * size if expected.dtype.kind == "f" else 0
    return "" if error <= allowed else f"is off by {error / size:.2g}"


def outline(model: onnx.ModelProto) -> onnx.GraphProto:
    """The graph with readable constants, and without its weights."""
    for tensor in model.graph.initializer:
        array = onnx.numpy_helper.to_array(tensor)
        tensor.ClearField("raw_data")
        if array.size <= 10:
            tensor.CopyFrom(onnx.helper.make_tensor(tensor.name, tensor.data_type, array.shape, array.ravel()))
    return model.graph
