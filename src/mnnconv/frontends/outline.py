"""A source graph as names alone, which is enough to find where to cut it around nodes that are not supported."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mnnconv.ir import Dims


@dataclass(frozen=True, eq=False)
class Step:
    """A node. `names` are those that a refusal may call it by: its own, and those of the nodes inside it."""

    names: Collection[str]
    inputs: Sequence[str]
    outputs: Sequence[str]


class Ends(NamedTuple):
    """The new inputs and the outputs of a part of the graph, and its share of the nodes that are not constant."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    share: float


@dataclass(frozen=True)
class Outline:
    """Tensors have the names that `--inputName` takes. `steps` are those that the outputs need, in order."""

    inputs: Mapping[str, Dims | None]
    outputs: Sequence[str]
    steps: Sequence[Step]

    def cuts(self, refused: Collection[str]) -> Iterator[Ends]:
        """Parts without the `refused` nodes: the one between the early and the late ones, then before and after all."""
        found = self._steps_called(refused)
        early = found.intersection(self.steps[: len(self.steps) // 2])
        if found:
            choices = (early, found - early), ((), found), (found, ())
            yield from dict.fromkeys(self._between(before, after) for before, after in choices)

    def _steps_called(self, names: Collection[str]) -> set[Step]:
        """By their names or their results'. A node inside a function has the call's name in front."""
        known = {name: step for step in self.steps for name in (*step.outputs, *step.names)}
        readers = {name: step for step in reversed(self.steps) for name in step.inputs if name in self.inputs}
        found = set()
        for name in names:
            while name and name not in known and name not in readers:
                name = name.rpartition("/")[0]
            if name:
                found.add(known.get(name) or readers[name])
        return found

    def _between(self, before: Collection[Step], after: Collection[Step]) -> Ends:
        given = {name for step in before for name in step.outputs}
        fed = {*self.inputs, *given}
        varying, lost = set(fed), set[str]()
        last: list[str] = []
        for step in self.steps:
            if step in before:
                continue
            if step in after or not lost.isdisjoint(step.inputs):
                last += [name for name in step.inputs if name in varying and name not in fed]
                lost.update(step.outputs)
            elif not varying.isdisjoint(step.inputs):
                varying.update(step.outputs)
        outputs = tuple(dict.fromkeys([*(name for name in self.outputs if name not in lost | given), *last]))
        needed, count = set(outputs), 0
        for step in reversed(self.steps):
            if step not in before and not needed.isdisjoint(step.outputs):
                needed.update(step.inputs)
                count += not varying.isdisjoint(step.outputs)
        computed = varying | lost
        whole = sum(not computed.isdisjoint(step.outputs) for step in self.steps)
        inputs = tuple(name for step in self.steps if step in before for name in step.outputs if name in needed)
        return Ends(inputs, outputs, count / whole if count else 0)
