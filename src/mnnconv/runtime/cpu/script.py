"""A list of kernel calls, as it is written and before its buffers are placed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from mnnconv.ir.symbolic import Deferred, clamp, highest, if_less, minimum, round_up, same
from mnnconv.kernels.calls import Call, Kernel
from mnnconv.memory import ALIGNMENT
from mnnconv.runtime.cpu.loops import loops_of, walk_of
from mnnconv.runtime.cpu.machine import Machine
from mnnconv.runtime.planning.arena import Lifetime, place
from mnnconv.runtime.planning.view import Buffer, View

# Handing a task to another thread costs about a microsecond, so a task gets at least a few times that in cycles.
MIN_TASK_WORK = 8000
# More tasks than threads let a fast thread take over from a slow one.
TASKS_PER_THREAD = 8
# Cycles per vector of a pass through the second-level cache, and of a transcendental function.
PASS_COST, FUNCTION_COST = 4, 20


@dataclass(slots=True)
class Command:
    kernel: Kernel
    arguments: bytearray
    pointers: list[tuple[int, View]]
    late: list[tuple[int, int]]  # the position of each symbolic argument
    items: int
    tasks: int
    scratch: int  # bytes for each thread


class Linked(NamedTuple):
    calls: list[Call]
    arena_size: int
    tables: list[Deferred]  # the arrays that depend on symbolic sizes


class Script:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.commands: list[Command] = []

    def call(self, kernel: str | Kernel, items: int, work: int, /, **arguments: Any) -> None:
        """Append a call of a kernel on `items` items. A `View` argument stands for its first element's address.

        `work` estimates the cycles that it takes. Two arguments are not the kernel's: `scratch`, the bytes
        that each thread needs, and `grain`, the fewest items that are worth a task.
        """
        scratch, grain = arguments.pop("scratch", 0), arguments.pop("grain", 1)
        threads, tasks = self.machine.threads, 1
        if threads > 1:
            tasks = clamp(minimum(items // grain, work // MIN_TASK_WORK), 1, threads * TASKS_PER_THREAD)
            even_shares = if_less(threads, tasks, tasks - tasks % threads, tasks)
            tasks = if_less(tasks, items, even_shares, tasks)
        kernel = self.machine.kernels[kernel] if isinstance(kernel, str) else kernel
        late: list[tuple[int, int]] = []
        data, pointers = kernel.encode(arguments, late)
        self.commands.append(Command(kernel, data, pointers, late, items, tasks, round_up(scratch, ALIGNMENT)))

    def copy(self, x: View, y: View) -> None:
        """y = x, broadcast."""
        if not y.size:
            return
        loops = loops_of(y, [x if same(x.shape, y.shape) else x.broadcast(y.shape)])
        rows = None if loops[0][2] in (0, 1) else next((i for i, loop in enumerate(loops) if loop[2] == 1), None)
        items, walk = walk_of(loops, ("y_strides", "x_strides"), rows)
        self.call("copy", items, self.machine.vectors(y.size) * PASS_COST, x=x, y=y, size=y.itemsize, **walk)

    def allow_in_place(self, old: View, new: View) -> None:
        """Let the last command write `new` over `old`, if no later one reads `old` and both have the same layout.

        The caller promises that the kernel reads each element of `old` before it writes that element of `new`.
        """
        readers = sum(tensor.buffer is old.buffer for _, tensor in self.commands[-1].pointers)
        filled = new.size * new.itemsize
        alike = same(old.buffer.size, filled) and same(new.buffer.size, filled) and same(old.offset, new.offset)
        steps = zip(new.shape, old.strides, new.strides, strict=True)
        if readers == 1 and alike and all(same(a, b) or same(size, 1) for size, a, b in steps):
            new.buffer.overwrites = old.buffer

    def link(self, slots: int = 1) -> Linked:
        """Place the buffers. `slots` counts the arena, the inputs and the outputs, after which a run has its tables.

        Each thread has the same scratch in all commands, so that it never has to be taken from another core's cache.
        """
        offsets, size = self._place()
        scratch = highest([command.scratch for command in self.commands if command.scratch])
        calls, tables = [], dict[Deferred, int]()
        for command in self.commands:
            pointers: list[tuple[int, Any, int]] = []
            for position, view in command.pointers:
                buffer = view.buffer
                target = buffer.slot if buffer.array is None else buffer.array
                if buffer.table:
                    target = tables.setdefault(buffer.table, slots + len(tables))
                pointers.append((position, target, offsets.get(buffer, 0) + view.offset * view.dtype.itemsize))
            space = (size, scratch if command.scratch else 0)
            shares = (command.items, command.tasks)
            calls.append(Call(command.kernel, command.arguments, pointers, *shares, *space, command.late))
        return Linked(calls, size + scratch * self.machine.threads, list(tables))

    def _place(self) -> tuple[dict[Buffer, int], int]:
        first: dict[Buffer, int] = {}
        last: dict[Buffer, int] = {}
        for step, command in enumerate(self.commands):
            for _, tensor in command.pointers:
                if (buffer := tensor.buffer).temporary:
                    first.setdefault(buffer, step)
                    last[buffer] = step
        lifetimes: list[Lifetime] = []
        places: dict[Buffer, int] = {}
        for buffer, born in first.items():
            old = buffer.overwrites
            if old in places and last[old] == born:
                places[buffer] = places[old]
                lifetimes[places[old]] = Lifetime(buffer.size, lifetimes[places[old]].first, last[buffer])
            else:
                places[buffer] = len(lifetimes)
                lifetimes.append(Lifetime(buffer.size, born, last[buffer]))
        offsets, size = place(lifetimes, ALIGNMENT)
        return {buffer: offsets[index] for buffer, index in places.items()}, size
