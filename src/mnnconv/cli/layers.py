"""A comparison of layers as text and as JSON."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from mnnconv.cli import units
from mnnconv.cli.terminal import Cell, Styled, Terminal
from mnnconv.system import join_command

if TYPE_CHECKING:
    from mnnconv.verification.layers.findings import Divergence, LayerComparison, Layers, Reproducer

_COLOURS = {"ok": "green", "inherited": "bright_black", "rounding": "yellow", "fault": "red"}
_NAMES_SHOWN = 6
# A table of more layers than this shows only those that matter.
_MOST_ROWS = 24
_FAULTS_SHOWN, _WORST_SHOWN, _LEAD_IN = 5, 3, 2


def show(terminal: Terminal, found: Layers, heading: str = "source node") -> None:
    """The names come last, as some are longer than a line."""
    if not found.layers:
        return
    shown = found.layers if len(found.layers) <= _MOST_ROWS else _notable(found)
    terminal.line()
    terminal.table(["", ">own error", ">in the run", "op", "shape", heading], map(_row, shown))
    if len(shown) < len(found.layers):
        terminal.line(f"These are {len(shown)} of {len(found.layers):,} layers; --json lists them all.")
    terminal.line()


def _notable(found: Layers) -> list[LayerComparison]:
    """The first divergence and what leads to it, its amplifier, the faults, the largest own errors and the last."""
    layers, divergence = found.layers, found.first_divergence
    chosen = [layers[-1], *[layer for layer in layers if layer.status == "fault"][:_FAULTS_SHOWN]]
    suspects = layers
    if divergence:
        position = layers.index(divergence.layer) if divergence.layer in layers else len(layers)
        chosen += layers[max(position - _LEAD_IN, 0) : position + 1]
        chosen += [divergence.amplifier.layer] if divergence.amplifier else []
        if divergence.cause != "quantization":  # what comes after it has no part in it
            suspects = layers[: position + 1]
    chosen += sorted(suspects, key=lambda layer: layer.own_rel_l2 or 0, reverse=True)[:_WORST_SHOWN]
    return [layer for layer in layers if layer in chosen]


def _row(layer: LayerComparison) -> list[Cell]:
    errors = map(units.error, (layer.own_rel_l2, layer.rel_l2))
    return [Styled(layer.status, _COLOURS[layer.status]), *errors, layer.op, units.shape(layer.shape), layer.node]


def conclude(terminal: Terminal, found: Layers, outputs_passed: bool) -> None:
    if found.first_divergence:
        _show_divergence(terminal, "First divergence", found.first_divergence)
    elif outputs_passed:
        terminal.line(f"No layer of {len(found.layers)} diverges. If an app gets other numbers, check what it feeds:")
        terminal.line("  the layout, RGB or BGR, the mean and the scale. `mnnconv inspect` shows what the file takes.")
    else:
        terminal.line(f"No layer of {len(found.layers)} diverges when mnnconv runs them one by one.")
    if found.reproducer:
        _show_reproducer(terminal, found.reproducer)


def conclude_stock(terminal: Terminal, found: Layers) -> None:
    if found.first_divergence:
        _show_divergence(terminal, "First divergence in stock MNN", found.first_divergence)
    else:
        terminal.line("In stock MNN, no layer is further from mnnconv's runtime than the limit.")


def _show_divergence(terminal: Terminal, title: str, divergence: Divergence) -> None:
    layer = divergence.layer
    terminal.line(Styled(title, "red"), f": {layer.node!r} ({layer.op}), at the tensor {layer.tensor!r}")
    if others := [name for name in layer.source_nodes if name != layer.node]:
        more = f" and {len(others) - _NAMES_SHOWN} more" if len(others) > _NAMES_SHOWN else ""
        terminal.line(f"  The file computes it as one with {', '.join(map(repr, others[:_NAMES_SHOWN]))}{more}.")
    terminal.line(f"  {divergence.explanation[0].upper()}{divergence.explanation[1:]}.")


def _show_reproducer(terminal: Terminal, piece: Reproducer) -> None:
    outcome = "fails too" if piece.fails else "passes by itself"
    terminal.line(f"Wrote a reproducer, which {outcome}:")
    words = ["mnnconv", "verify", piece.model, "--against", piece.source, "--input", piece.inputs, "--layers"]
    terminal.line(f"  {join_command(map(str, words))}")


def summary(found: Layers) -> str:
    """One sentence, or nothing if no layer diverges."""
    first = found.first_divergence
    if first is None:
        return ""
    where = " in stock MNN" if first.cause == "stock" else ""
    return f"The first divergence{where} is at {first.layer.node!r}: {first.explanation}."


def document(found: Layers) -> dict[str, Any]:
    first = found.first_divergence
    return {"layers": found.layers, "first_divergence": first and _divergence(first), "reproducer": found.reproducer}


def _divergence(first: Divergence) -> dict[str, Any]:
    amplifier = first.amplifier and {**asdict(first.amplifier.layer), "input_rel_l2": first.amplifier.input_rel_l2}
    return {**asdict(first.layer), "cause": first.cause, "explanation": first.explanation, "amplifier": amplifier}
