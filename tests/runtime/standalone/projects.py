"""Writing a graph as a project, building it, and running its program."""

import platform
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import mnnconv
from mnnconv import schema
from mnnconv.ir import F32, I64, Const, Graph, Type, Value, named, ops
from mnnconv.pipeline.compiling import Compilation
from tests.support import randn

ON_X86 = platform.machine() == "x86_64"
#: It would end a string, a comment, a CMake argument or a block of Markdown, and has a trigraph and placeholders.
AWKWARD = 'a"b\\ */ /* ??/\n#error\n``` ${x} ) ; %s%n @WORDS@ mnn_model \x1b[2J é模型'


def require(*tools):
    if missing := [tool for tool in ("cmake", *tools) if not shutil.which(tool)]:
        pytest.skip(f"building this project needs {', '.join(missing)}")


def save(graph, path, **options):
    schema.write(graph, path, source="ONNX", **options)
    return path


def lookup(rows=10, width=8, seed=0, name="ids"):
    """A model whose one kernel compiles in no time."""
    ids = Value(Type(I64, (3,)), name)
    with named(f"{name} lookup"):
        return Graph([ids], {"rows": ops.Gather(0)(Const(randn(rows, width, seed=seed)), ids)})


def dense(shape=(2, 32), outputs=20):
    x = Value(Type(F32, shape), "x")
    return Graph([x], {"y": ops.Dense()(x, randn(outputs, shape[-1]), randn(outputs))})


def build(source, folder, *options):
    """With no warning."""
    for command in ["-S", source, "-B", folder, *options], ["--build", folder, "--parallel", "2"]:
        done = subprocess.run(["cmake", *command], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return folder


@dataclass
class Built:
    model: Path
    project: Compilation
    folder: Path

    @staticmethod
    def of(graph, folder, *cmake_options, **options):
        model = save(graph, folder / "model.mnn")
        project = mnnconv.compile_model(model, folder / "a project", **options)
        return Built(model, project, build(project.path, folder / "b", *cmake_options))

    def files(self, feeds):
        """The arguments of `run`, with the inputs written and no outputs."""
        paths = [self.folder / f"{i}.bin" for i in range(len(self.project.inputs) + len(self.project.outputs))]
        for path in paths:
            path.unlink(missing_ok=True)
        for x, path in zip(self.project.inputs, paths, strict=False):
            np.asarray(feeds[x.name], x.dtype).tofile(path)
        return paths

    def start(self, *arguments, runner=()):
        program = next(self.folder.glob("run*"))
        return subprocess.run([*runner, program, *arguments], capture_output=True, encoding="utf-8")

    def run(self, feeds, **options):
        paths = self.files(feeds)
        done = self.start(*paths, **options)
        assert done.returncode == 0, done.stderr
        written = zip(self.project.outputs, paths[len(self.project.inputs) :], strict=True)
        return {y.name: np.fromfile(path, y.dtype).reshape(y.shape) for y, path in written}
