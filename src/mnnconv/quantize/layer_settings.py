"""Stock's `--compressionParamsFile` in JSON: the width, the block size and the symmetry of each layer's weights."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mnnconv.errors import InvalidModelError, UnsupportedError, UsageError, suggestion
from mnnconv.files import read_text, writing
from mnnconv.quantize.settings import Compression
from mnnconv.schema import tables as t
from mnnconv.schema.model import VERSION

log = logging.getLogger(__name__)

#: The subgraph, which is empty for the main one, and the name of an op.
Key = tuple[str, str]


def resolve(settings: Compression, layers: Mapping[Key, t.Convolution2DCommon | None]) -> dict[Key, Compression]:
    """The settings of each layer. As in stock, a file that does not exist is written, to be edited."""
    chosen, path = dict.fromkeys(layers, settings), settings.params_file
    if path is None:
        return chosen
    if path.suffix.lower() != ".json":
        raise UnsupportedError(f"{path}: compression parameters are read from a .json file, not from protobuf")
    if not path.exists():
        _write(path, settings, layers)
        log.warning("%s did not exist, and now lists each layer's settings; edit it and convert again", path)
        return chosen
    try:
        for key, weight in _read(path):
            if key not in chosen:
                hint = suggestion(key[1], [name for _, name in layers])
                raise UsageError(f"the model has no layer {key[1]!r} with float weights{hint}")
            chosen[key] = _applied(settings, weight)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidModelError(f"{path} is not valid JSON: {error}") from None
    except (AttributeError, LookupError, TypeError):
        raise InvalidModelError(f"{path} does not hold compression parameters; name a new file to get one") from None
    return chosen


def _read(path: Path) -> Iterator[tuple[Key, Mapping[str, Any]]]:
    for algorithm in json.loads(read_text(path), object_hook=_snake_case)["algo"]:
        if algorithm.get("type") in ("PRUNE", 1):
            log.warning("the pruning in %s changes nothing: weights are stored densely", path)
        for layer in algorithm.get("quant_params", {}).get("layer", []):
            if any(part.get("scales") for side in ("input", "weight", "output") for part in layer.get(side, [])):
                raise UnsupportedError(
                    f"{path} holds scales from training; export the model with its Quantize and Dequantize nodes"
                )
            for weight in layer.get("weight", [])[:1]:
                yield (layer.get("subgraph_name", ""), layer.get("op_name") or weight["name"]), weight


def _snake_case(table: Mapping[str, Any]) -> dict[str, Any]:
    """Protobuf's JSON allows `opName` and `op_name` alike."""
    return {re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in table.items()}


def _applied(settings: Compression, weight: Mapping[str, Any]) -> Compression:
    bits, block = int(weight.get("bits", settings.bits or 0)), int(weight.get("block_size", settings.block or 0))
    asymmetric = settings.hqq or bool(weight.get("asymmetric", settings.asymmetric))
    return replace(settings, bits=bits or None, block=block if block > 0 else None, asymmetric=asymmetric)


def _write(path: Path, settings: Compression, layers: Mapping[Key, t.Convolution2DCommon | None]) -> None:
    entries = []
    for (subgraph, name), common in layers.items():
        assert common
        weight = {"bits": settings.bits or 0, "asymmetric": settings.asymmetric, "blockSize": settings.block or -1}
        sizes = {"inputChannel": common.inputCount, "outputChannel": common.outputCount}
        conv = sizes | {"kernelSize": [common.kernelX, common.kernelY]}
        entry = {"opName": name, "weight": [{"name": name, **weight}], "conv": conv}
        entries.append(entry | {"subgraphName": subgraph} if subgraph else entry)
    document = {"version": VERSION, "algo": [{"type": "QUANTIZE", "quantParams": {"layer": entries}}]}
    with writing(path) as file:
        file.write(json.dumps(document, indent=1, ensure_ascii=False).encode())
