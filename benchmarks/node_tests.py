"""How many of the node tests that the onnx package generates pass: `python -m benchmarks.node_tests`."""

import tempfile
from pathlib import Path

import onnx

from benchmarks.race import header, row
from tests.frontends.onnx.test_node_cases import tally


def main():
    with tempfile.TemporaryDirectory() as folder:
        counts, faults = tally(Path(folder))
    header("onnx", "Cases", "Pass in our runtime and in stock MNN", "Share", "Refused", "Wrong")
    share = f"{counts['passed'] / counts.total():.1%}"
    row(onnx.__version__, f"{counts.total():,}", f"{counts['passed']:,}", share, counts["refused"], counts["wrong"])
    if faults:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
