"""A scale, a shift and an activation ahead of a product, which applies them as it reads its rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mnnconv.ir import F32
from mnnconv.ir.symbolic import same
from mnnconv.runtime.gpu import vec4
from mnnconv.runtime.gpu.formula import Formula, is_activation
from mnnconv.runtime.gpu.script import Script
from mnnconv.runtime.planning.layout import scalar
from mnnconv.runtime.planning.view import View

# Which of the scale and the shift are an operation's further operands.
_OPERANDS = {"float": (), "mul": (0,), "add": (1,), "multiply_add": (0, 1)}
_NEUTRAL = (1, 0)


@dataclass(frozen=True)
class Prologue:
    """`formula` computes what the product would have read from `source`. Its further operands are constant vectors."""

    formula: Formula
    source: View

    @staticmethod
    def of(script: Script, x: View) -> Prologue | None:
        """If `x`, whose channels are last, has yet to be computed in this way from rows that a product can read."""
        formula, view = script.formula_of(x) or (None, x)
        if not formula or view.rank != x.rank or not formula.is_single or formula.operation not in _OPERANDS:
            return None
        source, *vectors = formula.views()
        per_channel = all(vector.buffer.origin and _along_channels(vector) for vector in vectors)
        readable = source.pitch and vec4.aligned(source) and source.dtype == script.context.float_dtype
        if not (per_channel and readable and is_activation(formula.function)) or formula.is_copy:
            return None
        return Prologue(formula, source)

    def arguments(self, script: Script) -> dict[str, Any]:
        """The `PROLOGUE_PARAMETERS`."""
        formula, channels = self.formula, self.source.shape[-1]
        vectors = [vector.transpose([vector.rank - 1]) for vector in list(formula.views())[1:]]
        given = dict(zip(_OPERANDS[formula.operation], vectors, strict=True))
        table = vec4.empty((2, channels), F32)

        def fill(target: Script) -> None:
            for row, neutral in enumerate(_NEUTRAL):
                target.copy(given.get(row) or scalar(neutral), table.section(0, row, 1))

        if vectors:
            script.prepare(vectors, f"ahead {formula.operation}", table, fill)
        else:
            table = View.of(np.repeat(np.array(_NEUTRAL, F32), vec4.padded(channels)))
        settings = {"low": formula.clip.low, "high": formula.clip.high, "function": formula.function}
        return {"ahead": table, "ahead_alpha": formula.alpha} | {f"ahead_{k}": v for k, v in settings.items()}


def _along_channels(vector: View) -> bool:
    return all(
        same(size, 1) or same(stride, 0) for size, stride in zip(vector.shape[:-1], vector.strides, strict=False)
    )


def with_prologue(
    script: Script,
    x: View,
    problem: str,
    emit: Callable[[Script, View, dict[str, Any]], str],
    contested: bool = False,
) -> str:
    """Emit a product over `x`, with a prologue where that pays. `emit` gets its rows and its `PROLOGUE_PARAMETERS`.

    Each work-group along the columns repeats the prologue. So it is timed against a launch of its own if it has a
    function to compute, or if it is `contested` by a method that cannot have one.
    """
    prologue, names = Prologue.of(script, x), {}
    if not prologue:
        return emit(script, x, {})

    def emit_way(target: Script, way: str) -> None:
        if way == "within":
            target.take_over(x, stores=False)
            names[way] = emit(target, prologue.source, prologue.arguments(target))
            return
        if target is not script:  # a trial knows nothing of what is waiting
            target.evaluate(prologue.formula, x)
        names[way] = emit(target, x, {})

    ways = ["within", "apart"] if contested or prologue.formula.function != "identity" else ["within"]
    return names[script.choose(f"prologue {x.shape} {problem}", ways, emit_way)]
