"""Use an installed mnnconv as its users do: convert, quantize and verify a model through the scripts.

Run it with the Python that mnnconv is installed in. It needs nothing else, and works in a temporary folder.
"""

from __future__ import annotations

import json
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

SCRIPTS = Path(sysconfig.get_path("scripts"))
TRAINER = Path(__file__).resolve().parents[1] / "examples" / "train_shapes.py"

COMMANDS = [
    "mnnconvert -f ONNX --modelFile shapes.onnx --MNNModel shapes.mnn --saveExternalData",
    "mnnconv verify shapes.mnn --against shapes.onnx",
    "mnnconv quantize shapes.mnn -o int8.mnn --data samples.npy --min-agreement 0.95",
    "mnnconv verify int8.mnn --against shapes.onnx --input samples.npy --max-rel-l2 0.05",
    "mnnconv bench int8.mnn --threads 2 --runs 20",
    "mnnconv inspect int8.mnn --html int8.html",
    "mnnconv compile int8.mnn -o project --inputShape 1,1,32,32",
    "mnnconv completion bash",
]


def run(command: list[str | Path], folder: str) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def main() -> None:
    with tempfile.TemporaryDirectory(suffix=" mod\N{LATIN SMALL LETTER E WITH GRAVE}les") as folder:
        run([sys.executable, TRAINER, "."], folder)
        for command in COMMANDS:
            program, *arguments = command.split()
            run([SCRIPTS / program, *arguments], folder)
            print(f"ok  {command}", flush=True)
        sets = json.loads(run([SCRIPTS / "mnnconv", "devices", "--json"], folder))["cpu"]["instruction_sets"]
    if sets == ["portable"]:
        sys.exit("the build has no SIMD kernels for this processor")
    print(f"Python {sys.version.split()[0]} on {sysconfig.get_platform()}, with {', '.join(sets)}")


if __name__ == "__main__":
    main()
