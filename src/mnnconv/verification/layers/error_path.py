"""Following an output's error back through the layers, to where it passes the limit and to what magnifies it."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence

from mnnconv.ir import Value
from mnnconv.system import quote
from mnnconv.verification.layers.findings import Amplifier, Cause, Divergence, LayerComparison

# Float32's own rounding: a smaller error is taken to be this.
_ROUNDING = 1e-7
_LEAST_GAIN = 10
_WORST_SHOWN = 3


class ErrorGraph:
    """The layers that have been compared, by the value that each computes, and what each reads."""

    def __init__(self) -> None:
        self.layers: dict[Value, LayerComparison] = {}
        self._reads: dict[Value, list[Value]] = {}

    def add(self, y: Value, layer: LayerComparison, reads: Iterable[Value]) -> None:
        self._reads[y] = [x for x in reads if x in self.layers]
        self.layers[y] = layer

    def value_of(self, layer: LayerComparison) -> Value:
        return next(y for y, other in self.layers.items() if other is layer)

    def upstream(self, outputs: Iterable[Value]) -> list[Value]:
        """`outputs` and the layers that they depend on, in order."""
        reached = set(outputs)
        for y in reversed(self.layers):
            if y in reached:
                reached.update(self._reads[y])
        return [y for y in self.layers if y in reached]

    def error(self, y: Value) -> float:
        """In the run."""
        return _or_infinite(self.layers[y].rel_l2)

    def path_to(self, y: Value) -> list[Value]:
        """From the inputs to `y`, through the input of each layer that is furthest off."""
        path = [y]
        while reads := self._reads[path[-1]]:
            path.append(max(reads, key=self.error))
        return path[::-1]


def accumulation(errors: ErrorGraph, outputs: Collection[Value], limit: float, cause: Cause) -> Divergence | None:
    """Where no layer is at fault: the first that passes the limit on the path to the worst output.

    A layer that is past the limit elsewhere does not count, as that error dies out or reaches no failed output.
    """
    worst = max((y for y in outputs if y in errors.layers), key=errors.error, default=None)
    if worst is None or errors.error(worst) <= limit:
        return None
    path = errors.path_to(worst)
    first = next(y for y in path if errors.error(y) > limit)
    amplifier = _amplifier(errors, path, first, limit)
    if amplifier:
        explanation = _magnified(amplifier, cause)
        if cause == "rounding" and (close := [y for y in path[: path.index(first)] if errors.layers[y].tensor]):
            explanation += (
                ". No two engines agree past such a layer, so judge the output by its use. For a check that can pass, "
                f"convert and verify with --outputName {quote(errors.layers[close[-1]].tensor)}"
            )
    else:  # a lossy layer adds to the error wherever it is, while later rounding adds nothing that matters
        explanation = _added_up(errors, worst if cause == "quantization" else first, cause)
    return Divergence(errors.layers[first], cause, f"no layer is at fault, but {explanation}", amplifier)


def _amplifier(errors: ErrorGraph, path: Sequence[Value], first: Value, limit: float) -> Amplifier | None:
    """A layer whose error in the run far exceeds its input's and its own: `first`, or else the one that does most."""
    received = dict(zip(path, [0.0, *map(errors.error, path)], strict=False))
    gains = {
        y: errors.error(y) / max(received[y], errors.layers[y].own_rel_l2 or 0, _ROUNDING)
        for y in path
        if math.isfinite(received[y]) and errors.error(y) * _LEAST_GAIN > limit
    }
    y = first if gains[first] >= _LEAST_GAIN else max(gains, key=gains.__getitem__)
    return Amplifier(errors.layers[y], received[y]) if gains[y] >= _LEAST_GAIN else None


def _magnified(amplifier: Amplifier, cause: Cause) -> str:
    layer = amplifier.layer
    result = "another shape, or NaN" if layer.rel_l2 is None else f"{layer.rel_l2:.1e}"
    return (
        f"{layer.node!r} ({layer.op}) amplifies {cause} errors: "
        f"it turns a relative L2 of {amplifier.input_rel_l2:.1e} in its input into {result}"
    )


def _added_up(errors: ErrorGraph, last: Value, cause: Cause) -> str:
    layers = [errors.layers[y] for y in errors.upstream([last])]
    worst = sorted(layers, key=lambda layer: -(layer.own_rel_l2 or 0))[:_WORST_SHOWN]
    named = ", ".join(f"{layer.node!r} ({layer.own_rel_l2 or 0:.1e})" for layer in worst)
    return f"{cause} errors add up; the largest are in {named}"


def _or_infinite(error: float | None) -> float:
    return math.inf if error is None else error
