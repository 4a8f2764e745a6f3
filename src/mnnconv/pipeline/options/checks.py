"""The options that hold a file to expected outputs, to a size and to a latency."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from mnnconv.pipeline.options import parsers
from mnnconv.pipeline.options.base import Options
from mnnconv.pipeline.options.kinds import File, Flag, NewFile, Value
from mnnconv.pipeline.options.runtime import RuntimeOptions
from mnnconv.pipeline.options.stock import StockOptions

if TYPE_CHECKING:
    from mnnconv.data.inputs import Inputs
    from mnnconv.verification.check import Check

log = logging.getLogger(__name__)


class GateOptions(Options, section="Checks"):
    max_size: Value[int | None] = Value(
        "--max-size", "Fail if the file is larger, as in 5MB.", parsers.size, metavar="SIZE"
    )
    max_latency: Value[float | None] = Value(
        "--max-latency", "Fail if a median run is slower, as in 20ms.", parsers.duration, metavar="TIME"
    )


class ComparisonOptions(StockOptions, section="Checks"):
    """How outputs are compared. Each of these is an error where there is nothing to compare with."""

    max_rel_l2: Value[float | None] = Value(
        "--max-rel-l2",
        "Fail above this relative L2 error; 1e-3 by default, and 5e-2 for a quantized source or halves on the CPU.",
        parsers.limit,
        aliases="--tolerance",
        metavar="LIMIT",
    )
    max_mse: Value[float | None] = Value(
        "--max-mse", "Also fail above this mean squared error.", parsers.limit, metavar="LIMIT"
    )


class CheckOptions(ComparisonOptions, GateOptions, RuntimeOptions, section="Checks"):
    reference: File[Path | None] = File(
        "--reference", "Compare with a file from --save-reference, which needs no framework."
    )
    testdir: File[Path | None] = File("--testdir", "Compare with a folder of input.json and <name>.txt files.")
    threshold: Value[float | None] = Value(
        "--thredhold",
        "The limit for --testdir, as a share of the largest value; 0.01 by default.",
        parsers.limit,
        aliases="--threshold",
        metavar="LIMIT",
    )
    save_reference: NewFile[Path | None] = NewFile(
        "--save-reference", "Save the inputs and the source's outputs, for --reference."
    )
    simulate_float16: Flag = Flag(
        "--simulate-float16", "Simulate stock's low precision, and name the first layer that overflows or drifts."
    )

    def unused_without_a_reference(self) -> list[str]:
        """The options given that need something to compare with. A simulation of float16 compares with float32."""
        used = {"max_rel_l2"} if self.simulate_float16 else set()
        return self.changed(*(key for key in ComparisonOptions.declared if key not in used))

    def limits(self, inputs: Inputs) -> Check:
        """A check with every limit, and nothing to compare with yet."""
        from mnnconv.verification.check import Check

        if self.threshold is not None and not self.testdir:
            log.warning("%s changes nothing without %s", self.spelling("threshold"), self.spelling("testdir"))
        return Check(
            inputs=inputs,
            session=self.session(),
            stock=self.stock_settings(),
            simulate_float16=self.simulate_float16,
            max_rel_l2=self.max_rel_l2,
            max_mse=self.max_mse,
            max_peak=Check.max_peak if self.threshold is None else self.threshold,
            max_bytes=self.max_size,
            max_seconds=self.max_latency,
            save_reference=self.save_reference,
        )
