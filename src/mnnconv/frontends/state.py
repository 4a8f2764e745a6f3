"""The state that a model keeps from one call to the next. A file keeps nothing, so it takes and gives it."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping

from mnnconv.ir import Value, constant
from mnnconv.ir.states import initial_name, next_name

__all__ = ["announce", "initial_name", "initial_outputs", "next_name"]

log = logging.getLogger(__name__)


def initial_outputs(initial: Mapping[str, Value]) -> dict[str, Value]:
    """The outputs that tell where each state starts, for those that do not start from zeros."""
    arrays = {name: constant(x) for name, x in initial.items()}
    return {initial_name(name): initial[name] for name, array in arrays.items() if array is None or array.any()}


def announce(states: Collection[str], initial: Collection[str] = ()) -> None:
    """`initial` are the names of the `initial_outputs`."""
    if states:
        log.warning(
            "the recurrent state is among the inputs (%s): feed zeros first%s, and after that the last run's %s",
            ", ".join(map(repr, states)),
            f", or the constant output {', '.join(map(repr, initial))} where there is one" if initial else "",
            ", ".join(repr(next_name(name)) for name in states),
        )
