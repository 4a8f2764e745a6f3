"""Compiled projects beside `Session`: their latency, or with `builds` what each compiler and processor makes of them.

The files and the timed builds are kept in `build/compiled`.
"""

import argparse
import re
import resource
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import mnnconv
from benchmarks import int8, networks
from benchmarks.race import TURN, header, row

FOLDER = Path(__file__).parents[1] / "build" / "compiled"
MODELS = {
    "MobileNetV2": ("mobilenet_v2", "float"),
    "MobileNetV2, int8": ("mobilenet_v2", "int8"),
    "BERT-base": ("bert_base", "float"),
}
ARM = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc", "-DCMAKE_EXE_LINKER_FLAGS=-static"]
SANITIZERS = ["-DCMAKE_C_FLAGS=-fsanitize=address,undefined -fno-sanitize-recover=all", "-DMNN_OPTIMIZATION=-O1"]
# The instruction set, CMake's options, and what runs the program.
BUILDS = {
    "GCC": ("native", ["-DCMAKE_C_COMPILER=gcc"], []),
    "Clang": ("native", ["-DCMAKE_C_COMPILER=clang"], []),
    "MinGW, in Wine": (
        "native",
        ["-DCMAKE_SYSTEM_NAME=Windows", "-DCMAKE_C_COMPILER=x86_64-w64-mingw32-gcc"],
        ["wine"],
    ),
    "GCC with ASan and UBSan": ("native", SANITIZERS, []),
    "GCC for `neon_dot`, in QEMU": ("neon_dot", ARM, ["qemu-aarch64", "-cpu", "cortex-a76"]),
}
EMULATED_TOKENS = 4
ROUNDS = 9


def model_file(network, kind):
    path = FOLDER / f"{network}_{kind}.mnn"
    if not path.exists() and kind == "float":
        mnnconv.convert(networks.path(network), path)
    elif not path.exists():
        int8.quantize(network, path)
    return path


def cpu_seconds(*command):
    """Of a command and its children."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


class Program:
    """A model of one output, compiled for `feeds` and built in `folder`."""

    def __init__(self, model, feeds, folder, cmake_options=(), runner=(), **options):
        shapes = {name: x.shape for name, x in feeds.items()}
        self.project = mnnconv.compile_model(model, folder / "project", shapes=shapes, **options)
        self.build_seconds = cpu_seconds("cmake", "-S", self.project.path, "-B", folder / "b", *cmake_options)
        self.build_seconds += cpu_seconds("cmake", "--build", folder / "b")
        self._path, self._output = next((folder / "b").glob("run*")), folder / "output.bin"
        inputs = [folder / f"{x.name}.bin" for x in self.project.inputs]
        for x, path in zip(self.project.inputs, inputs, strict=True):
            feeds[x.name].astype(x.dtype).tofile(path)
        self._command = [*runner, self._path, *inputs, self._output]

    def error(self, expected):
        subprocess.run(self._command, check=True)
        error = np.linalg.norm(np.fromfile(self._output, expected.dtype) - expected.ravel()) / np.linalg.norm(expected)
        return f"{error:.1e}" if error else "0"

    def milliseconds(self, runs):
        return float(
            re.match(r"median (\S+)", subprocess.check_output([*self._command, "--time", str(runs)], text=True))[1]
        )

    def code_kilobytes(self):
        """All that is loaded of the program but its weights."""
        text, data = subprocess.check_output(["size", self._path], text=True).splitlines()[1].split()[:2]
        return (int(text) + int(data) - self.project.weight_bytes) / 1000


def session_milliseconds(session, feeds, runs):
    session.run(feeds)
    samples = []
    for _ in range(runs):
        start = time.perf_counter()
        session.run(feeds)
        samples.append(time.perf_counter() - start)
    return 1000 * statistics.median(samples)


def latency(titles, threads):
    header("Network", "Threads", "Time over `Session`'s", "Difference", "Code, kB", "Weights, MB")
    for title in titles:
        model, feeds = model_file(*MODELS[title]), networks.inputs(MODELS[title][0])
        for count in threads:
            program = Program(model, feeds, FOLDER / f"{model.stem}_{count}", threads=count)
            session = mnnconv.Session(model, threads=count)
            error = program.error(*session.run(feeds).values())
            runs = max(3, round(1000 * TURN / session_milliseconds(session, feeds, 1)))
            turns = [(session_milliseconds(session, feeds, runs), program.milliseconds(runs)) for _ in range(ROUNDS)]
            ratio = statistics.median(compiled / ours for ours, compiled in turns)
            sizes = program.code_kilobytes(), program.project.weight_bytes / 1e6
            row(title, count, f"{ratio:.2f}", error, *sizes)


def builds(titles):
    header("Network", "Build", "CPU time of the build, s", "Code, kB", "Difference from `Session`")
    for title in titles:
        model = model_file(*MODELS[title])
        session = mnnconv.Session(model)
        for build, (isa, options, runner) in BUILDS.items():
            feeds = networks.inputs(MODELS[title][0], length=128 if isa == "native" else EMULATED_TOKENS)
            with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
                program = Program(model, feeds, Path(folder), options, runner, isa=isa, threads=2)
                error = program.error(*session.run(feeds).values())
                row(
                    title,
                    build,
                    program.build_seconds,
                    program.code_kilobytes() if build in ("GCC", "Clang") else "",
                    error,
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", choices=["latency", "builds"], default="latency")
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--threads", nargs="+", type=int, default=[1])
    arguments = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    if arguments.table == "builds":
        builds(arguments.models)
    else:
        latency(arguments.models, arguments.threads)


if __name__ == "__main__":
    main()
