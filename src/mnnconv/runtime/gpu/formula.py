"""Element-wise arithmetic as a tree over views, and its form in formula.cl."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mnnconv.ir import F32, I32, ops
from mnnconv.ir.symbolic import same
from mnnconv.runtime.gpu import sources
from mnnconv.runtime.planning.fusion import NO_CLIP
from mnnconv.runtime.planning.view import View, merge_axes

_SLOTS, _MAX_NUMBERS = "abcde", 8  # as in FORMULA_PARAMETERS
_MAX_STAGES = 12
_COPIES = ("keep", "float")
_ARITHMETIC = {"take", "add", "sub", "mul", "div", "lower", "higher", "sqdiff", "multiply_add", "prelu", "pow"}
# These turn the last bit of their operand into a whole step, so it must be rounded as the graph says.
_STEPWISE = {"floor", "ceil", "round", "sign"}


def is_activation(function: str) -> bool:
    """Whether `activate` in common.cl knows a function, so that a layer's kernel can apply it."""
    return function in sources.constants("images")


@dataclass(frozen=True)
class Formula:
    """function(clip(operation(*operands))), by the names in formula.cl. All its views have one shape.

    The operation "take" reads its first view at the positions that the integers of its second add to the usual ones.
    """

    operation: str
    operands: tuple[Formula | View, ...]
    clip: ops.Clip = NO_CLIP
    function: str = "identity"
    alpha: float = 0

    def stages(self) -> Iterator[Formula]:
        """Itself last."""
        for x in self.operands:
            if isinstance(x, Formula):
                yield from x.stages()
        yield self

    def views(self) -> Iterator[View]:
        for x in self.operands:
            yield from x.views() if isinstance(x, Formula) else [x]

    def mapped(self, change: Callable[[View], Formula | View]) -> Formula:
        """With each view replaced. Plain copies are left out."""
        operands = tuple(x.mapped(change) if isinstance(x, Formula) else change(x) for x in self.operands)
        operands = tuple(x.operands[0] if isinstance(x, Formula) and x.is_copy else x for x in operands)
        first = operands[0]
        return first if self.is_copy and isinstance(first, Formula) else replace(self, operands=operands)

    @property
    def is_copy(self) -> bool:
        return self.operation in _COPIES and self.clip == NO_CLIP and self.function == "identity"

    @property
    def is_single(self) -> bool:
        """Whether `map` in elementwise.cl can compute it."""
        return self.operation != "take" and all(isinstance(x, View) for x in self.operands)

    @property
    def is_rare(self) -> bool:
        numbers = sources.constants("elementwise")
        operations = (numbers.get(stage.operation, 0) >= numbers["mod"] for stage in self.stages())
        return any(operations) or any(numbers[stage.function] >= numbers["expm1"] for stage in self.stages())

    def joins_others(self, y: View) -> bool:
        """Whether this one stage, with its result in `y`, may be part of a longer formula."""
        views = [y, *self.views()][: 2 if self.operation == "take" else None]
        known = self.operation in _COPIES or self.operation in _ARITHMETIC
        return known and self.function not in _STEPWISE and all(x.dtype.kind == "f" for x in views)

    @property
    def fits(self) -> bool:
        """Whether a kernel has the parameters for it."""
        stages, text = list(self.stages()), _Text(self)
        takes = sum(stage.operation == "take" for stage in stages)
        room = len(text.tensors) + takes <= len(_SLOTS) and len(text.numbers) <= _MAX_NUMBERS
        return room and takes <= 1 and len(stages) <= _MAX_STAGES

    @property
    def names(self) -> list[str]:
        """For a profile."""
        parts = [self.operation, "clip" if self.clip != NO_CLIP else "identity", self.function]
        return [name for name in parts if name not in (*_COPIES, "identity")] or ["copy"]


class Source(NamedTuple):
    """What a launch needs to compute a formula, and the number of turns of its loops."""

    defines: list[str]
    arguments: dict[str, Any]
    turns: int
    lanes: int


