"""What weight compression cost, as text."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mnnconv.cli import units
from mnnconv.cli.terminal import Terminal

if TYPE_CHECKING:
    from mnnconv.quantize.compression import CompressionReport

_MOST_NAMES = 4


def show(terminal: Terminal, report: CompressionReport) -> None:
    if not report.samples:
        return
    worst = max(report.judged, key=lambda output: output.rel_l2, default=None)
    samples = units.plural(report.samples, "synthetic sample" if report.synthetic else "sample")
    if worst:
        terminal.line(f"Loss on {samples}: a relative L2 error of {_percent(worst.rel_l2)} in {worst.subject}")
    # Agreement on a few synthetic samples would say nothing of real ones.
    for output in () if report.synthetic else report.outputs or report.judged:
        if output.agreement is not None:
            terminal.line(f"  {output.name!r} agrees with the float model on {output.agreement:.1%}")
    before = _percent(report.error_as_asked or 0)
    if report.fitted_bytes:
        listed, even = list(report.layers), min((layer.asked_bits for layer in report.layers), default=0)
        terminal.line(
            f"Widths to fit {units.size(report.fitted_bytes)}; with {even} bits for all the error is {before}"
        )
    elif listed := [layer for layer in report.layers if layer.bits > layer.asked_bits]:
        count = units.plural(len(listed), "layer")
        terminal.line(f"{count} of {len(report.layers)} got more bits; without them the error is {before}")
    else:
        return
    rows = []
    for bits in sorted({layer.bits for layer in listed}, reverse=True):
        names = [layer.name for layer in listed if layer.bits == bits]
        rest = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        rows.append([f"  {bits} bits" if bits <= 8 else f"  float{bits}", ", ".join(names[:_MOST_NAMES]) + rest])
    terminal.table([], rows)


def _percent(error: float) -> str:
    return f"{error:.0%}" if error >= 0.1 else f"{100 * error:.2g}%"
