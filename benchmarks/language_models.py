"""A language model's prompt and decoding, beside stock MNN's engine and llama.cpp's pure Q4_0.

python -m benchmarks.language_models SOURCE_FOLDER EXPORTED_FOLDER [--stock-folder FOLDER] [--threads 2]

It needs `pip install llama-cpp-python gguf`, which compiles llama.cpp for this machine.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks import race
from benchmarks.floor import peak_bandwidth
from mnnconv import LanguageModel
from mnnconv.llm import speed
from mnnconv.llm.folder import Folder
from mnnconv.llm.runner import Runner
from mnnconv.runtime.options import SessionOptions
from mnnconv.stock.client import Stock
from mnnconv.stock.settings import StockSettings

PROMPT, SHORT_PROMPT, NEW_TOKENS = 512, 8, 128


def ours(folder, threads):
    return speed.our_timer(LanguageModel(folder, threads))


def llama_cpp(path, threads, flash_attention):
    import llama_cpp as llama

    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(os.fsencode(path), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = 1024, threads, threads
    settings.flash_attn_type = int(flash_attention)
    context = llama.llama_init_from_model(model, settings)
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def following(ids):
        tokens = (llama.llama_token * len(ids))(*ids)
        if llama.llama_decode(context, llama.llama_batch_get_one(tokens, len(ids))):
            raise SystemExit("llama.cpp failed")
        return int(np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (vocabulary,)).argmax())

    def timer(prompt, count):
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        start = time.perf_counter()
        token = following(prompt)
        middle = time.perf_counter()
        for _ in range(count):
            token = following([token])
        return middle - start, time.perf_counter() - middle

    return timer


@functools.cache
def _loaded(engine, *arguments):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    return engine(*arguments)


def _timed(contender, prompt, count):
    return _loaded(*contender)(prompt, count)


def in_child(stack, *contender):
    pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
    return lambda prompt, count: pool.submit(_timed, contender, prompt, count).result()


def take_turns(timers, prompt, rounds):
    """For each engine, the median tokens a second of the prompt and of the decoding after it."""
    times = {name: [] for name in timers}
    for timer in timers.values():
        timer(prompt, 2)
    for _ in range(rounds):
        for name, timer in timers.items():
            time.sleep(race.PAUSE)
            times[name].append(timer(prompt, NEW_TOKENS))
    medians = {name: map(statistics.median, zip(*samples, strict=True)) for name, samples in times.items()}
    return {name: (len(prompt) / reading, NEW_TOKENS / decoding) for name, (reading, decoding) in medians.items()}


def show(label, speeds):
    ours, *peers = speeds
    race.row(label, *speeds, ours / max(peers))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--stock-folder", type=Path, help="from stock's exporter, for its engine; by default ours")
    parser.add_argument("--gguf", type=Path, help="where to keep llama.cpp's file between runs")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompts", type=int, nargs="+", default=[PROMPT, SHORT_PROMPT], help="their lengths")
    options = parser.parse_args()
    folder, threads = Folder(options.folder), options.threads
    with ExitStack() as stack:
        gguf = options.gguf or Path(stack.enter_context(tempfile.TemporaryDirectory())) / "model.gguf"
        if not gguf.exists():
            from benchmarks.gguf_files import write_q4_0

            write_q4_0(options.source, gguf)
        stock = stack.enter_context(Stock(StockSettings(memory="low", threads=threads)))
        timers = {
            "mnnconv": in_child(stack, ours, options.folder, threads),
            "stock MNN": speed.stock_timer(stock, Folder(options.stock_folder or options.folder)),
            "llama.cpp": in_child(stack, llama_cpp, gguf, threads, False),
            "with flash attention": in_child(stack, llama_cpp, gguf, threads, True),
        }
        results = {n: take_turns(timers, speed.random_prompt(folder, n), options.rounds) for n in options.prompts}

    race.header(f"Tokens a second, {threads} threads", *timers, "Speed over the fastest peer")
    for length, speeds in results.items():
        if length > SHORT_PROMPT:
            show(f"A prompt of {length}", [reading for reading, _ in speeds.values()])
        show(f"Decoding {NEW_TOKENS} after {length}", [decoding for _, decoding in speeds.values()])
    runner, bandwidth = Runner(folder, SessionOptions(activations="int8")), peak_bandwidth(threads)
    print(f"\nThese threads read memory at {bandwidth:.1f} GB/s.")
    for length, speeds in results.items():
        read = runner.weight_bytes + runner.cache_bytes_per_token * (length + NEW_TOKENS / 2)
        share = read * speeds["mnnconv"][1] / 1e9 / bandwidth
        print(f"After {length}, a token reads {read / 1e6:.0f} MB of weights and cache, at {share:.0%} of that.")


if __name__ == "__main__":
    main()
