from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from mnnconv.cli import releases, reports, units
from mnnconv.cli.command import CommandOptions, ModelArgument, ResultFile, html_option, takes
from mnnconv.cli.terminal import Styled, Terminal
from mnnconv.errors import UsageError
from mnnconv.pipeline.options.inputs import ShapedInputOptions
from mnnconv.pipeline.options.kinds import Flag, Text

if TYPE_CHECKING:
    from mnnconv.inspection.placement import Fallback, Placement, WrongOp
    from mnnconv.inspection.survey import Survey

_TARGETS = ("opencl", "vulkan", "metal", "nnapi", "coreml", "qnn")
_NAMES_SHOWN = 3


class Arguments(ModelArgument, ShapedInputOptions, CommandOptions, section="What to show"):
    ops: Flag = Flag("--ops", "List every op, with its name and shape.")
    target: Text[str | None] = Text(
        "--target",
        "Say which ops stock MNN would get wrong there or send back to the CPU, and what suits a GPU badly.",
        choices=_TARGETS,
    )
    html: ResultFile = html_option("with the graph and a table of its layers")


@takes(Arguments)
def command(options: Arguments, terminal: Terminal) -> None:
    """Show the inputs, outputs, ops and memory of an .mnn file, and how to load it in stock MNN.

    --inputShape settles the shapes and FLOPs of a dynamic model. With --input or --range the model is also run, to
    find values that overflow float16.

    \b
      mnnconv inspect model.mnn --ops --inputShape image:1,3,224,224
      mnnconv inspect model.mnn --target opencl --image photo.jpg --mean 127.5 --std 127.5
    """
    found = _survey(options)
    terminal.facts(_facts(found))
    terminal.line()
    document = _document(found)
    tensors = [(role, tensor) for role in ("input", "output") for tensor in document[f"{role}s"]]
    rows = [[role, t["name"], t["dtype"], units.shape(t["shape"]), t["format"]] for role, t in tensors]
    terminal.table(["", "name", "type", "shape", "layout"], rows)
    terminal.line()
    (_show_ops if options.ops else _show_op_types)(terminal, found)
    for placement in found.placements:
        _show_placement(terminal, placement, every=options.ops)
    if found.placements:
        terminal.line()
        terminal.line(_caveat(found))
    for advice in found.advice:
        terminal.line()
        terminal.line(Styled(f"{advice.topic}: ", "yellow"), advice.text)
        if advice.layers:
            terminal.line("  ", _some(advice.layers, every=options.ops))
    if found.snippet and not options.target:
        terminal.line()
        terminal.line(Styled("# To run it in stock MNN:", "bright_black"))
        for line in found.snippet.splitlines():
            terminal.line(line)
    if not found.snippet:
        terminal.notice("no usual sizes fit the inputs; with --inputShape, a snippet shows how to run the model")
    if options.html:
        from mnnconv.cli import pages

        outcomes = [f"{placement.backend}: {_outcome(placement)}." for placement in found.placements]
        if found.placements:
            outcomes.append(_caveat(found))
        pages.write(terminal, pages.inspected(found, _costs(found), outcomes), options.html)
    terminal.result(document)


def _survey(options: Arguments) -> Survey:
    from mnnconv import schema
    from mnnconv.inspection import require_mnn
    from mnnconv.inspection.listing import at_shapes
    from mnnconv.inspection.survey import survey

    inputs = options.shaped_inputs()
    model = schema.read(require_mnn(options.model), fed=inputs.stated_shapes())
    if inputs.files or inputs.ranges:
        data = inputs.make(model.graph)
        graph = at_shapes(model.graph, {name: array.shape for name, array in data.items()})
        return survey(options.model, model, graph, options.target, data, measure=True)
    graph, examples = inputs.narrow(model.graph), None
    with suppress(UsageError):  # if no usual sizes fit, only the snippet is lost
        examples = inputs.make(model.graph)
    return survey(options.model, model, graph, options.target, examples, measure=False)


def _facts(found: Survey) -> dict[str, str]:
    model, totals = found.model, found.totals
    facts = {
        "model": f"{found.path} ({units.size(found.size)})",
        "source": model.source,
        "MNN version": model.version or "before 2.0",
        "runs in MNN": releases.text(model.requirements),
        **({"bizCode": model.biz_code} if model.biz_code else {}),
        **{f"[{key}]": value for key, value in model.metadata.items()},
        "stock API": "Module only: " + "; ".join(model.module_reasons) if model.module_reasons else "Session or Module",
        "parameters": units.count(totals.parameters),
        **_costs(found),
        "quantization": _quantization(found),
    }
    if found.peaks:
        name = max(found.peaks, key=found.peaks.__getitem__)
        facts["largest value"] = f"{found.peaks[name]:.4g} on this data, in {name}"
    return facts