def source(formula: Formula, y: View, order: Sequence[int], lanes: int = 4) -> Source:
    """The loops go through the axes in `order`. Each turn computes `lanes` elements if all views allow it, or else one.

    The arguments include `y_strides`.
    """
    text = _Text(formula)
    views = dict(zip(_SLOTS, text.tensors, strict=False)) | ({"e": text.table} if text.table else {})
    strides = ([x.strides[axis] for axis in order] for x in (y, *views.values()))
    loops = merge_axes([y.shape[axis] for axis in order], *strides) or [[1] * (len(views) + 2)]
    steps = {name: [loop[i] for loop in loops] for i, name in enumerate(("y", *views), 1)}
    sizes = [loop[0] for loop in loops]
    if lanes > 1 and not _in_vec4s(sizes[0], {"y": y, **views}, steps, text.table):
        lanes = 1
    defines = [f"FORMULA={text.expression}"]
    for name in ("y", *_SLOTS):
        x = y if name == "y" else views.get(name)
        size = 0 if x is None or x is text.table else x.itemsize * (lanes if lanes > 1 and steps[name][0] else 1)
        defines.append(f"{name.upper()}_BYTES={size}")
    defines += [name for name, wanted in {"TAKE": text.table, "RARE": formula.is_rare}.items() if wanted]
    arguments = {f"{name}_strides": [first * lanes, *others] for name, (first, *others) in steps.items()}
    arguments |= {"formula_sizes": [sizes[0] // lanes, *sizes[1:]][:-1], "numbers": text.numbers}
    return Source(defines, views | arguments, y.size // lanes, lanes)


def _in_vec4s(length: int, views: dict[str, View], steps: dict[str, list[int]], table: View | None) -> bool:
    """Whether each view has whole vec4s along the innermost loop, or stays where it is. `y` must have them."""
    for name, x in views.items():
        first, *others = steps[name]
        if x is table:
            if not same(first, 0) or x.buffer.array is None or (x.buffer.array % 4).any():
                return False
        elif (name == "y" or not same(first, 0)) and not _whole_vec4s(first, x.offset, length, *others):
            return False
    return True


def _whole_vec4s(step: int, *positions: int) -> bool:
    return same(step, 1) and all(same(position % 4, 0) for position in positions)


class _Text:
    """A formula as an expression in C. A tensor that is taken from comes first, and small constants are numbers."""

    def __init__(self, formula: Formula) -> None:
        self.tensors: list[View] = []
        self.numbers: list[int] = []
        self.table: View | None = None
        for stage in formula.stages():
            if stage.operation == "take":
                x, self.table = stage.views()
                self.tensors = [x]
        self.expression = self._of(formula)

    def _of(self, x: Formula | View) -> str:
        if isinstance(x, View):
            return self._tensor(x)
        if x.operation == "take":
            text = "va"
        elif x.operation in _COPIES:
            text = self._of(x.operands[0])
        else:
            operands = [*map(self._of, x.operands), "(float4)0.0f"][:3]
            text = f"operated({x.operation.upper()}, {', '.join(operands)})"
        if x.clip != NO_CLIP:
            text = f"clipped({text}, {self._number(x.clip.low)}, {self._number(x.clip.high)})"
        if x.function == "identity":
            return text
        if not is_activation(x.function):
            return f"applied({x.function.upper()}, {text})"
        return f"activate({text}, {x.function.upper()}, {self._number(x.alpha) if x.alpha else '0.0f'})"

    def _tensor(self, x: View) -> str:
        if x.buffer.array is not None and x.buffer.array.size == 1:
            return f"(float4){self._number(x.buffer.array.item())}"
        first = 1 if self.table else 0
        if x not in self.tensors[first:]:
            self.tensors.append(x)
        return "v" + chr(ord("a") + self.tensors.index(x, first))

    def _number(self, number: float) -> str:
        with np.errstate(over="ignore"):
            bits = np.array(number, F32).view(I32).item()
        if bits not in self.numbers:
            self.numbers.append(bits)
        return f"as_float(numbers.s{self.numbers.index(bits)})"
