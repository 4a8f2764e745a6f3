"""Which units to remove: those that add the least error at the outputs for the arithmetic that they save."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mnnconv.data.samples import spread
from mnnconv.ir import Graph, Node, Value, rewrite
from mnnconv.passes.channels.groups import Group
from mnnconv.passes.channels.removal import Parameters
from mnnconv.passes.channels.tracing import Channels
from mnnconv.quantize.inference import Runner, counted, specialized
from mnnconv.quantize.loss_probe import LossProbe
from mnnconv.quantize.pruning import covariance
from mnnconv.quantize.pruning.surgeon import Reader, rank
from mnnconv.runtime.backend import flops

# How an error in a group's readers reaches the outputs is measured with this share of their variance, on these samples.
_TRIAL_ERROR, _TRIAL_SAMPLES = 0.03, 10


class Arithmetic:
    """The floating-point operations of a run on the first sample, as units are removed from `groups`."""

    def __init__(self, channels: Channels, groups: Sequence[Group], runner: Runner) -> None:
        static, nodes = specialized(channels.graph, runner.samples[0]), channels.graph.nodes
        twins = [static.get(node.outputs[0], node.outputs[0]).node for node in nodes]
        self._flops = np.array([flops(twin) if twin and twin.outputs[0].type.static else 0 for twin in twins], float)
        members, layers = [group.units[0] for group in groups], set(channels.layers)

        def shares(x: Value | None) -> np.ndarray:
            """Of the channels of `x`, what one unit of each group is."""
            if x is None or x not in channels.tracks:
                return np.zeros(len(groups))
            units = channels.units(x)
            return np.bincount(units, minlength=channels.unit_count)[members] / len(units)

        self._inputs = np.array([shares(node.inputs[0] if node in layers else None) for node in nodes])
        self._outputs = np.array([shares(node.outputs[0]) for node in nodes])
        self.whole = float(self._flops.sum())

    def share(self, counts: np.ndarray) -> float:
        """What is left without that many units of each group."""
        return float(self._flops @ ((1 - self._inputs @ counts) * (1 - self._outputs @ counts))) / self.whole

    def savings(self, counts: np.ndarray) -> np.ndarray:
        """The share that one more unit of each group would save."""
        by_inputs = (self._flops * (1 - self._outputs @ counts)) @ self._inputs
        return (by_inputs + (self._flops * (1 - self._inputs @ counts)) @ self._outputs) / self.whole


@dataclass(frozen=True)
class Ranking:
    """A group's units in the order of their removal, and the outputs' squared error for each count from 0 on."""

    group: Group
    order: np.ndarray
    errors: np.ndarray


class Selector:
    def __init__(self, channels: Channels, groups: Sequence[Group], runner: Runner) -> None:
        self._channels = channels
        layers = [layer for layer in channels.readers() if channels.units(layer.inputs[0]).any()]
        # The trials are on other samples than the covariances, or they would reward a fit to chance.
        tried = dict.fromkeys(spread(runner.samples, min(_TRIAL_SAMPLES, math.ceil(len(runner.samples) / 4))))
        others = [sample for sample in runner.samples if sample not in tried] or runner.samples
        found = covariance.measure(channels.graph, layers, replace(runner, samples=others))
        self._readers = [Reader(layer, channels.units(layer.inputs[0]), found.pop(layer)) for layer in layers]
        probe = LossProbe(channels.graph, replace(runner, samples=list(tried)))
        self.rankings = [self._ranked(group, probe) for group in counted(groups, "Ranking channels")]

    def _ranked(self, group: Group, probe: LossProbe) -> Ranking:
        order, errors = rank(group.units, [reader for reader in self._readers if group.units[0] in reader.units])
        count = min(int(np.searchsorted(errors, _TRIAL_ERROR)) + 1, len(order) - 1)
        trial = with_parameters(probe.graph, self.compensated(self._mask([order[:count]])))
        gain = probe.measure(trial).error ** 2 / (errors[count - 1] or 1)
        return Ranking(group, order, gain * np.append(0, errors))

    def _mask(self, units: Sequence[np.ndarray]) -> np.ndarray:
        return np.isin(np.arange(self._channels.unit_count), np.concatenate(units))

    def counts(self, arithmetic: Arithmetic, share: float, multiple: int) -> np.ndarray:
        """How many units of each group to remove, a step at a time, until that share of the arithmetic is left."""
        counts = np.zeros(len(self.rankings), int)
        steps = [ranking.group.removable(multiple) for ranking in self.rankings]
        while (excess := arithmetic.share(counts) - share) > 0 and any(steps):
            savings, prices = arithmetic.savings(counts), {}
            for i, ranking in enumerate(self.rankings):
                if steps[i]:
                    added = ranking.errors[steps[i][0]] - ranking.errors[counts[i]]
                    saved = min(savings[i] * (steps[i][0] - counts[i]), excess)  # more is of no use
                    prices[i] = added / saved if saved else np.inf
            cheapest = min(prices, key=prices.__getitem__)
            counts[cheapest] = steps[cheapest].pop(0)
        return counts

    def removed(self, counts: np.ndarray) -> np.ndarray:
        """As a mask over all units."""
        return self._mask([ranking.order[:count] for ranking, count in zip(self.rankings, counts, strict=True)])

    def compensated(self, removed: np.ndarray) -> dict[Node, Parameters]:
        """The parameters of the layers that read removed units."""
        return {reader.layer: reader.without(removed) for reader in self._readers if removed[reader.units].any()}


def with_parameters(graph: Graph, changed: Mapping[Node, Parameters]) -> Graph:
    """Layers are known by their weights, so `graph` may be a rewriting of the one that they are from."""
    by_weights = {layer.inputs[1]: parameters for layer, parameters in changed.items()}

    def replaced(node: Node) -> Value | None:
        parameters = by_weights.get(node.inputs[1]) if len(node.inputs) == 3 else None
        return node.op(node.inputs[0], *parameters) if parameters else None

    return rewrite(graph, replaced)
