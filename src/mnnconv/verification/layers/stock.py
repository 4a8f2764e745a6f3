"""The first layer that stock MNN gets wrong. Its inner tensors are held to those of our runtime, on the same file."""

from __future__ import annotations

import bisect
import logging
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mnnconv import schema
from mnnconv.ir import F32, I8, Graph, Type, Value, ancestors, op_name, specialize
from mnnconv.metrics.moments import APPROXIMATION
from mnnconv.metrics.parts import tail_partitions
from mnnconv.runtime import backends
from mnnconv.runtime.branches import main_node
from mnnconv.runtime.feeds import arrange
from mnnconv.stock.client import Api, Stock, StockError
from mnnconv.verification.float16.arithmetic import LARGEST
from mnnconv.verification.layers.batches import BatchedRun, frontier, kept
from mnnconv.verification.layers.distance import Distance
from mnnconv.verification.layers.error_path import ErrorGraph, accumulation
from mnnconv.verification.layers.findings import Divergence, LayerComparison, Layers, status_of
from mnnconv.verification.layers.pieces import Piece
from mnnconv.verification.layers.walk import quantized, within_a_step

log = logging.getLogger(__name__)

Tensors = Mapping[Value, np.ndarray]

# Of the limit: a layer that is further off than this is shown as inexact.
_INEXACT = 0.1


@dataclass(frozen=True)
class FailedRun:
    """A run of stock, and the names of the `outputs` that it got wrong or did not give."""

    stock: Stock
    api: Api
    path: Path
    feeds: Mapping[str, np.ndarray]
    outputs: Collection[str]
    limit: float


def compare(run: FailedRun, graph: Graph) -> Layers:
    """Stock merges ops whose results nobody asks for, so a fault may go away when it is asked for them all."""
    search = _Search(run, graph)
    log.info("Comparing %d layers in stock MNN", len(search.values))
    try:
        errors = search.compare_all()
    except StockError:
        return Layers((), search.bisect(trusted=()))
    # An inner tensor may differ without harm, as the order of ties does. That says nothing about a merge.
    right = {y for y in errors.layers if errors.error(y) <= run.limit}
    return Layers(tuple(errors.layers.values()), search.explain(errors) or search.bisect(trusted=right))


