"""The options of `mnnconv compile`."""

from __future__ import annotations

import re

from mnnconv.errors import UsageError
from mnnconv.pipeline.options.base import Options
from mnnconv.pipeline.options.kinds import Integer, Shapes, Text, Value
from mnnconv.runtime.options import CHOICES, Activations, Precision, SessionOptions
from mnnconv.runtime.standalone.target import ISAS, NATIVE, Target

MAX_NAME = 64
_MAX_THREADS = 256  # a run keeps the state of each on its stack


def _name(text: str) -> str:
    if not re.fullmatch(rf"[A-Za-z0-9_]{{1,{MAX_NAME}}}", text):
        raise UsageError(f"it must be 1 to {MAX_NAME} ASCII letters, digits or underscores, not {text!r}")
    return text


class CompileOptions(Options, section="Target"):
    name: Value[str | None] = Value(
        "--name",
        "The library, its header and its functions are called mnn_NAME; by default after the model's file.",
        _name,
        metavar="NAME",
        section="Project",
    )
    input_shape: Shapes = Shapes(
        "--inputShape",
        "Sizes for a dynamic input, as in image:1,3,224,224.",
        aliases="--input-shape --shape",
        section="Project",
    )
    shapes: Shapes = input_shape.synonym()
    isa: Text[str] = Text(
        "--isa",
        f"{NATIVE} (the default) for this machine's processor, or {', '.join(ISAS[1:])}. neon runs on all 64-bit Arm.",
        choices=ISAS,
        default=NATIVE,
        metavar="NAME",
    )
    threads: Integer[int] = Integer(
        "-t --threads", "How many threads compute in a run; 1 by default.", default=1, most=_MAX_THREADS
    )
    precision: Text[Precision] = Text(
        "--precision",
        "float (the default), or half to multiply in 16 bits, on the avx512 and neon sets.",
        choices=CHOICES["precision"],
        default=SessionOptions.precision,
        metavar="NAME",
    )
    activations: Text[Activations] = Text(
        "--activations",
        "float (the default), or int8 to keep dense layers' packed weights and multiply them as integers.",
        choices=CHOICES["activations"],
        default=SessionOptions.activations,
        metavar="NAME",
    )

    def target(self) -> Target:
        session = SessionOptions(threads=self.threads, precision=self.precision, activations=self.activations)
        return Target(self.isa, session)
