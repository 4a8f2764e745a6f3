"""The state that a recurrent layer keeps from one call to the next. A file keeps nothing, so it takes and gives it."""

from __future__ import annotations

import logging
from collections.abc import Collection

log = logging.getLogger(__name__)


def next_name(state: str) -> str:
    """The name of the output to feed back to the input `state`."""
    return f"{state}/next"


def announce(states: Collection[str]) -> None:
    if states:
        log.warning(
            "the recurrent state is among the inputs (%s): feed zeros first, and after that the last run's %s",
            ", ".join(map(repr, states)),
            ", ".join(repr(next_name(name)) for name in states),
        )
