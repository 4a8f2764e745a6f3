"""A comparison of layers as text and as JSON."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from mnnconv.cli import units
from mnnconv.cli.terminal import Cell, Styled, Terminal

if TYPE_CHECKING:
    from mnnconv.verification.layers.findings import Divergence, LayerComparison, Layers, Reproducer

_COLOURS = {"ok": "green", "inherited": "bright_black", "rounding": "yellow", "fault": "red"}
_NAMES_SHOWN = 6


def show(terminal: Terminal, found: Layers) -> None:
    """The names come last, as some are longer than a line."""
    terminal.line()
    terminal.table(["", ">own error", ">in the run", "op", "shape", "source node"], map(_row, found.layers))
    terminal.line()


def _row(layer: LayerComparison) -> list[Cell]:
    errors = map(units.error, (layer.own_rel_l2, layer.rel_l2))
    return [Styled(layer.status, _COLOURS[layer.status]), *errors, layer.op, units.shape(layer.shape), layer.node]


def failures(found: Layers) -> Iterator[str]:
    faults = [layer for layer in found.layers if layer.status == "fault"]
    if faults:
        error = faults[0].own_rel_l2
        how = "another shape, or NaN" if error is None else f"its own relative L2 is {error:.2e}"
        others = f", and {len(faults) - 1} more after it" if len(faults) > 1 else ""
        yield f"layer {faults[0].node!r} differs from the source ({how}){others}"


def conclude(terminal: Terminal, found: Layers, outputs_passed: bool) -> None:
    if found.first_divergence:
        _show_divergence(terminal, found.first_divergence)
    elif outputs_passed:
        terminal.line(f"No layer of {len(found.layers)} diverges. If an app gets other numbers, check what it feeds:")
        terminal.line("  the layout, RGB or BGR, the mean and the scale. `mnnconv inspect` shows what the file takes.")
    else:
        terminal.line(f"No layer of {len(found.layers)} diverges when mnnconv runs them one by one.")
    if found.reproducer:
        _show_reproducer(terminal, found.reproducer)


def _show_divergence(terminal: Terminal, divergence: Divergence) -> None:
    layer = divergence.layer
    terminal.line(Styled("First divergence", "red"), f": {layer.node!r} ({layer.op}), at the tensor {layer.tensor!r}")
    if others := [name for name in layer.source_nodes if name != layer.node]:
        more = f" and {len(others) - _NAMES_SHOWN} more" if len(others) > _NAMES_SHOWN else ""
        terminal.line(f"  The file computes it as one with {', '.join(map(repr, others[:_NAMES_SHOWN]))}{more}.")
    terminal.line(f"  {divergence.explanation[0].upper()}{divergence.explanation[1:]}.")


def _show_reproducer(terminal: Terminal, piece: Reproducer) -> None:
    outcome = "fails too" if piece.fails else "passes by itself"
    terminal.line(f"Wrote a reproducer, which {outcome}:")
    words = ["mnnconv", "verify", piece.model, "--against", piece.source, "--input", piece.inputs, "--layers"]
    terminal.line(f"  {shlex.join(map(str, words))}")


def document(found: Layers) -> dict[str, Any]:
    first = found.first_divergence
    return {
        "layers": found.layers,
        "first_divergence": first and {**asdict(first.layer), "cause": first.cause, "explanation": first.explanation},
        "reproducer": found.reproducer,
    }
