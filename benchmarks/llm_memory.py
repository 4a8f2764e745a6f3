"""Time and peak memory of exporting a random model as wide as Qwen2.5-1.5B: `python -m benchmarks.llm_memory [LAYERS]`.

With the default 28 layers it has 1.5 billion weights.
"""

import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.conversion import measure
from benchmarks.race import header, row
from tests.support.llm import write_source

SIZES = {
    "vocab_size": 151_936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "tie_word_embeddings": True,
}


def main(layers=28):
    with tempfile.TemporaryDirectory() as name:
        source, target = Path(name, "source"), Path(name, "exported")
        with ProcessPoolExecutor(1) as other:  # a child's peak starts at that of its parent
            other.submit(write_source, source, "qwen2", num_hidden_layers=layers, **SIZES).result()
        seconds, megabytes = measure([sys.executable, "-m", "mnnconv", "llm", "export", source, "-o", target])
    header("Layers", "Time, min", "Peak memory, GB")
    row(layers, f"{seconds / 60:.1f}", f"{megabytes / 1e3:.1f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
