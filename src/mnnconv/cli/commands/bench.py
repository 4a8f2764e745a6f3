from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from mnnconv.cli import reports, units
from mnnconv.cli.command import JunitOptions, ModelArgument, ResultFile, html_option, takes
from mnnconv.cli.junit import Case
from mnnconv.cli.terminal import Terminal
from mnnconv.errors import CheckError
from mnnconv.pipeline.options.parsers import size_text
from mnnconv.pipeline.options.tasks import BenchOptions

if TYPE_CHECKING:
    from mnnconv.benchmark.timing import Benchmark
    from mnnconv.runtime.backend import Timing


class Arguments(ModelArgument, BenchOptions, JunitOptions):
    html: ResultFile = html_option("with the graph coloured by time")


@takes(Arguments)
def command(options: Arguments, terminal: Terminal) -> int:
    """Measure load time, latency and memory, on this machine, in mnnconv's runtime or in stock MNN.

    \b
      mnnconv bench model.mnn --threads 4 --profile
      mnnconv bench model.mnn --stock --threads 4
      mnnconv bench model.mnn --inputShape ids:1,128 --max-latency 20ms
    """
    path = options.model
    result, report = options.measure(path, profiled=options.html is not None)
    if options.profile and result.steps:
        _show_profile(terminal, result.steps)
    terminal.facts({"model": str(path), **_facts(result, options)})
    reports.show(terminal, report)
    if options.html:
        from mnnconv.cli import pages

        pages.write(terminal, pages.benchmarked(path, result, report), options.html)
    checks = {key: value for key, value in reports.document(report).items() if key in ("passed", "gates", "failures")}
    cases = [Case(str(path), "bench", output=f"median {units.duration(result.latency.median)}")]
    terminal.result({**_document(result, options), **checks}, [*cases, *reports.cases(str(path), report)])
    return 0 if report.passed else CheckError.exit_code


def _facts(result: Benchmark, options: Arguments) -> dict[str, str]:
    latency = result.latency
    ranges = ", ".join(f"{name} {sizes}".strip() for name, sizes in _ranges(result).items())
    spread = {"fastest": latency.fastest, "p90": latency.p90, "p99": latency.p99}
    tail = ", ".join(f"{name} {units.duration(seconds)}" for name, seconds in spread.items())
    return {
        "inputs": units.shapes(result.input_shapes),
        **({"later inputs": ranges} if ranges else {}),
        "backend": _backend(result, options),
        "load": units.duration(result.load),
        "first run": units.duration(result.first_run),
        **{f"{state} start": units.duration(seconds) for state, seconds in result.starts.items()},
        "latency": f"median {units.duration(latency.median)} ({tail}; {units.plural(latency.runs, 'run')})",
        "runs per second": f"{1 / latency.mean:,.1f}",
        "peak memory": units.size(result.peak_memory) if result.peak_memory else "unknown",
    }


def _backend(result: Benchmark, options: Arguments) -> str:
    threads = units.plural(options.threads or 1, "thread")
    if not (result.stock and (settings := options.stock_settings())):
        precision = ", half precision" if options.precision == "half" else ""
        return f"{options.backend}, {result.device or threads}{precision}"
    device = f"cpu, {threads}" if settings.backend == "cpu" else settings.backend
    modes = f"{settings.precision} precision" + (", low memory" if result.stock_memory == "low" else "")
    return f"stock MNN {result.stock.version} on {result.stock.machine}: {device}, {modes}"


def _ranges(result: Benchmark) -> dict[str, str]:
    return {name: f"[{','.join(map(size_text, shape))}]" for name, shape in (result.ranges or {}).items()}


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


def _document(result: Benchmark, options: Arguments) -> dict[str, Any]:
    latency = result.latency
    times = {"load": result.load, "first_run": result.first_run, "median": latency.median, "min": latency.fastest}
    times |= {"mean": latency.mean, "p90": latency.p90, "p99": latency.p99}
    times |= {f"{state}_start": seconds for state, seconds in result.starts.items()}
    settings, stock = options.stock_settings(), None
    if result.stock and settings:
        stock = asdict(result.stock) | {"precision": settings.precision, "memory": result.stock_memory}
    document = {
        "model": options.model,
        "stock": stock,
        "backend": settings.backend if settings else options.backend,
        "device": result.device,
        "threads": options.threads or 1,
        "precision": None if stock else options.precision,
        "inputs": [{"name": name, "shape": shape} for name, shape in result.input_shapes.items()],
        "ranges": _ranges(result) or None,
        "runs": latency.runs,
        **{f"{name}_ms": seconds * 1e3 for name, seconds in times.items()},
        "runs_per_second": 1 / latency.mean,
        "peak_memory_bytes": result.peak_memory,
    }
    return document | {"profile": [_step(step) for step in result.steps]} if options.profile else document


def _step(step: Timing) -> dict[str, Any]:
    described = {key: getattr(step, key) for key in ("name", "op", "kernel", "backend", "shape", "flops")}
    return described | {"ms": step.seconds * 1e3, "gflops": step.flops / step.seconds / 1e9 if step.seconds else None}
