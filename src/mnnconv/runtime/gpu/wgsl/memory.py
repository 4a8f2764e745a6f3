"""Pointers, and the buffers and arrays that they point into.

WGSL has no pointer arithmetic and no casts. A pointer is therefore a memory, which is known while translating, and a
position in it. A buffer is bound once for each type that it is accessed as.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from mnnconv.runtime.gpu.wgsl.operators import binary, convert
from mnnconv.runtime.gpu.wgsl.types import INT, UINT, Array, Number, Type, UntranslatableError, leaf, leaves, number
from mnnconv.runtime.gpu.wgsl.values import Value, Writer, integer, vector

_ATOMIC_WORD = "atomic<u32>"


@dataclass(eq=False)
class Buffer:
    """What a pointer parameter of the kernel points to. `bindings` has a variable for each type of element."""

    name: str
    bindings: dict[str, str] = field(default_factory=dict)
    written: bool = False

    def element(self, t: Type | str, position: Value) -> str:
        variable = self.bindings.setdefault(str(t), f"{self.name}_as_{len(self.bindings)}")
        return f"{variable}[{position.code}]"

    def atomic(self, position: Value) -> str:
        self.written = True
        return f"&{self.element(_ATOMIC_WORD, position)}"

    def read(self, out: Writer, t: Type, position: Value) -> Value:
        if not (isinstance(t, Number) and t.small):
            return out.let(Value(t, self.element(t, position)))
        index, first_bit = _within_word(out, t, position)
        word = out.let(Value(UINT, self.element(UINT, index)))
        shifts = (binary(out, "+", first_bit, integer(8 * t.dtype.itemsize * i)) for i in range(t.lanes))
        return vector([convert(binary(out, ">>", word, shift), Number(t.scalar)) for shift in shifts])

    def write(self, out: Writer, x: Value, position: Value) -> None:
        """Other items may write the rest of a word, so a part of one is changed by atomic operations."""
        self.written, t = True, x.type
        if not (isinstance(t, Number) and t.small):
            out.line(f"{self.element(t, position)} = {x.code};")
            return
        index, first_bit = _within_word(out, t, position)
        shift, width, bits = convert(first_bit, UINT).code, 8 * t.dtype.itemsize, "0u"
        for i, part in enumerate(out.lanes(x)):
            bits = f"insertBits({bits}, u32({part.code}), {i * width}u, {width}u)"
        out.line(f"atomicAnd({self.atomic(index)}, ~({(1 << 8 * t.size) - 1}u << {shift}));")
        out.line(f"atomicOr({self.atomic(index)}, {bits} << {shift});")


def _within_word(out: Writer, t: Number, position: Value) -> tuple[Value, Value]:
    """The word that holds an element of small integers, and its first bit there."""
    if t.size > 4:
        raise UntranslatableError(f"cannot access {t.lanes} of {t.scalar} at once")
    byte = out.let(binary(out, "*", convert(position, UINT), integer(t.size)))
    first_bit = binary(out, "*", binary(out, "&", byte, integer(3)), integer(8))
    return out.let(binary(out, ">>", byte, integer(2))), out.let(first_bit)


@dataclass(frozen=True, eq=False)
class Storage:
    """A variable of the shader, in the address space `space`. `known` has the elements of a constant array."""

    code: str
    type: Type
    space: str
    known: tuple[Value, ...] = ()

    def _element(self, position: Value) -> str:
        return f"{self.code}[{position.code}]" if isinstance(self.type, Array) else self.code

    def _excludes(self, position: Value) -> bool:
        """Unrolling can leave such a position under a condition that never holds, and WGSL would refuse it."""
        return position.known is not None and not 0 <= int(position) < leaves(self.type)

    def read(self, out: Writer, t: Type, position: Value) -> Value:
        if self._excludes(position):
            return Value(t, f"{t}()")
        if self.known and position.known is not None:
            return self.known[int(position)]
        x = Value(t, self._element(position))
        return x if self.space == "function" and position.known is not None else out.let(x)

    def write(self, out: Writer, x: Value, position: Value) -> None:
        if not self._excludes(position):
            out.line(f"{self._element(position)} = {x.code};")


@dataclass(frozen=True, eq=False)
class Pointer:
    """`position` counts elements of `target`, or its innermost ones if it is an array. A null one has no memory."""

    memory: Buffer | Storage | None
    target: Type
    position: Value

    def moved(self, out: Writer, steps: Value) -> Pointer:
        steps = convert(steps, INT)
        if isinstance(self.target, Array):
            steps = binary(out, "*", steps, integer(leaves(self.target)))
        return replace(self, position=binary(out, "+", self.position, steps))

    def cast(self, out: Writer, target: Type) -> Pointer:
        position = self.position
        if leaf(target) != leaf(self.target):
            if isinstance(self.memory, Storage):
                raise UntranslatableError("only a global pointer can be cast to another type")
            old, new = (number(leaf(t)).size.bit_length() for t in (self.target, target))
            if old != new:
                position = binary(out, "<<" if old > new else ">>", position, integer(abs(old - new)))
        return Pointer(self.memory, target, position)

    def read(self, out: Writer) -> Value:
        """A null pointer is only followed under a condition that never holds."""
        if self.memory is None:
            return Value(self.target, f"{self.target}()")
        return self.memory.read(out, self.target, self.position)

    def write(self, out: Writer, x: Value) -> None:
        if self.memory is not None:
            self.memory.write(out, convert(x, self.target), self.position)


def first_element(storage: Storage) -> Pointer:
    target = storage.type.element if isinstance(storage.type, Array) else storage.type
    return Pointer(storage, target, integer(0))
