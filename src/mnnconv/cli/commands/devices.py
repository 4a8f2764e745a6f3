from __future__ import annotations

from typing import Any

from mnnconv.cli import units
from mnnconv.cli.command import CommandOptions, takes
from mnnconv.cli.terminal import Terminal
from mnnconv.errors import UsageError
from mnnconv.runtime.options import GPU_BACKENDS


@takes(CommandOptions, no_args_is_help=False)
def command(options: CommandOptions, terminal: Terminal) -> None:
    """List the CPU's features and each GPU backend's devices.

    \b
      mnnconv devices
      mnnconv bench model.mnn --backend vulkan --device 1
    """
    from mnnconv.kernels import calls
    from mnnconv.runtime.cpu import half_format, usable_cores

    sets, chosen, cores = [isa for _, isa in calls.usable_sets("int8")], calls.chosen_isa("int8"), usable_cores()
    listing = ", ".join(f"{name} (in use)" if name == chosen else name for name in sets)
    halves = f"half precision in {half_format()}" if half_format() else "no half precision"
    facts = {"CPU": f"{units.plural(cores, 'core')}; instruction sets {listing}; {halves}"}
    cpu = {"cores": cores, "instruction_sets": sets, "instruction_set": chosen, "half_format": half_format()}
    document: dict[str, Any] = {"cpu": cpu}
    rows = []
    for backend, title in GPU_BACKENDS.items():
        try:
            found, problem = _devices(backend), None
        except UsageError as error:
            found, problem = [], str(error)
        facts[title] = problem or units.plural(len(found), "device")
        document |= {backend: found, f"{backend}_problem": problem}
        rows += [_row(backend, device) for device in found]
    terminal.facts(facts)
    if rows:
        terminal.line()
        terminal.table(["backend", ">device", "name", "kind", ">units", ">memory", "images", "driver", ""], rows)
    terminal.result(document)


def _devices(backend: str) -> list[dict[str, Any]]:
    from mnnconv.runtime.gpu import drivers
    from mnnconv.runtime.gpu.device import choose

    found = drivers.listed(backend)
    default = choose(found, None)
    return [
        {key: getattr(device, key) for key in ("index", "name", "kind", "platform", "version", "driver")}
        | {"units": device.units if backend == "opencl" else None, "memory_bytes": device.memory or None}
        | {"images": bool(device.largest_image), "default": device is default}
        for device in found
    ]


def _row(backend: str, device: dict[str, Any]) -> list[str]:
    """Only OpenCL tells a device's compute units and its memory."""
    return [
        backend,
        *(str(device[key]) for key in ("index", "name", "kind")),
        str(device["units"] or ""),
        units.size(device["memory_bytes"]) if device["memory_bytes"] else "",
        "yes" if device["images"] else "no",
        f"{device['platform']}, {device['driver']}",
        "default" if device["default"] else "",
    ]
