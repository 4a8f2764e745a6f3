"""The job that writes a model as a C project: read, fix the shapes, plan, and publish the folder."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from mnnconv import __version__, schema
from mnnconv.data.inputs import Inputs
from mnnconv.errors import UsageError
from mnnconv.files import weight_path
from mnnconv.inspection import require_mnn
from mnnconv.ir import Graph
from mnnconv.pipeline import listed_folder
from mnnconv.pipeline.options.compiling import MAX_NAME, CompileOptions
from mnnconv.pipeline.outputs import FileUse
from mnnconv.runtime.standalone.plan import Tensor, make_plan
from mnnconv.runtime.standalone.project import Project


@dataclass(frozen=True)
class Compilation:
    """What `compile_model` wrote."""

    path: Path
    #: The CMake target, which the names of the C functions also start with.
    library: str
    header: Path
    isa: str
    #: What the processor must have.
    features: tuple[str, ...]
    threads: int
    precision: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    kernels: tuple[str, ...]
    weight_bytes: int
    #: The working memory of one instance.
    arena_bytes: int


def compile_project(model: Path, folder: Path, options: CompileOptions) -> Compilation:
    target, graph = options.target(), _fixed_graph(require_mnn(model), options)
    plan = make_plan(graph, target)
    project = Project(plan, options.name or _name_of(model), __version__)
    listed_folder.publish(folder, project.files(), FileUse((model, weight_path(model))))
    return Compilation(
        path=folder,
        library=project.prefix,
        header=folder / project.header,
        isa=plan.isa,
        features=tuple(feature.title for feature in project.features),
        threads=options.threads,
        precision=options.precision,
        inputs=tuple(plan.inputs),
        outputs=tuple(plan.outputs),
        kernels=tuple(sorted(kernel.name for kernel in plan.kernels)),
        weight_bytes=plan.weight_size,
        arena_bytes=plan.arena_size,
    )


def _fixed_graph(model: Path, options: CompileOptions) -> Graph:
    graph = Inputs(shapes=options.input_shape).narrow(schema.read_graph(model, options.input_shape))
    if still_open := [f"{x.name!r} is {x.type}" for x in graph.inputs if not x.type.static]:
        raise UsageError(
            f"a compiled model has fixed shapes, but input {' and '.join(still_open)}; "
            f"give the sizes with {options.spelling('input_shape')}"
        )
    return graph


def _name_of(model: Path) -> str:
    return "_".join(re.findall("[a-z0-9]+", model.stem.lower()))[:MAX_NAME] or "model"
