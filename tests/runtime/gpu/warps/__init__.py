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
    """It serves plans that are not tuned."""

    def __init__(self, driver, folder):
        self._driver, self._folder = driver, folder
        self._library = functools.cache(self._compiled)
        subprocess.run([CLANG, "-O2", "-march=native", "-fPIC", "-c", HERE / "model.c"], cwd=folder, check=True)

    def __getattr__(self, name):
        return getattr(self._driver, name)

    def build(self, calls):
        return self._driver.build([call for call in calls if not modelled(call)])

    def commands(self, calls):
        if any(map(modelled, calls)):
            return ModelCommands(self._driver, self._library, calls)
        return self._driver.commands(calls)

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
        library = path.with_suffix(".so")
        command = [CLANG, "-O1", "-w", "-shared", "-fPIC", *defines, path, "model.o", "-lm", "-o", library]
        subprocess.run(command, cwd=self._folder, check=True)
        return ctypes.CDLL(str(library))


class ModelCommands:
    def __init__(self, driver, library, calls):
        self._driver, self._library, self._calls = driver, library, calls
        self._transfers, self._registers = driver.commands([]), None
        self._others = {i: driver.commands([call]) for i, call in enumerate(calls) if not modelled(call)}
        for call in calls:  # a size gets its register when first asked, which must be before the plan is finished
            for numbers in (call.items, *(value for value in call.arguments.values() if isinstance(value, list))):
                for number in numbers:
                    getattr(number, "register", None)

    def bind(self, registers):
        self._registers = registers
        for commands in self._others.values():
            commands.bind(registers)

    def launch(self):
        for i, call in enumerate(self._calls):
            if modelled(call):
                self._launch(call)
            else:
                self._others[i].launch()

    def start(self, inputs, outputs, flush):
        self._transfers.profile(inputs, outputs)
        self.launch()
        self._transfers.profile(inputs, outputs)

    def profile(self, inputs, outputs):
        self.start(inputs, outputs, 0)
        return [0.0] * (len(self._calls) + 2)

    def wait(self):
        """All is done when `start` returns."""

    def _bound(self, numbers):
        return [self._registers[n.register] if hasattr(n, "register") else n for n in numbers]

    def _launch(self, call):
        copies, slots = {}, []
        for value in call.arguments.values():
            if isinstance(value, list):
                slots.append(np.array(self._bound(value), np.int32).tobytes())
            elif isinstance(value, bytes | None):
                slots.append(value or b"")
            else:
                if value not in copies:
                    copies[value] = np.empty(value.size, np.uint8)
                    self._driver.read(value, copies[value])
                slots.append(np.uintp(copies[value].ctypes.data).tobytes())
        arguments = b"".join(slot.ljust(SLOT, b"\0") for slot in slots)
        size, (down, across, deep) = call.kernel.group, (*self._bound(call.items), 1, 1)[:3]
        assert self._library(call.kernel).launch(arguments, size, down // size, across, deep) == 0
        self._driver.write(call.arguments["y"], copies[call.arguments["y"]])
