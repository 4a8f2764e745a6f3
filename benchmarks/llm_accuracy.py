"""Accuracy of SmolLM2-135M-Instruct's export in stock's engine: `python -m benchmarks.llm_accuracy`.

It is scored on text that people wrote and that comes with Python. No default was chosen on that text.
"""

import argparse
import inspect
import json
import shutil
import sys
import sysconfig
import tempfile
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import snapshot_download

from benchmarks.conversion import measure
from benchmarks.race import header, row
from mnnconv.llm import reference
from mnnconv.llm.folder import Folder
from mnnconv.llm.source import open_source
from mnnconv.llm.verification.divergence import Divergence
from mnnconv.llm.verification.engines import StockEngine
from mnnconv.stock.client import Stock
from mnnconv.stock.settings import StockSettings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = {
    "Licence": Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text(encoding="utf-8"),
    "Manual": topics["execmodel"] + topics["objects"] + topics["exceptions"],
    "Code": inspect.getsource(textwrap),
}
PASSAGES, LENGTH = 2, 512


def passages(source):
    """[texts * PASSAGES, LENGTH], from the start of equal parts of each text."""
    encoded = (source.tokenizer.encode(text).ids for text in TEXTS.values())
    return np.array([part[:LENGTH] for ids in encoded for part in np.array_split(ids, PASSAGES)])


def with_dynamic_option(folder, option, copy):
    config = shutil.copytree(folder, copy) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dynamic_option": option}))
    return copy


def report(name, folder, model, ids, states):
    ends, meters = model.ends(), [Divergence() for _ in ids]
    with Stock(StockSettings(memory="low"), timeout=3600) as stock:
        engine = StockEngine(Folder(folder), stock)
        for meter, passage, state in zip(meters, ids, states, strict=True):
            meter.add(reference.head_logits(model.architecture, ends, state), engine.logits(passage), passage[1:])
    kl, top1 = np.array([[meter.kl, meter.top1] for meter in meters]).T
    perplexity, of_float = np.exp(np.log([[meter.perplexity, meter.float_perplexity] for meter in meters]).mean(0))
    size = sum(path.stat().st_size for name in ("llm.mnn", "llm.mnn.weight") for path in folder.glob(name))
    bits, divergences = 8 * size / model.architecture.weight_count, [kl.mean(), *kl.reshape(len(TEXTS), -1).mean(1)]
    scores = f"{top1.mean():.1%}", f"{perplexity:.2f}", f"{of_float:.2f}"
    row(name, f"{bits:.2f}", *(f"{value:.3f}" for value in divergences), *scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `mnnconv llm export`.")
    parser.add_argument("-o", "--output", type=Path, help="Keep the export in this folder.")
    parser.add_argument("--beside", type=Path, help="A folder that stock's exporter wrote from the same model.")
    parser.add_argument("--dynamic-option", type=int, help="Also run our folder with this setting of the engine.")
    options, flags = parser.parse_known_args()
    downloaded = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    with tempfile.TemporaryDirectory() as name:
        ours = options.output or Path(name, "ours")
        seconds, megabytes = measure([sys.executable, "-m", "mnnconv", "llm", "export", downloaded, "-o", ours, *flags])
        print(f"The export took {seconds:.0f} s with its check, and {megabytes / 1e3:.1f} GB.", flush=True)
        source = open_source(downloaded)
        ids = passages(source)
        float_run = source.model, ids, reference.hidden_states(source.model, ids)
        header("Export", "Bits a weight", "KL divergence", *TEXTS, "Top-1 agreement", "Perplexity", "In float")
        report("mnnconv", ours, *float_run)
        if (option := options.dynamic_option) is not None:
            report(f"With `dynamic_option` {option}", with_dynamic_option(ours, option, Path(name, "copy")), *float_run)
        if options.beside:
            report("Stock's exporter", options.beside, *float_run)


if __name__ == "__main__":
    main()
