"""What a file's metadata records of its conversion, so that verifying it takes no flags."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mnnconv.files import read_text


@dataclass(frozen=True)
class Provenance:
    """Where the source was cut, the `prototxt_digest` of a Caffe source, and a chosen signature. It holds no path."""

    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    prototxt: str = ""
    signature: str = ""

    def as_metadata(self) -> dict[str, str]:
        return {f"mnnconv.{key}": json.dumps(value) for key, value in asdict(self).items() if value}

    @staticmethod
    def from_metadata(metadata: Mapping[str, str]) -> Provenance:
        """Entries that another program wrote under our keys count as absent."""

        def entry(key: str) -> Any:
            return json.loads(metadata.get(f"mnnconv.{key}", '""'))

        try:
            inputs, outputs = tuple(map(str, entry("inputs"))), tuple(map(str, entry("outputs")))
            return Provenance(inputs, outputs, str(entry("prototxt")), str(entry("signature")))
        except (ValueError, TypeError, RecursionError):
            return Provenance()


def prototxt_digest(path: Path) -> str:
    """The same however the text is encoded, spaced or commented."""
    return hashlib.sha256(re.sub(r"#.*|\s", "", read_text(path)).encode()).hexdigest()[:16]
