"""What a CI job does: build a list of models, and hold each to a saved reference and a size limit.

python examples/ci.py FOLDER
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import train_shapes

MODELS = """
[[model]]
source = "shapes.onnx"
output = "dist/shapes.mnn"
reference = "shapes.npz"
max_size = "100kB"
"""


def mnnconv(*arguments):
    subprocess.run([sys.executable, "-m", "mnnconv", *arguments], check=True)  # a failed gate fails the job


def main(folder):
    rng, source = np.random.default_rng(0), folder / "shapes.onnx"
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(train_shapes.export(train_shapes.untrained(rng)), source)
    (folder / "models.toml").write_text(MODELS)

    # Once, where the source's framework is installed. Commit the reference.
    mnnconv("convert", source, "-o", folder / "shapes.mnn", "--verify", "--save-reference", folder / "shapes.npz")

    # In every job. The second build finds nothing changed.
    for _ in range(2):
        mnnconv("build", folder / "models.toml", "--junit", folder / "report.xml")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
