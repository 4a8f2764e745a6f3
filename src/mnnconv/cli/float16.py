"""A simulation of float16 as text and as JSON."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from mnnconv.cli.terminal import Terminal

if TYPE_CHECKING:
    from mnnconv.verification.float16.diagnosis import Simulation


def summary(simulation: Simulation) -> str:
    """The layer that float16 spoils. If there is none, how near the file comes to float16's largest number."""
    if culprit := simulation.culprit:
        return f"The first {culprit.cause} in float16 is at {culprit.layer!r} ({culprit.op}): {culprit.explanation}."
    if simulation.peak is None or not simulation.passed:
        return ""
    largest = f"The largest value is {simulation.peak.value:.5g}, at {simulation.peak.layer!r}"
    if simulation.peak.overflows:
        return f"{largest}. It overflows float16, which does no harm on these inputs."
    return f"{largest}; float16 ends at 65504."


def conclude(terminal: Terminal, simulation: Simulation) -> None:
    if text := summary(simulation):
        terminal.line(text)


def document(simulation: Simulation) -> dict[str, Any]:
    outputs = [{**asdict(output), "passed": output.passed} for output in simulation.outputs]
    return {"passed": simulation.passed, **asdict(simulation), "outputs": outputs}
