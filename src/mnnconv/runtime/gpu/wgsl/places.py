"""What can be assigned to."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from mnnconv.runtime.gpu.wgsl.memory import Buffer, Pointer, Storage
from mnnconv.runtime.gpu.wgsl.operators import convert
from mnnconv.runtime.gpu.wgsl.types import Array, Number, Struct, Type, UntranslatableError
from mnnconv.runtime.gpu.wgsl.values import Value, Writer, lane, vector

Operand = Value | Pointer


def plain(x: Operand) -> Value:
    if isinstance(x, Pointer):
        raise UntranslatableError("expected a value, not a pointer")
    return x


def pointer(x: Operand) -> Pointer:
    if not isinstance(x, Pointer):
        raise UntranslatableError("expected a pointer")
    return x


class Place(ABC):
    @abstractmethod
    def read(self, out: Writer) -> Operand: ...

    @abstractmethod
    def write(self, out: Writer, x: Operand) -> None: ...


@dataclass
class Variable(Place):
    type: Type
    code: str

    def read(self, out: Writer) -> Value:
        return Value(self.type, self.code)

    def write(self, out: Writer, x: Operand) -> None:
        out.line(f"{self.code} = {convert(plain(x), self.type).code};")


@dataclass
class Counter(Place):
    """That of a loop that is being unrolled."""

    value: Value

    def read(self, out: Writer) -> Value:
        return self.value

    def write(self, out: Writer, x: Operand) -> None:
        self.value = convert(plain(x), self.value.type)


@dataclass
class MovingPointer(Place):
    """A pointer whose position is a variable."""

    pointer: Pointer

    def read(self, out: Writer) -> Pointer:
        return self.pointer

    def write(self, out: Writer, x: Operand) -> None:
        if pointer(x).memory is not self.pointer.memory:
            raise UntranslatableError("a pointer must stay within one buffer or array")
        out.line(f"{self.pointer.position.code} = {pointer(x).position.code};")


@dataclass
class Element(Place):
    """What a pointer points to."""

    pointer: Pointer

    def read(self, out: Writer) -> Operand:
        target = self.pointer.target
        return replace(self.pointer, target=target.element) if isinstance(target, Array) else self.pointer.read(out)

    def write(self, out: Writer, x: Operand) -> None:
        self.pointer.write(out, plain(x))

    @property
    def shared(self) -> bool:
        """Whether other items can see it."""
        memory = self.pointer.memory
        return isinstance(memory, Buffer) or (isinstance(memory, Storage) and memory.space == "workgroup")


@dataclass
class Member(Place):
    """A member of a struct, or some lanes of a vector."""

    whole: Place
    name: str

    def read(self, out: Writer) -> Value:
        return member(out, plain(self.whole.read(out)), self.name)

    def write(self, out: Writer, x: Operand) -> None:
        if isinstance(self.whole, Element) and self.whole.shared:
            raise UntranslatableError("a write to a part of a shared element races with the other parts")
        whole = plain(self.whole.read(out))
        x = convert(plain(x), member(out, whole, self.name).type)
        if isinstance(whole.type, Struct):
            parts = [x if name == self.name else member(out, whole, name) for name, _ in whole.type.members]
            self.whole.write(out, Value(whole.type, f"{whole.type}({', '.join(part.code for part in parts)})"))
        else:
            new = dict(zip(_lanes(whole.number, self.name), out.lanes(x), strict=True))
            self.whole.write(out, vector([new.get(i, old) for i, old in enumerate(out.lanes(whole))]))


def member(out: Writer, x: Value, name: str) -> Value:
    if isinstance(x.type, Struct):
        return Value(dict(x.type.members)[name], f"{x.code}.{field(name)}")
    indices = _lanes(x.number, name)
    if len(indices) > 1:
        x = out.reusable(x)
    return vector([lane(x, i) for i in indices])


def field(name: str) -> str:
    """A member's name in WGSL, which reserves many words."""
    return f"m_{name}"


def _lanes(t: Number, name: str) -> list[int]:
    if name in ("lo", "hi"):
        middle = t.lanes // 2
        return list(range(middle) if name == "lo" else range(middle, t.lanes))
    return [int(digit, 16) for digit in name[1:]] if name[0] == "s" else ["xyzw".index(letter) for letter in name]
