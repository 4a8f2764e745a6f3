"""`models.toml`: a `[[model]]` table for each model, over an optional `[defaults]` table.

Paths are relative to the file. The keys are the flags of `mnnconv convert`.
"""

from __future__ import annotations

import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mnnconv.benchmark.timing import Engine
from mnnconv.conversion import Recipe
from mnnconv.data.inputs import Inputs
from mnnconv.errors import InvalidModelError, UsageError, suggestion
from mnnconv.files import read_text
from mnnconv.frontends.selection import Selection
from mnnconv.pipeline import settings
from mnnconv.pipeline.job import Job
from mnnconv.quantize.settings import Compression, Images, Quantization
from mnnconv.verification.check import Check
from mnnconv.verification.oracle import Source

Reader = Callable[[Any], Any]


def _of_type(kind: type, what: str) -> Reader:
    def read(value: Any) -> Any:
        if type(value) is not kind:
            raise UsageError(f"it must be {what}, not {value!r}")
        return value

    return read


_text = _of_type(str, "a string")
_flag = _of_type(bool, "true or false")


def _integer(least: int, most: int = 2**31 - 1) -> Reader:
    def read(value: Any) -> int:
        if not least <= _of_type(int, "an integer")(value) <= most:
            raise UsageError(f"it must be from {least} to {most}, not {value}")
        return value

    return read


def _as_flag(parse: Callable[[str], Any]) -> Reader:
    """A number or a list reads as it would on the command line."""
    return lambda value: parse(",".join(map(str, value)) if isinstance(value, list) else str(value))


def _by_name(read: Reader) -> Reader:
    """A table by input name; a value alone is for the only input."""
    return lambda value: {
        name: read(item) for name, item in (value if isinstance(value, dict) else {"": value}).items()
    }


def _names(value: Any) -> tuple[str, ...]:
    return tuple(map(_text, value)) if isinstance(value, list) else settings.names(_text(value))


def _shapes(value: Any) -> dict[str, settings.Dims]:
    return settings.shapes(value) if isinstance(value, str) else _by_name(_as_flag(settings.dims))(value)


def _readers(folder: Path) -> dict[str, Reader]:
    def path(value: Any) -> Path:
        return folder / Path(_text(value)).expanduser()

    return {
        **dict.fromkeys(("name", "framework", "biz_code", "auth_code"), _text),
        **dict.fromkeys(("source", "output", "output_dir", "prototxt", "reference", "testdir"), path),
        **dict.fromkeys(("verify", "stock", "keep_input_format", "save_external_data"), _flag),
        **dict.fromkeys(("input_name", "output_name"), _names),
        **dict.fromkeys(("optimize_level", "optimize_prefer"), _integer(0, 2)),
        **dict.fromkeys(("batch", "threads"), _integer(1)),
        **dict.fromkeys(("max_rel_l2", "max_mse", "threshold"), _as_flag(settings.limit)),
        **dict.fromkeys(("fp16", "weight_quant_asymmetric", "hqq"), _flag),
        **dict.fromkeys(("weight_quant_bits", "weight_quant_block"), _integer(1)),
        "compression_params_file": path,
        "quantize": lambda table: _quantization(table, path),
        "input_shape": _shapes,
        "input": _by_name(path),
        "range": _by_name(_as_flag(lambda text: settings.value_range(text)[1])),
        "seed": _integer(0),
        "max_size": _as_flag(settings.size),
        "max_latency": _as_flag(settings.duration),
    }


def _numbers(value: Any) -> tuple[float, ...]:
    return tuple(settings.number(str(item)) for item in (value if isinstance(value, list) else [value]))


def _pair(read: Reader) -> Reader:
    """A height and a width; one number stands for both."""

    def pair(value: Any) -> tuple[Any, ...]:
        items = value if isinstance(value, list) else [value] * 2
        if len(items) != 2:
            raise UsageError(f"it must be a height and a width, not {value!r}")
        return tuple(map(read, items))

    return pair


