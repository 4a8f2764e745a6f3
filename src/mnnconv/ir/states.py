"""The names of the outputs that go with an input which holds a model's state between runs."""

from __future__ import annotations


def next_name(state: str) -> str:
    """The output to feed back to the input `state`."""
    return f"{state}/next"


def initial_name(state: str) -> str:
    """The constant output to feed to it in the first run. A state that starts from zeros has none."""
    return f"{state}/initial"
