"""One mutated file: convert it, read the result, plan it and run it. Only success or an error of our own will do."""

from __future__ import annotations

import dataclasses
import importlib
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import mnnconv
from fuzzing.corpus import Seed
from fuzzing.mutation import LARGE, SMALL, Mutator
from fuzzing.worker import Outcome, origin
from mnnconv import schema
from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.frontends.formats import FORMATS
from mnnconv.ir import Graph, Value, limits
from mnnconv.runtime.backend import flops
from mnnconv.runtime.cpu import CpuBackend, instruction_sets
from mnnconv.runtime.executor import Executor
from tests.runtime.cpu import remote

# A valid model may ask for hours of work. One that asks for more operations than this is planned, but not run.
MAX_WORK = 1 << 23
# For the same reason loops are stopped much sooner than they are for a user.
MAX_ITERATIONS = 64


class Files:
    """With `sanitized`, each model that runs is run again by kernels that are built with sanitizers in that folder."""

    def __init__(self, seeds: Sequence[Seed], folder: Path, sanitized: Path | None) -> None:
        self._mutator, self._folder = Mutator(seeds), folder
        for record in FORMATS.values():
            if record.package:
                importlib.import_module(record.package)  # once, for all workers
        if "TORCH" in self._mutator.seeds:
            importlib.import_module("mnnconv.frontends.pytorch.decomposition")  # PyTorch takes more than a case may
        self._server = remote.Server("sanitized", sanitized) if sanitized else None
        if self._server:
            self._server.start()  # builds the kernels once, for all workers
            self._server.close()

    def prepare(self) -> None:
        limits.MAX_ITERATIONS = MAX_ITERATIONS
        if self._server:
            self._server.start()

    def save(self, number: int, folder: Path) -> Path:
        with np.errstate(all="ignore"):
            return self._mutator.mutant(number).write(folder, str(number))

    def __call__(self, number: int) -> Outcome:
        with np.errstate(all="ignore"):
            mutant = self._mutator.mutant(number)
        path, stage = mutant.write(self._folder), "conversion"
        try:
            if mutant.framework != "MNN":
                path = mnnconv.convert(path, self._folder / "converted.mnn", framework=mutant.framework).path
                stage = "reading back"
            graph = schema.read(path).graph
            stage = "run"
            return Outcome(f"{mutant.framework}: {self._run(graph, mutant, np.random.default_rng(number))}")
        except (InvalidModelError, UnsupportedError) as error:
            str(error)  # the message can be made
            return Outcome(f"{mutant.framework}: refused at {stage}")
        except MemoryError as error:  # the commands report it, and exit with 4
            return Outcome(f"out of memory at {stage}, in {origin(error)}")

    def _run(self, graph: Graph, mutant: Seed, rng: np.random.Generator) -> str:
        shapes = [_shape(x, mutant.feeds.get(x.name), rng) for x in graph.inputs]
        isa, small_cache = str(rng.choice(instruction_sets())), rng.random() < 0.5
        static = _executor(graph, isa, small_cache)
        static.binds_late = False  # so that its sizes are plain numbers
        nodes = [node for piece in static.plan(shapes).pieces for node in piece.graph.all_nodes()]
        work = sum(flops(node) for node in nodes if all(x.type.static for x in (*node.inputs, *node.outputs)))
        if work + sum(map(math.prod, shapes)) + sum(t.size or 0 for node in nodes for t in node.types) > MAX_WORK:
            return "planned only"
        arrays = [_feed(x, shape, mutant.feeds.get(x.name), rng) for x, shape in zip(graph.inputs, shapes, strict=True)]
        try:
            _executor(graph, isa, small_cache).run(arrays)
        finally:
            if self._server:
                with pytest.MonkeyPatch.context() as patch, suppress(InvalidModelError, UnsupportedError):
                    self._server.take_over(patch)
                    _executor(graph, isa, small_cache).run(arrays)
        return "ran"


def _executor(graph: Graph, isa: str, small_cache: bool) -> Executor:
    """With a small cache, small tensors take the paths of large ones."""
    backend = CpuBackend(isa=isa)
    if small_cache:
        backend.machine = dataclasses.replace(backend.machine, cache=8 << 10)
    return Executor(graph, [backend])


def _shape(x: Value, known: np.ndarray | None, rng: np.random.Generator) -> tuple[int, ...]:
    if known is not None and x.type.admits(np.shape(known)) and rng.random() < 0.8:
        return np.shape(known)
    return tuple(int(rng.integers(9)) if size is None else size for size in x.shape)


def _feed(x: Value, shape: tuple[int, ...], known: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    """Now and then one element is wild, since it may be an index, a size or a coordinate."""
    fits = known is not None and np.shape(known) == shape
    with np.errstate(all="ignore"):
        array = np.array(known if fits else rng.uniform(-2, 3, shape)).astype(x.dtype, order="C")
        if array.size and rng.random() < 0.25:
            wild = [np.nan, np.inf, -np.inf, 3e38, -1e9] if x.dtype.kind == "f" else np.int32(np.array(SMALL + LARGE))
            array.flat[rng.integers(array.size)] = rng.choice(wild).astype(x.dtype)
    return array
