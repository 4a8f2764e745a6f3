from __future__ import annotations

from pathlib import Path

from mnnconv.cli import units
from mnnconv.cli.command import CommandOptions, ModelArgument, takes
from mnnconv.cli.terminal import Terminal
from mnnconv.pipeline.options.compiling import CompileOptions
from mnnconv.pipeline.options.kinds import NewFile
from mnnconv.runtime.standalone.target import NATIVE
from mnnconv.system import quote


class Arguments(ModelArgument, CompileOptions, CommandOptions, section="Project"):
    output: NewFile[Path] = NewFile("-o --output", "The folder to write.", metavar="FOLDER", required=True)


@takes(Arguments, stray="name the folder with -o", first=("Project", "Target"))
def command(options: Arguments, terminal: Terminal) -> None:
    """Write an .mnn file as a C project, which builds into a library and a program that need no Python.

    \b
      mnnconv compile model.mnn -o project
      mnnconv compile model.mnn -o phone --isa neon_dot --threads 4 --inputShape image:1,3,224,224
    """
    from mnnconv.pipeline.compiling import compile_project

    done = compile_project(options.model, options.output, options)
    tensors = {"input": done.inputs, "output": done.outputs}
    rows = [[role, x.name, x.dtype.name, units.shape(x.shape), str(x.bytes)] for role in tensors for x in tensors[role]]
    terminal.table(["", "name", "type", "shape", ">bytes"], rows)
    terminal.line()
    chosen = ", as on this machine (--isa names another)" if options.isa == NATIVE else ""
    facts = {
        "instruction set": done.isa + chosen,
        "processor needs": ", ".join(done.features) or "64 bits",
        "precision": done.precision,
        "threads": str(done.threads),
        "weights": units.size(done.weight_bytes),
        "memory": f"{units.size(done.arena_bytes)} for each instance",
        "header": str(done.header),
    }
    terminal.facts(facts)
    terminal.line()
    terminal.line(f"Wrote {done.path}. Build it with: cmake -S {quote(str(done.path))} -B b && cmake --build b")
    listed = {
        f"{role}s": [{"name": x.name, "dtype": x.dtype.name, "shape": x.shape, "bytes": x.bytes} for x in tensors[role]]
        for role in tensors
    }
    terminal.result({"model": options.model, **vars(done), **listed})
