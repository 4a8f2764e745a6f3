"""A page as one file: the template, its style, its scripts, and the content as JSON.

The scripts only draw; every figure is computed and worded here. Text from a model reaches the page in the JSON alone,
and the page's content security policy allows nothing but its own style and script.
"""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib import resources
from string import Template
from typing import Any

from mnnconv.files import PathLike, writing
from mnnconv.inspection.listing import LayerSummary
from mnnconv.report import layout
from mnnconv.report.content import Measure, Page, Scale

_SCRIPTS = ("dom.js", "graph.js", "charts.js", "tables.js", "main.js")
_BARS = 8


def write(page: Page, path: PathLike) -> None:
    style, script = _static("page.css"), "\n".join(map(_static, _SCRIPTS))
    # With no `<` in it, nothing in the JSON can end its element.
    content = json.dumps(_content(page), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    html = Template(_static("page.html")).substitute(
        style=style, style_hash=_hash(style), script=script, script_hash=_hash(script), content=content
    )
    with writing(path) as file:
        file.write(html.encode())


def _static(name: str) -> str:
    return (resources.files("mnnconv.report") / "static" / name).read_text("utf-8")


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _content(page: Page) -> dict[str, Any]:
    placed = layout.arrange([layer.sources for layer in page.layers])
    return {
        "version": page.version,
        "command": page.command,
        "model": page.model,
        "passed": page.passed,
        "figures": list(page.figures.items()),
        "findings": page.findings,
        "layers": [
            {"name": layer.name, "op": layer.op, "row": row, "x": x, "mark": page.marks.get(position, "")}
            for position, (layer, row, x) in enumerate(zip(page.layers, placed.rows, placed.xs, strict=True))
        ],
        "graph": {"width": placed.width, "boxWidth": layout.BOX_WIDTH, "edges": list(map(vars, placed.edges))},
        "labels": [{"title": title, "texts": texts} for title, texts in page.labels.items() if texts],
        "measures": [_measure(measure, page.layers) for measure in page.measures if measure.values],
        "printed": page.printed,
    }


def _measure(measure: Measure, layers: Sequence[LayerSummary]) -> dict[str, Any]:
    values, total = measure.values, sum(measure.values.values())
    is_cost = measure.scale is None
    scale = measure.scale or Scale(0, max(values.values()))
    sign = -1 if scale.hot < scale.cold else 1  # times a value, it is larger where that is worse
    ranked = sorted(values, key=lambda position: -sign * values[position])
    layers_of: dict[str, list[int]] = {}  # for each op, worst first
    for position in ranked:
        layers_of.setdefault(layers[position].op, []).append(position)

    def bar(label: str, value: float, layer: int, scale: Scale) -> dict[str, Any]:
        share = f"{value / total:.1%}" if total and is_cost else ""
        return {"label": label, "text": measure.show(value), "share": share, "heat": scale.heat(value), "layer": layer}

    if is_cost:
        by_op = {op: sum(values[position] for position in positions) for op, positions in layers_of.items()}
    else:
        by_op = {op: values[positions[0]] for op, positions in layers_of.items()}
    op_scale = measure.scale or Scale(0, max(by_op.values()))
    return {
        "title": measure.title,
        "additive": is_cost,
        "sign": sign,
        "ends": [measure.show(scale.cold), measure.show(scale.hot)],
        "cells": {
            position: {"value": value, "text": measure.show(value), "heat": round(scale.heat(value), 3)}
            for position, value in values.items()
        },
        "top": [bar(layers[i].name, values[i], i, scale) for i in ranked[:_BARS]],
        "ops": [
            bar(f"{op} ({len(layers_of[op])})", by_op[op], layers_of[op][0], op_scale)
            for op in sorted(by_op, key=lambda op: -sign * by_op[op])[:_BARS]
        ],
    }
