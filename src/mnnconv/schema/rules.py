"""What the functions in `ops/` work with.

A lowering takes an IR op and its inputs, and returns values that compute the same: from `Native` ops, which are the
file's own, and from simpler IR ops, which are lowered in turn. A raising takes an op of a file and returns IR values.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from mnnconv.errors import UnsupportedError
from mnnconv.ir import Const, Graph, Op, Operand, ShapeError, Type, Value
from mnnconv.schema import tables as t
from mnnconv.schema.integers import Ranges
from mnnconv.schema.releases import Release
from mnnconv.schema.selections import Selections

T = TypeVar("T")
P = TypeVar("P", bound=t.Table)
F = TypeVar("F", bound=Callable[..., Any])

#: The tag that an input must have, or a choice of tags, on which the inputs of one op that have it then agree.
Layout = Literal["NCHW", "NHWC", "NC4HW4", "any", "unpacked", "first"]
CHOICES = {"any": {"NCHW", "NHWC", "NC4HW4"}, "unpacked": {"NCHW", "NHWC"}, "first": {"NCHW", "NC4HW4"}}
PACKED: tuple[Layout] = ("NC4HW4",)
ANY: tuple[Layout] = ("any",)


@dataclass(frozen=True)
class Native(Op):
    """An op of the file. `layouts` is for its first inputs, and the others are NCHW.

    The outputs have the tag `gives`, or else that of the first input of the highest rank among those in `layouts`.
    """

    type: str
    table: t.Table | None
    results: tuple[Type, ...]
    layouts: tuple[Layout, ...] = ()
    gives: Layout | None = None

    data = slice(0, 0)
    folds = False

    @property
    def draws(self) -> bool:
        return isinstance(self.table, t.RandomUniform)

    def infer(self, *inputs: Value) -> tuple[Type, ...]:
        return self.results


@dataclass(frozen=True)
class Target:
    """The outputs that a lowering must compute. Calling it makes a native op with outputs of their types."""

    types: tuple[Type, ...]
    uses: Counter[Value]
    weight_copies: int
    ranges: Ranges
    selections: Selections
    #: Whether the result is an int64 that may not fit in int32, so that the file must mark it.
    may_overflow: bool
    #: Add a subgraph to the file.
    subgraph: Callable[[Graph], t.SubGraphProto]
    #: The oldest release of MNN that is to run the file.
    release: Release
    #: Whether weights that are mostly zeros get stock's sparse form.
    sparse: bool

    @property
    def type(self) -> Type:
        return self.types[0]

    def sole(self, x: Value) -> bool:
        """Whether a value has one reader, so that the op which makes it can be merged into that reader."""
        return self.uses[x] <= 1

    def embeds(self, weights: Value, bias: Value) -> bool:
        """Whether weights go in their op's table, which means a copy for each op that shares them."""
        return weights.fixed and bias.fixed and self.uses[weights] <= self.weight_copies

    def __call__(self, kind: str, table: t.Table | None, *inputs: Operand, layouts: tuple[Layout, ...] = ()) -> Value:
        return Native(kind, table, self.types[:1], layouts)(*inputs)

    def all(
        self, kind: str, table: t.Table | None, *inputs: Operand, layouts: tuple[Layout, ...] = ()
    ) -> tuple[Value, ...]:
        return Native(kind, table, self.types, layouts).apply(*inputs)


class Tagged(NamedTuple):
    """A tensor of a file being read. The value has the dims as the file lists them, whatever the tag."""

    value: Value
    tag: str


@dataclass
class Site:
    """An op being raised. `tags` are its inputs' layouts. The outputs take the first, unless `gives` is set."""

    op: t.Op
    tags: Sequence[str]
    subgraphs: Mapping[str, t.SubGraphProto]
    #: Raise a subgraph, given its inputs by name; its outputs come back by name.
    call: Callable[[t.SubGraphProto, Mapping[str, Tagged]], dict[str, Tagged]]
    #: The indexes of the graph's tensors that something reads.
    used: Container[int]
    gives: str | Sequence[str] | None = None

    def table(self, cls: type[P]) -> P:
        """The op's parameters, or their defaults if it has none."""
        main = self.op.main
        if main is not None and not isinstance(main, cls):
            raise ShapeError(f"it has a table {type(main).__name__}, not {cls.__name__}")
        return main or cls()

    def channels_first(self, x: Value, compute: Callable[[Value], Value]) -> Value:
        """`compute` of the first input as an N,C,H,W image, for ops that read the tag to find the channels."""
        if self.tags[0] == "NHWC" and x.rank == 4:
            return transposed(compute(transposed(x, (0, 3, 1, 2))), (0, 2, 3, 1))
        return compute(x)


@dataclass
class Rules:
    lowerings: dict[type[Op], Callable[..., Any]] = field(default_factory=dict)
    raisings: dict[str, Callable[..., Any]] = field(default_factory=dict)

    def lowers(self, *classes: type[Op]) -> Callable[[F], F]:
        """Registers a lowering, which is a function of (op, `Target`, *inputs)."""
        return lambda function: self._add(self.lowerings, classes, function)

    def raises(self, *kinds: str) -> Callable[[F], F]:
        """Registers a raising, a function of (`Site`, *inputs). Its integers and bools are int32, as in stock."""
        return lambda function: self._add(self.raisings, kinds, function)

    def __or__(self, other: Rules) -> Rules:
        return Rules(self.lowerings | other.lowerings, self.raisings | other.raisings)

    @staticmethod
    def _add(known: dict[T, Callable[..., Any]], keys: Sequence[T], function: F) -> F:
        known.update(dict.fromkeys(keys, function))
        return function


def choose(options: Mapping[Any, T], key: object, what: str) -> T:
    if key not in options:
        raise UnsupportedError(f"{what} {key}")
    return options[key]


def flipped(options: Mapping[Any, Any]) -> dict[Any, Any]:
    return {value: key for key, value in options.items()}


def integers(x: Value, what: str) -> tuple[int, ...]:
    """The elements of a small input that the IR needs ahead of a run."""
    if x.dtype.kind not in "iu" or (x.type.size or 0) > 1024:
        raise ShapeError(f"{what} cannot be {x.type}")
    if None in x.items:
        raise UnsupportedError(f"{what} known only at run time")
    return x.items


def is_number(x: Value, number: float) -> bool:
    return isinstance(x, Const) and x.array.size == 1 and x.array.item() == number


def transposed(x: Value, perm: Sequence[int]) -> Value:
    """`x.transpose(perm)`, merged with a transpose that made `x`."""
    y = x.transpose(perm)
    first, second = getattr(x.op, "perm", None), getattr(y.op, "perm", None)
    return x.inputs[0].transpose([first[axis] for axis in second]) if first and second and y is not x else y
