"""Giving the symbolic sizes of a plan their values for one set of input shapes."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from mnnconv.errors import MnnconvError
from mnnconv.ir import Dims, Graph, LateConst, Node, Type, Value
from mnnconv.ir.symbolic import is_symbolic
from mnnconv.ir.tape import Deferred, SymInt, Tape, key_of, resolve, tape_of
from mnnconv.kernels import _sizes

#: For each input of a graph its shape, or its elements if it holds sizes.
InputSizes = tuple[tuple[int, ...], ...]


class Shapes:
    """A list of shapes that is quick to bind: each distinct one is read from the registers, once."""

    def __init__(self, shapes: Sequence[Dims]) -> None:
        by_key = {key_of(shape): shape for shape in shapes}
        numbers = {key: i for i, key in enumerate(by_key)}
        self.readers = list(map(_reader, by_key.values()))
        self.positions = [numbers[key_of(shape)] for shape in shapes]


def _reader(shape: Any) -> Callable[[array[int]], tuple[int, ...]]:
    if not (tape := tape_of(shape)):
        return lambda registers: shape
    read = itemgetter(*map(tape.register_of, shape))
    return read if len(shape) > 1 else lambda registers: (read(registers),)


class Binding:
    """The registers of a tape for one set of input shapes, and the results of its deferred calls."""

    def __init__(self, registers: array[int]) -> None:
        self.registers = registers
        self._results: dict[Deferred, Any] = {}

    def __call__(self, x: Any) -> Any:
        """The value of a size, of a deferred call, or of a tuple of those."""
        return resolve(x, self._value, self._results)

    def shapes(self, shapes: Shapes) -> list[tuple[int, ...]]:
        distinct = [read(self.registers) for read in shapes.readers]
        return [distinct[i] for i in shapes.positions]

    def node(self, node: Node) -> Node:
        """A copy with the present sizes in its types, for a profile or a message."""
        inputs = tuple(Value(Type(x.dtype, self(x.shape)), x.name) for x in node.inputs)
        return Node(node.op, inputs, tuple(Type(t.dtype, self(t.shape)) for t in node.types), node.name)

    def _value(self, n: SymInt) -> int:
        value = n.factor
        for atom in n.atoms:
            value *= self.registers[atom]
        return value


#: For a plan that has no symbolic sizes.
STATIC = Binding(array("q"))


def has_symbols(graph: Graph) -> bool:
    """Whether a program for this graph must be bound before it runs."""
    late = any(LateConst in map(type, node.inputs) for node in graph.nodes)
    return late or any(is_symbolic(*x.shape) for x in graph.inputs)


class Binder:
    """A finished tape."""

    def __init__(self, tape: Tape) -> None:
        tape.close()
        self._program = _sizes.Program(tape.instructions)
        self._externals = tape.externals
        self._length = len(tape.instructions)
        self._zeros = array("q", [0]) * self._length

    def bind(self, sizes: InputSizes) -> Binding | None:
        """None if a guard fails."""
        registers = self._zeros[:]
        binding, start = Binding(registers), 0
        for position, call in self._externals:
            if not self._program.run(sizes, registers, start, position):
                return None
            try:
                integers = np.asarray(binding(call)).ravel().tolist()
            except MnnconvError:  # planning for these sizes will raise it again, with the node's name
                return None
            start = position + len(integers)
            registers[position:start] = array("q", integers)
        return binding if self._program.run(sizes, registers, start, self._length) else None
