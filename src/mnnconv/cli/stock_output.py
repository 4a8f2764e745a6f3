"""The lines that scripts look for in the output of stock's converter."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from mnnconv.cli import reports
from mnnconv.cli.terminal import Terminal
from mnnconv.errors import UsageError

_TYPE_NAMES = {"float32": "float", "int64": "int32", "bool": "int32"}  # as stock holds them at run time


def verdicts(terminal: Terminal, *, converted: bool, tested: bool | None) -> None:
    """`tested` is None without `--testdir`."""
    if converted:
        terminal.line("Converted Success!")
    if tested is not None:
        terminal.line("TEST_SUCCESS" if tested else "TESTERROR")


def info(terminal: Terminal, path: Path) -> dict[str, Any]:
    from mnnconv.inspection import header

    model = header(path)
    terminal.line(f"Model default dimensionFormat is {model.format}")
    terminal.line("Model Inputs:")
    for name, x in model.inputs.items():
        sizes = ",".join(str(-1 if size is None else size) for size in x.shape)
        size = f"[ {sizes} ]" if sizes else "[ ]"
        kind = _TYPE_NAMES.get(x.dtype.name, x.dtype.name)
        terminal.line(f"[ {name} ]: dimensionFormat: {model.formats[name]}, size: {size}, type is {kind}")
    terminal.line("Model Outputs:")
    for name in model.outputs:
        terminal.line(f"[ {name} ]")
    terminal.line(f"Model Version: {model.version or '< 2.0.0'}")
    if model.metadata:
        entries = [f"[Meta] {key} : {value}" for key, value in model.metadata.items()]
        for line in "MetaData: Begin", *entries, "MetaData: End":
            terminal.line(line)
    if model.biz_code:
        terminal.line(f"Model bizCode: {model.biz_code}")
    return vars(model) | {"inputs": reports.tensors(model.inputs)}


def list_ops(terminal: Terminal, framework: str | None) -> None:
    from mnnconv.frontends.formats import FORMATS, format_named

    frontends = [record for record in FORMATS.values() if record.package]
    chosen = [format_named(framework)] if framework else frontends
    if chosen[0] not in frontends:
        raise UsageError(f"--OP lists the ops of {', '.join(record.key for record in frontends)}")
    ops = {record.key: record.supported_ops() for record in chosen}
    indent = "  " if len(ops) > 1 else ""
    for name, supported in ops.items():
        if indent:
            terminal.line(f"{name}:")
        for op in supported:
            terminal.line(indent, op)
        terminal.line(f"Total: {len(supported)}")
    terminal.result({"ops": ops})
