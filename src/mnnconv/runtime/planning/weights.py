"""Weights in the forms that kernels read, such as packed panels. Each form is made once for all plans of a model."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from mnnconv.ir import Const
from mnnconv.ir.symbolic import is_symbolic
from mnnconv.runtime.planning.view import Origin, View

Stored = TypeVar("Stored")


def origin_of(sources: Sequence[View], form: Hashable) -> Origin | None:
    """The origin of what is computed from `sources` in the way that `form` names.

    None unless all are the same in every run.
    """
    constants, recipes = [], []
    for x in sources:
        origin = x.buffer.origin
        if not origin or is_symbolic(x.offset, *x.shape, *x.strides):
            return None
        constants.append(origin.constant)
        recipes.append((origin.form, x.offset, x.shape, x.strides))
    return Origin(constants[0], (form, *recipes))


class WeightCache(Generic[Stored]):
    """The forms of each constant. They are freed with the constant."""

    def __init__(self) -> None:
        self._forms: WeakKeyDictionary[Const, dict[Hashable, Stored]] = WeakKeyDictionary()

    def __len__(self) -> int:
        return sum(map(len, self._forms.values()))

    def get(self, origin: Origin) -> Stored | None:
        return self._forms.get(origin.constant, {}).get(origin.form)

    def put(self, origin: Origin, stored: Stored) -> Stored:
        self._forms.setdefault(origin.constant, {})[origin.form] = stored
        return stored
