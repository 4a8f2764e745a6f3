"""Symbolic sizes, with which a graph is planned once for many input shapes.

A `SymInt` stands in for an `int` while a plan is made. It has the value that the size has in the shapes at hand, so
the planner runs as usual, and a `Tape` records what the planner does with it:

- Arithmetic becomes instructions, from which the size is computed again for other shapes.
- A comparison gives its present answer and records a guard. The plan is valid only where every guard holds.
- Any other use, such as an index, a hash or a float, pins the size: it records the guard that it has its present value.

So code that knows nothing of symbols is still right, and only makes a plan that serves fewer shapes. The functions in
`symbolic.py` let code avoid guards that it does not need.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum
from typing import Any, TypeVar, cast

import numpy as np

T = TypeVar("T")

_guarding = ContextVar("guarding", default=True)


class Opcode(IntEnum):
    """An instruction (opcode, a, b) fills the register at its own position. `kernels/_sizes.pyx` runs them."""

    INPUT = 0  # size `b` of input `a`
    CONSTANT = 1  # the number `a`
    EXTERNAL = 2  # filled by a Python function
    ADD = 3  # from here on, `a` and `b` are registers
    MULTIPLY = 4
    FLOOR_DIVIDE = 5
    MODULO = 6
    MINIMUM = 7
    MAXIMUM = 8
    EQUAL = 9  # from here on, guards
    UNEQUAL = 10
    LESS = 11
    AT_LEAST = 12


MEANINGS: dict[Opcode, Callable[[int, int], int]] = {
    Opcode.ADD: operator.add,
    Opcode.MULTIPLY: operator.mul,
    Opcode.FLOOR_DIVIDE: operator.floordiv,
    Opcode.MODULO: operator.mod,
    Opcode.MINIMUM: min,
    Opcode.MAXIMUM: max,
}


class Deferred:
    """The call `function(*arguments)`, put off until sizes are bound. Arguments may be nested in tuples."""

    __slots__ = ("arguments", "function", "tape")

    def __init__(self, tape: Tape, function: Callable[..., Any], *arguments: Any) -> None:
        self.tape, self.function, self.arguments = tape, function, arguments


def resolve(x: Any, value_of: Callable[[SymInt], int], results: dict[Deferred, Any]) -> Any:
    """`x` with each `SymInt` replaced by its value, and each `Deferred` by its result, which is kept in `results`."""
    if type(x) is SymInt:
        return value_of(x)
    if type(x) is tuple:
        return tuple([item if type(item) is int else resolve(item, value_of, results) for item in x])
    if type(x) is Deferred:
        if x not in results:
            results[x] = x.function(*resolve(x.arguments, value_of, results))
        return results[x]
    return x


class Tape:
    """The arithmetic on sizes and the guards of one plan."""

    def __init__(self) -> None:
        self.instructions: list[tuple[Opcode, int, int]] = []
        #: The first of some EXTERNAL registers, and the call whose integers fill them.
        self.externals: list[tuple[int, Deferred]] = []
        #: What operators have given before, their guards being recorded. Layers repeat each other's arithmetic.
        self.results: dict[Hashable, Any] = {}
        #: The registers that hold a symbol plus a constant, with those two.
        self.shifted: dict[int, tuple[int, int]] = {}
        self._values: list[int] = []  # of each register, for the shapes at hand
        self._registers: dict[tuple[Opcode, int, int], int] = {}
        self._shared: dict[Hashable, Any] | None = {}

    def input(self, index: int, axis: int, value: int) -> int:
        """A symbol for one size of one input. Its type is given as `int`, for which it stands in."""
        return self.product(1, (self._emit(Opcode.INPUT, index, axis, value),))

    def integers(self, call: Deferred) -> list[int]:
        """A symbol for each integer in the result of a call. That costs a Python call for each new shape."""

        def symbols() -> list[int]:
            values, first = np.ravel(resolve(call, hint, {})).tolist(), len(self.instructions)
            self.externals.append((first, call))
            return [self.product(1, (self._emit(Opcode.EXTERNAL, first, i, int(n)),)) for i, n in enumerate(values)]

        return self.shared(("integers", call), symbols)

    def defer(self, function: Callable[..., Any], *arguments: Any) -> Deferred:
        """Equal calls give one object, so they are made once for each shape. The arguments must be hashable."""
        return self.shared((function, key_of(arguments)), lambda: Deferred(self, function, *arguments))

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """The one object of this tape that has `key`."""
        shared = self._open()
        if key not in shared:
            shared[key] = make()
        return shared[key]

    def close(self) -> None:
        """End the recording. From now on it is an error to compute with its symbols, as no guard would be checked."""
        self._shared = None
        self._registers.clear()
        self.results.clear()
        self.shifted.clear()

    def _open(self) -> dict[Hashable, Any]:
        if self._shared is None:
            raise RuntimeError("a symbolic size was used after its plan was finished")
        return self._shared

    def product(self, factor: int, atoms: tuple[int, ...]) -> int:
        """`factor` times the registers in `atoms`, which are sorted."""
        if not factor or not atoms:
            return factor
        shared = self._open()
        if (symbol := shared.get((factor, atoms))) is None:
            value = math.prod([self._values[atom] for atom in atoms], start=factor)
            symbol = shared[factor, atoms] = SymInt(self, factor, atoms, value)
        return cast(int, symbol)

    def apply(self, opcode: Opcode, a: int, b: int) -> int:
        return self.product(1, (self.compute(opcode, self.register_of(a), self.register_of(b)),))

    def guard(self, opcode: Opcode, a: int, b: int) -> None:
        if _guarding.get():
            self._emit(opcode, self.register_of(a), self.register_of(b), 0)

    def register_of(self, n: int) -> int:
        return n.register if isinstance(n, SymInt) else self._emit(Opcode.CONSTANT, n, 0, n)

    def compute(self, opcode: Opcode, a: int, b: int) -> int:
        """The register that holds the result for two registers."""
        return self._emit(opcode, a, b, MEANINGS[opcode](self._values[a], self._values[b]))

    def _emit(self, opcode: Opcode, a: int, b: int, value: int) -> int:
        instruction = opcode, a, b
        if (register := self._registers.get(instruction)) is None:
            self._open()
            register = self._registers[instruction] = len(self.instructions)
            self.instructions.append(instruction)
            self._values.append(value)
        return register


def _terms(n: Any) -> tuple[int, tuple[int, ...]]:
    return (n.factor, n.atoms) if type(n) is SymInt else (n, ())


def _operator(exact: Callable[[Tape, Any, Any], Any], plain: Callable[[Any, Any], Any], swap: bool = False) -> Any:
    """A method that applies `exact` to two integers. With a float it pins the size, and applies `plain`."""

    def method(self: SymInt, other: Any) -> Any:
        key: Hashable
        if type(other) is int:
            key = method, self.key, other
        elif type(other) is SymInt:
            key = method, self.key, other.key
        elif isinstance(other, int | np.integer | np.bool_):
            return method(self, int(other))
        else:
            return inexact(self, other)
        tape = self.tape
        if (result := tape.results.get(key)) is None:
            result = exact(tape, other, self) if swap else exact(tape, self, other)
            if _guarding.get():
                tape.results[key] = result
        return result

    def inexact(self: SymInt, other: Any) -> Any:
        if not isinstance(other, float | np.floating | np.ndarray):
            return NotImplemented
        own = self.value if isinstance(other, float) and math.isinf(other) and plain in _ORDERINGS else int(self)
        return plain(other, own) if swap else plain(own, other)

    return method


def _add(tape: Tape, a: Any, b: Any) -> int:
    """Constants are gathered, so that a size which was padded and then cropped is the symbol that it was before."""
    if _terms(a)[1] == _terms(b)[1]:
        return _sum(tape, a, b)
    (a, a_shift), (b, b_shift) = _unshifted(tape, a), _unshifted(tape, b)
    return _sum(tape, _sum(tape, a, b), a_shift + b_shift)


def _unshifted(tape: Tape, n: Any) -> tuple[int, int]:
    """`n` as the sum of a symbol, or 0, and a constant."""
    if type(n) is not SymInt:
        return 0, n
    if len(n.atoms) > 1 or n.atoms[0] not in tape.shifted:
        return cast(int, n), 0
    symbol, shift = tape.shifted[n.atoms[0]]
    return symbol * n.factor, shift * n.factor


def _sum(tape: Tape, a: Any, b: Any) -> int:
    (p, a_atoms), (q, b_atoms) = _terms(a), _terms(b)
    if a_atoms == b_atoms or not p or not q:
        return tape.product(p + q, a_atoms if p else b_atoms)
    common = math.gcd(p, q)  # kept outside, so that the sum is still known to be a multiple of it
    a, b = tape.product(p // common, a_atoms), tape.product(q // common, b_atoms)
    register = tape.compute(Opcode.ADD, tape.register_of(a), tape.register_of(b))
    if not b_atoms:
        tape.shifted[register] = a, b
    return tape.product(common, (register,))


def _subtract(tape: Tape, a: Any, b: Any) -> int:
    return _add(tape, a, -b)


def _multiply(tape: Tape, a: Any, b: Any) -> int:
    (p, a_atoms), (q, b_atoms) = _terms(a), _terms(b)
    return tape.product(p * q, tuple(sorted(a_atoms + b_atoms)))


def _exact_quotient(tape: Tape, a: Any, b: Any) -> int | None:
    (p, a_atoms), (q, b_atoms) = _terms(a), _terms(b)
    if not b:
        raise ZeroDivisionError("a size is divided by zero")
    if p % q:
        return None
    if b_atoms and p:
        left = Counter(a_atoms)
        left.subtract(b_atoms)
        if min(left.values()) < 0:
            return None
        a_atoms = tuple(sorted(left.elements()))
    return tape.product(p // q, a_atoms)


def _floor_divide(tape: Tape, a: Any, b: Any) -> int:
    quotient = _exact_quotient(tape, a, b)
    return tape.apply(Opcode.FLOOR_DIVIDE, a, b) if quotient is None else quotient


def _modulo(tape: Tape, a: Any, b: Any) -> int:
    return tape.apply(Opcode.MODULO, a, b) if _exact_quotient(tape, a, b) is None else 0


def _divmod(tape: Tape, a: Any, b: Any) -> tuple[int, int]:
    return _floor_divide(tape, a, b), _modulo(tape, a, b)


def _true_divide(tape: Tape, a: Any, b: Any) -> float:
    return int(a) / int(b)


def _equal(tape: Tape, a: Any, b: Any) -> bool:
    answer = hint(a) == hint(b)
    if a is not b:
        tape.guard(Opcode.EQUAL if answer else Opcode.UNEQUAL, a, b)
    return answer


def _less(tape: Tape, a: Any, b: Any) -> bool:
    answer = hint(a) < hint(b)
    if a is not b:
        tape.guard(Opcode.LESS if answer else Opcode.AT_LEAST, a, b)
    return answer


def _at_least(tape: Tape, a: Any, b: Any) -> bool:
    return not _less(tape, a, b)


_ORDERINGS = (operator.eq, operator.lt, operator.ge)


class SymInt:
    """`factor` times the registers in `atoms`. Equal products are one object, so most comparisons need no guard.

    It is no subclass of `int`, whose value C code could read without a guard.
    """

    __slots__ = ("_register", "atoms", "factor", "key", "tape", "value")
    __array_ufunc__ = None  # `np.int32(2) * size` comes to `__rmul__`

    def __init__(self, tape: Tape, factor: int, atoms: tuple[int, ...], value: int) -> None:
        self.tape, self.factor, self.atoms, self.value = tape, factor, atoms, value
        self.key = object()  # stands for it in a dict, as its own hash would pin it
        self._register: int | None = None

    @property
    def register(self) -> int:
        """The register that holds it. Its instructions are recorded on first use."""
        if self._register is None:
            register, *others = self.atoms
            if self.factor != 1:
                others.append(self.tape.register_of(self.factor))
            for other in others:
                register = self.tape.compute(Opcode.MULTIPLY, register, other)
            self._register = register
        return self._register

    def __index__(self) -> int:
        self.tape.guard(Opcode.EQUAL, cast(int, self), self.value)
        return self.value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Without this, NumPy would make an array of objects."""
        return np.array(self.__index__(), dtype)

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __bool__(self) -> bool:
        return not self.__eq__(0)

    def __neg__(self) -> int:
        return self.tape.product(-self.factor, self.atoms)

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __repr__(self) -> str:
        """For messages, which are made for the shapes at hand."""
        return str(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    __add__, __radd__ = _operator(_add, operator.add), _operator(_add, operator.add)
    __sub__, __rsub__ = _operator(_subtract, operator.sub), _operator(_subtract, operator.sub, swap=True)
    __mul__, __rmul__ = _operator(_multiply, operator.mul), _operator(_multiply, operator.mul)
    __floordiv__ = _operator(_floor_divide, operator.floordiv)
    __rfloordiv__ = _operator(_floor_divide, operator.floordiv, swap=True)
    __mod__, __rmod__ = _operator(_modulo, operator.mod), _operator(_modulo, operator.mod, swap=True)
    __divmod__, __rdivmod__ = _operator(_divmod, divmod), _operator(_divmod, divmod, swap=True)
    __truediv__ = _operator(_true_divide, operator.truediv)
    __rtruediv__ = _operator(_true_divide, operator.truediv, swap=True)
    __eq__ = _operator(_equal, operator.eq)
    __lt__, __gt__ = _operator(_less, operator.lt), _operator(_less, operator.lt, swap=True)
    __ge__, __le__ = _operator(_at_least, operator.ge), _operator(_at_least, operator.ge, swap=True)


def key_of(x: Any) -> tuple[Any, ...]:
    """A key for `x` that does not pin the symbols in it."""
    if type(x) is SymInt:
        return SymInt, x.key
    return tuple(map(key_of, x)) if type(x) is tuple else (type(x), x)


def tape_of(sizes: Iterable[Any]) -> Tape | None:
    """The tape of the first symbol or deferred call among `sizes`, which may be nested in tuples."""
    for n in sizes:
        if type(n) is SymInt or type(n) is Deferred:
            return n.tape
        if type(n) is tuple and (tape := tape_of(n)):
            return tape
    return None


def hint(n: Any) -> int:
    """The value for the shapes at hand, with no guard. Use it only for a choice that is right at every size."""
    return n.value if type(n) is SymInt else n


@contextmanager
def unguarded() -> Iterator[None]:
    """Record no guards inside. It is for work that is thrown away, such as a trial that is only timed."""
    token = _guarding.set(False)
    try:
        yield
    finally:
        _guarding.reset(token)
