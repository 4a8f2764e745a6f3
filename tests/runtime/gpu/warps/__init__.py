"""Runs the kernels for NVIDIA's matrix units on the host, in the model of model.c, and all others on the device.

PoCL cannot: its compiler takes seconds over the barriers that stand for a warp's meetings, or crashes.
"""

import ctypes
import functools
import shutil
import subprocess
from pathlib import Path

import numpy as np

from mnnconv.runtime.gpu import sources

HERE = Path(__file__).parent
CLANG = shutil.which("clang-15") or shutil.which("clang")  # the first comes with Debian's PoCL
SLOT = 32  # the bytes of the longest argument


def modelled(call):
    return call.kernel.variant.file.startswith("mma")


class ModelDriver:
    """It serves profiled runs of static graphs, which is what `harness.check` makes."""

    def __init__(self, driver, folder):
        self._driver, self._folder = driver, folder
        self._library = functools.cache(self._compiled)
        subprocess.run([CLANG, "-O2", "-march=native", "-fPIC", "-c", HERE / "model.c"], cwd=folder, check=True)

    def __getattr__(self, name):
        return getattr(self._driver, name)

    def build(self, calls):
        return self._driver.build([call for call in calls if not modelled(call)])

    def commands(self, calls):
        commands = self._driver.commands([] if any(map(modelled, calls)) else calls)
        if any(map(modelled, calls)):
            commands.profile = functools.partial(self._profile, calls)
        return commands

    def _profile(self, calls, inputs, outputs):
        transfers = self._driver.commands([])
        transfers.profile(inputs, outputs)
        for call in calls:
            if modelled(call):
                self._launch(call)
            else:
                self._driver.commands([call]).launch()
        transfers.profile(inputs, outputs)
        return [0.0] * (len(calls) + 2)

    def _launch(self, call):
        copies, slots = {}, []
        for value in call.arguments.values():
            if not isinstance(value, bytes | None):
                if value not in copies:
                    copies[value] = np.empty(value.size, np.uint8)
                    self._driver.read(value, copies[value])
                value = np.uintp(copies[value].ctypes.data).tobytes()
            slots.append((value or b"").ljust(SLOT, b"\0"))
        size, (down, across, deep) = call.kernel.group, (*call.items, 1, 1)[:3]
        assert self._library(call.kernel).launch(b"".join(slots), size, down // size, across, deep) == 0
        self._driver.write(call.arguments["y"], copies[call.arguments["y"]])

    def _compiled(self, kernel):
        file, text = kernel.variant.file, sources.text(kernel.variant.file)
        kinds = [kind.replace("pointer", "global void *") for kind in sources.parameters(file, kernel.name).values()]
        arguments = [
            f"({{ {kind} v; __builtin_memcpy(&v, all + {SLOT * i}, sizeof v); v; }})" for i, kind in enumerate(kinds)
        ]
        parts = [
            (HERE / "builtins.cl").read_text(),
            text.replace(sources.expanded("ptx.cl"), (HERE / "ptx.cl").read_text()),
            f"void call_kernel(const char *all) {{ {kernel.name}({', '.join(arguments)}); }}",
        ]
        path = self._folder / f"{self._library.cache_info().misses}.cl"
        path.write_text("\n".join(parts))
        defines = [f"-D{define}" for define in kernel.variant.defines]
        command = [
            CLANG,
            "-O1",
            "-w",
            "-shared",
            "-fPIC",
            *defines,
            path,
            "model.o",
            "-lm",
            "-o",
            path.with_suffix(".so"),
        ]
        subprocess.run(command, cwd=self._folder, check=True)
        return ctypes.CDLL(str(path.with_suffix(".so")))
