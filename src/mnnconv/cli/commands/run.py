from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mnnconv.cli import reports, units
from mnnconv.cli.command import CommandOptions, ModelArgument, ResultFile, takes
from mnnconv.cli.terminal import Terminal
from mnnconv.errors import UsageError
from mnnconv.files import read_text
from mnnconv.pipeline.options.inputs import ShapedInputOptions
from mnnconv.pipeline.options.kinds import File, Integer
from mnnconv.pipeline.options.runtime import RuntimeOptions
from mnnconv.pipeline.outputs import ARRAYS

if TYPE_CHECKING:
    import numpy as np

_SHOWN_VALUES = 4
_LABELLED_TOP = 5
_JSON_VALUES = 4096


class Arguments(ModelArgument, ShapedInputOptions, RuntimeOptions, CommandOptions, section="Output"):
    output: ResultFile = ResultFile(
        "-o --output", "Save the outputs as an .npz file, or the only one as an .npy file.", ARRAYS
    )
    top: Integer[int | None] = Integer("--top", "List the N largest values of each output, with their positions.")
    labels: File[Path | None] = File("--labels", "A text file that names the classes, one on each line, for --top.")


@takes(Arguments, stray="name an input with --input")
def command(options: Arguments, terminal: Terminal) -> None:
    """Run an .mnn file, and show or save its outputs.

    \b
      mnnconv run model.mnn --image photo.jpg --mean 127.5 --std 127.5 --top 5 --labels labels.txt
      mnnconv run model.mnn --input ids=ids.npy --input mask=mask.npy -o outputs.npz
    """
    from mnnconv import schema
    from mnnconv.data import arrays
    from mnnconv.inspection import require_mnn
    from mnnconv.runtime.session import Session

    inputs = options.shaped_inputs()
    feeds = inputs.make(schema.read_graph(require_mnn(options.model), inputs.stated_shapes()))
    if feeds and not inputs.files and not inputs.ranges:
        terminal.notice("the inputs are random; --input FILE supplies your own")
    outputs = Session(options.model, **vars(options.session())).run(feeds)
    labels = _labels(options.labels, outputs.values()) if options.labels else []
    top = options.top or (_LABELLED_TOP if labels else None)
    if options.output:
        arrays.save(options.output, outputs)
    summaries = [_summary(name, array, top, labels) for name, array in outputs.items()]
    rows = [_row(summary, array) for summary, array in zip(summaries, outputs.values(), strict=True)]
    terminal.table(["output", "type", "shape", ">min", ">max", ">mean", "values"], rows)
    if top:
        for summary in summaries:
            _show_top(terminal, summary)
    if options.output:
        terminal.line(f"Saved {units.plural(len(outputs), 'output')} as {options.output}")
    fed = reports.tensors(feeds)
    terminal.result({"model": options.model, "inputs": fed, "outputs": _json_safe(summaries), "saved": options.output})


def _labels(path: Path, outputs: Collection[np.ndarray]) -> list[str]:
    """Labels that are off by one would name the wrong class without a sign, so their number must be exact."""
    labels = [line.strip() for line in read_text(path).rstrip().split("\n")]
    classes = [_classes(array) for array in outputs]
    if len(labels) not in classes:
        hint = "; many models have a background class first" if len(labels) + 1 in classes else ""
        counts = " or ".join(map(str, dict.fromkeys(classes)))
        raise UsageError(f"{path} has {units.plural(len(labels), 'label')}, but the model gives {counts} scores{hint}")
    return labels


def _classes(scores: np.ndarray) -> int:
    """The last size that is not 1, since a classifier may end in [1, classes, 1, 1]."""
    return next((size for size in reversed(scores.shape) if size != 1), 1)


def _summary(name: str, array: np.ndarray, top: int | None, labels: Sequence[str]) -> dict[str, Any]:
    import numpy as np

    summary: dict[str, Any] = {"name": name, "dtype": array.dtype.name, "shape": array.shape}
    if array.size:
        with np.errstate(all="ignore"):
            summary |= {"min": array.min().item(), "max": array.max().item(), "mean": array.mean(dtype=float).item()}
    else:
        summary |= {"min": None, "max": None, "mean": None}
    summary["values"] = array.tolist() if array.size <= _JSON_VALUES else None
    if top:
        order = np.argsort(-array.astype(float), axis=None, kind="stable")[:top]
        summary["top"] = [{"index": int(index), "value": array.flat[index].item()} for index in order]
        if _classes(array) == len(labels):
            for item in summary["top"]:
                item["label"] = labels[item["index"] % len(labels)]
    return summary


def _row(summary: dict[str, Any], array: np.ndarray) -> list[str]:
    first = [_figure(value) for value in array.flat[:_SHOWN_VALUES].tolist()]
    if array.size > _SHOWN_VALUES:
        first.append("...")
    figures = (_figure(summary[key]) for key in ("min", "max", "mean"))
    return [summary["name"], summary["dtype"], units.shape(array.shape), *figures, " ".join(first)]


def _show_top(terminal: Terminal, summary: dict[str, Any]) -> None:
    terminal.line()
    rows = [[str(item["index"]), _figure(item["value"]), item.get("label", "")] for item in summary["top"]]
    terminal.table([">index", ">" + summary["name"], ""], rows)


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def _json_safe(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become strings."""
    if isinstance(value, dict):
        return {key: _json_safe(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_json_safe(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
