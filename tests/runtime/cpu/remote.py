"""Running a backend's commands in another build of the kernels: for Arm under QEMU, Windows under Wine, or sanitized.

Plans are made here as usual. Their calls go to `replay/replay.c`, encoded as in a compiled project. There every
temporary has a heap block of its own, so that the sanitizer sees any access beyond it.
"""

import math
import platform
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from mnnconv.ir.tape import SymInt
from mnnconv.kernels import _cpu, calls
from mnnconv.runtime.cpu import script
from mnnconv.runtime.standalone.encoding import Regions, encode
from tests.support import wine

# The address sanitizer covers the two checks that are left out, which would double the time of the build.
SANITIZERS = "-O1 -fsanitize=address,undefined -fno-sanitize=null,object-size -fno-sanitize-recover=all"
CROSS = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc"]
MINGW = ["-DCMAKE_SYSTEM_NAME=Windows", "-DCMAKE_SYSTEM_PROCESSOR=AMD64", "-DCMAKE_C_COMPILER=x86_64-w64-mingw32-gcc"]
#: The instruction sets that Wine runs, on an x86 processor.
WINDOWS_SETS = [isa for _, isa in calls.usable_sets("int8") if isa in ("avx512_vnni", "avx512", "avx2")]
MODEL = f"-DMNNCONV_BFLOAT16_MODEL={Path(__file__).parent / 'replay' / 'bfloat16.h'}"
# The tools that a build needs, CMake's options, and its emulator.
BUILDS = {
    "sanitized": (["cmake"], [f"-DCMAKE_C_FLAGS={SANITIZERS}", "-DLEFT_OUT=image", MODEL], []),
    "emulated": (
        ["cmake", "aarch64-linux-gnu-gcc", "qemu-aarch64"],
        [*CROSS, "-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_EXE_LINKER_FLAGS=-static", "-DLEFT_OUT=image|portable"],
        ["qemu-aarch64", "-cpu", "max"],
    ),
    "windows": (
        ["cmake", "x86_64-w64-mingw32-gcc", "wine"],
        [*MINGW, "-DCMAKE_BUILD_TYPE=Release", "-DLEFT_OUT=image|portable|avx_vnni"],
        [],
    ),
}
SPAN = 1 << 32  # temporaries are placed this far apart, so that an offset tells which one it is in


def _build(name, folder):
    """The command that starts a build. The processes of one test run share `folder`, and the first compiles.

    The compiler's log goes to stderr, as what a fuzzer prints is published.
    """
    tools, options, runner = BUILDS[name]
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        pytest.skip(f"the {name} kernels need {', '.join(missing)}")
    if platform.system() != "Linux":
        pytest.skip(f"the {name} kernels are built on Linux only")
    import fcntl

    folder.mkdir(exist_ok=True)
    program = folder / ("replay.exe" if name == "windows" else "replay")
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not program.exists():
            configure = ["-S", Path(__file__).parent / "replay", "-B", folder, *options]
            for arguments in (configure, ["--build", folder, "--parallel", "2"]):
                subprocess.run(["cmake", *arguments], check=True, stdout=sys.__stderr__)
    return [*(wine.command() if name == "windows" else runner), program]


class Server:
    """One process of a build. It is started again if a test has killed it."""

    def __init__(self, build, folder):
        self._build, self._folder, self._process = build, folder / build, None

    def start(self):
        if not self._process:
            command = _build(self._build, self._folder)
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def usable_sets(self, core):
        """The kernel sets that the emulated build finds usable on a core."""
        emulator, _, _, program = _build(self._build, self._folder)
        return subprocess.check_output([emulator, "-cpu", core, program, "--list"], text=True).split()

    def exchange(self, request, reply_size):
        self.start()
        self._process.stdin.write(request)
        self._process.stdin.flush()
        reply = self._process.stdout.read(reply_size)
        if len(reply) < reply_size:
            self.close()
            pytest.fail(f"the {self._build} kernels stopped; their report is on stderr")
        return reply

    def close(self):
        if self._process:
            self._process.communicate()
            self._process = None

    def take_over(self, monkeypatch):
        """Send all commands here."""
        sizes = []

        def place(lifetimes, alignment):
            sizes[:] = [lifetime.size for lifetime in lifetimes]
            return [i * SPAN for i in range(len(sizes))], 0

        monkeypatch.setattr(script, "place", place)
        monkeypatch.setattr(_cpu, "Commands", lambda calls: _Commands(self, calls, list(sizes)))


class _Commands:
    def __init__(self, server, calls, temporaries):
        self.server, self.calls, self.temporaries = server, list(calls), temporaries
        self._unbound = self.calls, self.temporaries

    def bind(self, registers):
        """The sizes of temporaries have no registers of their own, so they are multiplied out."""

        def value(n):
            return math.prod(registers[atom] for atom in n.atoms) * n.factor if isinstance(n, SymInt) else n

        def bound(call):
            arguments = bytearray(call.arguments)
            for position, number in call.late:
                struct.pack_into("n", arguments, position, value(number))
            pointers = [(position, target, value(offset)) for position, target, offset in call.pointers]
            return calls.Call(call.kernel, arguments, pointers, *map(value, call[3:7]))

        self.calls, self.temporaries = list(map(bound, self._unbound[0])), list(map(value, self._unbound[1]))

    def run(self, pool, buffers, seconds=None):
        regions = Regions()

        def locate(target, offset):
            if isinstance(target, int) and target == 0:
                return 1 + offset // SPAN, offset % SPAN
            number, first = regions.locate(buffers[target] if isinstance(target, int) else target)
            return 1 + len(self.temporaries) + number, first + offset

        commands = [_request(call, locate) for call in self.calls]
        request = [_numbers(pool.size, len(self.temporaries) + len(regions.contents))]
        request += [_numbers(size, 0) for size in self.temporaries]
        request += [_numbers(len(memory), len(memory)) + memory for memory in regions.contents]
        request += [_numbers(len(commands)), *commands]
        reply = self.server.exchange(b"".join(request), 8 + sum(map(len, regions.contents)))
        (failed,), position = struct.unpack_from("n", reply), 8
        for memory in regions.contents:
            contents = reply[position : (position := position + len(memory))]
            if contents != memory.tobytes():
                memory[:] = contents
        return None if failed < 0 else failed


def _request(call, locate):
    """The names of a call's kernel, and its words. The server's table has that one kernel."""
    words = encode(call, 0, locate).tobytes()
    return struct.pack("32s32sn", call.kernel.kernel_set.encode(), call.kernel.name.encode(), len(words)) + words


def _numbers(*numbers):
    return struct.pack(f"{len(numbers)}n", *numbers)
