"""The seeds that are mutated: the small models of our own tests.

This module is also the pytest plugin that gathers them. It turns the tests' checks into records.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import mnnconv
from mnnconv import loader
from mnnconv.errors import MnnconvError
from mnnconv.frontends.detect import detect
from mnnconv.frontends.selection import Selection
from mnnconv.frontends.tensorflow.messages import MESSAGES

ROOT = Path(__file__).parents[1]
TESTS = ["tests/frontends", "tests/schema"]
SLOW_TESTS = ["*_models.py", "*_networks.py", "*_node_cases.py", "*_exporters.py", "*_saved.py", "*_converted.py"]
SUFFIXES = {"ONNX": ".onnx", "TF": ".pb", "TFLITE": ".tflite", "CAFFE": ".caffemodel", "TORCH": ".pt2", "MNN": ".mnn"}
# A case should take a few milliseconds.
MAX_BYTES, MAX_NODES = 24_000, 40
# Seeds with the same ops add little.
MAX_ALIKE = 3


@dataclass(frozen=True)
class Seed:
    """`files` are by suffix. `feeds` are inputs that the model can run on."""

    framework: str
    files: dict[str, bytes]
    feeds: dict[str, np.ndarray]

    @staticmethod
    def read(path: Path, feeds: dict[str, np.ndarray]) -> Seed:
        framework = detect(path)
        files = {SUFFIXES[framework]: path.read_bytes()}
        if framework == "CAFFE":
            files[".prototxt"] = path.with_suffix(".prototxt").read_bytes()
        return Seed(framework, files, feeds)

    def write(self, folder: Path, stem: str = "model") -> Path:
        for suffix, data in self.files.items():
            (folder / f"{stem}{suffix}").write_bytes(data)
        return folder / f"{stem}{SUFFIXES[self.framework]}"


def load(path: Path) -> list[Seed]:
    """The seeds that are stored at `path`, which are gathered first if there are none."""
    if not path.exists():
        save(list(_chosen([*_from_tests(), *_node_cases()])), path)
    return pickle.loads(path.read_bytes())


def save(seeds: list[Seed], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(seeds))


def _from_tests() -> list[Seed]:
    """Without their checks some tests fail, which does not matter here."""
    print("Gathering seeds from the tests", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        found = Path(folder) / "seeds"
        options = [
            "-p",
            __name__,
            "-p",
            "no:cacheprovider",
            "--tb=no",
            *(f"--ignore-glob={glob}" for glob in SLOW_TESTS),
        ]
        environment = os.environ | {"MNNCONV_SEEDS": str(found), "MNNCONV_SHARED": folder}
        subprocess.run(
            [sys.executable, "-m", "pytest", *options, *TESTS], cwd=ROOT, env=environment, capture_output=True
        )
        return load(found) if found.exists() else sys.exit("pytest could not run the tests")


def _node_cases() -> Iterator[Seed]:
    """The onnx package's tests of single ops, with all but the first input as constants."""
    from onnx import numpy_helper
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases(None) if "_expanded" not in case.name]
    for case in cases:
        graph = case.model.graph
        feeds = dict(zip((x.name for x in graph.input), case.data_sets[0][0], strict=False))
        if all(isinstance(x, np.ndarray | np.generic) for x in feeds.values()):
            graph.initializer.extend(numpy_helper.from_array(np.asarray(feeds.pop(x)), x) for x in list(feeds)[1:])
            yield Seed("ONNX", {".onnx": case.model.SerializeToString()}, feeds)


def _chosen(seeds: list[Seed]) -> Iterator[Seed]:
    """Those that are small, valid and varied."""
    counts: dict[object, int] = {}
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            if sum(map(len, seed.files.values())) > MAX_BYTES:
                continue
            with suppress(MnnconvError):
                graph = loader.load_graph(seed.write(Path(folder)), seed.framework, Selection())
                nodes = list(graph.all_nodes())
                ops = frozenset((type(node.op), getattr(node.op, "kind", "")) for node in nodes)
                key = seed.framework, ops, len(nodes), all(x.type.static for x in graph.inputs)
                counts[key] = counts.get(key, 0) + 1
                if len(nodes) <= MAX_NODES and counts[key] <= MAX_ALIKE:
                    yield replace(
                        seed, feeds={x.name: seed.feeds[x.name] for x in graph.inputs if x.name in seed.feeds}
                    )


def _parts(seed: Seed, outputs: list[str]) -> Iterator[Seed]:
    """A TensorFlow test puts many cases in one graph. Each becomes a graph of its own."""
    whole = MESSAGES["GraphDef"].FromString(seed.files[".pb"])
    nodes = {node.name: node for node in whole.node}
    for output in outputs:
        kept, pending = set(), [output]
        while pending:
            if (name := pending.pop().lstrip("^").split(":")[0]) in nodes and name not in kept:
                kept.add(name)
                pending += nodes[name].input
        part = MESSAGES["GraphDef"](node=[node for node in whole.node if node.name in kept], versions=whole.versions)
        if any(value.HasField("func") or value.list.func for node in part.node for value in node.attr.values()):
            part.library.CopyFrom(whole.library)
        yield replace(seed, files={".pb": part.SerializeToString(deterministic=True)})


def _saved(program, folder: Path) -> Path:
    """An exported program as a .pt2 file, without the sample inputs, which are never read."""
    import torch

    program.example_inputs = None
    torch.export.save(program, folder / "model.pt2")
    return folder / "model.pt2"


def _export_cases_singly(record) -> None:
    """A PyTorch test puts many cases in one program. Each becomes a program of its own."""
    from tests.frontends.pytorch import programs

    check_together = programs.check_cases

    def check_singly(cases, *samples, **options):
        for name, case in cases.items():
            _, inputs = programs.function_and_inputs(case)
            with suppress(Exception):  # without the others, it may not export
                check_together({name: case}, *({key: sample[key] for key in inputs} for sample in samples), **options)

    programs.check_cases, programs.check_model = check_singly, record


def pytest_configure(config) -> None:
    from tests import support

    seeds: list[Seed] = []

    def record(path, inputs, *_, outputs=(), **options):
        seed = Seed.read(Path(path), inputs if isinstance(inputs, dict) else inputs[0])
        seeds.extend(_parts(seed, outputs) if seed.framework == "TF" and outputs else [seed])

    def record_both(source, inputs, *arguments, **options):
        with tempfile.TemporaryDirectory() as folder:
            path = source if isinstance(source, str | Path) else _saved(source, Path(folder))
            record(path, inputs, *arguments, **options)
            if not options:
                record(mnnconv.convert(path, Path(folder) / "model.mnn").path, inputs)

    support.check_model = record_both
    support.check_file = support.checks.check_file = record
    _export_cases_singly(record_both)
    config.add_cleanup(lambda: save(seeds, Path(os.environ["MNNCONV_SEEDS"])))
