from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from mnnconv.cli import options, reports, units
from mnnconv.cli.junit import Case
from mnnconv.cli.options import POSITIVE, Values, option
from mnnconv.cli.terminal import Terminal
from mnnconv.errors import CheckError

if TYPE_CHECKING:
    from mnnconv.benchmark.timing import Benchmark
    from mnnconv.runtime.backend import Timing


@options.command(
    options.model_argument(),
    *options.section(
        "Measuring",
        option("-n --runs", "How many runs to time; by default, a second's worth.", type=POSITIVE, metavar="N"),
        option("--warmup", "Untimed runs first; 3 by default.", type=click.IntRange(min=0), default=3, metavar="N"),
        option("--profile", "Also time each op.", is_flag=True),
    ),
    *options.engine_options(),
    *options.input_options(),
    *options.gate_options(),
    options.html("with the graph coloured by time"),
)
def command(values: Values, terminal: Terminal) -> int:
    """Measure load time, latency and memory, on this machine and in mnnconv's runtime.

    \b
      mnnconv bench model.mnn --threads 4 --profile
      mnnconv bench model.mnn --inputShape ids:1,128 --max-latency 20ms
    """
    from mnnconv.benchmark.timing import benchmark
    from mnnconv.inspection import require_mnn
    from mnnconv.verification.check import Gate, Report, size_gates

    path, engine, inputs = require_mnn(values.model), options.engine(values), options.inputs(values)
    profiled = values.profile or values.html is not None
    result = benchmark(path, engine, inputs, runs=values.runs, warmup=values.warmup, profiled=profiled)
    gates = size_gates(path, values.max_size)
    if values.max_latency:
        gates += (Gate("latency", result.latency.median, values.max_latency),)
    report = Report(gates=gates)
    if values.profile and result.steps:
        _show_profile(terminal, result.steps)
    terminal.facts({"model": str(path), **_facts(result, values)})
    reports.show(terminal, report)
    if values.html:
        from mnnconv.cli import pages

        pages.write(terminal, pages.benchmarked(path, result, report), values.html)
    checks = {key: value for key, value in reports.document(report).items() if key in ("passed", "gates", "failures")}
    cases = [Case(str(path), "bench", output=f"median {units.duration(result.latency.median)}")]
    terminal.result({**_document(result, values), **checks}, [*cases, *reports.cases(str(path), report)])
    return 0 if report.passed else CheckError.exit_code


def _facts(result: Benchmark, values: Values) -> dict[str, str]:
    latency = result.latency
    spread = {"fastest": latency.fastest, "p90": latency.p90, "p99": latency.p99}
    tail = ", ".join(f"{name} {units.duration(seconds)}" for name, seconds in spread.items())
    return {
        "inputs": units.shapes(result.input_shapes),
        "backend": f"{values.backend}, {result.device or units.plural(values.threads, 'thread')}",
        "load": units.duration(result.load),
        "first run": units.duration(result.first_run),
        **{f"{state} start": units.duration(seconds) for state, seconds in result.starts.items()},
        "latency": f"median {units.duration(latency.median)} ({tail}; {units.plural(latency.runs, 'run')})",
        "runs per second": f"{1 / latency.mean:,.1f}",
        "peak memory": units.size(result.peak_memory) if result.peak_memory else "unknown",
    }


def _show_profile(terminal: Terminal, steps: Sequence[Timing]) -> None:
    total = sum(step.seconds for step in steps)
    cost = [">ms", ">share", ">GFLOP/s"]
    rows = [[*_cost([s], total), s.op, units.shape(s.shape), s.backend, s.kernel, s.name] for s in steps]
    terminal.table([*cost, "op", "shape", "backend", "kernel", "name"], rows)
    terminal.line()
    kinds: dict[str, list[Timing]] = {}
    for step in steps:
        kinds.setdefault(step.op, []).append(step)
    ranked = sorted(kinds.items(), key=lambda kind: -sum(step.seconds for step in kind[1]))
    rows = [[*_cost(members, total), op, str(len(members))] for op, members in [*ranked, ("all", steps)]]
    terminal.table([*cost, "op", ">steps"], rows)
    terminal.line()


def _cost(steps: Sequence[Timing], total: float) -> list[str]:
    seconds, flops = sum(step.seconds for step in steps), sum(step.flops for step in steps)
    rate = f"{flops / seconds / 1e9:.1f}" if flops and seconds else "-"
    return [f"{seconds * 1e3:.3f}", f"{seconds / (total or 1):.1%}", rate]


def _document(result: Benchmark, values: Values) -> dict[str, Any]:
    latency = result.latency
    times = {"load": result.load, "first_run": result.first_run, "median": latency.median, "min": latency.fastest}
    times |= {"mean": latency.mean, "p90": latency.p90, "p99": latency.p99}
    times |= {f"{state}_start": seconds for state, seconds in result.starts.items()}
    document = {
        "model": values.model,
        "backend": values.backend,
        "device": result.device,
        "threads": values.threads,
        "inputs": [{"name": name, "shape": shape} for name, shape in result.input_shapes.items()],
        "runs": latency.runs,
        **{f"{name}_ms": seconds * 1e3 for name, seconds in times.items()},
        "runs_per_second": 1 / latency.mean,
        "peak_memory_bytes": result.peak_memory,
    }
    return document | {"profile": [_step(step) for step in result.steps]} if values.profile else document


def _step(step: Timing) -> dict[str, Any]:
    described = {key: getattr(step, key) for key in ("name", "op", "kernel", "backend", "shape", "flops")}
    return described | {"ms": step.seconds * 1e3, "gflops": step.flops / step.seconds / 1e9 if step.seconds else None}
