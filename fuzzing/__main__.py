"""Fuzz the readers with mutated files, or compare runtimes on random graphs. It exits with 1 if it finds a fault.

python -m fuzzing files --count 100000 --sanitize
python -m fuzzing graphs --count 2000
python -m fuzzing arm --count 2000
python -m fuzzing graphs --count 5000 --parameters
python -m fuzzing graphs --count 500 --backend vulkan
python -m fuzzing files --only 4711
"""

from __future__ import annotations

import argparse
import logging
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # each thread's buffers would count against the memory cap

from fuzzing import corpus, worker

BUILD = corpus.ROOT / "build" / "fuzz"
MEMORY_DISK = Path("/dev/shm")


def main() -> int:
    parser = argparse.ArgumentParser("fuzzing", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["files", "graphs", "arm"])
    parser.add_argument("--count", type=int, default=1000, help="how many cases")
    parser.add_argument("--first", type=int, default=0, help="the number of the first case, which seeds it")
    parser.add_argument("--only", type=int, nargs="+", help="run the cases with these numbers")
    parser.add_argument("--parameters", action="store_true", help="give every graph run-time parameters")
    parser.add_argument("--backend", help="run the graphs on this GPU backend, in place of the CPU and stock MNN")
    parser.add_argument("--sanitize", action="store_true", help="run the kernels under AddressSanitizer and UBSan too")
    parser.add_argument("--kernels", type=Path, help="a folder that keeps the sanitized kernels for the next run")
    parser.add_argument("--seeds", type=Path, default=BUILD / "seeds.pickle", help="gathered from the tests if missing")
    parser.add_argument("--faults", type=Path, default=BUILD / "faults", help="where the models that fail are kept")
    options = parser.parse_args()
    if options.backend and options.what != "graphs":
        parser.error("--backend is for graphs")
    logging.disable()
    fastest = MEMORY_DISK if MEMORY_DISK.is_dir() else None  # it may not allow programs to run
    with tempfile.TemporaryDirectory(dir=fastest) as folder, tempfile.TemporaryDirectory() as scratch:
        if options.what == "files":
            from fuzzing.files import Files

            kernels = options.kernels or Path(scratch)
            cases = Files(corpus.load(options.seeds), Path(folder), kernels if options.sanitize else None)
        elif options.what == "arm":
            from fuzzing.arm import ArmGraphs

            cases = ArmGraphs(Path(folder), options.parameters)
        elif options.backend:
            from fuzzing.graphs import GpuGraphs

            cases = GpuGraphs(Path(folder), options.parameters, options.backend)
        else:
            from fuzzing.graphs import Graphs

            cases = Graphs(Path(folder), options.parameters)
        numbers = options.only or range(options.first, options.first + options.count)
        return _run(cases, numbers, options.faults, capped=not options.backend)


def _run(cases, numbers: Sequence[int], folder: Path, capped: bool) -> int:
    """The first fault of each kind is shown in full."""
    counts, faults = Counter(), {}
    for done, (number, outcome) in enumerate(worker.outcomes(cases, numbers, cases.prepare, capped), 1):
        counts[outcome.kind] += 1
        if outcome.report:
            folder.mkdir(parents=True, exist_ok=True)
            path = cases.save(number, folder)
            if outcome.kind not in faults:
                print(f"== {outcome.kind}: {path}\n{outcome.report}", flush=True)
            faults.setdefault(outcome.kind, []).append(number)
        if done % max(len(numbers) // 20, 500) == 0:
            print(f"{done:,} of {len(numbers):,}; {len(faults)} kinds of fault", file=sys.stderr, flush=True)
    for kind, count in sorted(counts.items(), key=lambda item: (item[0] in faults, item[0])):
        print(f"{count:8,}  {kind}", *faults.get(kind, [])[:8])
    seconds = sum(os.times()[:4])
    print(f"{counts.total():,} cases, {sum(map(len, faults.values()))} faults, {seconds:.0f} s of processor time")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
