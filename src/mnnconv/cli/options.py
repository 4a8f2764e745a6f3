"""Groups of options that several commands take, and the objects that their values make.

A command receives its options as one `Values`; a group's function picks its own from there.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

from mnnconv.cli.parsing import Command, Option, Parsed, Switch
from mnnconv.cli.terminal import Terminal
from mnnconv.data.preprocessing import FORMATS, Images
from mnnconv.errors import UsageError
from mnnconv.pipeline import settings

if TYPE_CHECKING:
    from mnnconv.benchmark.timing import Engine
    from mnnconv.data.inputs import Inputs
    from mnnconv.verification.check import Check

Values = SimpleNamespace
Action = Callable[[Values, Terminal], int | None]

PATH = Parsed(lambda text: Path(text).expanduser(), "path")
NEW_FILE = Parsed(PATH.parse, "file")  # one that the command writes
LIMIT = Parsed(settings.limit, "limit")
NAMES = Parsed(settings.names, "names")
SHARE = Parsed(settings.share, "share")
POSITIVE = click.IntRange(min=1)


def command(*params: click.Parameter, **attributes: Any) -> Callable[[Action], Command]:
    """Make a command of a function that returns its exit code. It also takes `--json`, `--quiet` and `--debug`."""

    def decorate(action: Action) -> Command:
        @click.pass_obj
        def callback(terminal: Terminal, /, **values: Any) -> int | None:
            _check_new_files(params, values)
            terminal.json, terminal.quiet, terminal.junit = values["json"], values["quiet"], values.get("junit")
            if values["debug"]:
                terminal.debug = True
                terminal.trace("mnnconv")
            return action(Values(**values), terminal)

        return Command(None, callback=callback, params=[*params, *_OUTPUT], help=action.__doc__, **attributes)

    return decorate


def _check_new_files(params: Sequence[click.Parameter], values: Mapping[str, Any]) -> None:
    """A slip on the command line must not put a report in the place of a model."""
    paths = {param: value for param in params if isinstance(value := values.get(param.name or ""), Path)}
    taken = [*paths.values(), *(path for _, path in values.get("files", ()))]
    for param, path in paths.items():
        if param.type is NEW_FILE and sum(os.path.realpath(path) == os.path.realpath(other) for other in taken) > 1:
            raise UsageError(f"{param.opts[-1]} would replace {path}, which the command also uses; choose another name")


def option(declarations: str, help: str, *, cls: type[Option] = Option, **attributes: Any) -> Option:
    """`declarations` are click's, separated by spaces."""
    return cls(declarations.split(), help=help, **attributes)


switch = functools.partial(option, cls=Switch)


def section(title: str, *options: Option) -> list[Option]:
    for member in options:
        member.section = title
    return list(options)


def model_argument() -> click.Argument:
    return click.Argument(["model"], type=PATH, metavar="MODEL.mnn")


def input_shape(help: str) -> Option:
    shapes = Parsed(settings.shapes, "name:sizes")
    return option("--inputShape shapes", help, aliases=("--input-shape", "--shape"), type=shapes, multiple=True)


def output_name(help: str) -> Option:
    return option("--outputName outputs", help, aliases=("--output-name",), type=NAMES, multiple=True)


def html(help: str) -> Option:
    return option("--html", f"Write a report as one HTML page, {help}.", type=NEW_FILE, section="Output")


