"""What in a model's design suits a phone's GPU badly, and which of its values would not survive float16."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mnnconv.errors import UsageError
from mnnconv.inspection.placement import Placement
from mnnconv.ir import F32, Const, Graph, Node, ShapeError, ops
from mnnconv.runtime.backend import Timing
from mnnconv.runtime.host import HostProgram
from mnnconv.schema.packing import MAX_HALF

_PACK = 4
_WASTED_SHARE = 0.1
_LARGE_KERNEL = 25
_MANY_COPIES, _COPIES_SHARE = 10, 0.3
_FLOAT16_BY_DEFAULT = "GPUs and recent Arm cores compute in float16 unless the app asks for high precision"


@dataclass(frozen=True)
class Advice:
    topic: str
    text: str
    #: The layers concerned, in the order in which they run.
    layers: tuple[str, ...] = ()


def design(graph: Graph, placement: Placement) -> Iterator[Advice]:
    """Convolutions of the input image are left out: their channels cannot be chosen, and they cost little."""
    convolutions = [node for node in graph.all_nodes() if isinstance(node.op, ops.Conv | ops.ConvTranspose)]
    inner = [node for node in convolutions if node.inputs[0].shape[1] not in (1, 3)]
    if padded := [node.name for node in inner if _wastes_lanes(node)]:
        text = "Channels are stored in fours, so over a tenth of these convolutions' work is padding."
        yield Advice("channels", f"{text} Widths that are multiples of 4 cost no more.", tuple(padded))
    if large := [node.name for node in inner if math.prod(node.inputs[1].type.sizes[2:]) > _LARGE_KERNEL]:
        text = "These kernels are larger than 5x5. A stack of 3x3 ones sees as far with less work."
        yield Advice("large kernels", text, tuple(large))
    if placement.copies >= max(_MANY_COPIES, _COPIES_SHARE * placement.ops):
        yield Advice(
            "layout ops",
            f"{placement.copies} of {placement.ops} ops only move data: they reshape, transpose, slice or join. "
            "Stock merges neighbouring ones, and each of the rest is a pass over the device's memory.",
        )


def _wastes_lanes(node: Node) -> bool:
    inputs, outputs = (x.shape[1] or _PACK for x in (node.inputs[0], node.output))
    depthwise = getattr(node.op, "groups", 1) == inputs
    filled = [n / (math.ceil(n / _PACK) * _PACK) for n in ([outputs] if depthwise else [inputs, outputs])]
    return math.prod(filled) < 1 - _WASTED_SHARE


def large_constants(graph: Graph) -> Iterator[Advice]:
    found = _overflowing({
        node: max((_peak(x.array) for x in node.inputs if isinstance(x, Const)), default=0)
        for node in graph.all_nodes()
    })  # fmt: skip
    if found:
        text = f"These layers have constants as large as {max(found.values()):.3g}, and float16 ends at {MAX_HALF:.0f}."
        yield Advice("float16 constants", f"{text} {_FLOAT16_BY_DEFAULT}.", tuple(node.name for node in found))


def large_results(peaks: Mapping[Node, float]) -> Iterator[Advice]:
    if found := _overflowing(peaks):
        text = f"On this data, these layers reach {max(found.values()):.3g}, and float16 ends at {MAX_HALF:.0f}."
        yield Advice("float16 overflow", f"{text} {_FLOAT16_BY_DEFAULT}.", tuple(node.name for node in found))


def _overflowing(peaks: Mapping[Node, float]) -> dict[Node, float]:
    return {node: peak for node, peak in peaks.items() if peak > MAX_HALF}


def measure_peaks(graph: Graph, inputs: Mapping[str, np.ndarray]) -> dict[Node, float]:
    """The largest magnitude among each node's results, in subgraphs too. Nothing is fused, so none is hidden."""
    peaks: dict[Node, float] = {}

    class PeakRecorder(HostProgram):
        def _step(self, node: Node, arrays: list[np.ndarray], timings: list[Timing] | None) -> Sequence[np.ndarray]:
            results = super()._step(node, arrays, timings)
            peaks[node] = max([peaks.get(node, 0), *map(_peak, results)])
            return results

    @functools.cache
    def program(part: Graph) -> HostProgram:
        return PeakRecorder(part, lambda subgraph, arguments, _: program(subgraph).run(arguments))

    try:
        program(graph).run([inputs[x.name] for x in graph.inputs])
    except ShapeError as error:
        raise UsageError(f"the model cannot run on these inputs: {error}") from None
    return peaks


def _peak(array: np.ndarray) -> float:
    """The largest finite magnitude. An infinity, as in a mask, is the same in float16."""
    if array.dtype != F32 or not array.size:
        return 0.0
    peak = max(float(array.max()), -float(array.min()))
    return peak if math.isfinite(peak) else _peak(array[np.isfinite(array)])
