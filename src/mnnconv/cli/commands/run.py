from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from mnnconv.cli import options, reports, units
from mnnconv.cli.options import NEW_FILE, POSITIVE, Values, option
from mnnconv.cli.terminal import Terminal

if TYPE_CHECKING:
    import numpy as np

_SHOWN_VALUES = 4
_JSON_VALUES = 4096


@options.command(
    options.model_argument(),
    *options.input_options(),
    *options.engine_options(),
    *options.section(
        "Output",
        option("-o --output", "Save the outputs as an .npz file, or the only one as an .npy file.", type=NEW_FILE),
        option("--top", "List the N largest values of each output, with their positions.", type=POSITIVE, metavar="N"),
    ),
    stray="name an input with --input",
)
def command(values: Values, terminal: Terminal) -> None:
    """Run an .mnn file, and show or save its outputs.

    \b
      mnnconv run model.mnn --input image.npy --top 5
      mnnconv run model.mnn --input ids=ids.npy --input mask=mask.npy -o outputs.npz
    """
    from mnnconv import schema
    from mnnconv.inspection import require_mnn
    from mnnconv.verify import arrays

    feeds = options.inputs(values).make(schema.read(require_mnn(values.model)).graph)
    if feeds and not values.files and not values.ranges:
        terminal.notice("the inputs are random; --input FILE.npy supplies your own")
    outputs = options.engine(values).load(values.model).run(feeds)
    if values.output:
        arrays.save(values.output, outputs)
    summaries = [_summary(name, array, values.top) for name, array in outputs.items()]
    rows = [_row(summary, array) for summary, array in zip(summaries, outputs.values(), strict=True)]
    terminal.table(["output", "type", "shape", ">min", ">max", ">mean", "values"], rows)
    for summary in summaries if values.top else ():
        terminal.line()
        ranks = [[str(item["index"]), _figure(item["value"])] for item in summary["top"]]
        terminal.table([">index", summary["name"]], ranks)
    if values.output:
        terminal.line(f"Saved {units.plural(len(outputs), 'output')} as {values.output}")
    inputs = reports.tensors(feeds)
    terminal.result({"model": values.model, "inputs": inputs, "outputs": _finite(summaries), "saved": values.output})


def _summary(name: str, array: np.ndarray, top: int | None) -> dict[str, Any]:
    import numpy as np

    summary: dict[str, Any] = {"name": name, "dtype": array.dtype.name, "shape": array.shape}
    with np.errstate(all="ignore"):
        figures = (array.min().item(), array.max().item(), array.mean(dtype=float).item()) if array.size else [None] * 3
    summary |= dict(zip(("min", "max", "mean"), figures, strict=True))
    summary["values"] = array.tolist() if array.size <= _JSON_VALUES else None
    if top:
        order = np.argsort(-array.astype(float), axis=None, kind="stable")[:top]
        summary["top"] = [{"index": int(index), "value": array.flat[index].item()} for index in order]
    return summary


def _row(summary: dict[str, Any], array: np.ndarray) -> list[str]:
    first = [*map(_figure, array.flat[:_SHOWN_VALUES].tolist()), *["..."] * (array.size > _SHOWN_VALUES)]
    figures = (_figure(summary[key]) for key in ("min", "max", "mean"))
    return [summary["name"], summary["dtype"], units.shape(array.shape), *figures, " ".join(first)]


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become strings."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
