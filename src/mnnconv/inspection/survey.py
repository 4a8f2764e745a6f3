"""Everything that `inspect` reports about a file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mnnconv import schema
from mnnconv.files import stored_size
from mnnconv.inspection import advice
from mnnconv.inspection.advice import Advice
from mnnconv.inspection.backends import TARGETS
from mnnconv.inspection.files import Storage, storage
from mnnconv.inspection.listing import LayerSummary, at_shapes, is_sized, layers, peak_bytes
from mnnconv.inspection.placement import Placement, place
from mnnconv.inspection.snippet import snippet
from mnnconv.ir import Graph

_IGNORES_INT8 = (
    "This backend ignores the int8 scales and computes in float, so int8 only makes the file smaller. "
    "Activations are not rounded, and saturate only where the file has a clip, "
    "so the results differ a little from the CPU's."
)


@dataclass(frozen=True)
class Totals:
    count: int
    parameters: int
    flops: int | None

    @staticmethod
    def of(listed: Sequence[LayerSummary]) -> Totals:
        flops = [layer.flops for layer in listed]
        total = None if None in flops else sum(filter(None, flops))
        return Totals(len(listed), sum(layer.parameters for layer in listed), total)


@dataclass(frozen=True)
class Survey:
    path: Path
    model: schema.Model
    #: The model's graph at the shapes that are known.
    graph: Graph
    size: int
    #: Whether `layers` are counted for one sample, because the batch is the only size that is open.
    one_sample: bool
    #: With the inputs and the outputs.
    layers: Sequence[LayerSummary]
    storage: Storage
    #: One for each mode of the target's backend.
    placements: Sequence[Placement]
    advice: Sequence[Advice]
    #: With data, the largest magnitude among the results of the layers of each name.
    peaks: Mapping[str, float] | None
    snippet: str | None

    @property
    def ops(self) -> list[LayerSummary]:
        return [layer for layer in self.layers if not layer.is_end]

    @property
    def totals(self) -> Totals:
        return Totals.of(self.ops)

    @property
    def activation_bytes(self) -> int | None:
        return None if any(layer.bytes is None for layer in self.layers) else peak_bytes(self.layers)

    @property
    def least_costs(self) -> tuple[int, int] | None:
        """The FLOPs and the activation bytes of the layers whose shapes are known, if those of the inputs are."""
        if not is_sized(self.layers):
            return None
        return sum(layer.flops or 0 for layer in self.layers), peak_bytes(self.layers)

    @property
    def op_types(self) -> dict[str, Totals]:
        """The commonest first."""
        kinds: dict[str, list[LayerSummary]] = {}
        for layer in self.ops:
            kinds.setdefault(layer.op, []).append(layer)
        return {op: Totals.of(members) for op, members in sorted(kinds.items(), key=lambda kind: -len(kind[1]))}


def survey(
    path: Path,
    model: schema.Model,
    graph: Graph,
    target: str | None,
    inputs: Mapping[str, np.ndarray] | None,
    *,
    measure: bool,
) -> Survey:
    """The snippet takes its shapes from `inputs`. With `measure` they are real data, and the model is run on them."""
    net = schema.load(path, weights=False)
    stored = storage(net)
    placements = place(path, graph.inputs, TARGETS[target]) if target else []
    advised = [*advice.design(graph, placements[0])] if placements else []
    integer_ops = any(op.type.endswith("ConvInt8") for op in net.oplists)  # of old files; they go to the CPU
    if stored.int8_tensors and not integer_ops and target not in (None, "nnapi", "qnn"):
        advised.append(Advice("int8", _IGNORES_INT8))
    if target or measure:
        advised += advice.large_constants(graph)
    measured = advice.measure_peaks(graph, inputs) if measure and inputs is not None else {}
    advised += advice.large_results(measured)
    one_sample = inputs is not None and _only_batch_is_open(graph)
    listed = layers(at_shapes(graph, {name: x.shape for name, x in inputs.items()}) if inputs and one_sample else graph)
    return Survey(
        path,
        model,
        graph,
        size=stored_size(path),
        one_sample=one_sample,
        layers=listed,
        storage=stored,
        placements=placements,
        advice=advised,
        peaks={node.name: measured[node] for node in sorted(measured, key=measured.__getitem__)} or None,
        snippet=None if inputs is None else snippet(path, model, inputs),
    )


def _only_batch_is_open(graph: Graph) -> bool:
    dynamic = [x.shape for x in graph.inputs if not x.type.static]
    return bool(dynamic) and all(len(shape) > 1 and None not in shape[1:] for shape in dynamic)
