from __future__ import annotations

from typing import Any

from mnnconv.cli import units
from mnnconv.cli.command import CommandOptions, takes
from mnnconv.cli.terminal import Terminal
from mnnconv.errors import UsageError


@takes(CommandOptions, no_args_is_help=False)
def command(options: CommandOptions, terminal: Terminal) -> None:
    """List the CPU's features and the OpenCL devices.

    \b
      mnnconv devices
      mnnconv bench model.mnn --backend opencl --device 1
    """
    from mnnconv.kernels import calls
    from mnnconv.runtime.cpu import half_format, usable_cores

    sets, chosen, cores = [isa for _, isa in calls.usable_sets("int8")], calls.chosen_isa("int8"), usable_cores()
    listing = ", ".join(f"{name} (in use)" if name == chosen else name for name in sets)
    halves = f"half precision in {half_format()}" if half_format() else "no half precision"
    facts = {"CPU": f"{units.plural(cores, 'core')}; instruction sets {listing}; {halves}"}
    try:
        found, problem = _opencl_devices(), None
    except UsageError as error:
        found, problem = [], str(error)
    terminal.facts(facts | {"OpenCL": problem or units.plural(len(found), "device")})
    if found:
        terminal.line()
        headings = [">device", "name", "kind", ">units", ">memory", "images", "platform", "driver", ""]
        terminal.table(headings, map(_row, found))
    cpu = {"cores": cores, "instruction_sets": sets, "instruction_set": chosen, "half_format": half_format()}
    terminal.result({"cpu": cpu, "opencl": found, "opencl_problem": problem})


def _opencl_devices() -> list[dict[str, Any]]:
    from mnnconv.runtime.gpu import drivers
    from mnnconv.runtime.gpu.device import choose

    found = drivers.listed("opencl")
    default = choose(found, None)
    return [
        {key: getattr(device, key) for key in ("index", "name", "kind", "units", "platform", "version", "driver")}
        | {"memory_bytes": device.memory, "images": bool(device.largest_image), "default": device is default}
        for device in found
    ]


def _row(device: dict[str, Any]) -> list[str]:
    return [
        *(str(device[key]) for key in ("index", "name", "kind", "units")),
        units.size(device["memory_bytes"]),
        "yes" if device["images"] else "no",
        device["platform"],
        device["driver"],
        "default" if device["default"] else "",
    ]
