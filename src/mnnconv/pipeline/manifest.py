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
from mnnconv.pipeline.options.engine import EngineOptions
from mnnconv.pipeline.options.inputs import ImageOptions, InputOptions
from mnnconv.pipeline.options.kinds import File, NewFile, Text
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
    for key in document.keys() - {"defaults", "model"}:
        raise UsageError(f"unknown entry {key!r}; the file holds [[model]] tables, and may have [defaults]")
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
    if "reference" in stated and "testdir" in stated:
        raise UsageError("it takes a reference or a testdir, not both")
    compared = stated.get("verify", True)
    with_source = compared and "reference" not in stated and "testdir" not in stated
    unused: set[str] = set()
    if not compared:
        unused |= {"reference", "testdir", *ComparisonOptions.declared}
    if not compared or "testdir" not in stated:
        unused.add("threshold")
    if not with_source and "max_latency" not in stated:
        unused |= InputOptions.declared.keys() - ImageOptions.declared.keys()
    if not compared and "max_latency" not in stated:
        unused |= EngineOptions.declared.keys()
    if not any(stated.get(key) for key in ("quantize", "fp16", "weight_quant_bits", "compression_params_file")):
        unused |= {"data", "min_agreement", "min_sqnr"}.difference(own)
    if not any(stated.get(key) for key in {"input", "image", "quantize", "data"} - unused):
        # A model's own preprocessing with no image at all stays, to be refused.
        refused = () if "input" in stated or "image" in stated else own
        unused |= ImageOptions.declared.keys() - refused
    return {key: value for key, value in stated.items() if key not in unused} | {"verify": with_source}


def _job(entry: Entry) -> tuple[str, Job]:
    assert entry.source
    name = entry.name or (entry.output or entry.source).stem
    target = entry.output or (entry.output_dir or entry.source.parent) / native_path(f"{name}.mnn")
    return name, entry.job(entry.source, target)