class _Search:
    """`values` are the tensors that the failed outputs depend on, and that stock can be asked for by name."""

    def __init__(self, run: FailedRun, graph: Graph) -> None:
        self._run = run
        self._arrays = arrange(graph.inputs, run.feeds)
        self._graph = specialize(graph, [Type.of(array) for array in self._arrays])
        self._partitions = tail_partitions(self._graph)
        outputs = {y: name for name, y in self._graph.outputs.items() if name in run.outputs}
        in_file = set(schema.load(run.path, weights=False).tensorName)
        computed = [y for node in ancestors(list(outputs)) for y in node.outputs if not y.fixed]
        # Stock gives the integers of an old int8 file as real numbers, by a scale that the file does not have.
        inner = [y for y in computed if y.dtype != I8 and y.name not in outputs.values()]
        by_name = {y.name: y for y in inner if y.name in in_file}
        self._names = {y: name for name, y in by_name.items()} | outputs
        self.values = [y for y in computed if y in self._names]
        self._outputs = [y for y in self.values if y in outputs]
        self._largest: dict[Value, float] = {}  # of what each faulty layer should give
        self._lossy = False

    def compare_all(self) -> ErrorGraph:
        """A layer's own error is between stock's result and ours, both from stock's tensors."""
        ours, errors = self._our_run(), ErrorGraph()
        theirs = dict(ours.held)
        batches = ours.batches(self.values)
        for number, batch in enumerate(batches):
            ours.compute(batch)
            theirs |= self._fetch(batch, ours.held)
            for y in batch:
                piece = Piece.ending_at(y, theirs)
                errors.add(y, self._compare(piece, theirs, ours), piece.reads)
            ours.release(y for later in batches[number + 1 :] for y in later)
            theirs = kept(theirs, ours.held)
        return errors

    def explain(self, errors: ErrorGraph) -> Divergence | None:
        """The first fault whose error stays past the limit up to the worst output; else how the errors add up."""
        if not self._outputs:
            return None
        culprit = None
        for y in reversed(errors.path_to(max(self._outputs, key=errors.error))):
            if errors.error(y) <= self._run.limit:
                break
            if errors.layers[y].status == "fault":
                culprit = y
        if culprit is None:
            return accumulation(errors, self._outputs, self._run.limit, "quantization" if self._lossy else "rounding")
        return Divergence(errors.layers[culprit], "stock", self._fault(errors.layers[culprit], self._largest[culprit]))

    def bisect(self, trusted: Container[Value]) -> Divergence | None:
        """The first layer after which stock crashes, or gets one of `trusted` wrong.

        Stock is asked only for the tensors that later layers read, so it merges the ops before them as usual.
        """
        log.info("Looking for the layer with fewer tensors at a time")
        failures: dict[int, str] = {}

        def fails(position: int) -> bool:
            failures[position] = self._failure_up_to(position, trusted)
            return bool(failures[position])

        position = bisect.bisect_left(range(len(self.values)), True, key=fails)
        if position == len(self.values):
            return None
        y = self.values[position]
        layer = self._layer(Piece.ending_at(y, self._names), y.shape, Distance(), Distance(), fault=True)
        return Divergence(layer, "stock", failures[position])

    def _failure_up_to(self, position: int, trusted: Container[Value]) -> str:
        done, remaining = self.values[: position + 1], self.values[position + 1 :]
        live = frontier([*remaining, *self._outputs], set(done))
        wanted = [y for y in done if y in live]
        ours = self._our_run()
        ours.compute(wanted)
        try:
            theirs = self._fetch(wanted, ours.held)
        except StockError as error:
            return f"it can run the layers before this one, and with this one {error}"
        if all(self._distance(y, theirs[y], ours.held[y]).rel_l2 <= self._run.limit for y in wanted if y in trusted):
            return ""
        return "stock computes it rightly alone, and wrongly when it merges it with the ops before it"

    def _our_run(self) -> BatchedRun:
        return BatchedRun(self._graph, self._arrays, backends.create())

    def _fetch(self, values: Sequence[Value], ours: Tensors) -> dict[Value, np.ndarray]:
        run = self._run
        arrays = run.stock.run(run.path, run.feeds, api=run.api, outputs=[self._names[y] for y in values])
        return {y: _like(arrays[self._names[y]], ours[y]) for y in values}

    def _compare(self, piece: Piece, theirs: Tensors, ours: BatchedRun) -> LayerComparison:
        y = piece.result
        right = piece.run(theirs, ours.backends)
        own = self._distance(y, theirs[y], right)
        fault = own.rel_l2 > self._run.limit and own.max_error > APPROXIMATION and not within_a_step(piece, own)
        if fault:
            self._largest[y] = float(np.abs(ours.held[y]).max(initial=0, where=np.isfinite(ours.held[y])))
        self._lossy = self._lossy or quantized(piece)
        return self._layer(piece, ours.held[y].shape, own, self._distance(y, theirs[y], ours.held[y]), fault)

    def _distance(self, y: Value, stock: np.ndarray, right: np.ndarray | None) -> Distance:
        if right is not None and right.shape == stock.shape and y.dtype == F32 and self._is_float16:
            still_masks = (right < -LARGEST) & (stock < -0.9 * LARGEST) & (y not in self._outputs)
            right = np.where(still_masks, stock, right)
        return Distance.between(stock, right, self._partitions.get(y))

    def _layer(
        self, piece: Piece, shape: tuple[int | None, ...], own: Distance, in_the_run: Distance, fault: bool
    ) -> LayerComparison:
        main, limit = main_node(piece.nodes), self._run.limit
        return LayerComparison(
            node=main.name,
            op=op_name(main),
            source_nodes=(),
            file_ops=piece.names,
            tensor=self._names[piece.result],
            shape=shape,
            rel_l2=in_the_run.figure,
            own_rel_l2=own.figure,
            status=status_of(fault, own.rel_l2 > _INEXACT * limit, in_the_run.rel_l2 > limit),
            part=own.part,
        )

    def _fault(self, layer: LayerComparison, largest: float) -> str:
        if self._is_float16 and largest > LARGEST:
            return f"it should give {largest:.3g}, and float16 ends at {LARGEST:g}"
        error = layer.own_rel_l2
        result = "has another shape, or NaN" if error is None else f"is off by a relative L2 of {error:.1e}"
        advice = "; --simulate-float16 tells whether float16 itself is the cause" if self._is_float16 else ""
        return f"from the same inputs as mnnconv's runtime, stock's result {result}{advice}"

    @property
    def _is_float16(self) -> bool:
        return self._run.stock.settings.precision == "low"


def _like(array: np.ndarray, ours: np.ndarray) -> np.ndarray:
    """Stock holds bool and int64 as int32, and may add axes of size 1 to an inner tensor."""
    if array.squeeze().shape == ours.squeeze().shape:
        array = array.reshape(ours.shape)
    return array.astype(ours.dtype, copy=False)
