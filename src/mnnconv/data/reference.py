"""A reference: inputs, and the outputs that a source framework gave for them. A saved one needs no framework.

Format 1, which every later release must open, is an `.npz` file. Its array `mnnconv_reference` is UTF-8 JSON with
`version`, `origin`, `quantized`, and the names of the `inputs` and `outputs`; their arrays are `input_0`, `output_0`...
It may also have `disagreements`, a list of objects with the fields of `Disagreement`.
"""

from __future__ import annotations

import json
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mnnconv.data import arrays
from mnnconv.errors import CheckError, InvalidModelError, UnsupportedError

VERSION = 1
_HEADER = "mnnconv_reference"


@dataclass(frozen=True)
class Disagreement:
    """How far an output moves when the source's framework runs in another way, such as "without XNNPACK".

    `rel_l2` is that of its worst `part`, and None if its shape changes or it becomes NaN.
    """

    output: str
    variant: str
    rel_l2: float | None
    part: str = ""


@dataclass(frozen=True)
class Reference:
    """An output is None if the model has it and the source does not. `quantized` says that the source is 8-bit."""

    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray | None]
    origin: str
    quantized: bool = False
    shaped: bool = True  # outputs that were read from text have no shape
    disagreements: tuple[Disagreement, ...] = ()

    def expected(self, name: str, actual: np.ndarray | None) -> np.ndarray | None:
        array = self.outputs[name]
        if self.shaped or array is None or actual is None or array.size != actual.size:
            return array
        return array.reshape(actual.shape)

    def save(self, path: Path) -> None:
        outputs = {name: array for name, array in self.outputs.items() if array is not None}
        if missing := [name for name in self.outputs if name not in outputs]:
            raise CheckError(f"no reference was saved: the source has no output {missing[0]!r}")
        header = {
            "version": VERSION,
            "origin": self.origin,
            "quantized": self.quantized,
            "inputs": list(self.inputs),
            "outputs": list(outputs),
        }
        if self.disagreements:
            header["disagreements"] = [asdict(found) for found in self.disagreements]
        contents = {_HEADER: np.frombuffer(json.dumps(header).encode(), np.uint8)}
        contents |= {f"input_{i}": array for i, array in enumerate(self.inputs.values())}
        contents |= {f"output_{i}": array for i, array in enumerate(outputs.values())}
        arrays.save(path, contents)

    @staticmethod
    def load(path: Path) -> Reference:
        contents = arrays.load(path)
        if not isinstance(contents, dict) or _HEADER not in contents:
            raise InvalidModelError(f"{path} is not a reference; make one with `mnnconv verify --save-reference`")
        try:
            header = json.loads(contents[_HEADER].tobytes())
            if header["version"] > VERSION:
                raise UnsupportedError(f"{path} is a reference of format {header['version']}; upgrade mnnconv")
            inputs = {str(name): contents[f"input_{i}"] for i, name in enumerate(header["inputs"])}
            outputs = {str(name): contents[f"output_{i}"] for i, name in enumerate(header["outputs"])}
            if not outputs or any(array.dtype.kind not in "fiub" for array in outputs.values()):
                raise ValueError("no numbers to compare")
            disagreements = tuple(map(_disagreement, header.get("disagreements", ())))
            origin, quantized = str(header["origin"]), bool(header["quantized"])
            return Reference(inputs, {**outputs}, origin, quantized, disagreements=disagreements)
        except (ValueError, KeyError, TypeError, RecursionError):
            raise InvalidModelError(f"the reference {path} is damaged; save it again") from None


def _disagreement(entry: Mapping[str, Any]) -> Disagreement:
    rel_l2 = None if entry["rel_l2"] is None else float(entry["rel_l2"])
    return Disagreement(str(entry["output"]), str(entry["variant"]), rel_l2, str(entry["part"]))


def is_reference(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return f"{_HEADER}.npy" in archive.namelist()
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return path.suffix == ".npz"
