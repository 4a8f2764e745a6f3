"""Follows each layer's channels to the layers that read them, and finds the units that can only go together.

A channel is followed through ops that keep it apart from the others. Ops that combine channels tie them into one unit:
the two sides of a sum, a group of a convolution or a norm, or the columns of an attention head. A channel that meets
any other op, or an output, is frozen with its whole unit. So removing a unit equals zeroing the weights that read it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from mnnconv.ir import Const, Graph, Node, Value, ops, sizes

LAYERS = (ops.Conv, ops.ConvTranspose, ops.Dense)


@dataclass(frozen=True)
class Track:
    """The channels of a tensor lie along `axis`. A slot stands for one channel's numbers, wherever they are moved."""

    axis: int
    slots: np.ndarray


def channel_axis(layer: Node) -> int:
    return layer.output.rank - 1 if isinstance(layer.op, ops.Dense) else 1


def weight_axes(layer: Node) -> tuple[int, int]:
    """The axes of a layer's weights that count its outputs and its inputs."""
    return (1, 0) if isinstance(layer.op, ops.ConvTranspose) else (0, 1)


def is_grouped(layer: Node) -> bool:
    return getattr(layer.op, "groups", 1) > 1


class Channels:
    """The nodes in `whole` keep all their inputs and outputs."""

    def __init__(self, graph: Graph, whole: Collection[Node] = ()) -> None:
        self.graph = graph
        self.tracks: dict[Value, Track] = {}
        #: The ungrouped layers that can lose inputs and outputs. Units start and end at them.
        self.layers: list[Node] = []
        self.slot_count = 1
        self._ties = [np.zeros((2, 0), int)]
        self._uses = graph.use_counts()
        for node in graph.nodes:
            followed = () if node in whole else self._follow(node)
            for position, x in enumerate(node.inputs):
                if position not in followed:
                    self._freeze(x)
        for y in graph.results:
            self._freeze(y)
        #: The unit of each slot. Unit 0 is all that is frozen.
        self.unit_of = _components(self.slot_count, *np.concatenate(self._ties, 1))
        self.unit_count = int(self.unit_of.max()) + 1

    def units(self, x: Value) -> np.ndarray:
        """The unit of each channel of a tracked value."""
        return self.unit_of[self.tracks[x].slots]

    def readers(self) -> list[Node]:
        """The layers that read tracked channels."""
        return [layer for layer in self.layers if layer.inputs[0] in self.tracks]

    def _new_slots(self, count: int) -> np.ndarray:
        self.slot_count += count
        return np.arange(self.slot_count - count, self.slot_count)

    def _tie(self, a: np.ndarray, b: np.ndarray | int) -> None:
        self._ties.append(np.reshape(np.broadcast_arrays(a, b), (2, -1)))

    def _freeze(self, x: Value) -> None:
        if x in self.tracks:
            self._tie(self.tracks[x].slots, 0)

    def _compute(self, y: Value, axis: int, *sources: np.ndarray) -> None:
        """Channel i of `y` is computed from the slots in row i of each of `sources`."""
        slots = self._new_slots(y.dim(axis))
        for source in sources:
            self._tie(slots[:, None], source.reshape(len(slots), -1))
        self.tracks[y] = Track(axis, slots)

    def _follow(self, node: Node) -> Collection[int]:
        """Track the node's result if that is sound, and give the positions of the inputs that may lose channels."""
        op = node.op
        if isinstance(op, LAYERS):
            return self._follow_layer(node)
        if not any(x in self.tracks for x in node.inputs):
            return ()
        if isinstance(op, ops.Shape):
            return (0,)
        if op.elementwise or isinstance(op, ops.MatMul):
            return self._follow_broadcast(node)
        if isinstance(op, ops.Concat):
            return self._follow_concat(node, op.axis)
        return (0,) if node.inputs[0] in self.tracks and self._follow_first(node) else ()

    def _follow_layer(self, node: Node) -> Collection[int]:
        x, w, bias = node.inputs
        if not isinstance(w, Const) or not isinstance(bias, Const) or self._uses[w] > 1 or x.fixed or not w.array.size:
            return ()
        axis, track = channel_axis(node), self.tracks.get(x)
        fits = track is not None and track.axis == axis
        if not is_grouped(node):
            if track is None or fits:
                self.layers.append(node)
                self._compute(node.output, axis)
        elif track and fits:
            self._compute_groups(node.output, track, vars(node.op)["groups"])
        return (0,) if fits else ()

    def _compute_groups(self, y: Value, track: Track, groups: int) -> None:
        members = track.slots.reshape(groups, -1)
        self._tie(members, members[:, :1])
        self._compute(y, 1, members[:, 0].repeat(y.dim(1) // groups))

    def _follow_broadcast(self, node: Node) -> Collection[int]:
        """An operand has the same channels, is a constant that can be cut, or is the same for all channels."""
        y = node.output
        tracked = {i: self.tracks[x] for i, x in enumerate(node.inputs) if x in self.tracks}
        axes = {i: track.axis + y.rank - node.inputs[i].rank for i, track in tracked.items() if len(track.slots) > 1}
        axis = min(axes.values(), default=None)
        if axis is None or (isinstance(node.op, ops.MatMul) and axis >= y.rank - 2):
            return ()
        followed = [i for i in axes if axes[i] == axis]
        for i, x in enumerate(node.inputs):
            if i not in followed and not isinstance(x, Const) and size_along(x, axis, y.rank) != 1:
                return ()
        self._compute(y, axis, *(tracked[i].slots for i in followed))
        return followed

    def _follow_concat(self, node: Node, joined: int) -> Collection[int]:
        parts, y = node.inputs, node.output
        axis = next(self.tracks[x].axis for x in parts if x in self.tracks)
        slots = {
            i: self.tracks[x].slots for i, x in enumerate(parts) if x in self.tracks and self.tracks[x].axis == axis
        }
        if axis == joined and y.shape[axis] is not None:
            runs = [slots.get(i, np.zeros(x.dim(axis), int)) for i, x in enumerate(parts)]
            self.tracks[y] = Track(axis, np.concatenate(runs))
        elif axis != joined and all(i in slots or isinstance(x, Const) for i, x in enumerate(parts)):
            self._compute(y, axis, *slots.values())
        else:
            return ()
        return slots.keys()

    def _follow_first(self, node: Node) -> bool:
        """For an op whose other inputs are parameters."""
        x, y = node.inputs[0], node.outputs[0]
        track = self.tracks[x]
        axis, slots = track.axis, track.slots
        if (moved := _moved_axis(node, axis)) is not None:
            self.tracks[y] = Track(moved, slots)
        elif (kept := _kept_axis(node, axis)) is not None:
            self._compute(y, kept, slots)
        elif isinstance(node.op, ops.GroupNorm) and axis == 1:
            self._compute_groups(y, track, node.op.groups)
        elif isinstance(node.op, ops.Slice) and (span := sliced_span(node, axis)):
            self.tracks[y] = Track(axis, slots[span.start : span.stop])
        elif isinstance(node.op, ops.Reshape):
            self._follow_reshape(x, y, track)
        return y in self.tracks

    def _follow_reshape(self, x: Value, y: Value, track: Track) -> None:
        """Flattening repeats a channel. Of an axis that is split, as into heads and their width, the heads go on."""
        for before, after in sizes.runs(sizes.dims(x), sizes.dims(y)):
            source, target = [x.shape[i] or 0 for i in before], [y.shape[i] or 0 for i in after]
            if track.axis in before and all(source) and all(target):
                column = track.slots.reshape([-1 if i == track.axis else 1 for i in before])
                slots = np.broadcast_to(column, source).reshape(target)
                if len(after) == 1:
                    self.tracks[y] = Track(after[0], slots)
                else:
                    self._compute(y, after[-2], np.moveaxis(slots, -2, 0))


def size_along(x: Value, axis: int, rank: int) -> int | None:
    """The size of `x` along an axis of the tensor of that rank with which it is broadcast."""
    return x.shape[axis - rank] if rank - axis <= x.rank else 1


def sliced_span(node: Node, axis: int) -> range | None:
    """What a Slice takes of a static axis, if that is a known run of neighbours."""
    assert isinstance(node.op, ops.Slice)
    x, starts, ends = node.inputs
    position = node.op.axes.index(axis)
    if node.op.steps[position] != 1 or not isinstance(starts, Const) or not isinstance(ends, Const):
        return None
    return range(x.dim(axis))[starts.items[position] : ends.items[position]]


def _moved_axis(node: Node, axis: int) -> int | None:
    """Where `axis` ends up, if the op only rearranges or picks elements along the other axes."""
    x, y = node.inputs[0], node.outputs[0]
    match node.op:
        case ops.Transpose(perm):
            return perm.index(axis)
        case ops.Squeeze(axes):
            return _without(axis, axes)
        case ops.Unsqueeze(axes):
            return [i for i in range(y.rank) if i not in axes][axis]
        case ops.Slice(axes) if axis not in axes:
            return axis
        case ops.Gather(picked) if picked != axis:
            return axis if axis < picked else axis + y.rank - x.rank
        case ops.Broadcast() if x.shape[axis] != 1:
            return axis + y.rank - x.rank
    return None


def _kept_axis(node: Node, axis: int) -> int | None:
    """Where `axis` ends up, if the op computes each place along it from that place alone."""
    match node.op:
        case ops.Pool() | ops.Resize() if axis == 1:
            return axis
        case ops.PerChannel() if all(isinstance(vector, Const) for vector in node.inputs[1:]):
            return axis
        case ops.Softmax(other) | ops.CumSum(other) if other != axis:
            return axis
        case ops.LayerNorm(first) if axis < first:
            return axis
        case ops.Pad(axes) | ops.Reduce(axes=axes, keepdims=True) if axis not in axes:
            return axis
        case ops.Reduce(axes=axes):
            return _without(axis, axes)
    return None


def _without(axis: int, removed: Sequence[int]) -> int | None:
    return None if axis in removed else axis - sum(other < axis for other in removed)


def _components(count: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The connected components of the graph with edges from `a` to `b`, numbered by their lowest members."""
    roots = np.arange(count)
    while (roots[a] != roots[b]).any():
        np.minimum.at(roots, np.maximum(roots[a], roots[b]), np.minimum(roots[a], roots[b]))
        while (roots[roots] != roots).any():
            roots = roots[roots]
    return np.unique(roots, return_inverse=True)[1]
