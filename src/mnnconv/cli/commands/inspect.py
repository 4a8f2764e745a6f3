from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from mnnconv.cli import options, reports, units
from mnnconv.cli.options import Values, option
from mnnconv.cli.terminal import Terminal

if TYPE_CHECKING:
    from mnnconv.inspection import Layer
    from mnnconv.ir import Graph
    from mnnconv.schema import Model


@options.command(
    options.model_argument(),
    option("--ops", "List every op, with its name and shape.", is_flag=True),
    options.input_shape("Sizes for a dynamic input, which settle the shapes and the FLOPs."),
)
def command(values: Values, terminal: Terminal) -> None:
    """Show the inputs, outputs and ops of an .mnn file, and which API of stock MNN it needs."""
    from mnnconv import inspection, schema
    from mnnconv.verify.inputs import Inputs

    model = schema.read(inspection.require_mnn(values.model))
    graph = Inputs(shapes=options.merged(values.shapes)).narrow(model.graph)
    layers = list(inspection.layers(graph))
    document = {"model": values.model, "size_bytes": inspection.stored_size(values.model)}
    document |= _document(model, graph, layers)
    terminal.facts(_facts(document))
    terminal.line()
    tensors = [(role, tensor) for role in ("input", "output") for tensor in document[f"{role}s"]]
    rows = [[role, t["name"], t["dtype"], units.shape(t["shape"]), t.get("format") or ""] for role, t in tensors]
    terminal.table(["", "name", "type", "shape", "format"], rows)
    terminal.line()
    if values.ops:
        rows = [[x.op, units.shape(x.shape), units.count(x.parameters), units.count(x.flops), x.name] for x in layers]
        terminal.table(["op", "shape", ">parameters", ">FLOPs", "name"], rows)
    else:
        rows = [
            [op, str(kind["count"]), units.count(kind["parameters"]), units.count(kind["flops"])]
            for op, kind in document["op_types"].items()
        ]
        terminal.table(["op", ">count", ">parameters", ">FLOPs"], rows)
    terminal.result(document)


def _document(model: Model, graph: Graph, layers: Sequence[Layer]) -> dict[str, Any]:
    kinds: dict[str, list[Layer]] = {}
    for layer in layers:
        kinds.setdefault(layer.op, []).append(layer)
    totals, inputs = _totals(layers), {x.name: x for x in graph.inputs}
    return {
        "source": model.source,
        "version": model.version,
        "biz_code": model.biz_code,
        "metadata": dict(model.metadata),
        "api": "module" if model.module_reasons else "session",
        "module_reasons": model.module_reasons,
        "inputs": [tensor | {"format": model.formats[tensor["name"]]} for tensor in reports.tensors(inputs)],
        "outputs": reports.tensors(graph.outputs),
        "parameters": totals["parameters"],
        "flops": totals["flops"],
        "op_types": {op: _totals(members) for op, members in sorted(kinds.items(), key=lambda kind: -len(kind[1]))},
        "ops": [asdict(layer) for layer in layers],
    }


def _totals(layers: Sequence[Layer]) -> dict[str, int | None]:
    flops = [layer.flops for layer in layers]
    return {
        "count": len(layers),
        "parameters": sum(layer.parameters for layer in layers),
        "flops": None if None in flops else sum(filter(None, flops)),
    }


def _facts(document: dict[str, Any]) -> dict[str, str]:
    reasons = "; ".join(document["module_reasons"])
    dynamic = any(None in x["shape"] for x in document["inputs"])
    unknown = "depend on the input sizes; --inputShape gives them" if dynamic else "depend on the input values"
    return {
        "model": f"{document['model']} ({units.size(document['size_bytes'])})",
        "source": document["source"],
        "MNN version": document["version"] or "before 2.0",
        **({"bizCode": document["biz_code"]} if document["biz_code"] else {}),
        **{f"[{key}]": value for key, value in document["metadata"].items()},
        "stock API": f"Module only: {reasons}" if reasons else "Session or Module",
        "parameters": units.count(document["parameters"]),
        "FLOPs": unknown if document["flops"] is None else units.count(document["flops"]),
    }
