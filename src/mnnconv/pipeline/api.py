"""The Python functions of the commands. Their keywords are the options of `mnnconv.pipeline.options`."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, Protocol, TypeAlias, TypeVar

from mnnconv.errors import CheckError, UsageError
from mnnconv.extras import install_extra
from mnnconv.files import PathLike, native_path
from mnnconv.frontends.selection import Selection
from mnnconv.inspection import require_mnn
from mnnconv.loader import load_model
from mnnconv.pipeline import job_files
from mnnconv.pipeline.job import Outcome, run
from mnnconv.pipeline.options.base import Options
from mnnconv.pipeline.options.compiling import CompileOptions
from mnnconv.pipeline.options.tasks import BenchOptions, ConvertOptions, PruneOptions, QuantizeOptions, VerifyOptions
from mnnconv.pipeline.options.training import TrainingOptions
from mnnconv.pipeline.outputs import protect

if TYPE_CHECKING:
    from mnnconv.benchmark.timing import Benchmark
    from mnnconv.pipeline.compiling import Compilation
    from mnnconv.quantize.compression import CompressionReport
    from mnnconv.quantize.pruning.report import PruningReport
    from mnnconv.quantize.report import Report as QuantizationReport
    from mnnconv.schema.compatibility import Requirement
    from mnnconv.verification.results import Report


class ExportedProgram(Protocol):
    """What `torch.export.export` returns."""

    @property
    def graph_signature(self) -> Any: ...


Source: TypeAlias = PathLike | ExportedProgram
Keywords = ParamSpec("Keywords")
Result = TypeVar("Result", covariant=True)


@dataclass(frozen=True)
class Conversion:
    """What `convert` wrote. `module_reasons` says why stock MNN needs its Module API for the file, if it does."""

    path: Path
    framework: str
    module_reasons: tuple[str, ...]
    #: In bytes, with the external weights.
    size: int
    checks: tuple[Report, ...]
    compression: CompressionReport | None
    quantization: QuantizationReport | None
    #: The oldest release of MNN that runs the file, and what in it needs a later one than 3.0.0.
    oldest_release: str
    release_reasons: tuple[Requirement, ...]
    pruning: PruningReport | None = None


class _Writes(Protocol[Keywords, Result]):
    def __call__(self, source: Source, target: PathLike, *_: Keywords.args, **options: Keywords.kwargs) -> Result: ...


class _Verifies(Protocol[Keywords]):
    def __call__(
        self, model: PathLike, source: Source | None = None, *_: Keywords.args, **options: Keywords.kwargs
    ) -> Report: ...


class _Times(Protocol[Keywords]):
    def __call__(self, model: PathLike, *_: Keywords.args, **options: Keywords.kwargs) -> Benchmark: ...


class _Compiles(Protocol[Keywords]):
    def __call__(
        self, model: PathLike, folder: PathLike, *_: Keywords.args, **options: Keywords.kwargs
    ) -> Compilation: ...


class _Prepares(Protocol[Keywords]):
    def __call__(self, program: ExportedProgram, *_: Keywords.args, **options: Keywords.kwargs) -> Any: ...


def _with_keywords(group: Any, function: Any) -> Any:
    """List the options of `group` in the signature of `function`, for `help` and for editors."""
    signature = inspect.signature(function)
    *files, _ = signature.parameters.values()
    keywords = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in group.keywords]
    function.__signature__ = signature.replace(parameters=[*files, *keywords])
    return function


# Type checkers see each function with the keywords of its group's constructor in place of `**options`.
def _writes(group: Callable[Keywords, Options]) -> Callable[[Callable[..., Result]], _Writes[Keywords, Result]]:
    return functools.partial(_with_keywords, group)


def _verifies(group: Callable[Keywords, Options]) -> Callable[[Callable[..., Report]], _Verifies[Keywords]]:
    return functools.partial(_with_keywords, group)


def _times(group: Callable[Keywords, Options]) -> Callable[[Callable[..., Benchmark]], _Times[Keywords]]:
    return functools.partial(_with_keywords, group)


def _compiles(group: Callable[Keywords, Options]) -> Callable[[Callable[..., Compilation]], _Compiles[Keywords]]:
    return functools.partial(_with_keywords, group)


def _prepares(group: Callable[Keywords, Options]) -> Callable[[Callable[..., Any]], _Prepares[Keywords]]:
    return functools.partial(_with_keywords, group)


@_writes(ConvertOptions)
def convert(source: Source, target: PathLike, **options: Any) -> Conversion:
    """Convert the model at `source`, or PyTorch's `ExportedProgram`, and write it to `target`.

    The options are the keys of `models.toml`. A check that fails raises `CheckError`. Any failure leaves `target` as
    it was.
    """
    with _as_file(source) as path:
        outcome = _passed(run(ConvertOptions(**options).job(path, native_path(target))))
    return Conversion(
        outcome.target,
        outcome.framework,
        outcome.signature.module_reasons,
        outcome.size,
        outcome.reports,
        outcome.compression,
        outcome.quantization,
        str(outcome.signature.oldest_release),
        outcome.signature.requirements,
        outcome.pruning,
    )


@_writes(QuantizeOptions)
def quantize_model(source: Source, target: PathLike, **options: Any) -> QuantizationReport:
    """Write the model at `source`, an `.mnn` file or any that `convert` takes, to `target` in int8.

    `data` is a folder of images, which go in as `(pixel - mean) / std`, or `.npy` or `.npz` samples. A missed
    target raises `CheckError`. Any failure leaves `target` as it was.
    """
    with _as_file(source) as path:
        report = _passed(run(QuantizeOptions(**options).job(path, native_path(target)))).quantization
    assert report
    return report


@_writes(PruneOptions)
def prune(source: Source, target: PathLike, **options: Any) -> PruningReport:
    """Write the model at `source` to `target` with fewer channels, and the share `flops` of its arithmetic.

    `data` is as for `quantize_model`. A missed target or a severe loss raises `CheckError`. Any failure leaves
    `target` as it was.
    """
    with _as_file(source) as path:
        report = _passed(run(PruneOptions(**options).job(path, native_path(target)))).pruning
    assert report
    return report


@_prepares(TrainingOptions)
def prepare_qat(program: ExportedProgram, **options: Any) -> Any:
    """A module to train: a copy of PyTorch's `program` that rounds where an int8 file does, with learned scales.

    The scales start from a calibration on `data`, which is as for `quantize_model`. After training, pass the module
    through torchao's `convert_pt2e`, export it, and `convert` that.
    """
    settings = TrainingOptions(**options).quantization()
    if isinstance(program, str | os.PathLike):
        raise UsageError("training takes the result of torch.export.export, not a path")
    if importlib.util.find_spec("torchao") is None:
        raise UsageError(f"training needs torchao; install with: {install_extra('training')}")
    from mnnconv.frontends.pytorch.reader import read
    from mnnconv.quantize.training.quantizer import prepare

    with _as_file(program) as path:
        graph = load_model(path, "TORCH", Selection()).graph
        return prepare(program, graph, read(path).fx_names, settings, path.parent)


@_verifies(VerifyOptions)
def verify(model: PathLike, source: Source | None = None, **options: Any) -> Report:
    """Compare the `.mnn` file `model` with its `source`, a `reference` or a `testdir`.

    A check that fails raises `CheckError`, whose `report` has the figures.
    """
    from mnnconv.verification import check

    if source is not None:
        if options.get("against") is not None:
            raise UsageError("against is another name for source; give only one")
        with _as_file(source) as against:
            options["against"] = against
            return verify(model, **options)
    path, wanted = native_path(model), VerifyOptions(**options).check()
    protect(job_files.of_check(path, wanted))
    report = check.verify(require_mnn(path), wanted)
    _require([report])
    return report


@_times(BenchOptions)
def bench(model: PathLike, **options: Any) -> Benchmark:
    """Measure the load time, the latency and the memory of the `.mnn` file `model`, on this machine.

    A size or a latency above its limit raises `CheckError`.
    """
    result, gates = BenchOptions(**options).measure(native_path(model))
    _require([gates])
    return result


@_compiles(CompileOptions)
def compile_model(model: PathLike, folder: PathLike, **options: Any) -> Compilation:
    """Write the `.mnn` file `model` to `folder` as a C project, which runs it without Python.

    A model that needs Python raises `UnsupportedError`. Any failure leaves `folder` as it was.
    """
    from mnnconv.pipeline.compiling import compile_project

    return compile_project(native_path(model), native_path(folder), CompileOptions(**options))


@contextmanager
def _as_file(source: Source) -> Iterator[Path]:
    """A program from PyTorch is saved to a temporary file."""
    if isinstance(source, str | os.PathLike):
        yield native_path(source)
    elif any(kind.__module__.startswith("torch.") for kind in type(source).__mro__):
        from mnnconv.frontends.pytorch import objects

        with tempfile.TemporaryDirectory(prefix="mnnconv-") as folder:
            path = Path(folder) / "program.pt2"
            objects.save(source, path)
            yield path
    else:
        raise UsageError(f"a source is a path or a torch.export.ExportedProgram, not a {type(source).__name__}")


def _passed(outcome: Outcome) -> Outcome:
    for loss in outcome.losses:
        if not loss.passed:
            raise CheckError(f"{outcome.target} was not written: {loss.failure}", report=loss)
    _require(outcome.reports)
    return outcome


def _require(reports: Sequence[Report]) -> None:
    for report in reports:
        if not report.passed:
            raise CheckError(f"a check failed: {'; '.join(_failures(report))}", report=report)


def _failures(report: Report) -> Iterator[str]:
    yield from report.wrong_numbers()
    for gate in report.gates:
        if not gate.passed:
            unit = "bytes" if gate.name == "size" else "s"
            yield f"the {gate.name} is {gate.value:.10g} {unit}, above {gate.limit:.10g}"