def _quantization(table: Any, path: Reader) -> Quantization | None:
    """`quantize = false` exempts a model from the default."""
    if table is False:
        return None
    number = _as_flag(settings.number)
    image = {"mean": _numbers, "scale": _numbers, "format": _text, "size": _pair(_integer(1)), "crop": _pair(number)}
    others = {"data": path, "validation": path, "samples": _integer(1), "method": _text, "skip": _names}
    entry = _read(table, {**image, **others, "min_agreement": number, "min_sqnr": number}, "it")
    if "data" not in entry:
        raise UsageError("it needs data to calibrate on")
    return Quantization(images=Images(**{key: entry.pop(key) for key in image if key in entry}), **entry)


def load(path: Path) -> dict[str, Job]:
    """The jobs by name. The whole file is checked before any of them runs."""
    try:
        document = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = "; write a Windows path with / or in 'single quotes'" * any(w in str(error) for w in ("\\", "hex value"))
        raise InvalidModelError(f"{path} is not valid TOML: {error}{hint}") from None
    try:
        return _jobs(document, _readers(path.parent))
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _jobs(document: Mapping[str, Any], known: Mapping[str, Reader]) -> dict[str, Job]:
    for key in document.keys() - {"defaults", "model"}:
        raise UsageError(f"unknown entry {key!r}; the file holds [[model]] tables, and may have [defaults]")
    tables = document.get("model")
    if not tables or not isinstance(tables, list):
        raise UsageError('it lists no model; add a [[model]] table with source = "model.onnx"')
    defaults = _read(document.get("defaults", {}), known, "[defaults]")
    jobs: dict[str, Job] = {}
    for number, table in enumerate(tables, 1):
        entry = defaults | _read(table, known, f"model {number}")
        if "source" not in entry:
            raise UsageError(f"model {number} has no source")
        name, job = _job(entry)
        if any(other.target.resolve() == job.target.resolve() for other in jobs.values()):
            raise UsageError(f"two models would be written to {job.target}; give model {number} a name or an output")
        if name in jobs:
            raise UsageError(f"two models are called {name!r}; give model {number} another name")
        jobs[name] = job
    return jobs


def _read(table: Any, known: Mapping[str, Reader], where: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise UsageError(f"{where} must be a table")
    entry = {}
    for key, value in table.items():
        if key not in known:
            raise UsageError(f"{where} has an unknown key {key!r}{suggestion(key, known)}")
        try:
            entry[key] = known[key](value)
        except UsageError as error:
            raise UsageError(f"{where}, {key}: {error}") from None
    return entry


def _job(entry: Mapping[str, Any]) -> tuple[str, Job]:
    source, get = entry["source"], entry.get
    name = get("name") or get("output", source).stem
    target = get("output") or get("output_dir", source.parent) / f"{name}.mnn"
    cut = get("input_name", ()), get("output_name", ())
    recipe = Recipe(
        source,
        get("framework"),
        Selection(*cut, get("input_shape", {}), get("batch"), get("prototxt")),
        optimize_level=get("optimize_level", 1),
        optimize_prefer=get("optimize_prefer", 0),
        keep_input_format=get("keep_input_format", True),
        biz_code=get("biz_code"),
        auth_code=get("auth_code", ""),
        external_weights=get("save_external_data"),
    )
    compression = Compression(
        fp16=get("fp16", False),
        bits=get("weight_quant_bits"),
        asymmetric=get("weight_quant_asymmetric", True),
        block=get("weight_quant_block"),
        hqq=get("hqq", False),
        params_file=get("compression_params_file"),
    )
    return name, Job(recipe, target, (_check(entry),), compression, get("quantize"))


def _check(entry: Mapping[str, Any]) -> Check:
    """The source is what a model is compared with, unless a `reference` or a `testdir` stands in for it."""
    get = entry.get
    if "reference" in entry and "testdir" in entry:
        raise UsageError("a model takes a reference or a testdir, not both")
    verify = get("verify", True)
    stored = {key: entry[key] for key in ("reference", "testdir") if verify and key in entry}
    return Check(
        source=Source(entry["source"], get("framework"), get("prototxt")) if verify and not stored else None,
        inputs=Inputs(tuple(get("input", {}).items()), get("range", {}), seed=get("seed", 0)),
        engine=Engine(threads=get("threads", 1)),
        stock=get("stock", False),
        max_rel_l2=get("max_rel_l2"),
        max_mse=get("max_mse"),
        max_peak=get("threshold", Check.max_peak),
        max_bytes=get("max_size"),
        max_seconds=get("max_latency"),
        **stored,
    )
