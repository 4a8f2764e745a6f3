"""`models.toml`: a `[[model]]` table for each model, over an optional `[defaults]` table.

Paths are relative to the file. The keys are the options of `mnnconv convert`.
"""

from __future__ import annotations

import logging
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from mnnconv.errors import InvalidModelError, UsageError
from mnnconv.files import native_path, read_text
from mnnconv.pipeline.job import Job
from mnnconv.pipeline.options.checks import ComparisonOptions
from mnnconv.pipeline.options.inputs import ImageOptions, InputOptions
from mnnconv.pipeline.options.kinds import File, NewFile, Text
from mnnconv.pipeline.options.quantization import AccuracyOptions
from mnnconv.pipeline.options.runtime import RuntimeOptions
from mnnconv.pipeline.options.tasks import ConvertOptions

log = logging.getLogger(__name__)

# Keys that say one thing in two ways, so that a model's own replaces the other in `[defaults]`.
_ALTERNATIVES = ({"std", "scale"}, {"input", "image"}, {"reference", "testdir"})


class Entry(ConvertOptions):
    """One `[[model]]` table, with the defaults filled in."""

    source: File[Path | None] = File("", "The model.")
    name: Text[str | None] = Text("", "By default, the stem of the output or of the source.")
    output: NewFile[Path | None] = NewFile("", "The file to write.")
    output_dir: NewFile[Path | None] = NewFile("", "The folder for NAME.mnn; by default, the source's folder.")


def load(path: Path) -> dict[str, Job]:
    """The jobs by name. The whole file is checked before any of them runs."""
    text = read_text(path)
    try:
        document = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidModelError(f"{path} is not valid TOML: {error}{_hint(str(error), text)}") from None
    try:
        return _jobs(document, path.parent)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _hint(error: str, text: str) -> str:
    """The line is quoted with escapes, which show a no-break space that was pasted into it."""
    if "\\" in error or "hex value" in error:
        return "; write a Windows path with / or in 'single quotes'"
    found = re.search(r"at line (\d+)", error)
    if not found:
        return ""
    line = text.split("\n")[int(found[1]) - 1]
    return f": {line[:120]!r}"


def _jobs(document: Mapping[str, Any], folder: Path) -> dict[str, Job]:
    if unknown := [key for key in document if key not in ("defaults", "model")]:
        raise UsageError(f"unknown entry {unknown[0]!r}; the file holds [[model]] tables, and may have [defaults]")
    tables = document.get("model")
    if not tables or not isinstance(tables, list):
        raise UsageError('it lists no model; add a [[model]] table with source = "model.onnx"')
    defaults = _read(document.get("defaults", {}), "[defaults]")
    jobs: dict[str, Job] = {}
    for number, table in enumerate(tables, 1):
        own = _read(table, f"model {number}")
        stated = _over_defaults(own, defaults)
        if "source" not in stated:
            raise UsageError(f"model {number} has no source")
        try:
            applicable = _applicable(stated, own)
            name, job = _job(Entry.of(applicable).relative_to(folder))
        except UsageError as error:
            raise UsageError(f"model {number}: {error}") from None
        if unused := [key for key in own if key not in applicable]:
            log.warning("%s: this model has no use for %s", name, ", ".join(unused))
        if any(other.target.resolve() == job.target.resolve() for other in jobs.values()):
            raise UsageError(f"two models would be written to {job.target}; give model {number} a name or an output")
        if name in jobs:
            raise UsageError(f"two models are called {name!r}; give model {number} another name")
        jobs[name] = job
    return jobs


def _read(table: Any, where: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise UsageError(f"{where} must be a table")
    try:
        return Entry.read_table(table)
    except UsageError as error:
        raise UsageError(f"{where}, {error}") from None


def _over_defaults(own: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    replaced = {key for keys in _ALTERNATIVES if not keys.isdisjoint(own) for key in keys}
    return {key: value for key, value in defaults.items() if key not in replaced} | dict(own)


def _applicable(stated: Mapping[str, Any], own: Collection[str]) -> dict[str, Any]:
    """The keys that apply to one model, since `[defaults]` may set some that are only for the others.

    Here a model is compared unless `verify` is false, and a `reference` or a `testdir` stands in for its source.
    """

    def has(*keys: str) -> bool:
        return any(stated.get(key) for key in keys)

    if has("reference") and has("testdir"):
        raise UsageError("it takes a reference or a testdir, not both")
    compared = stated.get("verify", True)
    with_source = compared and not has("reference", "testdir")
    takes_inputs = with_source or has("simulate_float16", "max_latency")
    shrinks = has("prune", "quantize", "fp16", "weight_quant_bits", "compression_params_file")
    takes_images = has("prune", "quantize") or (shrinks and has("data")) or (takes_inputs and has("input", "image"))
    image_keys = ImageOptions.declared.keys()
    conditions = [
        ({"reference", "testdir", *ComparisonOptions.declared} - {"max_rel_l2"}, compared),
        ({"max_rel_l2"}, compared or has("simulate_float16")),
        ({"threshold"}, compared and has("testdir")),
        (InputOptions.declared.keys() - image_keys, takes_inputs),
        (RuntimeOptions.declared.keys(), compared or takes_inputs),
        # Where the next are the model's own and serve nothing, they stay, so that the options refuse them.
        (AccuracyOptions.declared.keys() - image_keys - set(own), shrinks),
        (image_keys if has("input", "image") else image_keys - own, takes_images),
    ]
    unused = {key for keys, applies in conditions if not applies for key in keys}
    return {key: value for key, value in stated.items() if key not in unused} | {"verify": with_source}


def _job(entry: Entry) -> tuple[str, Job]:
    assert entry.source
    name = entry.name or (entry.output or entry.source).stem
    target = entry.output or (entry.output_dir or entry.source.parent) / native_path(f"{name}.mnn")
    return name, entry.job(entry.source, target)
