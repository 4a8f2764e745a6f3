"""Stock's `--compressionParamsFile` in JSON: the width, the block size and the symmetry of each layer's weights."""

from __future__ import annotations

import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mnnconv.errors import InvalidModelError, UnsupportedError, UsageError, suggestion
from mnnconv.files import read_text, writing
from mnnconv.quantize.settings import Compression
from mnnconv.quantize.weight_formats import FLOAT16, FLOAT32, Format, Weights
from mnnconv.schema.model import VERSION

log = logging.getLogger(__name__)


def read(settings: Compression, found: Sequence[Weights]) -> dict[Weights, Format]:
    """The formats that the file states, if there is one."""
    path = settings.params_file
    if path is not None and path.suffix.lower() != ".json":
        raise UnsupportedError(f"{path}: compression parameters are read from a .json file, not from protobuf")
    if path is None or not path.exists():
        return {}
    by_name, stated = _by_name(found), {}
    try:
        for name, weight in _entries(path):
            if name not in by_name:
                raise UsageError(f"the model has no layer {name!r} with weights{suggestion(name, list(by_name))}")
            stated[by_name[name]] = _format(settings, weight)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidModelError(f"{path} is not valid JSON: {error}") from None
    except (AttributeError, LookupError, TypeError):
        raise InvalidModelError(f"{path} does not hold compression parameters; name a new file to get one") from None
    return stated


def _by_name(found: Iterable[Weights]) -> dict[str, Weights]:
    """Each under the name of every layer that reads it. A name that is taken gets #2, #3 and so on."""
    by_name: dict[str, Weights] = {}
    counts: Counter[str] = Counter()
    for weights in found:
        for name in weights.names if weights.kind != "constant" else ():
            counts[name] += 1
            by_name[name if counts[name] == 1 else f"{name}#{counts[name]}"] = weights
    return by_name


def _entries(path: Path) -> Iterator[tuple[str, Mapping[str, Any]]]:
    for algorithm in json.loads(read_text(path), object_hook=_snake_case)["algo"]:
        if algorithm.get("type") in ("PRUNE", 1):
            log.warning("the pruning in %s changes nothing: weights are stored densely", path)
        for layer in algorithm.get("quant_params", {}).get("layer", []):
            if any(part.get("scales") for side in ("input", "weight", "output") for part in layer.get(side, [])):
                raise UnsupportedError(
                    f"{path} holds scales from training; export the model with its Quantize and Dequantize nodes"
                )
            for weight in layer.get("weight", [])[:1]:
                yield layer.get("op_name") or weight["name"], weight


def _snake_case(table: Mapping[str, Any]) -> dict[str, Any]:
    """Protobuf's JSON allows `opName` and `op_name` alike."""
    return {re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in table.items()}


def _format(settings: Compression, weight: Mapping[str, Any]) -> Format:
    """0 bits are floats: float32, or float16 with `--fp16`. 16 and 32 bits choose between the two."""
    bits, block = int(weight.get("bits", settings.bits or 0)), int(weight.get("block_size", settings.block or 0))
    bits = bits or (FLOAT16 if settings.fp16 else FLOAT32)
    asymmetric = settings.hqq or bool(weight.get("asymmetric", settings.asymmetric))
    checked = replace(settings, bits=None if bits in (FLOAT16, FLOAT32) else bits, block=block if block > 0 else None)
    return Format(bits, checked.block, asymmetric, settings.hqq)


def write_if_absent(settings: Compression, formats: Mapping[Weights, Format]) -> None:
    """As in stock, a file that does not exist is written, to be edited. It gives the same model again as it is."""
    path = settings.params_file
    if path is None or path.exists():
        return
    entries = []
    for weights, name in {weights: name for name, weights in reversed(_by_name(formats).items())}.items():
        format = formats[weights]
        bits = 0 if format.bits == FLOAT32 and not settings.fp16 else format.bits
        weight = {"name": name, "bits": bits, "asymmetric": format.asymmetric, "blockSize": format.block or -1}
        outputs, inputs, *kernel = weights.shape
        conv = {"inputChannel": inputs, "outputChannel": outputs, "kernelSize": kernel[::-1] or [1, 1]}
        entries.append({"opName": name, "weight": [weight], "conv": conv})
    entries.reverse()
    document = {"version": VERSION, "algo": [{"type": "QUANTIZE", "quantParams": {"layer": entries}}]}
    with writing(path) as file:
        file.write(json.dumps(document, indent=1, ensure_ascii=False).encode())
    log.warning("%s did not exist, and now lists each layer's settings; edit it and convert again", path)