def _costs(found: Survey) -> dict[str, str]:
    """What follows a shape that depends on values, such as the boxes that survive NMS, cannot be counted."""
    if not found.least_costs:
        return {"FLOPs and memory": "need --inputShape"}
    flops, activations = found.least_costs
    batch = " at batch 1" if found.one_sample else ""
    return {
        f"FLOPs{batch}": _figure(units.count(flops), exact=found.totals.flops is not None),
        f"tensors at once{batch}": _figure(units.size(activations), exact=found.activation_bytes is not None),
    }


def _figure(text: str, *, exact: bool) -> str:
    return text if exact else f"at least {text}"


def _quantization(found: Survey) -> str:
    weights, int8 = found.storage.weights, found.storage.int8_tensors
    parts = [f"{form} weights in {units.plural(count, 'layer')}" for form, count in weights.items()]
    if int8:
        return ", ".join([f"int8 scales for {units.plural(int8, 'tensor')}", *parts])
    return ", ".join(parts) if weights.keys() - {"float32"} else "none"


def _show_ops(terminal: Terminal, found: Survey) -> None:
    rows = [
        [x.op, x.dtype, units.shape(x.shape), *map(units.count, (x.parameters, x.flops)), units.size(x.bytes), x.name]
        for x in found.ops
    ]
    terminal.table(["op", "type", "shape", ">parameters", ">FLOPs", ">result", "name"], rows)


def _show_op_types(terminal: Terminal, found: Survey) -> None:
    rows = [[op, str(x.count), units.count(x.parameters), units.count(x.flops)] for op, x in found.op_types.items()]
    terminal.table(["op", ">count", ">parameters", ">FLOPs"], rows)


def _show_placement(terminal: Terminal, placement: Placement, *, every: bool) -> None:
    terminal.line()
    terminal.line(Styled(f"{placement.backend}: ", _colour(placement)), _outcome(placement))
    names: dict[tuple[str, str, str], list[str]] = {}
    problems: list[WrongOp | Fallback] = [*placement.wrong, *placement.fallbacks]
    for problem in problems:
        names.setdefault((problem.verdict, problem.op, problem.reason), []).append(problem.name)
    if names:
        rows = [[str(len(group)), *kind, _some(group, every=every)] for kind, group in names.items()]
        terminal.table([">count", "", "op", "why", "names"], rows)


def _colour(placement: Placement) -> str:
    if placement.fails or any(op.certain for op in placement.wrong):
        return "red"
    return "yellow" if placement.fallbacks or placement.wrong else "green"


def _outcome(placement: Placement) -> str:
    certain = len({op.name for op in placement.wrong if op.certain})
    possible = len({op.name for op in placement.wrong}) - certain
    parts = []
    if certain:
        parts.append(f"{units.plural(certain, 'op')} would be computed wrongly")
    if possible:
        parts.append(f"{units.plural(possible, 'op')} may be computed wrongly")
    if placement.fails:
        parts.append("the model does not load, as one of its ops cannot be built")
    elif placement.fallbacks:
        share = f"{len(placement.fallbacks)} of {units.plural(placement.ops, 'op')}"
        parts.append(f"{share} would go back to the CPU, which makes {units.plural(placement.handovers, 'hand-over')}")
    return "; ".join(parts) or "every op runs there"


def _caveat(found: Survey) -> str:
    basis = "from its source and from test runs" if found.placements[0].tested else "from its source alone"
    return f"This is what is known of stock MNN 3.6.1, {basis}. The file was not run on a device."


def _some(names: Sequence[str], *, every: bool) -> str:
    if every or len(names) <= _NAMES_SHOWN:
        return ", ".join(names)
    return f"{', '.join(names[:_NAMES_SHOWN])} and {len(names) - _NAMES_SHOWN} more"


def _document(found: Survey) -> dict[str, Any]:
    model, inputs = found.model, {x.name: x for x in found.graph.inputs}
    return {
        "model": found.path,
        "size_bytes": found.size,
        "source": model.source,
        "version": model.version,
        **releases.document(model.requirements),
        "biz_code": model.biz_code,
        "metadata": dict(model.metadata),
        "api": "module" if model.module_reasons else "session",
        "module_reasons": model.module_reasons,
        "inputs": [x | {"format": model.formats[x["name"]]} for x in reports.tensors(inputs)],
        "outputs": [y | {"format": model.output_formats[y["name"]]} for y in reports.tensors(found.graph.outputs)],
        "parameters": found.totals.parameters,
        "flops": found.totals.flops,
        "one_sample": found.one_sample,
        "activation_bytes": found.activation_bytes,
        "quantization": found.storage,
        "op_types": found.op_types,
        "ops": [{key: value for key, value in asdict(x).items() if key != "sources"} for x in found.ops],
        "snippet": found.snippet,
        "target": {"backends": found.placements, "note": _caveat(found)} if found.placements else None,
        "advice": found.advice,
        "peaks": found.peaks,
    }