def merged(values: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {key: value for mapping in values for key, value in mapping.items()}


def joined(values: Sequence[Sequence[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for names in values for name in names))


def input_options(*, shapes: bool = True) -> list[Option]:
    given = section(
        "Inputs",
        option(
            "-i --input --image files",
            "An image, an .npy file, or an .npz file of arrays by name. Repeat it for several; the rest are random.",
            aliases=("--inputs",),
            type=Parsed(settings.input_file, "[name=]file"),
            multiple=True,
        ),
        option(
            "--range ranges",
            "The range of random values, as in 0,255. One number makes a constant, as in rate:16000.",
            type=Parsed(settings.value_range, "[name:]low,high"),
            multiple=True,
        ),
        *[input_shape("Sizes for a dynamic input, as in image:1,3,224,224.")] * shapes,
        option("--seed", "The seed of random values.", type=click.IntRange(min=0), default=0, metavar="N"),
    )
    return given + image_options()


def inputs(values: Values) -> Inputs:
    from mnnconv.data.inputs import Inputs

    check_preprocessing(values)
    return Inputs(values.files, dict(values.ranges), merged(values.shapes), values.seed, images(values))


def image_options() -> list[Option]:
    numbers, size = Parsed(settings.numbers, "n[,n,n]"), Parsed(settings.image_size, "h,w")
    return section(
        "Images go in as (pixel - mean) / std, with pixels from 0 to 255",
        option("--mean", "One number, or one for each channel; 0 by default.", type=numbers),
        option("--std", "The same; 1 by default.", type=numbers),
        option("--scale", "In place of --std, its reciprocal, as in 1/255.", aliases=("--normal",), type=numbers),
        option("--format", "The channels; rgb or grey by default.", type=click.Choice(FORMATS, case_sensitive=False)),
        option("--size", "Height and width, where the model leaves them open.", type=size),
        option("--crop", "The share of each side to keep about the centre, as in 0.875.", type=SHARE, default=1.0),
    )


def images(values: Values) -> Images:
    if values.std and values.scale:
        raise UsageError("give --std or --scale, not both")
    if values.std and not all(values.std):
        raise UsageError("--std cannot be 0")
    scale = tuple(1 / number for number in values.std) if values.std else values.scale or Images.scale
    mean = values.mean or Images.mean
    if 0 < max(mean) < 1 and max(scale) > 1:
        raise UsageError("--mean and --std are for pixels from 0 to 255, so multiply both by 255")
    return Images(mean=mean, scale=scale, format=values.format, size=values.size, crop=(values.crop, values.crop))


def check_preprocessing(values: Values) -> None:
    """With no file to apply to, these flags could be taken to change the model."""
    if not values.files and images(values) != Images():
        raise UsageError("--mean, --std, --scale, --format, --size and --crop apply only to an --image")


def engine_options() -> list[Option]:
    return section(
        "Runtime",
        option("--backend", "cpu (the default), opencl, or reference for plain NumPy.", default="cpu", metavar="NAME"),
        option("-t --threads", "How many threads compute; 1 by default.", type=POSITIVE, default=1, metavar="N"),
    ) + section(
        "OpenCL",
        option("--device", "A number from `mnnconv devices`, or part of a name. A GPU by default.", metavar="DEVICE"),
        option("--precision", "float (the default), or half to store 16 bits.", default="float", metavar="NAME"),
        option("--memory", "auto (the default), buffer or image.", default="auto", metavar="NAME"),
        option("--tuning", "none, fast (the default) or wide.", default="fast", metavar="LEVEL"),
        option("--no-fallback", "Fail if an op would run on the CPU.", is_flag=True),
    )


def engine(values: Values) -> Engine:
    from mnnconv.benchmark.timing import Engine
    from mnnconv.runtime.opencl.settings import Settings

    chosen = {name: getattr(values, name) for name in ("device", "precision", "memory", "tuning")}
    return Engine(values.backend, values.threads, Settings(**chosen, fallback=not values.no_fallback))


def comparison_options() -> list[Option]:
    return section(
        "Checks",
        option("--stock", "Also run the file in the installed MNN package.", is_flag=True),
        option(
            "--max-rel-l2",
            "Fail above this relative L2 error; 1e-3 by default, and 5e-2 for a quantized source.",
            aliases=("--tolerance",),
            type=LIMIT,
        ),
        option("--max-mse", "Also fail above this mean squared error.", type=LIMIT),
        option("--save-reference", "Save the inputs and the source's outputs, for --reference.", type=NEW_FILE),
    )


def compares(values: Values) -> bool:
    """Whether any of `comparison_options` was given."""
    return values.stock or any(v is not None for v in (values.max_rel_l2, values.max_mse, values.save_reference))


def gate_options() -> list[Option]:
    return section(
        "Checks",
        option("--max-size", "Fail if the file is larger, as in 5MB.", type=Parsed(settings.size, "size")),
        option("--max-latency", "Fail if a median run is slower, as in 20ms.", type=Parsed(settings.duration, "time")),
        option("--junit", "Write the checks as JUnit XML.", type=NEW_FILE),
    )


def check(values: Values) -> Check:
    """The limits of a check, yet with nothing to compare with."""
    from mnnconv.verification.check import Check

    return Check(
        inputs=inputs(values),
        engine=engine(values),
        stock=values.stock,
        max_rel_l2=values.max_rel_l2,
        max_mse=values.max_mse,
        max_bytes=values.max_size,
        max_seconds=values.max_latency,
        save_reference=values.save_reference,
    )


_OUTPUT = section(
    "Output",
    option("--json", "Print the result as JSON.", is_flag=True),
    option("-q --quiet", "Print no progress and no notes.", is_flag=True),
    switch("--debug", "Print each step, what the frameworks say, and the traceback of an error.", default=False),
)
